"""How far apart two healthy runs' results of one call may be. docs/rounding.md has the method."""

import math
from collections.abc import Callable
from typing import NamedTuple

from trainprobe.numerics import elementwise_rules, reduction_rules
from trainprobe.numerics.operands import Computation

# A sketch may read an input's error 30% low and an output's 40% high, which makes 2; and two
# runs round independently, which makes up to 2 more.
SAFETY = 4.0
# The rules are first-order. Past this relative error in an input they promise nothing.
LINEAR_LIMIT = 0.25
# Operators with no rule include solvers and recurrences, whose conditioning can be anything.
_UNKNOWN_STANDARD_GAIN = 8.0

Rule = Callable[[Computation], tuple[float, float]]
_RULES: dict[str, Rule] = {**elementwise_rules.RULES, **reduction_rules.RULES}


class Allowance(NamedTuple):
    """L2 distances."""

    typical: float  # if the errors are spread evenly and independently
    bound: float  # beyond this, neither they nor rounding explain the difference


def allowance(call: Computation, standard: bool) -> Allowance:
    """`standard` is false for a custom operator."""
    rule = _RULES.get(call.operator) if standard else None
    if rule is None and "attention" in call.operator:
        rule = reduction_rules.attention
    try:
        typical, extra = _by_rule(call, rule) or _unknown(call, standard)
    except (OverflowError, ZeroDivisionError):
        return Allowance(math.inf, math.inf)
    typical = math.hypot(typical, call.roundoff * call.out.norm)
    bound = SAFETY * typical + extra
    return Allowance(typical, bound) if bound == bound else Allowance(math.inf, math.inf)


def _by_rule(call: Computation, rule: Rule | None) -> tuple[float, float] | None:
    try:
        return rule(call) if rule and call.inputs else None
    except (IndexError, ValueError):  # not what the rule is made for, such as a 0-d softmax
        return None


def _unknown(call: Computation, standard: bool) -> tuple[float, float]:
    """Relative errors pass through. Absolute ones do too, in case the operator subtracts."""
    out = call.out
    if not call.inputs:
        return 0.0, 0.0
    relative = math.hypot(*(x.relative for x in call.inputs))
    terms = max(x.size for x in call.inputs) / math.sqrt(out.size)
    typical = (relative + call.wide_roundoff * math.sqrt(terms)) * out.norm
    cancelled = max(x.rms_error + call.roundoff * x.rms for x in call.inputs) * math.sqrt(out.size)
    # A result far smaller than its inputs is more likely scaled than cancelled.
    extra = min(cancelled, _UNKNOWN_STANDARD_GAIN * SAFETY * (typical + call.roundoff * out.norm))
    if standard or "backward" in call.operator or "grad" in call.operator:
        extra += _UNKNOWN_STANDARD_GAIN * SAFETY * (typical + call.roundoff * out.norm)
    return typical, extra
