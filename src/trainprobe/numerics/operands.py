"""What the rounding model knows of a call: sizes and norms, never elements."""

import math
from typing import Any

from msgspec import Struct


class Operand(Struct, gc=False):
    name: str
    shape: tuple[int, ...]
    size: int
    norm: float  # L2, without mask fills
    low: float
    high: float
    error: float = 0.0  # L2 distance from the other run's tensor
    is_gradient: bool = False  # known only for an operator without a rule

    @property
    def relative(self) -> float:
        return self.error / self.norm if self.norm else 0.0

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.size)

    @property
    def rms_error(self) -> float:
        return self.error / math.sqrt(self.size)

    @property
    def peak(self) -> float:
        return min(max(-self.low, self.high), self.norm)

    @property
    def least(self) -> float:
        """The smallest magnitude, or 0 where that is not known."""
        return max(self.low, -self.high, 0.0)

    def spread_to(self, other: "Operand") -> float:
        """How much a norm grows when this is broadcast to `other`."""
        return math.sqrt(max(other.size / self.size, 1.0))


class Computation(Struct, gc=False):
    """One result of one call."""

    operator: str
    arguments: dict[str, Any]
    inputs: list[Operand]  # the floating ones, none empty
    out: Operand
    siblings: list[Operand]  # all of the call's results
    roundoff: float  # of the lowest-precision dtype involved
    wide_roundoff: float  # of the dtype that kernels accumulate in
    forward_gain: float = 0.0  # in backward: how its forward call scaled that input, if known
    has_zeros: bool = False  # in backward: many, as a kink or a maximum leaves in a gradient

    def input(self, *names: str) -> Operand | None:
        return next((operand for operand in self.inputs if operand.name in names), None)

    def number(self, *names: str, default: float) -> float:
        for name in names:
            value = self.arguments.get(name)
            if isinstance(value, int | float) and math.isfinite(value):
                return float(value)
        return default


def quotient(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.inf if numerator else 0.0
