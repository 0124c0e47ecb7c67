"""Makes up a tensor that fits a fingerprint: its range, mean, norm, zeros and mask."""

import math
import re

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics.fingerprint import Fingerprint, is_mask_fill
from trainprobe.replay.invocation import Array

_RISING = re.compile(r"offsets|cum_seq|cu_seq|sorted_sequence|boundaries|crow|offset2bag")
_MOST_DRAWS = 1 << 17  # a draw is slow, and so many give the mean to 0.3% of the deviation
_CHUNK = 1 << 14  # stays in the cache


def generate(
    found: Fingerprint,
    shape: tuple[int, ...],
    dtype: np.dtype[np.generic],
    chance: np.random.Generator,
    argument: str = "",
    ignored: int | None = None,
) -> Array:
    """Integers stay within the recorded range, and so are valid indices. `ignored` is a label
    outside that range."""
    is_complex = dtype.kind == "c"
    size = math.prod(shape) * (1 + is_complex)
    values: Array
    if _is_listed(found, size):
        values = np.clip(found.sketch, found.minimum, found.maximum)
    elif dtype.kind in "biu":
        values = _integers(found, size, chance, ignored)
        values = np.sort(values) if _RISING.search(argument) else values
    elif found.minimum != found.minimum and not found.masked:
        values = np.zeros(size)
    elif found.masked and not is_complex:
        values = _masked(found, size, shape[-1] if shape else 1, chance)
    else:
        values = _floats(found, size, chance)
    values = np.array(values, np.float64).view(np.complex128) if is_complex else values
    return np.asarray(values).astype(dtype).reshape(shape)


def _is_listed(found: Fingerprint, size: int) -> bool:
    """A small tensor's sketch is its elements."""
    odd = found.nan or found.posinf or found.masked
    exact = isinstance(found.maximum, float) or max(found.maximum, -found.minimum) < 2**24
    return len(found.sketch) == size > 0 and exact and not odd


def _integers(
    found: Fingerprint, size: int, chance: np.random.Generator, ignored: int | None
) -> Array:
    if not size:
        return np.zeros(0, np.int64)
    low, high = int(found.minimum), int(found.maximum)
    kind = np.uint64 if high >= 2**63 else np.int64
    if low == ignored and low < 0 <= high:
        labels = chance.integers(0, high, size, endpoint=True)
        return np.where(chance.random(size) < 0.1, low, labels)
    if high == ignored and low < high:  # the largest real label is not known
        return np.where(chance.random(size) < 0.1, high, low)
    values = chance.integers(low + (low == 0 < high), high, size, kind, endpoint=True)
    values[values == 0] = high or low
    values[chance.permutation(size)[: found.zeros]] = 0
    return values


def _floats(found: Fingerprint, size: int, chance: np.random.Generator) -> NDArray[np.float64]:
    """A beta distribution meets any range, mean and variance."""
    low, high = float(found.minimum), float(found.maximum)
    finite = size - found.nan - found.posinf - found.neginf
    others = max(finite - found.zeros, 1)
    width = high - low
    if not 0 < width < math.inf:
        return np.full(size, high)
    mean = found.mean * finite / others
    middle = min(max((mean - low) / width, 1e-9), 1 - 1e-9)
    variance = (found.norm / width) ** 2 / others - (mean / width) ** 2
    total = min(max(middle * (1 - middle) / max(variance, 1e-18) - 1, 1e-2), 1e9)
    drawn = low + width * chance.beta(middle * total, (1 - middle) * total, min(size, _MOST_DRAWS))
    values = drawn if size == drawn.size else _between(np.sort(drawn), size, chance)
    if found.zeros:
        values[chance.random(size, np.float32) < found.zeros / finite] = 0.0
    values[chance.choice(size, 2, replace=False)] = low, high
    return values


def _between(quantiles: Array, size: int, chance: np.random.Generator) -> NDArray[np.float64]:
    """More values of the same distribution. Interpolating keeps them distinct."""
    values, gaps = np.empty(size), np.diff(quantiles)
    for start in range(0, size, _CHUNK):
        part = chance.random(out=values[start : start + _CHUNK])
        part *= gaps.size
        below = part.astype(np.intp)
        part -= below
        part *= gaps.take(below, mode="clip")
        part += quantiles.take(below, mode="clip")
    return values


def _masked(
    found: Fingerprint, size: int, row: int, chance: np.random.Generator
) -> NDArray[np.float64]:
    """Fills go to the ends of rows, and leave each row an element."""
    body = size - found.masked
    values = chance.normal(0.0, found.body_norm / math.sqrt(max(body, 1)), size)
    fill = found.minimum if is_mask_fill(found.minimum) else -math.inf
    kept = max(round(row * body / size), int(body > 0))
    values.reshape(-1, row)[:, kept:] = fill
    return values
