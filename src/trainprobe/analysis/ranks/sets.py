"""Sets of ranks as bits of an integer: ten thousand take 1.3 kB, and join in one operation."""

from collections.abc import Iterable
from typing import NamedTuple

from trainprobe.analysis.graph.completeness import spans


class Where(NamedTuple):
    step: int
    rank: int
    call: int


def mask_of(ranks: Iterable[int]) -> int:
    return sum(1 << rank for rank in set(ranks))


def ranks_in(mask: int) -> list[int]:
    return [rank for rank, bit in enumerate(reversed(f"{mask:b}")) if bit == "1"]


def lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def named(mask: int) -> str:
    return f"rank{'s' * (mask.bit_count() > 1)} {spans(ranks_in(mask))}"


def odd_and_usual(masks: Iterable[int]) -> tuple[int, int]:
    """The smallest of several camps and the largest. In a tie, the lowest rank is believed."""
    ordered = sorted(masks, key=lambda mask: (-mask.bit_count(), lowest(mask)))
    return ordered[-1], ordered[0]
