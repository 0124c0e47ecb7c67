"""Sweeps through one step of two runs, in the suspect's order of execution."""

from dataclasses import dataclass, field

from trainprobe.analysis.compare import structure
from trainprobe.analysis.compare.boundary_pairs import BoundaryJudge
from trainprobe.analysis.compare.differences import Difference, Site, Suspicion
from trainprobe.analysis.compare.fills import blame_fills
from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.analysis.compare.operator_pairs import OperatorJudge
from trainprobe.analysis.compare.persistent_pairs import PersistentPairs
from trainprobe.analysis.compare.step_gaps import doubt_after_hidden_passes, find_gaps
from trainprobe.analysis.compare.step_results import evaluation_results
from trainprobe.analysis.compare.updates import check_new_weights
from trainprobe.analysis.compare.weighing import weigh, weights_after_unseen_steps
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE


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
    inquiry.results += evaluation_results(inquiry.graphs, inquiry.alignment.suspect.partner)
    persistent = PersistentPairs(inquiry)
    persistent.compare()
    boundaries.last_difference = max(boundaries.last_difference, persistent.last_difference)
    structure.check_weights(inquiry)
    result.notes += structure.check_unmatched_weights(inquiry)
    structure.check_updates(inquiry)
    weigh(inquiry, boundaries)
    check_new_weights(inquiry)
    blame_fills(inquiry)
    result.gaps += doubt_after_hidden_passes(inquiry)
    result.causes = [each for each in inquiry.suspicions if each.confirmed]
    result.differs = inquiry.rounded or boundaries.last_difference != NONE
    result.gaps += weights_after_unseen_steps(inquiry, result.causes)
    gaps, notes = find_gaps(inquiry, boundaries, persistent.gaps, bool(result.causes))
    result.gaps += gaps
    result.notes += inquiry.notes
    if not (result.causes or inquiry.history.causes):
        result.notes += notes
        if any(each.site != Site.FACT for each in inquiry.suspicions):
            result.notes.append("some values differ on the way, and agree again or are not used")
    _remember(inquiry, result.causes)
    inquiry.history.output_error = max(inquiry.history.output_error, result.output_error or 0.0)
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
                # Also calls whose counterparts come later: until then, predictions must do.
                unjudged = theirs[done] == NONE or theirs[done] > index
                if unjudged and reference.roles[done].kind == kinds.OPERATOR:
                    inquiry.reference.advance(done)
                done += 1
            if role.kind == kinds.STATE:
                continue  # compared with all else that outlives the step
            if role.kind != kinds.OPERATOR:
                boundaries.judge((other, index))
                continue
            if operators.judge((other, index)):
                continue
            partner[index] = theirs[other] = NONE
            inquiry.reference.advance(other)
        if role.kind == kinds.OPERATOR:
            inquiry.suspect.advance(index)
            # Frameworks spell one activation differently, as ReLU6 is hardtanh: values must tell.
            if index in swapped and not inquiry.is_port:
                reason = f"the reference runs {reference.roles[swapped[index]].signature.name}"
                inquiry.evidence((swapped[index], index), Cause.CODE, reason=reason)
            if not role.is_copy:
                known = (inquiry.suspect.known[value] for value in suspect.calls[index].inputs)
                if any(each and each.tipped for each in known):
                    inquiry.shake(index)
    for other in range(done, len(theirs)):
        if theirs[other] == NONE and reference.roles[other].kind == kinds.OPERATOR:
            inquiry.reference.advance(other)
    return boundaries


def _note_skipped_updates(inquiry: Inquiry) -> None:
    def skipped(graph: Graph) -> bool:
        gradients = (graph.calls[c].inputs[0] for c in structure.weights_of(graph, kinds.GRADIENT))
        is_scaled = bool(graph.step.end and graph.step.end.scaled)
        return is_scaled and any(map(graph.has_nonfinite, gradients))

    if inquiry.overflow_is_expected and skipped(inquiry.graphs[0]) != skipped(inquiry.graphs[1]):
        inquiry.history.updates_differ = True


def _remember(inquiry: Inquiry, causes: list[Suspicion]) -> None:
    history = inquiry.history
    history.tipped |= inquiry.tipped
    history.choices_differed |= inquiry.choices_differ
    history.updated = tuple(graph.updated_weights for graph in inquiry.graphs)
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
