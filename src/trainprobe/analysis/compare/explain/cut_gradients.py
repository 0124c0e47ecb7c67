"""Explains a result that both runs compute, and that only the reference differentiates."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.explain.blame import Blame
from trainprobe.analysis.compare.explain.routes import calls_behind
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.readers import readers_of
from trainprobe.analysis.graph.recomputation import pass_with_gradients
from trainprobe.operators import Role
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import GRAD_ENABLED, NONE, Phase

_OF_A_LOSS = (
    "Add this result to the loss as a tensor. Look for .item(), or a result that is dropped."
)
_LOOK_BACK = 500


def not_differentiated(trace: Trace, candidate: Candidate) -> Blame | None:
    (reference, suspect), reader = trace.graphs, candidate.calls[0]
    if reader == NONE or reference.calls[reader].phase != Phase.BACKWARD:
        return None
    # Where calls are missing, a neighbour may have been paired in their place.
    ahead = [c for v in reference.calls[reader].outputs for c in readers_of(reference, v)]
    is_gradient = (suspect.columns.flags == 0) & ~suspect.by_call(lambda op: op.is_copy, bool)
    differentiated = set(suspect.columns.forward[is_gradient].tolist())
    find = pass_with_gradients(suspect)
    route = calls_behind(trace, 0, candidate.values[0])
    # A route ends at a gradient that is equal to any of the suspect's, as constant ones are.
    before = (reference.producers[v] for call in route for v in reference.calls[call].inputs)
    for call in [*route, *(each for each in before if each != NONE), reader, *ahead]:
        forward = reference.calls[call].forward
        if forward == NONE or reference.ops[call].is_copy or reference.ops[call].name == "add":
            continue
        own = trace.pairing.partners[0][forward]
        if own == NONE or Role.EXTREMUM in suspect.ops[own].roles or suspect.calls[own].flags:
            continue
        if _is_tracked(suspect, tracked := find(own)) and tracked not in differentiated:
            cut = _detach_after(suspect, tracked)
            if cut != NONE:
                reason = (
                    "no gradient flows through this value here, while one does in the reference"
                )
                return Blame(cut, Cause.REQUIRES_GRAD, reason, phase=Phase.BACKWARD)
            reason = "its result never reaches the loss here, while it does in the reference"
            return Blame(own, Cause.REQUIRES_GRAD, reason, advice=_OF_A_LOSS, phase=Phase.BACKWARD)
    return None


def _is_tracked(graph: Graph, call: int) -> bool:
    signature = graph.ops[call].signature
    return bool(signature.traits & GRAD_ENABLED and signature.requires_grad)


def _detach_after(graph: Graph, call: int) -> int:
    """The detach that a later call reads through. Autograd makes others as it saves tensors."""
    waiting = list(graph.calls[call].outputs[:1])
    for value in waiting:
        detach = NONE
        for reader in readers_of(graph, value):
            op, record = graph.ops[reader], graph.calls[reader]
            if op.name == "detach":
                detach = reader if op.signature.requires_grad else detach
            elif record.inputs.index(value) in op.signature.requires_grad:
                if len(waiting) < _LOOK_BACK:
                    waiting += [each for each in record.outputs[:1] if each not in waiting]
            elif detach != NONE and record.outputs:
                return detach
    return NONE
