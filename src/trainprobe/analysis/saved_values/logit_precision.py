"""How finely the logits behind a saved log-probability were computed."""

from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import FLOOR
from trainprobe.schema.dtypes import roundoff


def logit_rounding(graph: Graph, value: int) -> float | None:
    """The roundoff times the largest logit, in nats. None if no recorded model made the value."""
    exits = [index for index in graph.by_kind[kinds.EXIT] if graph.step.is_root_call(index)]
    outputs = [each for index in exits for each in graph.calls[index].inputs]
    coarsest = roundoff(graph.working_dtype)
    if graph.by_kind[kinds.OPERATOR]:
        marks = bytearray(len(graph.values))
        marks[value] = True
        graph.ancestor_marks(marks)
        outputs = [each for each in outputs if marks[each]]
        coarsest = max(e.roundoff for e, mark in zip(graph.elements, marks, strict=True) if mark)
    elements = {each: graph.elements[each] for each in outputs if graph.hashes[each]}
    widths = {each: e.shape[-1] for each, e in elements.items() if e.is_float and e.shape}
    if not widths:
        return None
    vocabulary = max(widths.values())
    logits = (graph.fingerprint(each) for each, width in widths.items() if width == vocabulary)
    largest = max(max(x.maximum, 0.0 if x.masked else -x.minimum, 1.0) for x in logits)
    return max(coarsest, graph.tf32_roundoff, FLOOR) * largest
