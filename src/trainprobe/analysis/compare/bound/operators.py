"""Bounds the results of one pair of operator calls: did it add error to what it inherited?"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from trainprobe.analysis.compare.align.attention import are_two_kernels, shared_items
from trainprobe.analysis.compare.align.pairing import is_one_line
from trainprobe.analysis.compare.align.results import losses_of
from trainprobe.analysis.compare.bound.ledger import Followed
from trainprobe.analysis.compare.bound.routes import compare_values
from trainprobe.analysis.compare.bound.rules import bound_by_rule
from trainprobe.analysis.compare.bound.scalars import Scalars
from trainprobe.analysis.compare.bound.screen import screen_limit
from trainprobe.analysis.compare.bound.state import OTHER_CHOICE, SweepState, reported_limit
from trainprobe.analysis.compare.bound.ties import (
    changes_a_reordered_norm,
    is_tie_order,
    leaves_no_choice,
    unsorted_top_k,
)
from trainprobe.analysis.compare.bound.trace import Compared, Effect, Excess, ResultCheck, Site
from trainprobe.analysis.compare.differences import (
    EQUAL,
    EXACT,
    Bound,
    Bounded,
    Difference,
    Excesses,
    Pair,
    Unbounded,
    joined,
)
from trainprobe.analysis.graph import phases
from trainprobe.analysis.graph.arguments import Changed
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.analysis.graph.op_info import ForeachItem, paired_outputs, shared_inputs
from trainprobe.numerics.distance import UNRELATED, WIDEST_LIMIT
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.operators import Role
from trainprobe.schema.records import COLLECTIVE, NONE, RECOMPUTED

Items = tuple[ForeachItem, ForeachItem]


class OperatorBounds:
    def __init__(self, state: SweepState) -> None:
        self._state, self.scalars = state, Scalars(state)
        self._reference, self._suspect = state.graphs
        self.unjudged = 0

    def compare(self, calls: Pair) -> bool:
        """False if the pairing proves wrong, and the calls are to be treated as unmatched."""
        state, was_rounded = self._state, self._state.is_rounded
        tentative = calls[1] in state.pairing.tentative or bool(self._unrelated_calls(calls))
        is_paired = self._compare(calls, tentative)
        if tentative:
            state.is_rounded = was_rounded  # a guess is no proof that bits differ
        return is_paired

    @heuristic
    def _unrelated_calls(self, calls: Pair) -> bool:
        """Lines of other text that read quite other values have paired by their shapes alone. If
        that difference is a fault, it shows again where the module ends."""
        state, (theirs, ours) = self._state, self._state.graphs
        is_seen = state.evidence.sees_writes and not state.evidence.same_calls
        if not is_seen or is_one_line(state.graphs, calls):
            return False
        if ours.calls[calls[1]].module == NONE or ours.ops[calls[1]].is_fused:
            return False
        read = [
            [graph.calls[call].inputs[slot] for slot in graph.ops[call].read]
            for graph, call in zip(state.graphs, calls, strict=True)
        ]
        if ours.ops[calls[1]].is_commutative and len(read[0]) == len(read[1]) == 2:
            if self._swapped_operands(read[0], read[1], calls[1]):
                read[0].reverse()
        new = [
            state.distances.between(a, b, calls[1])
            for a, b in zip(*read, strict=False)
            if ours.elements[b].is_float and theirs.hashes[a] != ours.hashes[b]
            if state.key((a, b)) not in state.differences
        ]
        far = sum(bool(each and each.actual > WIDEST_LIMIT) for each in new)
        # If more than the gradient differs, backward has another form, as for a transposed weight.
        return far > self._differentiate_one_call(calls)

    @heuristic
    def _differentiate_one_call(self, calls: Pair) -> bool:
        """Backward calls have their forward calls' lines. If those calls have agreed, other text
        is no reason for doubt, and a gradient that differs was wrong when it was handed in."""
        state = self._state
        theirs, ours = (g.calls[call].forward for g, call in zip(state.graphs, calls, strict=True))
        return ours != NONE and state.pairing.partner[ours] == theirs and bool(state.agrees[ours])

    def _compare(self, calls: Pair, tentative: bool) -> bool:
        state = self._state
        left, right = self._reference.ops[calls[0]], self._suspect.ops[calls[1]]
        theirs, ours = left.items, right.items
        if are_two_kernels(state.graphs, calls):
            theirs, ours = ([item] for item in shared_items(state.graphs, calls))
        elif len(theirs) != len(ours) or (
            tentative and self._result_sizes(0, calls) != self._result_sizes(1, calls)
        ):
            return False
        work = []
        for items in zip(theirs, ours, strict=True):
            if left.operation == right.operation and len(left.read) != len(right.read):
                items = shared_inputs(*items)
            if (inputs := self._inputs(calls, items, tentative)) is None:
                return False
            work.append((items, inputs))
        excesses: Excesses = ()
        is_judged = True
        for items, inputs in work:
            changes = [] if left.settings == right.settings else self.scalars.changes(items, inputs)
            found, is_bounded = self._results(calls, items, inputs, changes)
            excesses, is_judged = joined(excesses, found), is_judged and is_bounded
        if right.name == "ones_like" and (losses := losses_of(state.graphs, calls)):
            if loss := compare_values(state, *losses, calls):
                reached = joined(state.loss_excesses, loss.excesses)
                state.loss_excesses = state.ledger.without_effect(reached)
        self.unjudged += not (is_judged or excesses)
        state.agrees[calls[1]] = not excesses
        if excesses:
            state.ledger.count_follower(excesses, calls[1])
        return True

    def _result_sizes(self, side: int, calls: Pair) -> list[int]:
        graph = self._state.graphs[side]
        return [graph.elements[value].size for value in graph.calls[calls[side]].outputs]

    def _inputs(self, calls: Pair, items: Items, tentative: bool) -> list[Compared] | None:
        state, op = self._state, self._suspect.ops[calls[1]]
        theirs, ours = self._reference.calls[calls[0]].inputs, self._suspect.calls[calls[1]].inputs
        lefts = [theirs[slot] for slot, _ in items[0].inputs]
        if len(lefts) != len(items[1].inputs):
            return None
        if op.is_commutative and len(lefts) == 2:
            if self._swapped_operands(lefts, [ours[slot] for slot, _ in items[1].inputs], calls[1]):
                lefts.reverse()
        inputs = []
        for (slot, name), a in zip(items[1].inputs, lefts, strict=True):
            difference = compare_values(state, a, ours[slot], calls, tentative)
            if difference is None:
                return None
            inputs.append(Compared(name, (a, ours[slot]), difference))
            if difference.other_choice:
                state.choice_steers_python(calls[1])
        if op.name == "_local_scalar_dense" and inputs:
            self.scalars.note_item(inputs[0])
        return inputs

    @heuristic
    def _swapped_operands(self, lefts: list[int], rights: list[int], call: int) -> bool:
        """`a + b` in one run may be `b + a` in the other."""
        state = self._state

        def distance(a: int, b: int) -> float:
            key = state.key((a, b))
            if key[0] == key[1]:
                return 0.0
            found = state.differences.get(key) or state.distances.between(a, b, call)
            return found.actual if found else 0.0

        known = state.differences.get(state.key((lefts[0], rights[0])))
        if known is not None and not (known.excesses or known.other_choice):
            return False  # they have been judged as counterparts, however far apart they are
        straight = distance(lefts[0], rights[0])
        if straight < LINEAR_LIMIT / 2:
            return False
        straight += distance(lefts[1], rights[1])
        return distance(lefts[1], rights[0]) + distance(lefts[0], rights[1]) < straight / 2

    def _results(
        self, calls: Pair, items: Items, inputs: list[Compared], changes: list[Changed]
    ) -> tuple[Excesses, bool]:
        """The excesses that the results carry, and whether they had bounds."""
        state, reference, suspect = self._state, self._reference, self._suspect
        theirs, ours = reference.calls[calls[0]].outputs, suspect.calls[calls[1]].outputs
        inherited = _inherited(inputs)
        if changes:
            state.ledger.cross(inherited.excesses)
        excesses: Excesses = ()
        is_bounded, is_measured, is_main = True, True, True
        for (left, _), (right, name) in paired_outputs(*items):
            values = a, b = theirs[left], ours[right]
            key = reference.hashes[a], suspect.hashes[b]
            if not (key[0] and key[1]) or reference.is_garbage(a) or suspect.is_garbage(b):
                is_measured = False
                continue
            found = EQUAL
            if key[0] != key[1] or not state.same_size(a, b):
                found = state.distances.between(a, b, calls[1]) or EQUAL
                result = Compared(name, values, found)
                if found is EQUAL:
                    pass
                elif not changes and self._is_screened(calls, items[1], inputs, inherited, result):
                    state.is_rounded |= found.actual > 0
                    found = replace(found, explained=found.actual)
                else:
                    found, bound = self._judge(
                        calls, items[1], inputs, inherited, result, changes, is_main
                    )
                    is_bounded &= isinstance(bound, Bounded)
                state.differences[key], excesses = found, joined(excesses, found.excesses)
                self._after_result(calls, values, found)
            elif is_main and any(key[0]):
                state.ledger.undo(inherited.excesses)
            state.settle(a, b, found)
            is_main = False
        # A result that only one of them lists needs a prediction, or it would excuse its readers.
        is_measured &= len(items[0].outputs) == len(items[1].outputs)
        if not is_measured or reference.ops[calls[0]].name != suspect.ops[calls[1]].name:
            state.reference.advance(calls[0])
            state.suspect.advance(calls[1])
        return excesses, is_bounded

    def _is_screened(
        self,
        calls: Pair,
        item: ForeachItem,
        inputs: list[Compared],
        inherited: Difference,
        result: Compared,
    ) -> bool:
        """Whether the error is so small that no rule need be worked out. Most are."""
        state, found = self._state, result.difference
        if inherited.excesses or found.nonfinite or not state.may_screen:
            return False
        limit = screen_limit(state.graphs, calls[1], inputs, result)
        if not found.actual <= limit:
            return False
        if state.needs_every_bound:
            by_rule = bound_by_rule(state.pair, calls, item, inputs, result)[1]
            if state.statistics:
                by_rule = state.statistics.of_result(calls[1], inputs, result, by_rule)
            is_wider = limit < by_rule.limit < math.inf
            state.bounds[state.key(result.values)] = (
                by_rule if is_wider else Bounded(limit, "its inputs' errors")
            )
        return True

    def _judge(
        self,
        calls: Pair,
        item: ForeachItem,
        inputs: list[Compared],
        inherited: Difference,
        result: Compared,
        changes: list[Changed],
        is_main: bool,
    ) -> tuple[Difference, Bound]:
        state, values, found = self._state, result.values, result.difference
        is_float, same_size = self._suspect.elements[values[1]].is_float, state.same_size(*values)
        is_steered = bool(changes or not same_size) and state.control_flow_may_differ(calls[1])
        deliberate = self.scalars.deliberate(changes, calls[1], is_steered)
        has_no_choice = not deliberate and leaves_no_choice(state, calls[1], inputs, values)
        is_tie = has_no_choice and is_tie_order(state, calls, values)
        expected = inherited
        bound: Bound
        if found.other_choice or inherited.other_choice or (is_steered and not deliberate):
            bound = OTHER_CHOICE
            found = replace(found, other_choice=found.other_choice or not (is_float and same_size))
        elif has_no_choice and not is_float:
            bound = EXACT
        elif not (is_float and same_size):
            is_restated = any(not change.gap for change in changes)
            is_choice = not (deliberate or is_restated or (inherited.excesses and not same_size))
            is_choice = is_choice and self._rounding_changes_a_choice(
                calls[1], inputs, inherited, is_main, same_size
            )
            bound, found = (
                OTHER_CHOICE if is_choice else EXACT,
                replace(found, other_choice=is_choice),
            )
        else:
            typical, bound = self._bound(calls, item, inputs, result, changes, deliberate)
            if not has_no_choice and unsorted_top_k(state, calls, result, bound):
                bound = OTHER_CHOICE  # as for its indices
            due = typical
            if inherited.excesses and found.actual < bound.limit:
                due = bound_by_rule(state.pair, calls, item, inputs, result, with_excesses=True)[0]
            expected = replace(inherited, actual=due, explained=typical)
        found, bound, is_excess = state.judge(values, found, expected, bound, not changes)
        if is_excess:
            named = [] if is_tie else deliberate or changes
            described = "; ".join(change.describe() for change in named[:3])
            numbers = inherited.explained, found.actual, reported_limit(bound, is_float)
            effect = self._effect_at_once(calls[1], is_float, is_main, changes, deliberate)
            entry = Followed(
                Excess(Site.RESULT, calls, values, described, *numbers, is_tie_order=is_tie),
                is_exact=not is_float or self._masks_differ(*values),
                is_sized=is_float and found.actual != UNRELATED and not is_tie,
                crossed=is_tie or not same_size,  # the same code undoes either order
                effect=None if is_tie else effect,
            )
            found = replace(found, excesses=state.ledger.add(entry))
        result = result._replace(difference=found)
        if (
            found.excesses
            and not changes
            and changes_a_reordered_norm(state, calls[1], inputs, result, bound)
        ):
            for each in state.ledger.of(found.excesses):
                each.effect = each.effect or Effect.SAME_CODE
        state.result_checks.append(
            ResultCheck(
                calls, inputs, result, inherited, expected.explained, bound, deliberate, is_excess
            )
        )
        return found, bound

    def _bound(
        self,
        calls: Pair,
        item: ForeachItem,
        inputs: list[Compared],
        result: Compared,
        changes: list[Changed],
        deliberate: list[Changed],
    ) -> tuple[float, Bound]:
        typical, bound = bound_by_rule(self._state.pair, calls, item, inputs, result)
        if self._state_of_noise(calls[1], inputs):
            return typical, Unbounded("its inputs are too far apart")
        if changes and isinstance(bound, Bounded):
            slack = _rounded_scalars(changes, deliberate)
            typical, bound = typical + slack, replace(bound, limit=bound.limit + SAFETY * slack)
        if statistics := self._state.statistics:
            bound = statistics.of_result(calls[1], inputs, result, bound)
        return typical, bound

    @heuristic
    def _state_of_noise(self, call: int, inputs: list[Compared]) -> bool:
        """The averages of a gradient that is noise may be any multiple of the reference's, even
        the loss scale."""
        is_update = self._suspect.calls[call].phase == phases.OPTIMIZER
        return is_update and any(each.difference.explained > LINEAR_LIMIT for each in inputs)

    @heuristic
    def _rounding_changes_a_choice(
        self,
        call: int,
        inputs: list[Compared],
        inherited: Difference,
        is_main: bool,
        same_size: bool,
    ) -> bool:
        """Integers and shapes that are computed from rounded floats may differ. So may indices
        at ties, which each device breaks in its own way."""
        op, (reference, suspect) = self._suspect.ops[call], self._state.graphs
        if is_main and not same_size and Role.DATA_SHAPED not in op.roles:
            return False
        read = [(reference.elements[a], suspect.elements[b]) for _, (a, b), _ in inputs]
        is_cast = any(x.is_float and (x.dtype, x.device) != (y.dtype, y.device) for x, y in read)
        is_widened = (reference.is_widened or suspect.is_widened) and any(
            y.is_float for _, y in read
        )
        is_sent = op.signature.traits & COLLECTIVE and self._state.history.remote.error == math.inf
        return bool(inherited.explained or not is_main or is_cast or is_widened or is_sent)

    def _effect_at_once(
        self,
        call: int,
        is_float: bool,
        is_main: bool,
        changes: list[Changed],
        deliberate: list[Changed],
    ) -> Effect | None:
        record, in_a_dump = self._suspect.calls[call], self._state.statistics is not None
        if in_a_dump and record.phase == phases.OPTIMIZER:  # paired by guess, and seen in part
            has_setting = any(isinstance(change.suspect, float) for change in deliberate)
            return Effect.UNTRACEABLE if has_setting else None
        is_whole = not self._suspect.ops[call].fills_buffers
        if is_float and is_main and is_whole and _same_code_other_result(changes, record.module):
            return Effect.SAME_CODE
        if in_a_dump and is_float and _dump_cannot_follow_it(is_main, deliberate):
            return Effect.UNTRACEABLE
        return None

    def _after_result(self, calls: Pair, values: Pair, found: Difference) -> None:
        state, suspect = self._state, self._suspect
        call, is_float = suspect.calls[calls[1]], suspect.elements[values[1]].is_float
        if is_float or not found.excesses:  # other seeds or indices are no error
            state.unseen.scopes.absorb(call.scope, found)
        if state.statistics and is_float and not found.excesses:
            if not (found.actual > LINEAR_LIMIT and self._noise_among_kernels(calls)):
                state.statistics.note(found.actual, call.phase)
        if found.excesses and not (state.statistics and call.phase == phases.OPTIMIZER):
            if self._unread_loss_or_gradient(calls[1], values):
                state.ledger.reach_a_result(found.excesses, call.phase > phases.FORWARD)

    @heuristic
    def _noise_among_kernels(self, calls: Pair) -> bool:
        """A kernel dump's dataflow is whole, so one result that is noise says nothing of others."""
        return self._reference.ops[calls[0]].standard and self._suspect.ops[calls[1]].standard

    @heuristic
    def _unread_loss_or_gradient(self, index: int, values: Pair) -> bool:
        """What is computed from a model and read by nothing was computed for its own sake."""
        call, (a, b) = self._suspect.calls[index], values
        if (call.module != NONE and call.phase != phases.BACKWARD) or call.flags & RECOMPUTED:
            return False
        is_read = self._suspect.used[b] or self._reference.used[a]
        if Role.RANKS in self._suspect.ops[index].roles and b != call.outputs[0]:
            return False  # a sort returns its indices unasked
        if not self._suspect.ops[index].standard:  # it may leave gradients unset that nobody needs
            is_read = is_read or any(self._suspect.used[each] for each in call.outputs)
            is_read = is_read or self._suspect.ops[index].is_unseen
        return bool(self._suspect.from_model[b]) and not is_read

    def _masks_differ(self, a: int, b: int) -> bool:
        left, right = self._reference.fingerprint(a), self._suspect.fingerprint(b)
        return bool(left.masked and right.masked) and left.mask_hash != right.mask_hash


def _inherited(inputs: Sequence[Compared]) -> Difference:
    actual, explained, other_choice = 0.0, 0.0, False
    excesses: Excesses = ()
    for _, _, each in inputs:
        if each is not EQUAL:
            actual = each.actual if each.actual > actual else actual
            explained = each.explained if each.explained > explained else explained
            excesses = joined(excesses, each.excesses) if each.excesses else excesses
            other_choice |= each.other_choice
    return Difference(actual, explained, excesses=excesses, other_choice=other_choice)


@heuristic
def _rounded_scalars(changes: list[Changed], deliberate: list[Changed]) -> float:
    """A scalar that differs for an innocent reason still moves the result by as much."""
    return sum(each.gap for each in changes if each not in deliberate and each.gap < math.inf)


@heuristic
def _same_code_other_result(changes: list[Changed], module: int) -> bool:
    """The same code on agreeing inputs leaves nothing for later values to make up for."""
    return not changes and module != NONE


@heuristic
def _dump_cannot_follow_it(is_main: bool, deliberate: list[Changed]) -> bool:
    """A dump's dataflow has holes, and later statistics may agree although the values do not."""
    return is_main or bool(deliberate)
