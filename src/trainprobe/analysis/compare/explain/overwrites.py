"""Blames the call that overwrote a tensor, and not the one that reads it afterwards."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.compare.explain.blame import Blame
from trainprobe.analysis.compare.explain.routes import calls_behind
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.culprits import call_name, source_line
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.readers import readers_of
from trainprobe.analysis.graph.tensor_names import listed_name
from trainprobe.analysis.graph.writes import overwritten, versions, writes_into
from trainprobe.numerics.distance import relative_distance
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import COLLECTIVE, NONE, Origin, Phase

_ADVICE = "Write into a tensor of its own, or clone() the one that is still needed."
_OF_A_WEIGHT = "Make the same writes to this weight in both runs."


def overwritten_in_this_step(trace: Trace, candidate: Candidate) -> Blame | None:
    suspect, reader = trace.graphs[1], candidate.calls[1]
    writer, old = _writer(trace.graphs, candidate.values, candidate.measured or 0.0)
    if writer == NONE or suspect.ops[writer].signature.traits & COLLECTIVE:
        return None
    reference = trace.graphs[0]
    writers = (call for _, call in versions(reference, candidate.values[0]) if call != NONE)
    if any(reference.ops[call].signature.traits & COLLECTIVE for call in writers):
        return None  # the reference reduces it in place, and the suspect copies the result back
    op, phases = suspect.ops[writer], (suspect.calls[writer].phase, suspect.calls[reader].phase)
    is_saved = phases == (Phase.FORWARD, Phase.BACKWARD)
    # Arithmetic in place on the way to its reader is only more code.
    has_own_purpose = trace.pairing.partner[writer] != NONE or "out" in op.signature.inputs
    # A write through `.data` or under no_grad, to a tensor that autograd goes on to use.
    is_hidden = _is_tracked(suspect, reader, candidate.values[1]) and not op.signature.requires_grad
    # A module's input belongs to its caller, which may hand it to others.
    scope = suspect.calls[writer].scope
    given = () if scope == NONE else map(suspect.original, suspect.calls[scope].inputs)
    is_borrowed = suspect.original(old) in given and not suspect.encloses(scope, reader)
    if not (is_saved or has_own_purpose or is_hidden or is_borrowed or op.is_copy):
        return None
    use = "backward needs for" if is_saved else "is read afterwards by"
    reason = f"overwrites {_described(suspect, old)}, which {use} {_at(suspect, reader)}"
    return Blame(writer, Cause.ALIASING, reason, advice=_ADVICE)


def shared_gradient_overwritten(trace: Trace, candidate: Candidate) -> Blame | None:
    """A backward that works in the gradient it is handed spoils it for the other branch."""
    suspect = trace.graphs[1]
    for writer in calls_behind(trace, 1, candidate.values[1]):
        call = suspect.calls[writer]
        if call.phase != Phase.BACKWARD or call.module == NONE or not call.outputs:
            continue
        if (old := overwritten(suspect, new := call.outputs[0])) == NONE:
            continue
        maker, readers = suspect.producers[suspect.original(old)], readers_of(suspect, new)
        is_handed = maker != NONE and suspect.calls[maker].module != call.module
        users = [i for i in readers if suspect.calls[i].module != call.module]
        if is_handed and len({suspect.calls[i].module for i in users}) > 1:
            other = _at(suspect, users[-1])
            reason = f"overwrites the gradient that it is handed, which {other} needs too"
            return Blame(writer, Cause.ALIASING, reason, advice=_ADVICE)
    return None


def overwritten_in_the_step_before(trace: Trace, candidate: Candidate) -> Blame | None:
    last, suspect, reader = trace.pair.history.last, trace.graphs[1], candidate.calls[1]
    now = [g.original(v) for g, v in zip(trace.graphs, candidate.values, strict=True)]
    if not last or trace.pair.after_unseen_steps or suspect.values[now[1]].origin != Origin.CARRIED:
        return None
    graphs = last.values[0].graph, last.values[1].graph
    if suspect.ops[reader].kind == kinds.PARAMETER:
        theirs, ours = map(_writes_after_the_update, trace.graphs, graphs, candidate.calls)
        known = [(graphs[0].ops[call].name, graphs[0].ops[call].settings) for call in theirs]
        own = [c for c in ours if (graphs[1].ops[c].name, graphs[1].ops[c].settings) not in known]
        if not own:
            return None
        reason = f"writes into {suspect.qualified_name(reader)}, which the reference does not"
        shown = f"the weight differs when step {suspect.step.number} begins"
        return Blame(own[0], Cause.ALIASING, reason, (shown,), _OF_A_WEIGHT, is_earlier=True)
    a, b = (graph.values[value].prior for graph, value in zip(trace.graphs, now, strict=True))
    if NONE not in (a, b):
        writer, old = _writer(graphs, (a, b), candidate.measured or 0.0)
    else:  # after a write to a part of it, only its bits tell which tensor it was
        digest = trace.graphs[0].hashes[now[0]]
        equal = (v for v, each in enumerate(graphs[1].hashes) if each == digest and any(each))
        writer, old = next(((w, v) for v in equal for w in writes_into(graphs[1], v)), (NONE, NONE))
    if writer == NONE:
        return None
    reason = f"overwrites {_described(graphs[1], old)}, which the next step reads in"
    reason += f" {_at(suspect, reader)}"
    return Blame(writer, Cause.ALIASING, reason, advice=_ADVICE, is_earlier=True)


def _writer(graphs: tuple[Graph, Graph], values: Pair, error: float) -> Pair:
    """The call that overwrote a version of the suspect's value which is like the reference's, and
    that version."""
    reference, suspect = graphs
    theirs = [v for v, writer in versions(reference, values[0]) if writer == NONE]
    for old, writer in versions(suspect, values[1]):
        for other in theirs if writer != NONE and suspect.hashes[old] else ():
            if (
                reference.hashes[other]
                and reference.elements[other].size == suspect.elements[old].size
            ):
                prints = reference.fingerprint(other), suspect.fingerprint(old)
                if prints[0].hash == prints[1].hash or SAFETY * relative_distance(*prints) < error:
                    return writer, old
    return NONE, NONE


def _is_tracked(graph: Graph, call: int, value: int) -> bool:
    inputs = graph.calls[call].inputs
    is_forward = graph.calls[call].phase == Phase.FORWARD
    return is_forward and any(inputs[s] == value for s in graph.ops[call].signature.requires_grad)


def _writes_after_the_update(graph: Graph, last: Graph, call: int) -> list[int]:
    listing = last.last_listings.get((graph.calls[call].module, graph.ops[call].name))
    return [] if listing is None else writes_into(last, last.calls[listing].inputs[0])


def _described(graph: Graph, value: int) -> str:
    maker = graph.producers[graph.original(value)]
    made = "a tensor" if maker == NONE else f"the result of {_at(graph, maker)}"
    return listed_name(graph, value) or made


def _at(graph: Graph, call: int) -> str:
    return f"{call_name(graph, call)}{source_line(graph, call)}"
