"""Which cause explains the others between backward and the new weights."""

from collections.abc import Iterator

from trainprobe.analysis.compare.align.pairing import is_one_line
from trainprobe.analysis.compare.attribute.decisions import (
    LATE,
    Change,
    Decisions,
    Status,
    causes_among,
    explains,
)
from trainprobe.analysis.compare.bound.trace import Site, Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.compare.measure.updates import other_counter
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Phase

_OF_UPDATES = {  # by rank
    "lost_state": 0,
    "narrowed_between_updates": 0,
    "other_optimizer_setting": 1,
    "weight_in_another_group": 2,
    "other_update_rule": 4,
}


def _after_backward(trace: Trace, decisions: Decisions) -> list[int]:
    """The causes in the gradients as backward leaves them, and in all that follows."""
    calls, ops = trace.graphs[1].calls, trace.graphs[1].ops
    return [
        index
        for index, each in causes_among(decisions).items()
        if ops[call := each.calls[1]].kind in kinds.LISTINGS
        or calls[call].module == calls[call].forward == NONE
        if decisions[index].phase in LATE or is_written_later(trace, each)
    ]


def is_written_later(trace: Trace, candidate: Candidate) -> bool:
    """Of a weight that one run leaves as it began, and that is compared at its first listing."""
    theirs = candidate.calls[0]
    is_first = trace.graphs[1].calls[candidate.calls[1]].phase == Phase.PARAMETER
    return is_first and theirs != NONE and trace.graphs[0].calls[theirs].phase in LATE


@heuristic
def treatment_explains_the_update(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """What is done wrong to a gradient first shows where that is read, and in all that follows."""
    causes, after = causes_among(decisions), _after_backward(trace, decisions)
    for index, each in enumerate(decisions):
        if each.candidate.explains_updates:
            earlier = [other for other in causes if other not in (*after, index)]
            if earlier and each.candidate.cause != Cause.ACCUMULATION:
                yield index, Status.VICTIM, "the gradients differ before it", earlier[0]
            elif after:
                others = (i for i in after if causes[i].detector != each.candidate.detector)
                yield from explains(index, others, "the gradients differ behind it")
                return


@heuristic
def one_cause_for_an_update(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """An optimizer repeats its calls for every weight, and a wrong update shows in many of them.
    Its state explains it best, then a setting, and then its rule."""
    suspect, causes = trace.graphs[1], causes_among(decisions, Phase.OPTIMIZER)
    of_updates = [index for index, each in causes.items() if each.detector in _OF_UPDATES]
    if not (of_updates and trace.updates.pairs):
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
        if each.detector in _OF_UPDATES:
            return _OF_UPDATES[each.detector]
        is_precise = each.site == Site.RESULT or each.cause in (Cause.SETTING, Cause.PRECISION)
        return 3 if is_precise and not has_other_count and _on_one_line(trace, each.calls) else 5

    yield from explains(min(inside or of_updates, key=rank), inside, "the update differs")


def _on_one_line(trace: Trace, calls: Pair) -> bool:
    """In optimizers of one class, whose calls do not pair by chance."""
    classes = [[g.ops[i].name for i in g.by_kind[kinds.OPTIMIZER]] for g in trace.graphs]
    return classes[0] == classes[1] and is_one_line(trace.graphs, calls)


@heuristic
def cast_explains_the_weights(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """Without operators, weights that were rounded between two steps differ for no reason."""
    routes = causes_among(decisions, Phase.PARAMETER).items()
    for index, each in causes_among(decisions).items():
        if each.detector == "narrowed_between_updates":
            weights = (i for i, other in routes if other.site == Site.ROUTE)
            yield from explains(index, weights, "the weights were rounded")


@heuristic
def formula_explains_new_weights(trace: Trace, decisions: Decisions) -> Iterator[Change]:
    """A new weight that is far off only shows that the update differs."""
    causes = causes_among(decisions)
    updated = [
        i for i, each in causes_among(decisions, Phase.OPTIMIZER).items() if each.site == Site.ROUTE
    ]
    for index, each in causes.items():
        if each.detector == "other_update_formula" and len(causes) == len(updated) + 1:
            yield from explains(index, updated, "the update differs")
