"""Detects an optimizer that follows another rule, or starts from another state."""

import math
from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.compare.align.updates import UpdatePair
from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate, Needs, detector
from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.compare.measure.own_updates import counters, state_of
from trainprobe.analysis.compare.measure.updates import WrongUpdate, other_counter
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import FLOOR, WIDEST_LIMIT
from trainprobe.numerics.rounding import LINEAR_LIMIT
from trainprobe.numerics.samples import elements
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.findings import Cause
from trainprobe.schema.numerals import percent
from trainprobe.schema.records import GRADIENT, NONE, STATE, WEIGHT, Update

_RUNS = "in the reference", "here"


@detector()
def other_update_rule(trace: Trace) -> Iterator[Candidate]:
    """A weight does not move as the reference's optimizer would have moved it."""
    wrong = [] if trace.drift.updates_differ else trace.updates.wrong
    wrong = [each for each in wrong if not _is_the_work_of_eps(trace, each)]
    is_skipped = not trace.graphs[1].by_kind[kinds.OPTIMIZER] and not any(x.ratio for x in wrong)
    for first in () if is_skipped else wrong[:1]:
        pair, suspect = first.pair, trace.graphs[1]
        calls = optimizer_calls(trace, pair)
        reason = _describe(trace, first, calls, pair.name + and_others(len(wrong) - 1))
        blamed = suspect.producers[pair.ours.after[WEIGHT].value]
        if name := other_counter(pair):
            reason += f": {_counts(pair, name)}"
            blamed = _first_reader(suspect, pair.ours, name, blamed)
        formulas = {x for name, x in _settings(trace, pair) if name.endswith(".formula")}
        yield Candidate(
            Needs.NOTHING,
            (NONE, calls[1]),
            Cause.SETTING if formulas else Cause.UPDATE_RULE,
            reason + "".join(f": {each}" for each in sorted(formulas)),
            blamed=blamed if blamed in pair.spans[1] else NONE,
            phase=phases.OPTIMIZER,
            measured=first.error,
        )


def _is_the_work_of_eps(trace: Trace, wrong: WrongUpdate) -> bool:
    """Frameworks add eps at other places, which shows in the few weights with tiny gradients."""
    settings = _settings(trace, wrong.pair)
    is_few = 2 * len(trace.updates.wrong) < len(trace.updates.pairs)
    if not (is_few and any(name.endswith(".formula") for name, _ in settings)):
        return False
    eps = max((x for name, x in settings if name.endswith(".eps")), default=0.0)
    gradient = wrong.pair.ours.before.get(GRADIENT)
    is_tiny = gradient is not None and max(map(abs, elements(gradient)), default=0.0) < 100 * eps
    return is_tiny or (math.isnan(wrong.ratio) and wrong.error < LINEAR_LIMIT)


def _settings(trace: Trace, pair: UpdatePair) -> list[tuple[str, Any]]:
    """Of both runs' optimizers."""
    calls = zip(trace.graphs, optimizer_calls(trace, pair), strict=True)
    return [each for graph, call in calls for each in graph.ops[call].signature.arguments.items()]


def _describe(trace: Trace, wrong: WrongUpdate, calls: Pair, name: str) -> str:
    op = trace.graphs[0].ops[calls[0]]
    optimizer = op.name if op.kind == kinds.OPTIMIZER else "update"
    how = (
        f"{percent(wrong.error, 1)} off" if math.isnan(wrong.ratio) else f"{wrong.ratio:.4g} times"
    )
    if not wrong.ratio:
        return f"the update of {name} is missing, although there is a gradient"
    if wrong.is_recomputed:
        return (
            f"the update of {name} is {how} what the reference's {optimizer} makes of the same "
            "gradient and state"
        )
    return f"from gradients that agree, the update of {name} is {how} the reference's"


def and_others(count: int, of: str = "of ") -> str:
    return f" (and {of}{counted(count, 'more weight')})" if count else ""


def _counts(pair: UpdatePair, name: str) -> str:
    there, here = (elements(each.before[name])[0] for each in (pair.theirs, pair.ours))
    return f"its {state_name(name)} is {here:g} here and {there:g} in the reference"


def state_name(name: str) -> str:
    return name.removeprefix(STATE).lstrip(".") or STATE


def _first_reader(graph: Graph, update: Update, name: str, otherwise: int) -> int:
    value = update.before[name].value
    readers = (i for i in range(update.start, update.end) if value in graph.calls[i].inputs)
    return next(readers, otherwise)


def optimizer_calls(trace: Trace, pair: UpdatePair) -> Pair:
    """The optimizers' own, or the first operators of an update by hand."""
    theirs, ours = (
        start - 1 if start and graph.ops[start - 1].kind == kinds.OPTIMIZER else start
        for graph, start in zip(trace.graphs, (pair.theirs.start, pair.ours.start), strict=True)
    )
    return min(theirs, len(trace.graphs[0].calls) - 1), min(ours, len(trace.graphs[1].calls) - 1)


@detector()
def lost_state(trace: Trace) -> Iterator[Candidate]:
    """One optimizer starts an update without the state that the other has."""
    pairs = () if trace.drift.updates_differ else trace.updates.pairs
    pairs = pairs if all(graph.by_kind[kinds.OPTIMIZER] for graph in trace.graphs) else ()
    last = None if trace.pair.after_unseen_steps else trace.pair.history.last
    if last is None:
        found = [(each, text) for each in pairs if (text := _other_start(trace, each))]
        # With little to go by, one weight may just have had no gradient yet in one run.
        found = found if 2 * len(found) > len(pairs) or trace.pair.roundoff < FLOOR else []
        found = found or [(each, text) for each in pairs if (text := _far_apart(trace, each))]
    else:
        earlier = [
            {(each.module, each.name): each for each in side.graph.step.updates}
            for side in last.values
        ]
        found = [(each, text) for each in pairs if (text := _reset_in_one_run(each, earlier))]
    for pair, text in found[:1]:
        yield Candidate(
            Needs.A_LATER_DIFFERENCE,
            optimizer_calls(trace, pair),
            Cause.LOST_STATE,
            f"the optimizer's state of {pair.name}{and_others(len(found) - 1)} differs: {text}",
            phase=phases.OPTIMIZER,
        )


def _is_empty(update: Update, name: str) -> bool:
    sample = update.before.get(name)
    return sample is None or (bool(sample.elements) and not any(sample.elements))


def _emptiness(pair: UpdatePair, side: int, name: str) -> str:
    own, other = (pair.theirs, pair.ours)[:: 1 - 2 * side]
    if any(not _is_empty(own, each) for each in own.before if each.startswith(STATE)):
        return f"its {state_name(name)} is zero {_RUNS[side]}, and not {_RUNS[1 - side]}"
    steps = [f"at {state_name(n)} {elements(x)[0]:g}" for n, x in counters(other.before).items()]
    return f"empty {_RUNS[side]}, {steps[0] if steps else 'filled'} {_RUNS[1 - side]}"


def _reset_in_one_run(pair: UpdatePair, earlier: list[dict[tuple[int, str], Update]]) -> str:
    lost: list[list[str]] = []
    for update, updates in zip((pair.theirs, pair.ours), earlier, strict=True):
        left = updates[key].after if (key := (update.module, update.name)) in updates else {}
        lost.append(
            [
                name
                for name, sample in left.items()
                if name != WEIGHT and _is_empty(update, name) and any(sample.elements)
            ]
        )
    side = int(bool(lost[1]))
    return _emptiness(pair, side, lost[side][0]) if bool(lost[0]) != bool(lost[1]) else ""


def _other_start(trace: Trace, pair: UpdatePair) -> str:
    updates = pair.theirs, pair.ours
    has_state = [
        [name for name in state_of(each.before) if not _is_empty(each, name)] for each in updates
    ]
    for side, own in enumerate(updates):
        # Optimizers that keep other things under other names are compared as wholes.
        is_whole = (
            not has_state[side] and state_of(own.after) and counters(updates[1 - side].before)
        )
        for name in has_state[1 - side]:
            if _is_empty(own, name) and (
                name in own.after or (is_whole and _has_begun(pair, side))
            ):
                if _has_begun(pair, side) or not counters(updates[1 - side].before):
                    return _emptiness(pair, side, name)
    calls = optimizer_calls(trace, pair)
    if trace.graphs[0].ops[calls[0]].name != trace.graphs[1].ops[calls[1]].name:
        return ""
    is_wrong = any(each.pair is pair for each in trace.updates.wrong)
    if is_wrong and (name := other_counter(pair)):
        return _counts(pair, name)
    return ""


def _has_begun(pair: UpdatePair, side: int) -> bool:
    """Whether the other run's optimizer has counted steps."""
    other = (pair.ours, pair.theirs)[side]
    return any(any(each.elements) for each in counters(other.before).values())


def _far_apart(trace: Trace, pair: UpdatePair) -> str:
    """Both runs were loaded, so their states are equal up to a cast."""
    suspect, calls = trace.graphs[1], optimizer_calls(trace, pair)
    is_alike = trace.graphs[0].ops[calls[0]].name == suspect.ops[calls[1]].name
    if trace.pair.after_unseen_steps or trace.reordered or not is_alike:
        return ""
    theirs = state_of(pair.theirs.before)
    for name, ours in state_of(pair.ours.before).items():
        if name in theirs and NONE not in (values := (theirs[name].value, ours.value)):
            known = trace.values[1].of(suspect.calls[pair.listings[1]].inputs[0])
            found = trace.distances.between(*values, pair.listings[1])
            is_loaded = (known.actual if known else 0.0) <= 2 * roundoff(
                pair.ours.after[WEIGHT].dtype
            )
            if found and found.actual > WIDEST_LIMIT and is_loaded:
                return f"its {state_name(name)} is {found.actual:.1e} apart before the first update"
    return ""
