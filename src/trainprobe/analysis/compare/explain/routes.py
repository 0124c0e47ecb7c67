"""Follows a value back through the calls that made it."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.differences import EQUAL
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.records import NONE, Kind, Phase

_MAX_ROUTE, _LOOK_BACK = 400, 200


def reorders(graph: Graph, call: int) -> bool:
    record = graph.calls[call]
    if not (record.inputs and record.outputs):
        return False
    holders = [
        graph.values[v].same if graph.values[v].same >= 0 else v
        for v in (record.inputs[0], record.outputs[0])
    ]
    return holders[0] != holders[1]


def calls_behind(trace: Trace, side: int, value: int) -> list[int]:
    """The calls since the last values that were compared, in order."""
    graph, waiting, seen = trace.graphs[side], [value], {value}
    compared, partner = trace.values[side].compared, trace.pairing.partners[side]
    found, own = set[int](), (trace.values[side].of(value) or EQUAL).excesses
    while waiting and len(found) < _MAX_ROUTE:
        current = waiting.pop()
        agrees = compared[current] or (
            graph.hashes[current] in trace.graphs[1 - side].hash_set and any(graph.hashes[current])
        )
        call = graph.producers[current]
        # A later call may have compared a value on the way, and found the same difference.
        excesses = (trace.values[side].of(current) or EQUAL).excesses
        is_later = bool(excesses and own) and min(excesses) > min(own)
        if current != value and agrees and not is_later:
            continue
        if call != NONE and partner[call] != NONE and compared[current]:
            continue
        if call != NONE:
            found.add(call)
        parents = [parent for parent in graph.parents(current) if parent not in seen]
        seen.update(parents)
        waiting += parents
    return sorted(found)


def computing_calls(graph: Graph, calls: list[int]) -> list[int]:
    """Those in the module of the last: a route may reach back to constants made elsewhere."""
    computing = [call for call in calls if not graph.ops[call].is_copy]
    if not computing:
        return []
    last = graph.calls[computing[-1]]
    same = (
        c
        for c in computing
        if (graph.calls[c].phase > Phase.FORWARD) == (last.phase > Phase.FORWARD)
    )
    is_inside = last.module != NONE  # where a checkpoint may have recomputed what it reads
    return [
        c
        for c in same
        if graph.calls[c].module == last.module or (is_inside and graph.calls[c].flags)
    ]


def calls_after_agreement(
    trace: Trace, candidate: Candidate, side: int, calls: list[int]
) -> list[int]:
    """Those of a route's `calls` that follow the last value which was still like the other run's.
    The ones before it are only another way to get there."""
    graph, ends = trace.graphs[side], list(candidate.values)
    size, error = graph.elements[ends[side]].size, candidate.measured or 0.0
    for call in reversed(calls):
        for value in graph.calls[call].inputs:
            if graph.elements[value].size == size and graph.hashes[value]:
                ends[side] = value
                found = trace.distances.between(ends[0], ends[1], candidate.calls[1])
                if found and SAFETY * found.actual < error and graph.ops[call].read:
                    before = set(calls_behind(trace, side, value))
                    later = [each for each in calls if each not in before]
                    return later if computing_calls(graph, later) else []
    return []


def nearest_call(trace: Trace, candidate: Candidate, absent: int) -> int:
    """The suspect's call nearest to where the reference has one more."""
    (reference, suspect), homes, reader = trace.graphs, trace.pairing.homes, candidate.calls[1]
    home, phase = homes[0][reference.calls[absent].module], reference.calls[absent].phase
    before = range(reader, max(reader - _LOOK_BACK, -1), -1)
    for call in suspect.producers[candidate.values[1]], *before:
        if call != NONE and homes[1][suspect.calls[call].module] == home:
            if suspect.ops[call].kind != Kind.ENTER and suspect.calls[call].phase == phase:
                return call
    return reader
