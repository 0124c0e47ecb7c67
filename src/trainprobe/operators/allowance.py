"""How far apart two healthy runs' results of one call may be. docs/rounding.md has the method."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from trainprobe.numerics.operands import Computation
from trainprobe.numerics.rounding import SAFETY
from trainprobe.operators.entry import Role, Rule
from trainprobe.operators.rules.generic import generic
from trainprobe.operators.rules.summing import attention
from trainprobe.operators.table import lookup

GENERIC = "generic"  # as the name of the rule


class Allowance(NamedTuple):
    """L2 distances."""

    typical: float  # if the errors are spread evenly and independently
    bound: float  # beyond this, neither they nor rounding explain the difference
    rule: str  # the name of the function in `rules` that gave them, or GENERIC


def allowance(call: Computation, standard: bool) -> Allowance:
    """Returns what rounding explains of one result. `standard` is false for a custom operator."""
    op = lookup(call.operator)
    rule = op.rule if standard or op.renamed else None
    if op.renamed:
        names = dict(each.split("=") for each in op.renamed.split())
        call = replace(
            call, inputs=[replace(x, name=names.get(x.name, x.name)) for x in call.inputs]
        )
    if rule is None and Role.ATTENTION in op.roles:
        rule = attention
    name = rule.__name__ if rule else GENERIC
    try:
        found = _by_rule(call, rule)
        if found is None:
            name = GENERIC
            found = generic(call, may_amplify=standard)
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
