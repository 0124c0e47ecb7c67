"""Explains a running statistic or an average that is updated more often, or with another decay."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.explain.blame import Blame
from trainprobe.analysis.compare.measure.averages import other_decay
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.writes import overwritten
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, RECOMPUTED

_BLENDS = ("add", "lerp", "mul")
_LONGEST_CHAIN = 48
_OF_A_RECOMPUTATION = (
    "Hold the statistics still while the checkpoint recomputes, as with a context_fn that sets "
    "the momentum to 0, or take this module out of the checkpoint."
)


def repeated_update(trace: Trace, candidate: Candidate) -> Blame | None:
    suspect = trace.graphs[1]
    name = next((r.name for r in trace.results if r.values == candidate.values), "")
    theirs, ours = (
        _updates(g, v, set()) for g, v in zip(trace.graphs, candidate.values, strict=True)
    )
    if not (name and theirs and ours) or len(ours) <= len(theirs):
        return None
    once, names = [trace.graphs[0].ops[c].name for c in theirs], [suspect.ops[c].name for c in ours]
    size = next(n for n in range(1, len(once) + 1) if once == once[:n] * (len(once) // n))
    if names != once[:size] * (len(names) // size):
        return None
    # The same call with other arguments, such as a weight decay, is more code and no repetition.
    if len({suspect.ops[call].settings for call in ours[::size]}) > 1:
        return None
    here, there = (counted(len(each) // size, "time") for each in (ours, theirs))
    reason = f"updates {name} {here} in this step, and the reference {there}"
    call = ours[len(theirs)]
    if suspect.calls[call].flags & RECOMPUTED:
        again = "a checkpoint recomputes this call in backward"
        return Blame(call, Cause.REPEATED, reason, (again,), _OF_A_RECOMPUTATION)
    return Blame(call, Cause.REPEATED, reason)


def average_with_another_decay(trace: Trace, candidate: Candidate) -> Blame | None:
    name = next((r.name for r in trace.results if r.values == candidate.values), "")
    if name and (text := other_decay(trace.graphs, candidate.values)):
        theirs, ours = candidate.calls
        return Blame(ours, Cause.SETTING, f"of {name}, {text}", reference_call=theirs)
    return None


def _updates(graph: Graph, value: int, seen: set[int]) -> list[int] | None:
    """The calls that make a value from a tensor's state before the step. None if there is none."""
    maker = graph.producers[value]
    if maker == NONE:
        sources = graph.values[value].sources
        return _updates(graph, max(sources), seen) if sources else []
    if value in seen or len(seen) > _LONGEST_CHAIN:
        return None
    seen.add(value)
    op, size = graph.ops[maker], graph.elements[value].size
    if (old := overwritten(graph, value)) != NONE and not op.is_copy:
        earlier = [old]
    elif op.is_copy or op.name in _BLENDS:
        parents = (v for v in graph.parents(value) if graph.elements[v].size == size)
        earlier = [v for v in parents if v not in graph.weight_values]
    else:
        return None
    for each in earlier:
        if (found := _updates(graph, each, seen)) is not None:
            return found + [maker] * (not op.is_copy)
    return None
