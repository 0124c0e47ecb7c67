"""Sweeps through one step of two runs, in the suspect's order of execution."""

import statistics
from dataclasses import dataclass, field

from trainprobe.analysis import structure
from trainprobe.analysis.boundary_pairs import BoundaryJudge
from trainprobe.analysis.differences import Difference, Site, Suspicion
from trainprobe.analysis.graph import Graph
from trainprobe.analysis.inquiry import Inquiry
from trainprobe.analysis.operator_pairs import OperatorJudge
from trainprobe.analysis.propagation import Propagation
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.fingerprint import has_nonfinite
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Kind, Phase

# With outputs this far apart, the later calls of a step are no longer the same computation.
_DROWNED = 0.5


@dataclass
class StepResult:
    causes: list[Suspicion] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    differs: bool = False
    output_error: float | None = None


def compare_step(inquiry: Inquiry) -> StepResult:
    boundaries = _sweep(inquiry)
    result = StepResult(output_error=boundaries.output_error)
    structure.check_weights(inquiry)
    result.notes += structure.check_unmatched_weights(inquiry)
    _weigh_evidence(inquiry, boundaries)
    result.causes = [each for each in inquiry.suspicions if each.confirmed]
    result.differs = inquiry.rounded or boundaries.last_difference != NONE
    result.gaps += _weights_after_unseen_steps(inquiry, result.causes)
    result.gaps += _gaps(inquiry, boundaries)
    if dismissed := sum(
        not each.confirmed and each.site != Site.FACT for each in inquiry.suspicions
    ):
        result.notes.append(
            f"in {dismissed:,} places values differ on the way, and agree again or are not used"
        )
    _remember(inquiry, result.causes)
    return result


def _sweep(inquiry: Inquiry) -> BoundaryJudge:
    reference, suspect = inquiry.graphs
    partner, theirs = inquiry.alignment.suspect.partner, inquiry.alignment.reference.partner
    operators, boundaries = OperatorJudge(inquiry), BoundaryJudge(inquiry)
    _note_skipped_updates(inquiry)
    done, swapped = 0, {ours: other for other, ours in inquiry.alignment.swapped}
    for index, role in enumerate(suspect.roles):
        other = partner[index]
        inquiry.expectations.scope = suspect.calls[index].scope
        if other != NONE:
            while done < other:
                if theirs[done] == NONE and reference.roles[done].kind == Kind.OPERATOR:
                    inquiry.reference.advance(done)
                done += 1
            if role.kind != Kind.OPERATOR:
                boundaries.judge((other, index))
                continue
            if operators.judge((other, index)):
                continue
            partner[index] = theirs[other] = NONE
            inquiry.reference.advance(other)
        if role.kind == Kind.OPERATOR:
            inquiry.suspect.advance(index)
            if index in swapped:
                reason = f"the reference runs {reference.roles[swapped[index]].signature.name}"
                inquiry.evidence((swapped[index], index), Cause.CODE, reason=reason)
            known = (inquiry.suspect.known[value] for value in suspect.calls[index].inputs)
            if not role.is_copy and any(each and each.tipped for each in known):
                inquiry.shake(index)
    return boundaries


def _note_skipped_updates(inquiry: Inquiry) -> None:
    def skipped(graph: Graph) -> bool:
        gradients = (graph.calls[c].inputs[0] for c in structure.weights_of(graph, Kind.GRADIENT))
        found = (graph.values[value].fingerprint for value in gradients)
        return bool(graph.step.end and graph.step.end.scaled) and any(
            f and has_nonfinite(f) for f in found
        )

    if inquiry.overflow_is_expected and skipped(inquiry.graphs[0]) != skipped(inquiry.graphs[1]):
        inquiry.history.updates_differ = True


def _weigh_evidence(inquiry: Inquiry, boundaries: BoundaryJudge) -> None:
    suspect = inquiry.graphs[1]
    for each in inquiry.unproven:
        call = suspect.calls[each.calls[1]]
        had_effect = boundaries.last_difference >= each.calls[1]
        if call.phase == Phase.FORWARD and suspect.roles[each.calls[1]].kind != Kind.ENTER:
            had_effect &= call.scope == NONE or call.scope in boundaries.differing_scopes
        # Behind a suspicion that came to nothing, it is what made up for that one.
        stands_alone = not each.behind or any(lead.confirmed for lead in each.behind)
        each.confirmed = had_effect and stands_alone
    frozen = any(
        each.cause == Cause.REQUIRES_GRAD and each.phase is None for each in inquiry.suspicions
    )
    cut = None if frozen else structure.find_cut_gradient(inquiry)
    later = [
        each
        for each in inquiry.suspicions
        if each.confirmed and (each.phase or suspect.calls[each.calls[1]].phase) > Phase.FORWARD
    ]
    has_backward = any(call.phase == Phase.BACKWARD for call in suspect.calls)
    # In a narrow type, agreeing gradients do not show that the cut is harmless.
    if cut and (later or (has_backward and inquiry.roundoff > FLOOR)):
        cut.confirmed = True
        inquiry.suspicions.append(cut)
    rewired = (Cause.REQUIRES_GRAD, Cause.ALIASING, Cause.WEIGHTS)
    for first in inquiry.suspicions:
        if (
            first.confirmed
            and first.site == Site.FACT
            and first.cause in rewired
            and first not in later
        ):
            for each in later:  # all follow from the other graph
                each.confirmed = False
                first.followers += each.followers
            break


def _weights_after_unseen_steps(inquiry: Inquiry, causes: list[Suspicion]) -> list[str]:
    """Weights that drifted in steps that were not recorded can only be judged by each other."""
    history, suspect = inquiry.history, inquiry.graphs[1]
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
    rms, error, calls = max(found)
    if error > rounding and rms > 8 * SAFETY * usual and not history.causes:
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


def _gaps(inquiry: Inquiry, boundaries: BoundaryJudge) -> list[str]:
    alignment, number = inquiry.alignment, inquiry.graphs[1].step.number
    gaps, loose_ends = [], []
    for name, side, known in (
        ("reference", alignment.reference, inquiry.reference),
        ("suspect", alignment.suspect, inquiry.suspect),
    ):
        graph, other = side.graph, inquiry.graphs[name == "reference"]
        unmatched = [i for i, call in enumerate(side.partner) if call == NONE]
        loose_ends.append(_count_covered(inquiry, known, unmatched))
        if extra := side.unmatched_model_calls():
            gaps.append(f"in step {number}, {extra} calls of a model exist only in the {name}")
        phases = [{call.phase for call in each.calls if not call.flags} for each in (graph, other)]
        updates = [any(r.kind == Kind.OPTIMIZER for r in each.roles) for each in (graph, other)]
        if Phase.BACKWARD in phases[0] - phases[1]:
            gaps.append(f"in step {number}, only the {name} has a backward pass")
        elif updates[0] and not updates[1]:
            gaps.append(f"in step {number}, only the {name} has an optimizer step")
        if saved := [graph.roles[i].name for i in unmatched if graph.roles[i].kind == Kind.SAVED]:
            gaps.append(f"in step {number}, {saved[0]!r} was saved only in the {name}")
    if all(loose_ends) and not any(
        call.phase == Phase.BACKWARD for call in inquiry.graphs[1].calls
    ):
        gaps.append(
            f"in step {number}, the runs end in different code whose results have no counterpart. "
            "Keep them with run.save()"
        )
    gaps += inquiry.saved.problems
    if boundaries.unreadable:
        gaps.append(
            f"in step {number}, {boundaries.unreadable} outputs or gradients have no values"
        )
    elif not (boundaries.compared or any(inquiry.suspect.compared)):
        gaps.append(f"step {number} has no values that both runs recorded")
    if (boundaries.output_error or 0.0) > _DROWNED:
        gaps.append(
            f"by step {number} rounding alone has taken the outputs {boundaries.output_error:.1e} "
            "apart, too far to judge what follows. Record fewer steps from equal weights, or "
            "record with check=True, which needs no reference"
        )
    return gaps


def _count_covered(inquiry: Inquiry, known: Propagation, unmatched: list[int]) -> int:
    """Returns how many unmatched calls on a model's results lead to no compared value."""
    graph = known.graph
    computing = [
        i for i in unmatched if graph.roles[i].kind == Kind.OPERATOR and not graph.roles[i].is_copy
    ]
    if not computing:
        return 0
    reached = graph.ancestor_marks(bytearray(known.compared))
    loose = [i for i in computing if not any(reached[value] for value in graph.calls[i].outputs)]
    if known is inquiry.suspect:
        inquiry.coverage.covered += len(computing) - len(loose)
        inquiry.loose_calls = set(loose)
    outside = (graph.calls[i] for i in loose if graph.calls[i].module == NONE)
    return sum(any(graph.from_model[value] for value in call.outputs) for call in outside)


def _remember(inquiry: Inquiry, causes: list[Suspicion]) -> None:
    history = inquiry.history
    history.causes = history.causes or tuple(causes[:1])

    def carried(known: Difference | None) -> Difference | None:
        if known is None or not (known.leads or known.length):
            return known
        # A suspicion that came to nothing is raised again if the value matters after all.
        leads = history.causes if any(lead.confirmed for lead in known.leads) else ()
        actual = known.actual if leads else known.explained
        return Difference(
            actual, known.explained, known.route, leads, known.tipped, norm=known.norm
        )

    sides = inquiry.reference, inquiry.suspect
    history.values = tuple([carried(each) for each in side.known] for side in sides)  # type: ignore[assignment]
    history.fingerprints = tuple([v.fingerprint for v in side.graph.values] for side in sides)  # type: ignore[assignment]
    history.last_step, history.unseen_steps = inquiry.graphs[1].step.number, False
