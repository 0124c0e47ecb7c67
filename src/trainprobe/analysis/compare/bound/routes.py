"""Bounds two values that a pair of calls reads, by the routes on which they came."""

import math

from msgspec.structs import replace

from trainprobe.analysis.compare.bound.ledger import Followed
from trainprobe.analysis.compare.bound.ports import limit_in_a_port
from trainprobe.analysis.compare.bound.state import OTHER_CHOICE, SweepState, reported_limit
from trainprobe.analysis.compare.bound.trace import Excess, RouteCheck, Site
from trainprobe.analysis.compare.differences import (
    EQUAL,
    EXACT,
    Bound,
    Difference,
    Pair,
    Route,
    Unbounded,
    bounded,
    joined,
)
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.numerics.distance import FLOOR, UNRELATED
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.operators import Role
from trainprobe.schema.records import COLLECTIVE, NONE

_WEIGHTS = kinds.PARAMETER, kinds.STATE
# Between copies of one tensor only the sketches' spread counts: 1.4 / 0.7, and room for the
# tail among thousands of weights.
COPY_SAFETY = 2.5
_HIDDEN_UPDATES = 4  # of one element: Adam's few whole steps, which may cancel in a sketch
_MASKED_ROWS = "fully masked rows of attention differ, as they do between fused and plain code"
_AT_THE_FLOOR = bounded(0.0, "the statistics' own rounding")
_RULES = {
    Route.MEASURED: "a copy of a compared value",
    Route.SOURCE: "a cast of the same source",
    Route.COMPUTED: "the rules of the calls on its way",
    Route.OPAQUE: "the errors around unseen code",
}


def compare_values(
    state: SweepState, a: int, b: int, calls: Pair, tentative: bool = False
) -> Difference | None:
    """None: the calls' pairing is `tentative`, and the values disagree."""
    reference, suspect = state.graphs
    key = reference.hashes[a], suspect.hashes[b]
    if key[0] == key[1] and key[0] and reference.elements[a].size == suspect.elements[b].size:
        state.settle(a, b, EQUAL)
        return EQUAL
    if not suspect.elements[b].is_float and suspect.is_garbage(b):
        # Scratch space is equal, unless indices that differ were scattered into it.
        held = _merged(state.reference.values.of(a) or EQUAL, state.suspect.values.of(b) or EQUAL)
        return held if held.excesses or held.other_choice else EQUAL
    found = state.differences.get(key)
    if found is None:
        if state.evidence.same_calls and state.suspect.values.compared[b]:
            return state.suspect.values.of(b)
        found = state.distances.between(a, b, calls[1])
        if found and state.statistics and found.actual <= FLOOR and _is_first_look(state, a, b):
            state.is_rounded |= found.actual > 0
            found, state.bounds[key] = replace(found, explained=found.actual), _AT_THE_FLOOR
        else:
            known = state.reference.get(a, calls[0]), state.suspect.get(b, calls[1])
            if found is None:
                return _merged(*known)
            if found is not EQUAL:
                found = _judge(state, found, (a, b), known, calls, tentative)
            if found is None:
                return None
        state.differences[key] = found
    state.settle(a, b, found)
    return found


def _is_first_look(state: SweepState, a: int, b: int) -> bool:
    """In a dump, most values are first met as inputs, and need no bound to be worked out."""
    is_plain = state.distances.counterparts[b] == a
    return is_plain and state.may_screen and not state.ledger.has_new


def _judge(
    state: SweepState,
    found: Difference,
    values: Pair,
    known: tuple[Difference, Difference],
    calls: Pair,
    tentative: bool,
) -> Difference | None:
    (a, b), expected = values, _merged(*known)
    is_float = state.graphs[1].elements[b].is_float and state.graphs[0].elements[a].is_float
    is_measurable = is_float and state.same_size(a, b)
    if (unseen := _rounding_of_an_unseen_update(state, values, calls[1])) > expected.explained:
        expected = replace(expected, explained=unseen)
    is_predicted = expected.route in (Route.COMPUTED, Route.OPAQUE)
    if is_predicted and is_measurable and _fully_masked_attention_rows(state, values, found):
        state.choice_differs, state.notes = True, [_MASKED_ROWS]
        expected = replace(expected, other_choice=True)
    bound: Bound
    is_choice = by_rule = False
    is_new = is_measurable and not (expected.excesses or found.other_choice or tentative)
    if is_new and (closest := _closer_before_its_last_calls(state, values, found, calls[1])):
        bound = bounded(SAFETY * closest, "the same value before its last calls")
        expected = replace(expected, explained=closest, other_choice=False)
    elif found.other_choice or expected.other_choice or state.control_flow_may_differ(calls[1]):
        bound, is_choice = OTHER_CHOICE, not is_measurable
    elif expected.route == Route.UNKNOWN:
        bound, is_choice = Unbounded("nothing is known of where it comes from"), not is_float
    elif not state.same_size(a, b) and expected.route != Route.OPAQUE:
        bound = EXACT
    elif not is_float:
        is_choice = _choice_in_unseen_code(expected)
        bound = OTHER_CHOICE if is_choice else EXACT
    else:
        limit, by_rule = _limit(state, found, values, expected, calls[1]), True
        bound = bounded(limit, _RULES[expected.route])
    if is_choice:
        found = replace(found, other_choice=True)
    if state.evidence.is_port and is_measurable and is_predicted and not found.other_choice:
        most = limit_in_a_port(state, values, found, calls[1])
        if most and most + FLOOR < bound.limit:
            bound, explained = bounded(most, "a port"), min(expected.explained, most / SAFETY)
            expected = replace(expected, explained=explained, other_choice=False)
    same_code = expected.route != Route.COMPUTED
    found, bound, is_excess = state.judge(values, found, expected, bound, same_code)
    if by_rule and (known[0].length or known[1].length or known[1].coarsest):
        is_tight = bound.limit < LINEAR_LIMIT and not (is_excess or expected.excesses or tentative)
        state.route_checks.append(RouteCheck(calls, values, known, found, is_tight))
    if not is_excess:
        return found
    if tentative:
        return None
    limit = reported_limit(bound, is_float)
    excess = Excess(Site.ROUTE, calls, values, "", expected.explained, found.actual, limit)
    is_sized = is_float and found.actual != UNRELATED
    entry = Followed(excess, not is_float, is_sized, crossed=not state.same_size(a, b))
    return replace(found, excesses=state.ledger.add(entry))


def _rounding_of_an_unseen_update(state: SweepState, values: Pair, call: int) -> float:
    """A weight in fewer bits stays as it is while its master moves by less than they can hold."""
    if state.evidence.sees_operators or state.graphs[1].ops[call].kind not in _WEIGHTS:
        return 0.0
    theirs, ours = (g.elements[v].roundoff for g, v in zip(state.graphs, values, strict=True))
    return max(theirs, ours) if theirs != ours else 0.0


def _limit(
    state: SweepState, found: Difference, values: Pair, expected: Difference, call: int
) -> float:
    if _update_was_recomputed(state, values[1]):
        return math.inf
    sides = state.reference, state.suspect
    spread = max(*(s.error_in_one_slice(v) for s, v in zip(sides, values, strict=True)), 1.0)
    gain = COPY_SAFETY * spread
    if expected.route >= Route.COMPUTED:
        gain = max(SAFETY, gain)
    limit = gain * expected.explained if expected.explained else 0.0
    if found.actual > limit > 0:
        limit = math.hypot(limit, _updates_cancel_in_a_sketch(state, values[1], found))
    if state.statistics:
        phase = state.graphs[1].calls[call].phase
        limit = state.statistics.of_route(values, expected.route, phase, spread, limit)
    return limit


@heuristic
def _closer_before_its_last_calls(
    state: SweepState, values: Pair, found: Difference, call: int
) -> float | None:
    """However wide the bound of a route is, its last calls must not make a value that agreed
    disagree. Returns the error that they start from, with their own rounding."""
    is_large = found.actual > SAFETY * max(state.pair.roundoff, FLOOR)
    is_large &= found.norm > state.distances.underflow * math.sqrt(
        state.graphs[1].elements[values[1]].size
    )
    is_update = state.graphs[1].calls[call].phase == phases.OPTIMIZER
    for side, graph in enumerate(state.graphs if is_large and not is_update else ()):
        known = (state.reference, state.suspect)[side].values
        value, unit, count = values[side], state.pair.roundoff, 0
        while (maker := graph.producers[value]) != NONE and not known.compared[value]:
            floats = [each for each in graph.parents(value) if graph.elements[each].size > 1]
            if len(floats) != 1 or graph.elements[floats[0]].size != graph.elements[value].size:
                break
            # A quantised value, or a sum over ranks, has a bound of its own.
            is_coarse = (known.of(value) or EQUAL).coarsest > unit
            if is_coarse or graph.ops[maker].signature.traits & COLLECTIVE:
                break
            value, count = floats[0], count + (not graph.ops[maker].is_copy)
            ends = (values[0], value) if side else (value, values[1])
            before = count and graph.hashes[value] and state.distances.between(*ends, call)
            if (
                before
                and (error := before.actual + unit * math.sqrt(count)) < found.actual / SAFETY
            ):
                return error
    return None


@heuristic
def _update_was_recomputed(state: SweepState, value: int) -> bool:
    """The new weight is what its own gradient makes it, and that gradient has been judged."""
    return value in state.distances.updates.cleared


@heuristic
def _choice_in_unseen_code(expected: Difference) -> bool:
    """Integers are right or wrong, unless unseen code may have chosen them from rounded floats."""
    return expected.route == Route.OPAQUE and expected.actual > 4 * FLOOR


@heuristic
def _updates_cancel_in_a_sketch(state: SweepState, value: int, found: Difference) -> float:
    """Adam turns noise into a few whole updates of either sign. Two can cancel in a weight's
    sketch, and then show in that of its transpose."""
    suspect = state.graphs[1]
    if suspect.original(value) not in suspect.weight_values:
        return 0.0
    hidden = _HIDDEN_UPDATES * state.history.passed.update_size / (found.norm or 1.0)
    return min(hidden, LINEAR_LIMIT)


@heuristic
def _fully_masked_attention_rows(state: SweepState, values: Pair, found: Difference) -> bool:
    """For a query that may attend to nothing, fused attention gives zeros and softmax an average.
    Those rows are padding. They must account for the whole difference."""
    if found.actual < SAFETY * state.pair.roundoff:
        return False
    fused = list(map(_comes_from_attention, state.graphs, values))
    if fused[0] == fused[1]:
        return False
    prints = [graph.fingerprint(v) for graph, v in zip(state.graphs, values, strict=True)]
    zeroed, averaged = prints[::-1] if fused[1] else prints
    lost = math.sqrt(max(1 - (zeroed.norm / averaged.norm) ** 2, 0.0)) if averaged.norm else 0.0
    rows_are_zero = zeroed.zeros > 2 * averaged.zeros + 3
    return rows_are_zero and found.actual < COPY_SAFETY * (lost + math.sqrt(state.pair.roundoff))


def _comes_from_attention(graph: Graph, value: int) -> bool:
    call = graph.producers[graph.original(value)]
    is_forward = call != NONE and graph.calls[call].phase == phases.FORWARD
    return is_forward and Role.ATTENTION in graph.ops[call].roles


def _merged(left: Difference, right: Difference) -> Difference:
    if left is right:
        return left
    return Difference(
        max(left.actual, right.actual),
        max(left.explained, right.explained),
        0.0,
        max(left.route, right.route),
        joined(left.excesses, right.excesses),
        left.other_choice or right.other_choice,
    )
