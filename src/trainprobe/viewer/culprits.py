"""A culprit's place and source lines, for the page."""

from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.findings import Culprit
from trainprobe.viewer.subject import Data

_AROUND, _REACH = 3, 12  # recorded lines on either side of a culprit's, and how far they may lie


def culprit_data(culprit: Culprit) -> Data:
    keys = "module", "file", "line", "source", "step", "rank", "call"
    return {key: getattr(culprit, key) for key in keys}


def source_around(graph: Graph, call: int) -> Data | None:
    """From the lines that the run holds. Files are never opened: a run may name any of them."""
    stack = graph.step.stack(call) if 0 <= call < len(graph.calls) else []
    if not stack:
        return None
    own = stack[0]
    where = own.file, own.function, own.caller  # the caller tells one `forward` from the next
    places = (p for p in graph.step.tables.places if (p.file, p.function, p.caller) == where)
    lines = sorted({p.line: p.text for p in places if abs(p.line - own.line) <= _REACH}.items())
    at = [number for number, _ in lines].index(own.line)
    return {
        "file": own.file,
        "function": own.function,
        "line": own.line,
        "lines": lines[max(at - _AROUND, 0) : at + _AROUND + 1],
    }
