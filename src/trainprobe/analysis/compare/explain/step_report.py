"""Puts a step's report together."""

import math
from collections.abc import Sequence

from trainprobe.analysis.compare.attribute.decisions import Decision, Status
from trainprobe.analysis.compare.bound.other_ranks import rounding_sent
from trainprobe.analysis.compare.bound.trace import Site, Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.detect.lost_updates import note_on_lost_updates
from trainprobe.analysis.compare.detect.weights import fused_weights
from trainprobe.analysis.compare.differences import EARLIER
from trainprobe.analysis.compare.explain.culprit import Explainer
from trainprobe.analysis.compare.explain.gaps import (
    Unpaired,
    find_gaps,
    notes_on_unpaired,
    unpaired_calls,
)
from trainprobe.analysis.compare.explain.pass_rule import PassCheck, check_results
from trainprobe.analysis.compare.explain.quantisation_notes import notes_on_quantisation
from trainprobe.analysis.compare.explain.report import Finding, Sent, StepReport
from trainprobe.analysis.compare.explain.routes import calls_behind
from trainprobe.analysis.compare.explain.wide_bounds import notes_on_wide_bounds
from trainprobe.analysis.compare.history import site_of
from trainprobe.analysis.graph import kinds
from trainprobe.numerics.distance import FLOOR
from trainprobe.schema.findings import Cause, Coverage, Culprit
from trainprobe.schema.records import COLLECTIVE, NONE, Phase

_MOST_EXPLAINED = 40  # causes in one step; one wrong setting repeats in every layer


def explain(trace: Trace, decisions: Sequence[Decision]) -> StepReport:
    unpaired, history = unpaired_calls(trace), trace.pair.history
    followers = [_followers(trace, each.candidate) for each in decisions]
    for index, each in enumerate(decisions):
        if each.status == Status.VICTIM and each.victim_of != NONE:
            followers[each.victim_of] += followers[index] + (each.candidate.excess != NONE)
    confirmed = [i for i, each in enumerate(decisions) if each.status == Status.CONFIRMED]
    findings = sorted(
        (
            _finding(trace, unpaired, decisions[i], followers[i])
            for i in confirmed[:_MOST_EXPLAINED]
        ),
        key=Finding.order,
    )
    unexplained = (_blamed(decisions[index]) for index in confirmed[_MOST_EXPLAINED:])
    causes: dict[int, Culprit | None] = dict.fromkeys([*unexplained, *_repeats(trace, decisions)])
    number = trace.graphs[1].step.number
    causes |= {f.culprit.call: f.culprit for f in reversed(findings) if f.culprit.step == number}
    has_cause = history.has_cause or not all(each.comes_last for each in findings)
    is_open = not (has_cause or trace.pair.evidence.overlap.lopsided)
    check = check_results(trace) if is_open else PassCheck(history.passed)
    fused = list(fused_weights(trace))
    notes = [
        f"{trace.graphs[1].qualified_name(each.totals.calls[1])} has no counterpart of its own: "
        "its values and gradients were compared by their totals only"
        for each in fused
        if each.totals.kind == kinds.PARAMETER
    ][:3]
    notes += [*trace.notes, *check.notes]
    if is_open:
        notes[:0] = notes_on_quantisation(trace)
        notes += notes_on_wide_bounds(trace)
    faulty = (d for d in decisions if d.status in (Status.CONFIRMED, Status.VICTIM))
    # Equal statistics are no proof of equal bits.
    is_rough = any(note.topic == "statistics" for g in trace.graphs for note in g.step.notes)
    has_operators = trace.graphs[1].counted_kind == kinds.OPERATOR and any(trace.values[1].compared)
    return StepReport(
        trace=trace,
        decisions=decisions,
        findings=findings,
        causes=causes,
        faulty=frozenset({EARLIER, *(each.candidate.excess for each in faulty)}),
        gaps=find_gaps(trace, decisions, unpaired, check.gaps),
        notes=notes,
        standing_note=note_on_lost_updates(trace) if is_open else "",
        coverage=_coverage(trace, unpaired),
        differs=trace.is_rounded
        or trace.last_difference != NONE
        or is_rough
        or any(each.error > FLOOR for each in fused),
        has_results=trace.has_compared_outputs or check.has_results or has_operators,
        passed=check.passed,
        limit_of_state=check.limit,
        sent=_sent(trace, unpaired, decisions),
        hints=list(notes_on_unpaired(trace, unpaired)) if is_open else (),
    )


def _blamed(decision: Decision) -> int:
    candidate = decision.candidate
    return candidate.calls[1] if candidate.blamed == NONE else candidate.blamed


def _repeats(trace: Trace, decisions: Sequence[Decision]) -> list[int]:
    """Causes of earlier steps that differ again by themselves. The verdict has them already."""
    suspect, sites = trace.graphs[1], trace.pair.history.cause_sites
    calls = (_blamed(d) for d in decisions if d.status == Status.VICTIM and d.victim_of == NONE)
    return [call for call in calls if call != NONE and site_of(suspect, call) in sites]


def _followers(trace: Trace, candidate: Candidate) -> int:
    return 0 if candidate.excess == NONE else trace.excesses[candidate.excess].followers


def _finding(trace: Trace, unpaired: Unpaired, decision: Decision, followers: int = 0) -> Finding:
    candidate, suspect = decision.candidate, trace.graphs[1]
    culprit = Explainer(trace, candidate, unpaired.loose[1]).culprit()
    value, digest, maker = candidate.values[1], b"", NONE
    if culprit.kind == Cause.RAISED:
        maker = culprit.call
    elif value != NONE:
        digest, maker = suspect.hashes[value], suspect.producers[trace.values[1].base(value)]
        if (
            maker == NONE
            or trace.pairing.partner[maker] == NONE
            or culprit.kind != Cause.UNRECORDED
        ):
            maker = NONE
    is_from_the_start = candidate.site == Site.FACT and decision.phase == Phase.PARAMETER
    has_route = candidate.site == Site.ROUTE and value != NONE and suspect.step.transfers
    route = calls_behind(trace, 1, value) if has_route else []
    return Finding(
        culprit,
        candidate.calls[1] if candidate.site == Site.ROUTE else culprit.call,
        0 if is_from_the_start else trace.agreeing_before(candidate.calls[1]),
        followers,
        digest,
        arrived=maker != NONE and bool(suspect.ops[maker].signature.traits & COLLECTIVE),
        behind_collective=any(suspect.ops[call].signature.traits & COLLECTIVE for call in route),
    )


def _coverage(trace: Trace, unpaired: Unpaired) -> Coverage:
    calls = len(trace.graphs[1].counted_calls)
    return Coverage(
        steps=1,
        calls=calls,
        compared=calls - unpaired.calls,
        covered=unpaired.covered,
        unjudged=trace.unjudged,
    )


def _sent(trace: Trace, unpaired: Unpaired, decisions: Sequence[Decision]) -> Sent:
    suspect, messages, error, unconfirmed = trace.graphs[1], dict[int, set[bytes]](), 0.0, None
    dismissed = {d.candidate.excess: d for d in decisions if d.status == Status.DISMISSED}
    for transfer in suspect.step.transfers:
        for value in transfer.sent:
            known = trace.values[1].of(value)
            if known is None or not (known.actual or known.excesses):
                continue
            if transfer.pattern in ("send", "broadcast"):
                to = transfer.peer if transfer.pattern == "send" else NONE
                messages.setdefault(to, set()).add(suspect.hashes[value])
            if not known.excesses:
                error = max(error, math.inf if known.other_choice else known.actual)
            elif unconfirmed is None and (decision := dismissed.get(known.excesses[0])):
                followers = _followers(trace, decision.candidate)
                unconfirmed = _finding(trace, unpaired, decision, followers)
    # The same calls have their collectives in pairs, so no result of one is predicted.
    rounding = {} if trace.pair.evidence.same_calls else rounding_sent(trace.values)
    return Sent(messages, error, unconfirmed, rounding)
