"""Whether two tensors hold the same numbers, exactly or but for one conversion of dtype."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.schema.dtypes import float_format, numpy_dtype, roundoff

_CHUNK = 1 << 18
_VARIED = 16
_HALVES = ("bfloat16", "float16")
# Only subnormal numbers err by more than a roundoff. Up to this, bfloat16 would do little better.
_HARMLESS_ERROR = 0.01
# Weight decay leaves dead channels that any 16-bit copy flushes, and fp8 flushes a few percent.
_FLUSHED_SHARE, _FEW = 0.25, 4
_MASK_FILL = 1e4  # larger elements would hide the error of all others


def paired_chunks(
    a: NDArray[Any], b: NDArray[Any]
) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
    """The flat offset, and the next elements of two tensors of one size."""
    left, right = a.reshape(-1), b.reshape(-1)
    for start in range(0, left.size, _CHUNK):
        yield start, left[start : start + _CHUNK], right[start : start + _CHUNK]


@np.errstate(all="ignore")
def unequal(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.bool_]:
    """Element by element. A NaN equals a NaN."""
    if a.dtype != b.dtype and not (a.dtype.kind in "biu" and b.dtype.kind in "biu"):
        wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
        a, b = a.astype(wide), b.astype(wide)
    found: NDArray[np.bool_] = (a != b) & ((a == a) | (b == b))
    return found


def are_equal(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return all(
        (x.dtype == y.dtype and x.tobytes() == y.tobytes()) or not unequal(x, y).any()
        for _, x, y in paired_chunks(a, b)
    )


def is_varied(array: NDArray[Any]) -> bool:
    """A few round numbers, such as ones, fit a low-precision dtype without a cast to it."""
    start = np.atleast_1d(array).flat[:_CHUNK]
    return len(np.unique(start.astype(np.float64))) >= _VARIED


def lowest_precision_dtype(array: NDArray[Any]) -> str:
    """The coarsest usual dtype that holds its elements: saving often widens them."""
    dtype = array.dtype.name
    if not is_varied(array):
        return dtype
    narrower = (name for name in (*_HALVES, "float32") if 0 < roundoff(dtype) < roundoff(name))
    return next((name for name in narrower if _rounds_to(array, array, name)), dtype)


def explaining_cast(a: NDArray[Any], b: NDArray[Any]) -> str | None:
    """The dtype whose rounding makes one of two unequal, real tensors from the other."""
    types = a.dtype.name, b.dtype.name
    if not all(map(roundoff, types)):
        return None
    for source, result in (a, b), (b, a):
        # The result may have been widened again since.
        for dtype in dict.fromkeys((result.dtype.name, *_HALVES)):
            if dtype != source.dtype.name and _rounds_to(source, result, dtype):
                return dtype
    if types[0] != types[1] and _have_one_source(a, b):
        return max(types, key=roundoff)
    return None


@np.errstate(all="ignore")
def underflow(a: NDArray[Any], b: NDArray[Any], dtype: str) -> str | None:
    """Of a tensor and its cast to `dtype`: what was lost beyond rounding, if anything."""
    flushed = nonzero = 0
    error = norm = 0.0
    for _, left, right in paired_chunks(a, b):
        x, y = left.astype(np.float64), right.astype(np.float64)
        is_ordinary = (np.abs(x) < _MASK_FILL) & (np.abs(y) < _MASK_FILL)
        x, y = np.where(is_ordinary, x, 0), np.where(is_ordinary, y, 0)
        flushed += int(np.count_nonzero((x == 0) != (y == 0)))
        nonzero += int(np.count_nonzero((x != 0) | (y != 0)))
        error += float(np.square(x - y).sum())
        norm += float(np.maximum(x * x, y * y).sum())
    is_inexact = error > max(2 * roundoff(dtype), _HARMLESS_ERROR) ** 2 * norm
    is_sparse = flushed >= min(_FEW, nonzero) and flushed > _FLUSHED_SHARE * nonzero
    if is_sparse:
        return f"{flushed:,} of its {nonzero:,} nonzero elements underflowed to 0 in {dtype}"
    return f"it is too small for {dtype}, which keeps few of its digits" if is_inexact else None


@np.errstate(all="ignore")
def _rounds_to(source: NDArray[Any], result: NDArray[Any], dtype: str) -> bool:
    """An overflow is not rounding."""
    for _, x, y in paired_chunks(source, result):
        wide = x.astype(np.float64 if x.itemsize > 4 else np.float32)
        rounded = wide.astype(numpy_dtype(dtype))
        if not are_equal(rounded, y) or (np.isfinite(wide) != np.isfinite(rounded)).any():
            return False
    return True


@np.errstate(all="ignore")
def _have_one_source(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """As a float16 and a bfloat16 copy of one float32 tensor have: half a step from it each."""
    formats = [number for x in (a, b) if (number := float_format(x.dtype.name))]
    for _, left, right in paired_chunks(a, b):
        x, y = left.astype(np.float64), right.astype(np.float64)
        binade = np.ldexp(0.5, np.frexp(np.maximum(np.abs(x), np.abs(y)))[1])
        reach = sum(np.maximum(each.roundoff * binade, each.spacing / 2) for each in formats)
        if (unequal(x, y) & ~(np.abs(x - y) <= reach)).any():
            return False
    return True
