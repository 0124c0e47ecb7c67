"""How far apart two healthy runs' results of one call may be. docs/rounding.md has the method."""

import math
from typing import NamedTuple

from trainprobe.numerics.operands import Computation
from trainprobe.numerics.rounding import SAFETY
from trainprobe.operators.entry import Role, Rule
from trainprobe.operators.rules.summing import attention
from trainprobe.operators.table import lookup

# Operators with no rule include solvers and recurrences, whose conditioning can be anything.
_UNKNOWN_STANDARD_GAIN = 8.0
GENERIC = "generic"  # as the name of the rule


class Allowance(NamedTuple):
    """L2 distances."""

    typical: float  # if the errors are spread evenly and independently
    bound: float  # beyond this, neither they nor rounding explain the difference
    rule: str  # the name of the function in `rules` that gave them, or GENERIC


def allowance(call: Computation, standard: bool) -> Allowance:
    """Returns what rounding explains of one result. `standard` is false for a custom operator."""
    op = lookup(call.operator)
    rule = op.rule if standard else None
    if rule is None and Role.ATTENTION in op.roles:
        rule = attention
    name = rule.__name__ if rule else GENERIC
    try:
        found = _by_rule(call, rule)
        if found is None:
            name = GENERIC
            found = _unknown(call, standard)
    except (OverflowError, ZeroDivisionError):
        return Allowance(math.inf, math.inf, name)
    typical = math.hypot(found[0], call.roundoff * call.out.norm)
    bound = SAFETY * typical + found[1]
    if math.isnan(bound):
        return Allowance(math.inf, math.inf, name)
    return Allowance(typical, bound, name)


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
