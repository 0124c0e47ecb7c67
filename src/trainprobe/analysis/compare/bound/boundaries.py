"""Bounds what a pair of calls only looks at: modules' edges, weights, gradients, saved values."""

import math

from msgspec.structs import replace

from trainprobe.analysis.compare.align.persistent_pairs import is_written_later
from trainprobe.analysis.compare.align.results import Result, ResultKind, value_pairs
from trainprobe.analysis.compare.bound.ledger import Followed
from trainprobe.analysis.compare.bound.orders import Orders
from trainprobe.analysis.compare.bound.routes import compare_values
from trainprobe.analysis.compare.bound.state import SweepState
from trainprobe.analysis.compare.bound.trace import Effect, Excess, Site
from trainprobe.analysis.compare.differences import EQUAL, Difference, Pair
from trainprobe.analysis.compare.measure.gradient_noise import below_neighbours
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.arguments import changed_settings
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.records import NONE

# A difference that reaches one of these has changed the training.
FINAL = (kinds.PARAMETER, kinds.GRADIENT, kinds.SAVED, kinds.SAVED_GRADIENT)


class BoundaryBounds:
    def __init__(self, state: SweepState) -> None:
        self._state = state
        self._reference, self._suspect = state.graphs
        self.last_difference = NONE
        self.differing_scopes: set[int] = set()
        self.output_error: float | None = None
        self.has_compared = self.has_compared_outputs = False
        self.input_error = 0.0
        self.weight_squares = [0.0, 0.0]  # of the errors, and of the weights
        self._orders = Orders(state)
        self._routing: set[int] | None = None

    @property
    def entering_error(self) -> float:
        errors, weights = self.weight_squares
        return max(self.input_error, math.sqrt(errors / weights) if weights else 0.0)

    def compare(self, calls: Pair) -> None:
        state, suspect, index = self._state, self._suspect, calls[1]
        call, kind, unseen = suspect.calls[index], suspect.ops[index].kind, state.unseen
        if kind == kinds.ENTER:
            unseen.scopes.absorb(index, unseen.weights.of(call.module))
            if not state.evidence.sees_operators and self._other_rows_for_an_expert(index):
                state.choice_steers_python(call.scope)
                state.choice_differs = True
        is_root = suspect.step.is_root_call(index)
        for a, b in value_pairs(state.graphs, calls, is_root):
            is_replaced = kind == kinds.ENTER and self._compare_replaced_input(calls, a, b)
            found = compare_values(state, a, b, calls)
            assert found is not None
            if is_replaced:
                state.reference.values.differences[a] = found
            theirs, ours = self._reference.hashes[a], suspect.hashes[b]
            if theirs and ours:
                self.has_compared = True
                self.has_compared_outputs |= kind == kinds.EXIT
            if theirs != ours or found.actual:
                self._differs(calls, is_root, (a, b), found)
        if kind == suspect.counted_kind:
            state.agrees[index] = not self._carries_an_excess(index)
        if kind == kinds.EXIT and is_root and state.evidence.is_port:
            self._ports_modules_end_elsewhere(index)
        elif kind == kinds.SAVED:
            self._compare_saved_scalars(calls)

    def compare_persistent(self, result: Result) -> None:
        """A tensor that outlives the step, as the step leaves it."""
        state, key = self._state, self._state.key(result.values)
        if key[0] != key[1]:
            self.last_difference = max(self.last_difference, result.calls[1])
        # No rule predicts the error of what an optimizer itself has written into its state.
        is_own = result.kind == ResultKind.STATE and key[0] != key[1]
        if is_own and not any(graph.updates_by_hand for graph in state.graphs):
            is_own = not any(map(is_written_later, state.graphs, result.calls))
        if not is_own:
            found = compare_values(state, *result.values, result.calls)
            if found and found.excesses:
                is_reordered = self._orders.in_another_order(result.calls, result.values, found)
                state.ledger.reach_a_result(found.excesses, bool(is_reordered))
        elif found := state.distances.between(*result.values, result.calls[1]):
            state.differences.setdefault(key, found)

    def _carries_an_excess(self, index: int) -> bool:
        known = map(self._state.suspect.values.of, self._suspect.calls[index].inputs)
        return any(each and each.excesses for each in known)

    def _compare_replaced_input(self, calls: Pair, a: int, b: int) -> bool:
        """An input that `inputs_of` has replaced ends here, so this is its only effect."""
        state, own = self._state, self._suspect.displaced(b)
        found = None if own == NONE else compare_values(state, a, own, calls)
        if found is None:
            return False
        if found.actual or found.excesses:
            self.last_difference = calls[1]
            state.ledger.reach_a_result(found.excesses)
        state.reference.values.differences[a] = EQUAL
        return True

    @heuristic
    def _ports_modules_end_elsewhere(self, index: int) -> None:
        """A Dense may hold its activation. Once the outputs agree, what differed on the way is not
        to travel on through backward."""
        if not self._carries_an_excess(index):
            self._state.unseen.forget_excesses_without_effect()
            self._state.reference.forget_undone()
            self._state.suspect.forget_undone()

    @heuristic
    def _other_rows_for_an_expert(self, entry: int) -> bool:
        """Without operators, a changed choice shows only as other numbers of rows handed on."""
        state, suspect = self._state, self._suspect
        if self._routing is None:
            self._routing = set()
            for calls in state.pairing.paired(suspect.by_kind[kinds.ENTER]):
                rows = [
                    [graph.elements[value].shape[:1] for value in graph.calls[call].inputs[:1]]
                    for graph, call in zip(state.graphs, calls, strict=True)
                ]
                if all(rows) and rows[0] != rows[1]:
                    self._routing.add(suspect.calls[calls[1]].scope)
        scope = suspect.calls[entry].scope
        seen = state.unseen.scopes.of(scope)
        return scope != NONE and scope in self._routing and seen.explained > 0 and not seen.excesses

    def _differs(self, calls: Pair, is_root: bool, values: Pair, found: Difference) -> None:
        state, suspect, value = self._state, self._suspect, values[1]
        call, kind, unseen = suspect.calls[calls[1]], suspect.ops[calls[1]].kind, state.unseen
        sees_operators, is_output = state.evidence.sees_operators, is_root and kind == kinds.EXIT
        reordered = kind in kinds.LISTINGS and self._orders.in_another_order(calls, values, found)
        found = reordered or found
        waiting = (
            state.ledger.of(state.ledger.without_effect(found.excesses)) if found.excesses else []
        )
        if call.phase == phases.INPUT:
            self.input_error = max(self.input_error, found.actual)
        if kind == kinds.ENTER:
            unseen.scopes.absorb(calls[1], found)
        elif kind == kinds.EXIT:
            self.differing_scopes.add(call.scope)
            if state.statistics and not (found.excesses or sees_operators):
                state.statistics.note(found.actual, call.phase)
            unseen.scopes.absorb(suspect.calls[call.scope].scope, found)
            for each in waiting:
                each.escaped |= suspect.encloses(call.scope, each.excess.calls[1])
        elif call.phase == phases.PARAMETER:
            unseen.weights.absorb(call.module, found)
            self.weight_squares[0] += (found.actual * found.norm) ** 2
            self.weight_squares[1] += found.norm**2
        if call.phase != phases.PARAMETER and kind != kinds.GRADIENT:
            unseen.scopes.absorb(call.scope if kind == kinds.ENTER else NONE, found)
        if kind in (kinds.GRADIENT, kinds.BOUNDARY_GRADIENT):
            unseen.gradient_error = max(unseen.gradient_error, found.actual)
        if kind == kinds.GRADIENT and not (sees_operators or state.statistics):
            found = self._wrong_gradient_at_an_edge(calls[1], values, found) or found
        if is_output and suspect.elements[value].is_float and not found.excesses:
            self.output_error = max(self.output_error or 0.0, found.actual) or None
        if call.phase in (phases.INPUT, phases.PARAMETER):
            for each in waiting:
                if self._made_for_the_model(each.excess, calls):
                    each.phase = call.phase
        changed_buffer = kind == kinds.BUFFER and call.phase != phases.PARAMETER
        read_input = call.phase == phases.INPUT and suspect.used[value]
        if kind in FINAL or is_output or read_input or changed_buffer:
            self.last_difference = calls[1]
            if found.excesses:
                state.ledger.reach_a_result(found.excesses, bool(reordered))
        if found.excesses and call.phase != phases.PARAMETER and not sees_operators:
            state.ledger.count_follower(found.excesses, calls[1])

    @heuristic
    def _made_for_the_model(self, excess: Excess, calls: Pair) -> bool:
        """Code outside the model that makes its input or weight belongs to the data or weights."""
        is_outside = excess.calls == calls or self._suspect.calls[excess.calls[1]].module == NONE
        return is_outside and not self._suspect.from_model[excess.values[1]]

    @heuristic
    def _wrong_gradient_at_an_edge(self, index: int, values: Pair, found: Difference) -> Difference:
        """It widens every later bound, and seems undone by any other branch that agrees. So the
        gradients of that module's weights are held to the bound from before."""
        state, suspect = self._state, self._suspect
        for number, each in enumerate(state.ledger.entries):
            call, limit = each.excess.calls[1], each.excess.limit
            if not limit or suspect.ops[call].kind != kinds.BOUNDARY_GRADIENT:
                continue
            module, edge = suspect.calls[index].module, suspect.calls[call].module
            while module not in (NONE, edge):
                module = suspect.step.tables.modules[module].parent
            gain = below_neighbours(suspect, values[1], index)
            if module == edge and found.actual > SAFETY * gain * limit:
                each.effect = Effect.REACHES_A_RESULT
                found = state.differences[state.key(values)] = replace(
                    found, excesses=found.excesses or (number,)
                )
                for side, value in zip((state.reference, state.suspect), values, strict=True):
                    side.values.differences[value] = found
        return found

    def _compare_saved_scalars(self, calls: Pair) -> None:
        """A saved number is often a loss or a norm that Python has read."""
        state, seen = self._state, self._state.unseen.scopes.of(NONE)
        theirs, ours = (
            g.ops[c].signature.arguments for g, c in zip(state.graphs, calls, strict=True)
        )
        tolerance = 2 * SAFETY * (seen.actual + state.pair.roundoff) if seen.actual else FLOOR
        for change in changed_settings(theirs, ours, dtypes_differ=False):
            if isinstance(change.suspect, float) and change.gap <= tolerance:
                state.is_rounded = True
            elif not (seen.other_choice or seen.excesses):
                excess = Excess(Site.FACT, calls, changes=change.describe())
                state.ledger.add(Followed(excess, effect=Effect.REACHES_A_RESULT))
                return
