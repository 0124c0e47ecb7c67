"""Which cause explains the others in forward and backward, and across steps."""

from collections.abc import Iterator

from trainprobe.analysis.compare.attribute.decisions import (
    EARLY,
    LATE,
    Change,
    Decisions,
    Status,
    causes_among,
    explains,
)
from trainprobe.analysis.compare.attribute.updates import is_written_later
from trainprobe.analysis.compare.bound.trace import Site, Trace
from trainprobe.analysis.compare.detect.candidates import Needs
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.culprits import call_name, source_line
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.numerics.distance import FLOOR
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NO_FORWARD, NONE, Phase

_REWIRING = (Cause.REQUIRES_GRAD, Cause.ALIASING, Cause.WEIGHTS)


@heuristic
def undone_excess_comes_last(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """A rewrite's values differ harmlessly. A fault that passes through them seems to be theirs."""
    causes = causes_among(decisions)
    undone = [i for i, c in causes.items() if c.excess > 0 and trace.excesses[c.excess].is_doubtful]
    others = [i for i, c in causes.items() if i not in undone and c.needs != Needs.NO_OTHER_CAUSE]
    for cause in others[:1] if trace.pair.evidence.sees_operators else ():
        is_update = decisions[cause].phase == Phase.OPTIMIZER
        for each in undone:
            if not (is_update and trace.excesses[causes[each].excess].before_update):
                yield each, Status.VICTIM, "it was undone before", cause


@heuristic
def input_explains_what_reads_it(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """Where the batches differ, so does all code that looks at them on the side."""
    suspect = trace.graphs[1]
    for cause in list(causes_among(decisions, Phase.INPUT))[:1]:
        beside = (
            index
            for index, each in causes_among(decisions, Phase.FORWARD, Phase.OPTIMIZER).items()
            if suspect.calls[each.calls[1]].module == NONE
            if each.values[1] != NONE and not suspect.from_model[each.values[1]]
        )
        yield from explains(cause, beside, "the model's input differs")


@heuristic
def loss_explains_backward(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """No call reads the loss, so a change to it first has an effect in backward."""
    later = [
        i for i, each in causes_among(decisions, Phase.BACKWARD).items() if each.site != Site.FACT
    ]
    for index, each in enumerate(decisions if later and trace.loss_excesses else ()):
        if each.candidate.excess == trace.loss_excesses[0]:
            yield from explains(index, later, "the loss differs")


@heuristic
def rewiring_explains_backward(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """With a frozen, tied or missing weight there is another graph to differentiate."""
    if (cause := _rewiring(decisions)) != NONE:
        late = causes_among(decisions, *LATE)
        left = (i for i, each in causes_among(decisions).items() if is_written_later(trace, each))
        yield from explains(cause, (*late, *left), "the autograd graph differs")


def _rewiring(decisions: Decisions) -> int:
    early = causes_among(decisions, *EARLY).items()
    return next((i for i, c in early if c.site == Site.FACT and c.cause in _REWIRING), NONE)


@heuristic
def cut_explains_backward(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """So there is with a cut gradient. In 16 bits, agreeing gradients do not show it harmless."""
    later, is_coarse = causes_among(decisions, *LATE), trace.pair.roundoff > FLOOR
    for index, each in enumerate(decisions):
        if each.candidate.needs == Needs.OTHER_GRADIENTS and _rewiring(decisions) == NONE:
            if later or (is_coarse and trace.graphs[1].has_backward):
                yield from explains(index, later, "a gradient is cut off")


@heuristic
def forward_explains_untrained_weights(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """Other code in forward also leaves other weights unused."""
    for cause in list(causes_among(decisions, *EARLY))[:1]:
        for index, each in causes_among(decisions, *LATE).items():
            if each.site == Site.FACT and (
                each.cause == Cause.CODE or each.detector == "missing_weight"
            ):
                yield index, Status.VICTIM, "the forward pass differs", cause


@heuristic
def saturation_explains_its_module(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """A tensor that is mostly clipped may pass for a multiple of the other run's."""
    calls, causes = trace.graphs[1].calls, causes_among(decisions)
    for cause in (i for i, each in causes.items() if each.cause == Cause.SATURATION):
        module = calls[causes[cause].calls[1]].module
        routes = (i for i, each in causes.items() if each.site == Site.ROUTE)
        victims = (i for i in routes if calls[causes[i].calls[1]].module == module)
        yield from explains(cause, victims, "a quantiser's scale does not fit")


@heuristic
def any_cause_explains_a_last_resort(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """Totals, fills and far-off weights differ behind any fault."""
    causes = causes_among(decisions)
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
        causes_among(decisions).items()
        if may_differ and any(trace.pairing.extra_model_calls)
        else ()
    ):
        call, phase = each.calls[1], decisions[index].phase
        # A running statistic, or another batch's loss.
        adds_up = graphs[1].is_final_state(call) or graphs[1].calls[call].module == NONE
        if phase in LATE or (is_port and phase == Phase.FORWARD and adds_up):
            yield index, Status.DISMISSED, "the steps hold other numbers of model calls", NONE


@heuristic
def unrecorded_pass_before_it(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """A prediction is too low where a whole pass before it, and its rounding, was not recorded."""
    suspect, overlap = trace.graphs[1], trace.pair.evidence.overlap
    if any(note.text == NO_FORWARD for graph in trace.graphs for note in graph.step.notes):
        # A backward call also reads what forward saved, which its entry does not show.
        for index, each in causes_among(decisions, Phase.BACKWARD).items():
            if each.site != Site.FACT:
                gap = (
                    f"values differ at {call_name(suspect, each.calls[1])}, but its forward inputs "
                    "are missing. Compare forward's dump first, or dump both into one folder"
                )
                yield index, Status.UNDECIDED, gap, NONE
    for index, each in causes_among(decisions).items() if overlap.left_out else ():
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
    for index, each in causes_among(decisions).items() if trace.pair.history.has_cause else ():
        if each.cause != Cause.SETTING and decisions[index].phase != Phase.INPUT:
            yield index, Status.VICTIM, "an earlier step has a cause", NONE
