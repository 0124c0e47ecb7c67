"""How far rounding may take the results of a pair of operator calls apart."""

import math
from typing import NamedTuple

from trainprobe.analysis.compare.differences import Difference
from trainprobe.analysis.compare.inquiry import Inquiry, Pair
from trainprobe.analysis.compare.propagation import CAST
from trainprobe.analysis.graph.op_info import Lane
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.operands import Computation, Operand
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.operators.allowance import allowance
from trainprobe.schema.records import COLLECTIVE, Phase

# Their slope depends on single elements, of which a dump may know nothing.
_STEEP = frozenset("addcdiv reciprocal sign round floor ceil sin cos remainder fmod".split())
_SIX_DIGITS = 1e-3  # a result below this share of its terms has only three of them left
_NOISE = 0.01  # the share of a gradient that the rounding of its neighbours may make up


class Compared(NamedTuple):
    """An input or a result of a pair of calls."""

    name: str
    values: Pair
    difference: Difference


class ResultBounds:
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry
        self._reference, self._suspect = inquiry.graphs
        self._widened = any(graph.is_widened for graph in inquiry.graphs)

    def in_a_dump(
        self, calls: Pair, inputs: list[Compared], result: Compared, by_rule: float
    ) -> float:
        """Statistics say less than sketches, so the bound is wider."""
        if self._cancels_out(calls[1], inputs, result):
            return math.inf
        return self._ambient(calls, inputs, by_rule) * self._cancellation(
            calls[1], result.values[1]
        )

    def _ambient(self, calls: Pair, inputs: list[Compared], by_rule: float) -> float:
        role, phase = self._suspect.roles[calls[1]], self._suspect.calls[calls[1]].phase
        ambient = self._inquiry.expectations.ambient
        name = role.name.removesuffix("_backward")
        is_steep = name in _STEEP or (name == "div" and (len(inputs) > 1 or name != role.name))
        if is_steep and (ambient.level() or any(each.difference.actual for each in inputs)):
            return math.inf
        return max(by_rule, ambient.bound(phase))

    def _cancels_out(self, call: int, inputs: list[Compared], result: Compared) -> bool:
        """Statistics of six digits hide the errors of which such a sum consists, in both runs."""
        if self._suspect.roles[call].name not in ("add", "sub", "sum", "mean"):
            return False
        for side, values in enumerate((self._inquiry.reference, self._inquiry.suspect)):
            found = [values.statistics(each.values[side]) for each in (result, *inputs)]
            own, *read = (each[0] if each else 0.0 for each in found)
            if own >= _SIX_DIGITS * max(read, default=0.0):
                return False
        return not self._suspect.step.saved(result.values[1]) or not self._reference.step.saved(
            result.values[0]
        )

    def _cancellation(self, call: int, value: int) -> float:
        """A gradient far below the call's others, as of a bias before a norm, is only noise."""
        record, statistics = self._suspect.calls[call], self._inquiry.suspect.statistics
        own = statistics(value)
        if record.phase != Phase.BACKWARD or not (own and own[0]):
            return 1.0
        gain = max(found[0] for found in map(statistics, record.outputs) if found) / own[0]
        return gain if gain > max(100, _NOISE / max(self._inquiry.roundoff, FLOOR)) else 1.0

    def allow(
        self, calls: Pair, lane: Lane, inputs: list[Compared], result: Compared, which: str
    ) -> tuple[float, float]:
        """Typical error and bound, both relative, if the inputs' errors are `which`."""
        side, reference, suspect = self._inquiry.suspect, self._reference, self._suspect
        role, (a, b) = suspect.roles[calls[1]], result.values
        theirs, ours = [reference.elements[a]], [suspect.elements[b]]
        operands, worst = [], 0.0
        for name, (left, right), difference in inputs:
            element = suspect.elements[right]
            if element.is_float and element.size:
                error = getattr(difference, which) + self._widened * CAST * element.roundoff
                operand = side.operand(right, name, error, difference.norm)
                if operand is None:
                    return max(error, worst), math.inf
                operands.append(self._over_both_runs(operand, left))
                worst = max(worst, error)
                theirs.append(reference.elements[left])
                ours.append(element)
        out = side.operand(b, result.name, 0.0, result.difference.norm)
        if out is None or not out.norm:
            return worst, SAFETY * worst
        out = self._over_both_runs(out, a)
        roundoffs = side.roundoffs(role, ours), self._inquiry.reference.roundoffs(role, theirs)
        siblings = side.results(calls[1], lane, {b: out}) if len(lane.outputs) > 1 else [out]
        computation = Computation(
            role.name, lane.arguments, operands, out, siblings, *max(roundoffs)
        )
        typical, bound, _ = allowance(computation, role.standard)
        underflow = max(ours[0].spacing, theirs[0].spacing) * math.sqrt(out.size)
        typical, bound = (typical + underflow) / out.norm, (bound + SAFETY * underflow) / out.norm
        if role.signature.traits & COLLECTIVE:  # other ranks bring errors of their own
            bound += (
                8 * SAFETY * max(worst, self._inquiry.roundoff, self._inquiry.history.remote.error)
            )
        if worst > LINEAR_LIMIT and role.name not in ("add", "sub", "cat", "lerp"):
            bound = math.inf
        return min(typical, 1.0), bound

    def _over_both_runs(self, operand: Operand, theirs: int) -> Operand:
        """A slope must hold over the range of both tensors, where they have one scale."""
        other = self._inquiry.reference.statistics(theirs)
        if other is not None and other[0] < 2 * operand.norm < 4 * other[0]:
            operand.low, operand.high = min(operand.low, other[1]), max(operand.high, other[2])
        return operand
