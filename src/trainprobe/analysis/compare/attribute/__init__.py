"""Stage 5: decides of each candidate whether it is a cause, a victim of another, or nothing."""

from collections.abc import Sequence

from trainprobe.analysis.compare.attribute.decisions import Decision, Precedence, Status
from trainprobe.analysis.compare.attribute.passes import (
    any_cause_explains_a_last_resort,
    cut_explains_backward,
    earlier_step_explains_it,
    forward_explains_untrained_weights,
    input_explains_what_reads_it,
    loss_explains_backward,
    rewiring_explains_backward,
    saturation_explains_its_module,
    steps_end_elsewhere,
    undone_excess_comes_last,
    unrecorded_pass_before_it,
)
from trainprobe.analysis.compare.attribute.updates import (
    cast_explains_the_weights,
    formula_explains_new_weights,
    one_cause_for_an_update,
    treatment_explains_the_update,
)
from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate, Needs
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.schema.records import NONE, Phase


def attribute(trace: Trace, candidates: Sequence[Candidate]) -> tuple[Decision, ...]:
    """Each candidate is first judged alone. Then each entry of PRECEDENCE relates them."""
    decisions = [_alone(trace, each) for each in candidates]
    for rule in PRECEDENCE if decisions else ():
        for index, *change in list(rule(trace, decisions) or ()):
            decisions[index] = Decision(candidates[index], decisions[index].phase, *change)  # type: ignore[arg-type]
    return tuple(decisions)


def _alone(trace: Trace, candidate: Candidate) -> Decision:
    call, needs = trace.graphs[1].calls[candidate.calls[1]], candidate.needs
    is_cause, reason = True, needs.value
    if needs == Needs.AN_EFFECT:
        effect = trace.excesses[candidate.excess].effect
        is_cause, reason = bool(effect), effect.value if effect else "it is undone, or never used"
    elif needs == Needs.A_LATER_DIFFERENCE:
        if trace.last_difference < candidate.calls[1] or _module_returns_the_same(trace, candidate):
            is_cause, reason = False, "no result differs after it"
        elif _makes_up_for_another(trace, candidate):
            is_cause, reason = False, "it undoes a difference before it"
    elif needs in (Needs.OTHER_GRADIENTS, Needs.OTHER_UPDATES):
        is_cause, reason = False, "the gradients agree"
    phase = call.phase if candidate.phase is None else candidate.phase
    return Decision(candidate, phase, Status.CONFIRMED if is_cause else Status.DISMISSED, reason)


@heuristic
def _module_returns_the_same(trace: Trace, candidate: Candidate) -> bool:
    """Other code in forward has changed nothing if its module's outputs are equal."""
    suspect, index = trace.graphs[1], candidate.calls[1]
    call = suspect.calls[index]
    is_inside = call.phase == Phase.FORWARD and suspect.ops[index].kind != kinds.ENTER
    return is_inside and call.scope != NONE and call.scope not in trace.differing_scopes


@heuristic
def _makes_up_for_another(trace: Trace, candidate: Candidate) -> bool:
    """Behind an excess that came to nothing, another argument is what made up for it."""
    behind = [each for i in candidate.behind if not (each := trace.excesses[i]).is_tie_order]
    return bool(behind) and not any(each.effect for each in behind)


PRECEDENCE: tuple[Precedence, ...] = (
    undone_excess_comes_last,
    input_explains_what_reads_it,
    loss_explains_backward,
    rewiring_explains_backward,
    cut_explains_backward,
    forward_explains_untrained_weights,
    one_cause_for_an_update,
    treatment_explains_the_update,
    formula_explains_new_weights,
    cast_explains_the_weights,
    saturation_explains_its_module,
    any_cause_explains_a_last_resort,
    steps_end_elsewhere,
    unrecorded_pass_before_it,
    earlier_step_explains_it,
)
