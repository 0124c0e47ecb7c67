"""After a step's sweep: which exact evidence had an effect, and which cause explains others."""

import statistics
from collections import defaultdict
from itertools import accumulate

from trainprobe.analysis.compare import structure
from trainprobe.analysis.compare.boundary_pairs import BoundaryJudge
from trainprobe.analysis.compare.differences import Site, Suspicion
from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.numerics.distance import FLOOR, relative_distance
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Kind, Phase

# Under Adam, rounding turns the updates of a few percent of the elements round.
_OF_THE_UPDATE = 0.3
_REWIRING = (Cause.REQUIRES_GRAD, Cause.ALIASING, Cause.WEIGHTS)


def weigh(inquiry: Inquiry, boundaries: BoundaryJudge) -> None:
    _confirm_evidence(inquiry, boundaries)
    _confirm_failed_checks(inquiry)
    _prefer_the_input(inquiry)
    _prefer_the_loss(inquiry)
    _prefer_the_graph(inquiry)
    one_optimizer = len({bool(graph.by_kind[Kind.OPTIMIZER]) for graph in inquiry.graphs}) == 2
    if any(graph.updates_by_hand for graph in inquiry.graphs) or (
        inquiry.is_port and one_optimizer
    ):
        sides = inquiry.alignment.reference, inquiry.alignment.suspect
        if any(side.unmatched_model_calls() for side in sides):  # their steps are not the same
            for each in _confirmed_in(inquiry, Phase.BACKWARD, Phase.OPTIMIZER):
                each.confirmed = False
            for each in _confirmed_in(inquiry, Phase.FORWARD) if inquiry.is_port else ():
                suspect, call = inquiry.graphs[1], each.calls[1]
                if suspect.is_final_state(call) or suspect.calls[call].module == NONE:
                    each.confirmed = False  # a running statistic, or another batch's loss


def _confirmed_in(inquiry: Inquiry, *phases: Phase) -> list[Suspicion]:
    calls = inquiry.graphs[1].calls
    return [
        each
        for each in inquiry.suspicions
        if each.confirmed
        and (calls[each.calls[1]].phase if each.phase is None else each.phase) in phases
    ]


def absorb(cause: Suspicion, victims: list[Suspicion]) -> None:
    cause.confirmed = True
    for each in victims:
        if each is not cause:
            each.confirmed = False
            cause.followers += each.followers


def _confirm_evidence(inquiry: Inquiry, boundaries: BoundaryJudge) -> None:
    suspect = inquiry.graphs[1]
    for each in inquiry.unproven:
        call = suspect.calls[each.calls[1]]
        had_effect = boundaries.last_difference >= each.calls[1]
        if call.phase == Phase.FORWARD and suspect.roles[each.calls[1]].kind != Kind.ENTER:
            had_effect &= call.scope == NONE or call.scope in boundaries.differing_scopes
        # Behind a suspicion that came to nothing, it is what made up for that one.
        stands_alone = not each.behind or any(lead.confirmed for lead in each.behind)
        each.confirmed = had_effect and stands_alone


def _confirm_failed_checks(inquiry: Inquiry) -> None:
    """A check sees an operator's own error, however much it inherited."""
    reference, suspect = inquiry.graphs
    if all(check.result != "failed" for check in suspect.step.checks.values()):
        return
    paired_before = [0, *accumulate(p != NONE for p in inquiry.alignment.suspect.partner)]
    at_call = defaultdict(list)
    for each in inquiry.suspicions:
        at_call[each.calls[1]].append(each)
    for index, check in suspect.step.checks.items():
        other = inquiry.alignment.suspect.partner[index]
        theirs = reference.step.checks.get(other)
        if check.result != "failed" or (
            theirs and theirs.result == "failed" and check.error < 2 * theirs.error
        ):
            continue
        results = [suspect.hashes[value] for value in suspect.calls[index].outputs]
        if all(digest in inquiry.suspect.foreign_hashes for digest in results):
            continue  # the reference has the same fault, so the runs do not part here
        lead = Suspicion(Site.FACT, (other, index), cause=Cause.OPERATOR, measured=check.error)
        lead.reason, lead.bound = f"against float64 on its own inputs, {check.reason}", check.bound
        lead.agreeing_before = paired_before[index]
        absorb(lead, at_call[index])
        inquiry.suspicions.append(lead)


def _prefer_the_input(inquiry: Inquiry) -> None:
    """Where the batches differ, so does all code that looks at them on the side."""
    suspect = inquiry.graphs[1]
    for cause in _confirmed_in(inquiry, Phase.INPUT)[:1]:
        beside = [
            each
            for each in _confirmed_in(inquiry, Phase.FORWARD, Phase.OPTIMIZER)
            if suspect.calls[each.calls[1]].module == NONE
            and each.values[1] != NONE
            and not suspect.from_model[each.values[1]]
        ]
        absorb(cause, beside)


def _prefer_the_loss(inquiry: Inquiry) -> None:
    """No call reads the loss, so a change to it would first be confirmed in backward."""
    later = [each for each in _confirmed_in(inquiry, Phase.BACKWARD) if each.site != Site.FACT]
    if later and inquiry.loss_leads:
        absorb(inquiry.loss_leads[0], later)


def _prefer_the_graph(inquiry: Inquiry) -> None:
    """With another graph to differentiate, all of backward differs."""
    later = _confirmed_in(inquiry, Phase.BACKWARD, Phase.OPTIMIZER)
    early = _confirmed_in(inquiry, Phase.PARAMETER, Phase.INPUT, Phase.FORWARD)
    if rewired := [each for each in early if each.site == Site.FACT and each.cause in _REWIRING]:
        absorb(rewired[0], later)
        return
    cut = structure.find_cut_gradient(inquiry)
    has_backward = any(call.phase == Phase.BACKWARD for call in inquiry.graphs[1].calls)
    # In a narrow type, agreeing gradients do not show that the cut is harmless.
    if cut and (later or (has_backward and inquiry.roundoff > FLOOR)):
        inquiry.suspicions.append(cut)
        absorb(cut, later)
    elif early:
        absorb(
            early[0],
            [each for each in later if each.site == Site.FACT and each.cause == Cause.CODE],
        )


def _moved_by_noise(inquiry: Inquiry) -> set[str]:
    """Adam makes whole steps of a gradient that is zero but for rounding, as a key's bias has."""
    suspect, cancellation = inquiry.graphs[1], inquiry.expectations.cancellation
    return {
        structure.qualified_name(suspect, call)
        for call in suspect.by_kind[Kind.GRADIENT]
        if cancellation(inquiry.suspect, suspect.calls[call].inputs[0], call) > 100
    }


def _judge_updates_by_their_ends(inquiry: Inquiry, causes: list[Suspicion]) -> None:
    """A dump has no optimizer. Most weights must be closer together than they have moved."""
    (reference, suspect), history, shares = inquiry.graphs, inquiry.history, []
    for call in structure.weights_of(suspect):
        other, value = inquiry.alignment.suspect.partner[call], suspect.calls[call].inputs[0]
        known = inquiry.suspect.known[value]
        if (
            other != NONE
            and known is not None
            and reference.hashes[reference.calls[other].inputs[0]]
        ):
            now = reference.fingerprint(reference.calls[other].inputs[0])
            first = history.first_weights.setdefault(
                structure.qualified_name(reference, other), now
            )
            if first.hash != now.hash and not history.unseen_steps:
                allowed = (
                    _OF_THE_UPDATE * relative_distance(first, now)
                    + SAFETY * inquiry.roundoff
                    + FLOOR
                )
                shares.append((known.actual / allowed, known.actual, (other, call)))
    if len(shares) >= 4 and not (history.causes or causes or history.updates_differ):
        share, error, calls = sorted(shares)[len(shares) // 2]
        if share > 1:
            reason = (
                "most weights differ by much of what they have moved, although the gradients "
                "agreed: the optimizer, which a dump does not show, differs"
            )
            lead = Suspicion(Site.FACT, calls, cause=Cause.SETTING, reason=reason, measured=error)
            lead.confirmed = True
            causes.append(lead)


def weights_after_unseen_steps(inquiry: Inquiry, causes: list[Suspicion]) -> list[str]:
    """Weights that drifted in steps that were not recorded can only be judged by each other."""
    history, suspect = inquiry.history, inquiry.graphs[1]
    if inquiry.has_dump:
        _judge_updates_by_their_ends(inquiry, causes)
    if not history.unseen_steps:
        return []
    found = []
    for call in structure.weights_of(suspect):
        other, value = inquiry.alignment.suspect.partner[call], suspect.calls[call].inputs[0]
        known = inquiry.suspect.known[value]
        if other != NONE and known is not None:
            rms = known.actual * known.norm / max(suspect.elements[value].size, 1) ** 0.5
            found.append((rms, known.actual, (other, call)))
    if not found:
        return []
    rounding = SAFETY * inquiry.roundoff * (1 + suspect.step.number) ** 0.5 + FLOOR
    typical = statistics.median(error for _, error, _ in found)
    usual = sorted(rms for rms, _, _ in found)[(len(found) - 1) * 3 // 4]
    noisy = _moved_by_noise(inquiry)
    steady = [each for each in found if structure.qualified_name(suspect, each[2][1]) not in noisy]
    rms, error, calls = max(steady or found)
    if error > rounding and rms > 8 * SAFETY * usual and not (history.causes or inquiry.has_dump):
        values = tuple(g.calls[c].inputs[0] for g, c in zip(inquiry.graphs, calls, strict=True))
        lead = Suspicion(Site.ROUTE, calls, values, measured=error, bound=rounding)  # type: ignore[arg-type]
        lead.confirmed = True
        causes.append(lead)
    if typical <= 8 * rounding:
        return []
    return [
        f"the weights are {typical:.1e} apart when step {suspect.step.number} begins, so the runs "
        "parted in steps that were not compared. Record those steps"
    ]
