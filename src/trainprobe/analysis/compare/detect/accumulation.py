"""Detects gradients that one run carries over from an earlier step."""

from collections.abc import Iterator, Sequence

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import (
    Candidate,
    Needs,
    detector,
    sketches_and_calls_may_differ,
)
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph, structural
from trainprobe.analysis.graph.gradient_treatment import adds_to_old_gradient
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE


@detector(lambda evidence: sketches_and_calls_may_differ(evidence) and evidence.sees_writes)
def uncleared_gradient(trace: Trace) -> Iterator[Candidate]:
    """The old gradient may be far too small to measure, as it is beside a loss scale."""
    graphs, homes = trace.graphs, trace.pairing.homes
    sums = [
        [call for call in _sums_onto_the_last_step(g) if any(g.hashes[g.calls[call].inputs[0]])]
        for g in graphs
    ]
    if not any(sums) or not all(graph.has_backward for graph in graphs):
        return
    modules = [{homes[s][graphs[s].calls[call].module] for call in sums[s]} for s in (0, 1)]
    paired = trace.pairing.paired(graphs[1].by_kind[kinds.GRADIENT])
    listings = {homes[1][graphs[1].calls[call].module]: call for _, call in reversed(paired)}
    for side in (1, 0) if NONE not in modules[0] | modules[1] else ():
        for call in sums[side]:
            home = homes[side][graphs[side].calls[call].module]
            listing = NONE if home in modules[1 - side] else listings.get(home, NONE)
            if listing == NONE or trace.control_flow_may_differ(listing):
                continue
            reason = "adds to an earlier step's gradient, which the reference has cleared"
            if not side:
                reason = "starts anew, where the reference adds to an earlier step's gradient"
            calls = (NONE, call if side else listing)
            yield Candidate(
                Needs.A_LATER_DIFFERENCE, calls, Cause.ACCUMULATION, reason, explains_updates=True
            )


@structural
def _sums_onto_the_last_step(graph: Graph) -> Sequence[int]:
    return [
        index
        for index in graph.calls_where(lambda op: op.name == "add" and len(op.read) == 2)
        if graph.calls[index].forward == NONE and not graph.calls[index].flags
        if adds_to_old_gradient(graph, index)
    ]
