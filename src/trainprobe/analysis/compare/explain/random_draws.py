"""Explains random numbers that differ: from the reference's, or from those of the first pass."""

import re

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.explain.blame import Blame
from trainprobe.analysis.graph.culprits import source_line
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.operators.draws import is_draw
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, RECOMPUTED, Phase, StackFrame

_CALL = re.compile(r"checkpoint\w*(\.apply)?\(", re.IGNORECASE)
_MAX_ROUTE = 400
_OF_A_RECOMPUTATION = (
    "Pass preserve_rng_state=True to the checkpoint, and restore any generator of your own before "
    "it recomputes."
)


def draws(graph: Graph, call: int) -> bool:
    return is_draw(graph.ops[call].signature)


def drawn_again(trace: Trace, candidate: Candidate) -> Blame | None:
    """A checkpoint's second pass must draw what its first did, whatever the reference draws."""
    suspect = trace.graphs[1]
    for call in _recomputed_behind(trace, candidate.values[1]):
        if draws(suspect, call) and suspect.calls[call].phase == Phase.BACKWARD:
            if (first := _first_pass(suspect, call)) != NONE:
                reason = "draws other random numbers when a checkpoint recomputes it"
                line = _checkpoint_line(suspect, first)
                details = (f"they are drawn{source_line(suspect, call)}",) * bool(line)
                return Blame(call, Cause.RANDOM, reason, details, _OF_A_RECOMPUTATION, line=line)
    return None


def _first_pass(graph: Graph, call: int) -> int:
    """The call in forward on the same line, unless one there has drawn the same numbers."""

    def drawn(index: int) -> list[bytes]:
        return [graph.hashes[value] for value in graph.calls[index].outputs]

    name, line = graph.ops[call].name, source_line(graph, call)
    same = [
        index
        for index in graph.calls_where(lambda op: op.name == name)
        if graph.calls[index].phase == Phase.FORWARD and source_line(graph, index) == line
    ]
    if not same or drawn(call) in map(drawn, same):
        return NONE
    return next((i for i in same if graph.calls[i].module == graph.calls[call].module), same[-1])


def _recomputed_behind(trace: Trace, value: int) -> list[int]:
    """Also behind values that a later call has compared, where a route would end."""
    graph, waiting, calls = trace.graphs[1], [value], set()
    for current in waiting:
        maker = graph.producers[current]
        if maker == NONE or graph.calls[maker].phase != Phase.BACKWARD:
            continue
        if graph.calls[maker].flags & RECOMPUTED or trace.pairing.partner[maker] == NONE:
            calls.add(maker)
            if len(waiting) < _MAX_ROUTE:
                waiting += [each for each in graph.parents(current) if each not in waiting]
    return sorted(calls)


def _checkpoint_line(graph: Graph, call: int) -> StackFrame | None:
    """PyTorch's own frames are not recorded, so only the text shows where it is called."""
    return next((each for each in graph.step.stack(call) if _CALL.search(each.text)), None)
