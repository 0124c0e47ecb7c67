"""A sort may put equal keys in any order, and each device has its own.

Unlike a choice that rounding has changed, such an order excuses nothing. It is followed as an
excess, so the calls that read it still predict their rounding, and the values are held to that
where the order is undone.
"""

import math
from collections.abc import Sequence

from trainprobe.analysis.compare.bound.state import SweepState
from trainprobe.analysis.compare.bound.trace import Compared
from trainprobe.analysis.compare.differences import EQUAL, Bound, Pair
from trainprobe.analysis.compare.measure.order import distance_in_any_order, norm_gap
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.numerics.distance import FLOOR
from trainprobe.operators import Role
from trainprobe.schema.records import NONE


@heuristic
def leaves_no_choice(
    state: SweepState, call: int, inputs: Sequence[Compared], values: Pair
) -> bool:
    """Whether the call ranks equal inputs, and keeps all of them or the same ones."""
    suspect = state.graphs[1]
    if Role.RANKS not in suspect.ops[call].roles or state.statistics or not inputs:
        return False
    if any(graph.is_widened for graph in state.graphs):  # the call did not read what was hashed
        return False
    if any(each.difference is not EQUAL for each in inputs) or not state.same_size(*values):
        return False
    keeps_all = suspect.elements[values[1]].size == suspect.elements[inputs[0].values[1]].size
    return keeps_all or _hold_the_same(state, values)


def is_tie_order(state: SweepState, calls: Pair, values: Pair) -> bool:
    """Of calls that leave no choice: whether both may be right."""
    sides = list(zip(state.graphs, calls, strict=True))
    if all(graph.ops[call].signature.arguments.get("stable") for graph, call in sides):
        return False
    theirs, ours = (graph.hashes[graph.calls[call].outputs[0]] for graph, call in sides)
    return (theirs == ours or _is_unsorted(state, calls)) and _hold_the_same(state, values)


@heuristic
def changes_a_reordered_norm(
    state: SweepState, call: int, inputs: Sequence[Compared], result: Compared, bound: Bound
) -> bool:
    """Whether a call in a model reads the reference's values in another order, and returns others.
    The bound where the order is undone may be too wide to show that."""
    suspect, values = state.graphs[1], result.values
    if suspect.calls[call].module == NONE or not state.ledger.are_tie_orders(
        result.difference.excesses
    ):
        return False
    if not suspect.elements[values[1]].is_float or not state.same_size(*values):
        return False
    if any(map(Graph.has_nonfinite, state.graphs, values)):
        return False
    for _, read, difference in (each for each in inputs if each.difference.excesses):
        if not suspect.elements[read[1]].is_float:
            if not _hold_the_same(state, read):
                return False
        elif norm_gap(state.distances, read) > difference.explained + FLOOR:
            return False  # a part of the rows, or other code
    return norm_gap(state.distances, values) > bound.limit


@heuristic
def unsorted_top_k(state: SweepState, calls: Pair, result: Compared, bound: Bound) -> bool:
    """Its values agree, and stand in another order."""
    is_beyond = result.difference.actual >= bound.limit and _is_unsorted(state, calls)
    return is_beyond and distance_in_any_order(state.distances, result.values) < bound.limit


def _is_unsorted(state: SweepState, calls: Pair) -> bool:
    """A top-k whose values too may come in any order."""
    ops = (graph.ops[call] for graph, call in zip(state.graphs, calls, strict=True))
    return any(Role.RANKS in x.roles and x.signature.arguments.get("sorted") is False for x in ops)


def _hold_the_same(state: SweepState, values: Pair) -> bool:
    """By the statistics that no order changes."""
    if not all(graph.hashes[value] for graph, value in zip(state.graphs, values, strict=True)):
        return False
    a, b = (graph.fingerprint(value) for graph, value in zip(state.graphs, values, strict=True))
    if (a.minimum, a.maximum, a.zeros) != (b.minimum, b.maximum, b.zeros):
        return False
    if state.graphs[1].elements[values[1]].is_float:
        return math.isclose(a.norm, b.norm, rel_tol=FLOOR)
    return math.isclose(a.norm, b.norm) and math.isclose(a.mean, b.mean)
