"""Compares two saved tensors element by element, in chunks of bounded size."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trainprobe.numerics.casts import paired_chunks
from trainprobe.numerics.fingerprint import is_mask_fill
from trainprobe.schema.dtypes import FloatFormat, float_format

_KEPT = 17  # the largest errors: enough to tell a few stray elements from a heavy tail
_BAD_SHARE = 1 / 8  # an element is bad if its error is at least this share of the largest
_Floats = NDArray[np.float64]


class ElementMetrics(Struct, frozen=True):
    """Over the elements that are finite in both tensors, and not mask fills in both.

    With `nonfinite_mismatches`, the cosine and the errors leave out the worst elements and may read
    as a match, so no report shows them. The two shares count those elements as far off.
    """

    cosine: float
    distance: float
    max_abs_error: float
    max_rel_error: float
    within_0_1_percent: float
    within_0_5_percent: float
    max_ulp: float  # in the coarser of the two dtypes
    mean_ulp: float
    nonfinite_mismatches: int
    worst: int  # flat index of the largest error
    worst_reference: float
    runner_up: float  # the largest error after the worst few


def _chunks(
    reference: NDArray[Any], suspect: NDArray[Any]
) -> Iterator[tuple[int, _Floats, _Floats, NDArray[np.bool_]]]:
    """Offset, reference, absolute error with its sign, and where only one side is non-finite."""
    for start, left, right in paired_chunks(reference, suspect):
        a, b = np.array(left, np.float64), np.array(right, np.float64)
        finite = np.isfinite(a) & np.isfinite(b)
        alike = (a == b) | (np.isnan(a) & np.isnan(b))
        fills = is_mask_fill(a) & is_mask_fill(b)
        skipped = ~finite | fills
        a[skipped] = b[skipped] = 0
        yield start, a, b - a, ~(finite | alike | fills)


def as_real(array: NDArray[Any]) -> NDArray[Any]:
    """Complex numbers as pairs, along a last axis."""
    if array.dtype.kind != "c":
        return array
    return array.reshape(-1).view(array.real.dtype).reshape(*array.shape, 2)


def _spacing(values: _Floats, number: FloatFormat | None) -> _Floats:
    if number is None:
        return np.ones_like(values)
    binade = np.where(values == 0, 0.0, np.ldexp(1.0, np.frexp(values)[1] - 1))
    return np.maximum(2 * number.roundoff * binade, number.spacing)


@np.errstate(all="ignore")
def compare_elements(reference: NDArray[Any], suspect: NDArray[Any]) -> ElementMetrics:
    """The two have the same number of real elements."""
    formats = (float_format(x.dtype.name) for x in (reference, suspect))
    coarser = max(filter(None, formats), key=lambda number: number.roundoff, default=None)
    sums = np.zeros(7)  # a.a, b.b, a.b, d.d, close, fairly close, ulps
    max_rel = max_ulp = worst_reference = 0.0
    largest, worst, mismatches = np.zeros(_KEPT), 0, 0
    for start, a, signed, mismatched in _chunks(reference, suspect):
        b, error = a + signed, np.abs(signed)
        relative = np.where(error == 0, 0.0, error / np.abs(a))
        ulps = error / _spacing(a, coarser)
        close = (np.count_nonzero((relative <= limit) & ~mismatched) for limit in (1e-3, 5e-3))
        sums += np.array([a @ a, b @ b, a @ b, error @ error, *close, ulps.sum()])
        max_rel = max(max_rel, float(relative[a != 0].max(initial=0.0)))
        max_ulp, mismatches = max(max_ulp, float(ulps.max())), mismatches + int(mismatched.sum())
        if error[at := int(error.argmax())] > largest.max():
            worst, worst_reference = start + at, float(a[at])
        largest = np.partition(np.concatenate([largest, error]), -_KEPT)[-_KEPT:]
    aa, bb, ab, dd, near, fairly_near, total_ulps = sums.tolist()
    count, norms = max(reference.size, 1), math.sqrt(aa) * math.sqrt(bb)
    return ElementMetrics(
        cosine=min(ab / norms, 1.0) if norms else float(aa == bb),
        distance=math.sqrt(dd),
        max_abs_error=float(largest.max()),
        max_rel_error=max_rel,
        within_0_1_percent=near / count if reference.size else 1.0,
        within_0_5_percent=fairly_near / count if reference.size else 1.0,
        max_ulp=max_ulp,
        mean_ulp=total_ulps / count,
        nonfinite_mismatches=mismatches,
        worst=worst,
        worst_reference=worst_reference,
        runner_up=float(largest.min()),
    )


@np.errstate(all="ignore")
def locate_errors(reference: NDArray[Any], suspect: NDArray[Any], metrics: ElementMetrics) -> str:
    """Where the bad elements lie: one element, a row, a channel, a tail, or all over."""
    shape, limit = suspect.shape or (1,), _BAD_SHARE * metrics.max_abs_error
    low, high = list(shape), [-1] * len(shape)
    count, first = 0, None
    for start, _, signed, mismatched in _chunks(reference, suspect):
        bad = mismatched if metrics.nonfinite_mismatches else np.abs(signed) > limit
        flat = np.flatnonzero(bad) + start
        if flat.size:
            count, first = count + flat.size, int(flat[0]) if first is None else first
            for axis, indices in enumerate(np.unravel_index(flat, shape)):
                low[axis] = min(low[axis], int(indices.min()))
                high[axis] = max(high[axis], int(indices.max()))
    if first is None:
        return "no element differs"
    if count == 1:
        return f"one bad element, at {low}"
    bad_elements, size = f"{count:,} bad elements", math.prod(shape)
    fixed = [axis for axis, n in enumerate(shape) if n > 1 and low[axis] == high[axis]]
    free = [axis for axis, n in enumerate(shape) if n > 1 and axis not in fixed]
    if fixed and free == [len(shape) - 1] and 4 * (high[-1] - low[-1] + 1) > shape[-1]:
        return f"{bad_elements}, all in the row {low[:-1]}"
    if first >= size * 3 / 4 and 4 * count >= size - first:
        return f"{bad_elements}, all in the tail: the last {size - first:,} of {size:,}"
    if fixed:
        return f"{bad_elements}, all in channel {low[fixed[-1]]} of axis {fixed[-1]}"
    for axis in reversed(free):
        if low[axis] >= shape[axis] * 3 / 4 and count > 8:
            return f"{bad_elements}, all in the tail of axis {axis}, from index {low[axis]}"
    return f"{bad_elements} of {size:,}, spread over the tensor"
