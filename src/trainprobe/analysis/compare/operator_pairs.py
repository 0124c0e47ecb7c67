"""Judges one pair of operator calls: did it add error beyond what it inherited?"""

import math
from typing import Any

from msgspec.structs import replace

from trainprobe.analysis.compare.angles import check_angles
from trainprobe.analysis.compare.differences import EQUAL, Difference, Leads, Route, Site, joined
from trainprobe.analysis.compare.inquiry import Inquiry, Pair
from trainprobe.analysis.compare.plain_pairs import PlainPairs, is_plainly_rounding
from trainprobe.analysis.compare.result_bounds import Compared, ResultBounds
from trainprobe.analysis.compare.step_results import LOSS, Result, ResultKind
from trainprobe.analysis.graph.arguments import Changed, changed_settings, is_ratio_of
from trainprobe.analysis.graph.op_info import Lane, Role
from trainprobe.numerics.distance import FLOOR, UNRELATED
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import COLLECTIVE, NONE, RECOMPUTED, Phase

# The shapes of these operators' results depend on their inputs' values.
_DATA_SHAPED = ("nonzero", "unique", "_unique", "masked_select", "index", "bincount", "repeat_int")
_COMMUTATIVE = frozenset("add mul maximum minimum bitwise_and bitwise_or eq ne".split())


class OperatorJudge:
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry
        self._reference, self._suspect = inquiry.graphs
        self._plain, self._bounds = PlainPairs(inquiry), ResultBounds(inquiry)
        self._widened = any(graph.is_widened for graph in inquiry.graphs)
        self._types_differ = self._reference.working_type != self._suspect.working_type

    def judge(self, calls: Pair) -> bool:
        """False if the pairing proves wrong, and the calls are to be treated as unmatched."""
        inquiry, rounded = self._inquiry, self._inquiry.rounded
        paired = self._plain.agrees(*calls) or self._judge(calls)
        if calls[1] in inquiry.alignment.tentative:
            inquiry.rounded = rounded  # a guess is no proof that bits differ
        return paired

    def _judge(self, calls: Pair) -> bool:
        inquiry = self._inquiry
        left, right = self._reference.roles[calls[0]], self._suspect.roles[calls[1]]
        if len(left.lanes) != len(right.lanes):
            return False
        tentative = calls[1] in inquiry.alignment.tentative
        if tentative and self._result_sizes(0, calls) != self._result_sizes(1, calls):
            return False
        lanes = list(zip(left.lanes, right.lanes, strict=True))
        inputs = [self._inputs(calls, pair, right, tentative) for pair in lanes]
        if None in inputs:
            return False
        leads: Leads = ()
        judged = True
        for pair, read in zip(lanes, inputs, strict=True):
            assert read is not None
            changes = [] if left.settings == right.settings else self._changes(pair, read)
            found, could_judge = self._results(calls, pair, read, changes)
            leads, judged = joined(leads, found), judged and could_judge
        if right.name == "ones_like" and left.signature.inputs and right.signature.inputs:
            self._compare_losses(calls)
        inquiry.coverage.compared += 1
        inquiry.coverage.unjudged += not (judged or leads)
        if leads:
            leads[0].followers += 1
        else:
            inquiry.agreeing += 1
        return True

    def _result_sizes(self, side: int, calls: Pair) -> list[int]:
        graph = self._inquiry.graphs[side]
        return [graph.elements[value].size for value in graph.calls[calls[side]].outputs]

    def _inputs(
        self, calls: Pair, lanes: tuple[Lane, Lane], role: Role, tentative: bool
    ) -> list[Compared] | None:
        inquiry = self._inquiry
        theirs, ours = self._reference.calls[calls[0]], self._suspect.calls[calls[1]]
        lefts = [theirs.inputs[slot] for slot, _ in lanes[0].inputs]
        rights = [ours.inputs[slot] for slot, _ in lanes[1].inputs]
        if len(lefts) != len(rights):
            return None
        if len(lefts) == 2 and role.name in _COMMUTATIVE and self._is_swapped(lefts, rights, calls):
            lefts.reverse()
        inputs = []
        for (_, name), a, b in zip(lanes[1].inputs, lefts, rights, strict=True):
            difference = inquiry.meet(a, b, calls, tentative)
            if difference is None:
                return None
            inputs.append(Compared(name, (a, b), difference))
            if difference.tipped:
                inquiry.shake(calls[1])
        if role.name == "_local_scalar_dense" and inputs:
            self._note_leak(inputs[0], calls)
        return inputs

    def _is_swapped(self, lefts: list[int], rights: list[int], calls: Pair) -> bool:
        inquiry = self._inquiry

        def distance(a: int, b: int) -> float:
            key = self._reference.hashes[a], self._suspect.hashes[b]
            if key[0] == key[1]:
                return 0.0
            found = inquiry.pairs.get(key) or inquiry.measure(a, b, calls[1])
            return found.actual if found else 0.0

        known = inquiry.pairs.get(
            (self._reference.hashes[lefts[0]], self._suspect.hashes[rights[0]])
        )
        if known is not None and not (known.leads or known.tipped):
            return False  # they have been judged as counterparts, however far apart they are
        straight = distance(lefts[0], rights[0])
        if straight < LINEAR_LIMIT / 2:
            return False
        straight += distance(lefts[1], rights[1])
        return distance(lefts[1], rights[0]) + distance(lefts[0], rights[1]) < straight / 2

    def _note_leak(self, read: Compared, calls: Pair) -> None:
        """What Python reads from a tensor may come back as a scalar argument."""
        history, difference = self._inquiry.history, read.difference
        if (
            self._suspect.calls[calls[1]].module == NONE
            and self._suspect.from_model[read.values[1]]
        ):
            self._inquiry.confirm(difference.leads)  # a loss or a metric
        if difference.norm and difference.route == Route.MEASURED:
            a, b = (
                self._reference.fingerprint(read.values[0]),
                self._suspect.fingerprint(read.values[1]),
            )
            if a.mean and b.mean:
                history.leaked_ratios = [*history.leaked_ratios[-63:], b.mean / a.mean]
            if not difference.tipped:
                history.leaked_error = max(history.leaked_error, difference.explained)

    def _compare_losses(self, calls: Pair) -> None:
        """Backward starts from ones_like(loss), which is the only call that touches the loss."""
        inquiry = self._inquiry
        a, b = (
            graph.calls[call].inputs[0] for graph, call in zip(inquiry.graphs, calls, strict=True)
        )
        if self._suspect.calls[calls[1]].module == NONE and self._suspect.elements[b].size == 1:
            found = inquiry.meet(a, b, calls)
            # One backward pass for each micro-batch starts from other losses than one for all.
            is_same_loss = self._reference.backward_passes == self._suspect.backward_passes
            if is_same_loss and self._reference.hashes[a] and self._suspect.hashes[b]:
                inquiry.results.append(Result(ResultKind.OUTPUT, LOSS, (a, b), calls))
            inquiry.loss_leads = joined(inquiry.loss_leads, found.leads if found else ())
            inquiry.loss_leads = tuple(x for x in inquiry.loss_leads if not x.confirmed)

    def _changes(self, lanes: tuple[Lane, Lane], inputs: list[Compared]) -> list[Changed]:
        arguments = [lane.arguments for lane in lanes]
        if inputs and all("dim" in each for each in arguments):  # -1 and 2 may be one axis
            for side, graph in enumerate(self._inquiry.graphs):
                rank, axes = (
                    len(graph.elements[inputs[0].values[side]].shape),
                    arguments[side]["dim"],
                )
                listed = axes if isinstance(axes, list) else [axes]
                if all(isinstance(axis, int) for axis in listed):
                    from_end = sorted(axis - rank if axis >= 0 else axis for axis in listed)
                    arguments[side] = {**arguments[side], "dim": from_end}
        return changed_settings(arguments[0], arguments[1], self._types_differ)

    def _is_deliberate(self, change: Changed) -> bool:
        """As opposed to a scalar that was rounded, or computed from tensors that were."""
        inquiry, history = self._inquiry, self._inquiry.history
        tolerance = max(FLOOR / 2, inquiry.roundoff, min(SAFETY * history.leaked_error, 0.1))
        derived = is_ratio_of(change, [*history.leaked_ratios, inquiry.scale])
        return change.gap > tolerance and not derived

    def _results(
        self, calls: Pair, lanes: tuple[Lane, Lane], inputs: list[Compared], changes: list[Changed]
    ) -> tuple[Leads, bool]:
        """The suspicions that the results carry, and whether they could be judged."""
        inquiry, reference, suspect = self._inquiry, self._reference, self._suspect
        theirs, ours = reference.calls[calls[0]], suspect.calls[calls[1]]
        inherited = Difference(0.0, 0.0)
        for _, _, difference in inputs:
            if difference is not EQUAL:
                inherited.actual = max(inherited.actual, difference.actual)
                inherited.explained = max(inherited.explained, difference.explained)
                inherited.leads = joined(inherited.leads, difference.leads)
                inherited.tipped |= difference.tipped
        for lead in inherited.leads if changes else ():
            lead.crossed = True
        leads: Leads = ()
        judged, unmeasured, first = True, False, True
        for (left, _), (right, name) in zip(lanes[0].outputs, lanes[1].outputs, strict=False):
            a, b = theirs.outputs[left], ours.outputs[right]
            key = reference.hashes[a], suspect.hashes[b]
            if not (key[0] and key[1]) or reference.is_garbage(a) or suspect.is_garbage(b):
                unmeasured = True
                continue
            found = EQUAL
            if key[0] != key[1] or reference.elements[a].size != suspect.elements[b].size:
                found = inquiry.measure(a, b, calls[1]) or EQUAL
                result = Compared(name, (a, b), found)
                if found is EQUAL:
                    pass
                elif not changes and self._is_plainly_rounding(calls, inputs, inherited, result):
                    found.explained, inquiry.rounded = (
                        found.actual,
                        inquiry.rounded or found.actual > 0,
                    )
                else:
                    judged &= self._judge_result(
                        calls, lanes[1], inputs, inherited, result, changes, first
                    )
                inquiry.pairs[key], leads = found, joined(leads, found.leads)
                self._after_result(calls, result)
            elif first and any(key[0]):
                for lead in inherited.leads:
                    lead.undone = True
            inquiry.reference.settle(a, found)
            inquiry.suspect.settle(b, found)
            first = False
        if unmeasured:
            inquiry.reference.advance(calls[0])
            inquiry.suspect.advance(calls[1])
        return leads, judged

    def _is_plainly_rounding(
        self, calls: Pair, inputs: list[Compared], inherited: Difference, result: Compared
    ) -> bool:
        """Below what every rule allows, so that none need be worked out. Most results are."""
        (a, b), found = result.values, result.difference
        if (
            inherited.leads
            or inherited.actual > LINEAR_LIMIT
            or found.broken
            or self._inquiry.needs_bounds
        ):
            return False
        least = min([each.difference.actual for each in inputs], default=0.0)
        elements = self._reference.elements[a], self._suspect.elements[b]
        return is_plainly_rounding(found.actual, least, *elements)

    def _after_result(self, calls: Pair, result: Compared) -> None:
        inquiry, suspect = self._inquiry, self._suspect
        call, (a, b), found = suspect.calls[calls[1]], result.values, result.difference
        if suspect.elements[b].is_float or not found.leads:  # other seeds or indices are no error
            inquiry.expectations.scopes.absorb(call.scope, found)
        # Among kernels, whose dataflow is whole, a result that is all noise says nothing of others.
        is_noise = found.actual > LINEAR_LIMIT and suspect.roles[calls[1]].standard
        is_noise = is_noise and self._reference.roles[calls[0]].standard
        if inquiry.has_dump and not (found.leads or is_noise) and suspect.elements[b].is_float:
            inquiry.expectations.ambient.note(found.actual, call.phase)
        is_guess = inquiry.has_dump and call.phase == Phase.OPTIMIZER
        if found.leads and (call.module == NONE or call.phase == Phase.BACKWARD) and not is_guess:
            is_end = not (suspect.used[b] or self._reference.used[a] or call.flags & RECOMPUTED)
            if is_end and suspect.from_model[b]:
                inquiry.confirm(found.leads)  # a loss, or a gradient that nothing reads again

    def _judge_result(
        self,
        calls: Pair,
        lane: Lane,
        inputs: list[Compared],
        inherited: Difference,
        result: Compared,
        changes: list[Changed],
        is_main: bool,
    ) -> bool:
        inquiry, (a, b), found = self._inquiry, result.values, result.difference
        theirs, ours = self._reference.elements[a], self._suspect.elements[b]
        shaken = bool(changes or theirs.size != ours.size) and inquiry.is_shaken(calls[1])
        deliberate = [c for c in changes if self._is_deliberate(c)]
        if shaken and self._suspect.calls[calls[1]].phase != Phase.OPTIMIZER:
            deliberate = [c for c in deliberate if not isinstance(c.suspect, int)]
        elif shaken:
            deliberate = []
        expected = replace(inherited)
        if found.tipped or inherited.tipped or (shaken and not deliberate):
            bound = math.inf
            found.tipped |= not ours.is_float or theirs.size != ours.size
        elif not ours.is_float or theirs.size != ours.size:
            # Rounding tips choices, and so do ties, which each device breaks in its own way.
            inexact = inherited.explained or self._differ_in_type(inputs) or not is_main
            inexact = inexact or (self._widened and self._reads_floats(inputs))
            is_transfer = self._suspect.roles[calls[1]].signature.traits & COLLECTIVE
            inexact = inexact or (is_transfer and inquiry.history.remote.error == math.inf)
            restated = [c for c in changes if not c.gap]
            if theirs.size != ours.size and is_main:
                inexact = inexact and self._suspect.roles[calls[1]].name.startswith(_DATA_SHAPED)
            found.tipped = bool(inexact) and not (deliberate or restated)
            bound = math.inf if found.tipped else -math.inf
            if theirs.size != ours.size and inherited.leads:
                bound, found.tipped = -math.inf, False
        else:
            slack = sum(c.gap for c in changes if c not in deliberate and c.gap < math.inf)
            expected.explained, bound = self._bounds.allow(calls, lane, inputs, result, "explained")
            expected.explained, bound = expected.explained + slack, bound + SAFETY * slack
            if inquiry.has_dump:
                bound = self._bounds.in_a_dump(calls, inputs, result, bound)
            if any(not c.gap for c in changes):  # only the values can tell, so ask more of them
                bound = min(bound, 2 * SAFETY * expected.explained)
            expected.actual = expected.explained
            if inherited.leads and found.actual <= bound + FLOOR:
                expected.actual = self._bounds.allow(calls, lane, inputs, result, "actual")[0]
            if inputs and not inquiry.has_dump:
                last = inputs[-1]
                check_angles(inquiry, calls, last.values, last.difference, result.values, found)
        bound = inquiry.final_bound(result.values, found, expected, bound)
        facts: dict[str, Any] = {
            "values": (a, b),
            "inherited": inherited.explained,
            "measured": found.actual,
        }
        reason = "; ".join(change.describe() for change in (deliberate or changes)[:3])
        if inquiry.resolve(found, expected, bound, same_code=not changes):
            if deliberate and found.actual:
                behind = inherited.leads
                inquiry.evidence(calls, Cause.SETTING, reason=reason, behind=behind, **facts)
            elif inquiry.saved.exist and bound < LINEAR_LIMIT and not inherited.leads:
                read = [each.values for each in inputs]
                if inquiry.saved.has_stray_element(calls[1], (a, b), read, expected.explained):
                    reason = "a few elements are wrong by far more than all the others"
                    inquiry.evidence(calls, Cause.OPERATOR, reason=reason, **facts)
            return bound < math.inf
        lead = inquiry.suspicion(
            Site.RESULT,
            calls,
            cause=Cause.SETTING if changes else None,
            reason=reason,
            bound=max(bound, 0.0) + FLOOR * ours.is_float,
            exact=not ours.is_float or self._masks_differ(a, b),
            sized=ours.is_float and found.actual != UNRELATED,
            crossed=theirs.size != ours.size,
            **facts,
        )
        found.leads = (lead,)
        # The same code on agreeing inputs leaves nothing for later values to make up for.
        call = self._suspect.calls[calls[1]]
        lead.confirmed = not changes and is_main and call.module != NONE and ours.is_float
        # A dump's dataflow has holes, and later statistics may agree although the values do not.
        if inquiry.has_dump and call.phase == Phase.OPTIMIZER:  # paired by guess, and seen in part
            lead.confirmed = any(isinstance(change.suspect, float) for change in deliberate)
        elif inquiry.has_dump:
            lead.confirmed |= (is_main or bool(deliberate)) and ours.is_float
        return True

    def _differ_in_type(self, inputs: list[Compared]) -> bool:
        pairs = (
            (self._reference.elements[a], self._suspect.elements[b]) for _, (a, b), _ in inputs
        )
        return any(x.is_float and (x.dtype, x.device) != (y.dtype, y.device) for x, y in pairs)

    def _reads_floats(self, inputs: list[Compared]) -> bool:
        return any(self._suspect.elements[each.values[1]].is_float for each in inputs)

    def _masks_differ(self, a: int, b: int) -> bool:
        left, right = self._reference.fingerprint(a), self._suspect.fingerprint(b)
        return bool(left.masked and right.masked) and left.mask_hash != right.mask_hash
