"""The few elements of a tensor that are kept raw. Their places are part of the stored format."""

import math
from collections.abc import Iterable
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from trainprobe.schema.dtypes import float_format
from trainprobe.schema.records import SAMPLED, Sample


@lru_cache(maxsize=4096)
def sampled(size: int) -> slice:
    """Of the elements in row-major order. The stride shares no factor with any length of the
    tensor, so the sample crosses its rows and its columns."""
    stride = max(-(-size // SAMPLED), 1)
    while size and math.gcd(stride, size) > 1:
        stride += 1
    return slice(0, size, stride)


@cache
def resolution(dtype: str) -> tuple[float, float]:
    """The roundoff and the least spacing of a sample, which is stored as float32."""
    formats = [each for each in (float_format(dtype), float_format("float32")) if each]
    return max(each.roundoff for each in formats), max(each.spacing for each in formats)


def elements(sample: Sample) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):
        return np.frombuffer(sample.elements, "<f4").astype(np.float64)


def rows(samples: Iterable[Sample | None]) -> NDArray[np.float64]:
    """One for each sample, filled up with NaN."""
    stored = ((each.elements if each else b"").ljust(4 * SAMPLED, b"\xff") for each in samples)
    with np.errstate(invalid="ignore"):
        return np.frombuffer(b"".join(stored), "<f4").astype(np.float64).reshape(-1, SAMPLED)


def row_quantiles(table: NDArray[np.float64], *shares: float) -> list[NDArray[np.float64]]:
    """Of the entries that are not NaN. np.nanquantile loops over the rows in Python."""
    ordered, last = np.sort(table, axis=1), np.maximum((~np.isnan(table)).sum(axis=1) - 1, 0)
    return [ordered[np.arange(len(table)), np.rint(share * last).astype(int)] for share in shares]
