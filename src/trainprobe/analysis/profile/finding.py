"""What to change, and what a step would gain by it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec import Struct, structs

LEAST_SHARE = 0.02  # of a step. Timing a step twice shows about as much.
WHOLE_STEP = "the whole step"
_OF_SEVERAL_PLACES = ("python", "cpu operator", "slow call", "host sync", "ai cpu")


class Finding(Struct, kw_only=True):
    kind: str
    time_us: float  # what a mean step gains by the advice
    where: str
    detail: str
    advice: str
    ranks: list[int] = []

    @property
    def key(self) -> tuple[str, str]:
        """What ranks and captures have in common. A kind with one finding may vary its place."""
        return self.kind, self.where * (self.kind in _OF_SEVERAL_PLACES)


def ranked(findings: Iterable[Finding], step_us: float) -> list[Finding]:
    kept = (each for each in findings if each.time_us > LEAST_SHARE * step_us)
    return sorted(kept, key=lambda each: -each.time_us)


def averaged(weighted: Iterable[tuple[list[Finding], int]]) -> list[Finding]:
    """Over captures of one rank, each with its number of steps."""
    found: dict[tuple[str, str], Finding] = {}
    captures = list(weighted)
    steps = sum(count for _, count in captures)
    for findings, count in captures:
        for each in findings:
            own = found.setdefault(each.key, structs.replace(each, time_us=0.0))
            own.time_us += each.time_us * count / steps
    return ranked(found.values(), 0.0)


def heaviest(names: Any, weights: Any, texts: list[str]) -> tuple[str, float]:
    """The text with the most weight, and its share."""
    totals: dict[str, float] = defaultdict(float)
    numbers, inverse = np.unique(names, return_inverse=True)
    for number, weight in zip(numbers.tolist(), np.bincount(inverse, weights), strict=True):
        totals[texts[number]] += weight
    whole = sum(totals.values())
    totals.pop("", None)
    best = max(totals, key=totals.__getitem__, default="")
    return best, float(totals[best] / whole) if best and whole else 0.0


def stack_of(module: str) -> str:
    """`layers.3.mlp` is of `layers.*.mlp`, and `Block_3/Linear_7` of `Block/Linear`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", re.sub(r"_\d+(?=/|$)", "", module))
