"""Explains a tensor that the suspect has kept, while the reference computes it anew."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.explain.blame import Blame
from trainprobe.analysis.compare.explain.routes import calls_behind
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.culprits import call_name, source_line
from trainprobe.analysis.graph.tensor_names import listed_name, weight_behind
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Origin, Phase

_OF_A_CAST = (
    "torch.autocast keeps its casts of weights until its outermost block ends: leave that before "
    "the update, or pass cache_enabled=False. Drop any cache of your own after each update."
)


def stale_value(trace: Trace, candidate: Candidate) -> Blame | None:
    (reference, suspect), (a, b), reader = trace.graphs, candidate.values, candidate.calls[1]
    if suspect.ops[reader].kind in kinds.LISTINGS or suspect.calls[reader].phase == Phase.INPUT:
        return None
    theirs, ours = _kept(trace, 0, a), _kept(trace, 1, b)
    history = trace.pair.history
    last = None if trace.pair.after_unseen_steps or not history.last else history.last.values
    if not ours:
        return None
    kept, made, weight = suspect.values[ours[0]], NONE, weight_behind(reference, a)
    if last and kept.prior != NONE:
        made = last[1].graph.producers[kept.prior]
    if theirs:  # both keep it, and only the reference has renewed it in the step before
        prior = reference.values[theirs[0]].prior
        if not last or NONE in (prior, kept.prior) or made != NONE:
            return None
        if (renewal := last[0].graph.producers[prior]) == NONE:
            return None
        weight = weight_behind(last[0].graph, prior)
        how = f"has renewed it in the step before{source_line(last[0].graph, renewal)}"
    elif weight and listed_name(reference, a):
        how = "reads it as it is now"
    elif weight or (kept.origin == Origin.CARRIED and reference.from_data[a]):
        maker = reference.producers[reference.original(a)]
        how = (
            "has a new one" if maker == NONE else f"computes it anew{source_line(reference, maker)}"
        )
    else:
        return None
    is_copy = bool(weight) and weight == listed_name(reference, a)
    what = f"copy of {weight}" if is_copy else f"tensor made from {weight}" if weight else "tensor"
    details, advice = [], ""
    if last and made != NONE:
        before = last[1].graph
        details.append(
            f"it was made in step {before.step.number} by {call_name(before, made)}"
            f"{source_line(before, made)}"
        )
    if is_copy and suspect.elements[b].dtype != reference.elements[reference.original(a)].dtype:
        advice = _OF_A_CAST
    users = (c for c in calls_behind(trace, 1, b) if not suspect.ops[c].is_copy)
    call = next(
        (c for c in users if ours[0] in map(suspect.original, suspect.calls[c].inputs)), reader
    )
    reason = f"reads an old {what}, where the reference {how}"
    return Blame(call, Cause.STALE, reason, tuple(details), advice)


def _kept(trace: Trace, side: int, value: int) -> list[int]:
    """The tensors from before this step that a value comes from, of which nothing else is known."""
    graph, known = trace.graphs[side], trace.values[side]
    read = [v for call in calls_behind(trace, side, value) for v in graph.calls[call].inputs]
    own = graph.original(value)
    found = []
    for each in dict.fromkeys([own, *read]):
        record, difference = graph.values[each], known.of(each)
        is_old = record.origin == Origin.CARRIED or (
            record.origin == Origin.EXTERNAL and each == own
        )
        agrees = each != own and known.compared[each] and difference and not difference.excesses
        if is_old and not (agrees or record.sources or each in graph.weight_values):
            found.append(each)
    return found
