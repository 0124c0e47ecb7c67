"""Stage 5: decides of each candidate whether it is a cause, a victim of another, or nothing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from trainprobe.analysis.compare.align.pairing import is_one_line
from trainprobe.analysis.compare.bound.trace import Site, Trace
from trainprobe.analysis.compare.detect.candidates import Candidate, Needs
from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.compare.heuristics import heuristic
from trainprobe.analysis.compare.measure.updates import other_counter
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.culprits import call_name, source_line
from trainprobe.numerics.distance import FLOOR
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Phase

_EARLY, _LATE = (Phase.PARAMETER, Phase.INPUT, Phase.FORWARD), (Phase.BACKWARD, Phase.OPTIMIZER)
_REWIRING = (Cause.REQUIRES_GRAD, Cause.ALIASING, Cause.WEIGHTS)


class Status(Enum):
    CONFIRMED = "a cause"
    VICTIM = "explained by another cause"
    DISMISSED = "no fault"
    UNDECIDED = "it cannot be judged, which rules out a pass"


@dataclass(frozen=True)
class Decision:
    candidate: Candidate
    phase: Phase
    status: Status
    reason: str
    victim_of: int = NONE  # the cause's place among the decisions, unless it is in an earlier step


Decisions = Sequence[Decision]
Change = tuple[int, Status, str, int]  # which decision, and its new status, reason and cause
Precedence = Callable[[Trace, Decisions], Iterable[Change]]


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
    return bool(candidate.behind) and not any(trace.excesses[i].effect for i in candidate.behind)


def _causes(decisions: Decisions, *phases: Phase) -> dict[int, Candidate]:
    """An exception is left out, since it is reported whatever came before it."""
    return {
        index: each.candidate
        for index, each in enumerate(decisions)
        if each.status == Status.CONFIRMED and each.candidate.cause != Cause.RAISED
        if not phases or each.phase in phases
    }


def _explains(cause: int, victims: Iterable[int], reason: str) -> Iterator[Change]:
    yield cause, Status.CONFIRMED, reason, NONE
    yield from ((each, Status.VICTIM, reason, cause) for each in victims if each != cause)


@heuristic
def undone_excess_comes_last(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """A rewrite's values differ harmlessly. A fault that passes through them seems to be theirs."""
    causes = _causes(decisions)
    undone = [i for i, c in causes.items() if c.excess > 0 and trace.excesses[c.excess].is_doubtful]
    others = [i for i, c in causes.items() if i not in undone and c.needs != Needs.NO_OTHER_CAUSE]
    for cause in others[:1]:
        yield from ((each, Status.VICTIM, "it was undone before", cause) for each in undone)


def _after_backward(trace: Trace, decisions: Decisions) -> list[int]:
    """The causes in the gradients as backward leaves them, and in all that follows."""
    calls, ops = trace.graphs[1].calls, trace.graphs[1].ops
    return [
        index
        for index, each in _causes(decisions).items()
        if ops[call := each.calls[1]].kind in kinds.LISTINGS
        or calls[call].module == calls[call].forward == NONE
        if decisions[index].phase in _LATE or _is_written_later(trace, each)
    ]


def _is_written_later(trace: Trace, candidate: Candidate) -> bool:
    """Of a weight that one run leaves as it began, and that is compared at its first listing."""
    theirs = candidate.calls[0]
    is_first = trace.graphs[1].calls[candidate.calls[1]].phase == Phase.PARAMETER
    return is_first and theirs != NONE and trace.graphs[0].calls[theirs].phase in _LATE


@heuristic
def input_explains_what_reads_it(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """Where the batches differ, so does all code that looks at them on the side."""
    suspect = trace.graphs[1]
    for cause in list(_causes(decisions, Phase.INPUT))[:1]:
        beside = (
            index
            for index, each in _causes(decisions, Phase.FORWARD, Phase.OPTIMIZER).items()
            if suspect.calls[each.calls[1]].module == NONE
            if each.values[1] != NONE and not suspect.from_model[each.values[1]]
        )
        yield from _explains(cause, beside, "the model's input differs")


@heuristic
def loss_explains_backward(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """No call reads the loss, so a change to it first has an effect in backward."""
    later = [i for i, each in _causes(decisions, Phase.BACKWARD).items() if each.site != Site.FACT]
    for index, each in enumerate(decisions if later and trace.loss_excesses else ()):
        if each.candidate.excess == trace.loss_excesses[0]:
            yield from _explains(index, later, "the loss differs")


@heuristic
def rewiring_explains_backward(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """With a frozen, tied or missing weight there is another graph to differentiate."""
    if (cause := _rewiring(decisions)) != NONE:
        yield from _explains(cause, _causes(decisions, *_LATE), "the autograd graph differs")


def _rewiring(decisions: Decisions) -> int:
    early = _causes(decisions, *_EARLY).items()
    return next((i for i, c in early if c.site == Site.FACT and c.cause in _REWIRING), NONE)


@heuristic
def cut_explains_backward(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """So there is with a cut gradient. In 16 bits, agreeing gradients do not show it harmless."""
    later, is_coarse = _causes(decisions, *_LATE), trace.pair.roundoff > FLOOR
    for index, each in enumerate(decisions):
        if each.candidate.needs == Needs.OTHER_GRADIENTS and _rewiring(decisions) == NONE:
            if later or (is_coarse and trace.graphs[1].has_backward):
                yield from _explains(index, later, "a gradient is cut off")


@heuristic
def forward_explains_untrained_weights(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """Other code in forward also leaves other weights unused."""
    for cause in list(_causes(decisions, *_EARLY))[:1]:
        for index, each in _causes(decisions, *_LATE).items():
            if each.site == Site.FACT and (
                each.cause == Cause.CODE or each.detector == "missing_weight"
            ):
                yield index, Status.VICTIM, "the forward pass differs", cause


@heuristic
def treatment_explains_the_update(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """What is done wrong to a gradient first shows where that is read, and in all that follows."""
    causes, after = _causes(decisions), _after_backward(trace, decisions)
    for index, each in enumerate(decisions):
        if each.candidate.explains_updates:
            earlier = [other for other in causes if other not in (*after, index)]
            if earlier and each.candidate.cause != Cause.ACCUMULATION:
                yield index, Status.VICTIM, "the gradients differ before it", earlier[0]
            elif after:
                yield from _explains(index, after, "the gradients differ behind it")
                return


@heuristic
def one_cause_for_an_update(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """An optimizer repeats its calls for every weight, and a wrong update shows in many of them.
    Its state explains it best, then a setting, and then its rule."""
    suspect, causes = trace.graphs[1], _causes(decisions, Phase.OPTIMIZER)
    of_updates = [
        i for i, each in causes.items() if each.cause == Cause.LOST_STATE or _is_rule(each)
    ]
    if not of_updates:
        return
    spans = [each.spans for each in trace.updates.pairs]
    start, end = min(ours.start for _, ours in spans) - 1, max(ours.stop for _, ours in spans)
    inside = [
        index
        for index, each in causes.items()
        if start <= each.calls[1] < end or suspect.ops[each.calls[1]].kind in kinds.LISTINGS
    ]
    has_other_count = any(other_counter(each.pair) for each in trace.updates.wrong)

    def rank(index: int) -> int:
        each = causes[index]
        if each.cause == Cause.LOST_STATE or suspect.ops[each.calls[1]].kind == kinds.OPTIMIZER:
            return 0 if each.cause == Cause.LOST_STATE else 3 if _is_rule(each) else 1
        if _is_rule(each):
            return 3
        is_precise = each.site == Site.RESULT or each.cause in (Cause.SETTING, Cause.PRECISION)
        return 2 if is_precise and not has_other_count and _on_one_line(trace, each.calls) else 4

    yield from _explains(min(inside or of_updates, key=rank), inside, "the update differs")


def _is_rule(candidate: Candidate) -> bool:
    return candidate.detector == "other_update_rule"


def _on_one_line(trace: Trace, calls: Pair) -> bool:
    """In optimizers of one class, whose calls do not pair by chance."""
    classes = [[g.ops[i].name for i in g.by_kind[kinds.OPTIMIZER]] for g in trace.graphs]
    return classes[0] == classes[1] and is_one_line(trace.graphs, calls)


@heuristic
def formula_explains_new_weights(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """A new weight that is far off only shows that the update differs."""
    causes = _causes(decisions)
    updated = [
        i for i, each in _causes(decisions, Phase.OPTIMIZER).items() if each.site == Site.ROUTE
    ]
    for index, each in causes.items():
        if each.detector == "other_update_formula" and len(causes) == len(updated) + 1:
            yield from _explains(index, updated, "the update differs")


@heuristic
def saturation_explains_its_module(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """A tensor that is mostly clipped may pass for a multiple of the other run's."""
    calls, causes = trace.graphs[1].calls, _causes(decisions)
    for cause in (i for i, each in causes.items() if each.cause == Cause.SATURATION):
        module = calls[causes[cause].calls[1]].module
        routes = (i for i, each in causes.items() if each.site == Site.ROUTE)
        victims = (i for i in routes if calls[causes[i].calls[1]].module == module)
        yield from _explains(cause, victims, "a quantiser's scale does not fit")


@heuristic
def any_cause_explains_a_last_resort(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """Totals, fills and far-off weights differ behind any fault."""
    causes = _causes(decisions)
    last = [index for index, each in causes.items() if each.needs == Needs.NO_OTHER_CAUSE]
    cause = (
        NONE if trace.pair.history.has_cause else min(causes, key=last.__contains__, default=NONE)
    )
    yield from ((i, Status.VICTIM, "another cause comes first", cause) for i in last if i != cause)


@heuristic
def steps_end_elsewhere(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """Without an optimizer to end it, one run's step may hold several of the other's. What adds
    up over them cannot be compared, and the extra model calls are reported as a gap."""
    graphs, is_port = trace.graphs, trace.pair.evidence.is_port
    has_one_optimizer = len({bool(graph.by_kind[kinds.OPTIMIZER]) for graph in graphs}) == 2
    may_differ = any(graph.updates_by_hand for graph in graphs) or (is_port and has_one_optimizer)
    for index, each in (
        _causes(decisions).items() if may_differ and any(trace.pairing.extra_model_calls) else ()
    ):
        call, phase = each.calls[1], decisions[index].phase
        # A running statistic, or another batch's loss.
        adds_up = graphs[1].is_final_state(call) or graphs[1].calls[call].module == NONE
        if phase in _LATE or (is_port and phase == Phase.FORWARD and adds_up):
            yield index, Status.DISMISSED, "the steps hold other numbers of model calls", NONE


@heuristic
def unrecorded_pass_before_it(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """A prediction is too low where a whole pass before it, and its rounding, was not recorded."""
    suspect, overlap = trace.graphs[1], trace.pair.evidence.overlap
    for index, each in _causes(decisions).items() if overlap.left_out else ():
        call, phase = each.calls[1], suspect.calls[each.calls[1]].phase
        if each.site != Site.ROUTE and each.cause != Cause.PRECISION:
            continue
        if trace.pair.history.is_in_doubt and phase == Phase.PARAMETER:
            yield index, Status.DISMISSED, "an update before it could not be judged", NONE
        elif (hidden := overlap.hidden_before(phase)) is not None:
            gap = (
                f"values differ at {call_name(suspect, call)}{source_line(suspect, call)}, "
                f"perhaps by rounding. Record the phase {hidden.label} too"
            )
            yield index, Status.UNDECIDED, gap, NONE


@heuristic
def earlier_step_explains_it(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """After a first cause, only a setting or an input is independent of it for certain."""
    for index, each in _causes(decisions).items() if trace.pair.history.has_cause else ():
        if each.cause != Cause.SETTING and decisions[index].phase != Phase.INPUT:
            yield index, Status.VICTIM, "an earlier step has a cause", NONE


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
    saturation_explains_its_module,
    any_cause_explains_a_last_resort,
    steps_end_elsewhere,
    unrecorded_pass_before_it,
    earlier_step_explains_it,
)
