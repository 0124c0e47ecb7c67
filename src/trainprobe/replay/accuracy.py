"""Holds one result against its reference, in chunks of bounded size."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics.elements import as_real
from trainprobe.operators.entry import EXACT
from trainprobe.replay.invocation import Array
from trainprobe.replay.standards import ELEMENTWISE, Limits
from trainprobe.schema.dtypes import FloatFormat, float_format

_CHUNK = 1 << 15  # stays in the cache
_EXPONENT = np.uint64(0x7FF << 52)
# One element may err by this many times the L2 limit's share: a Gaussian never does.
_TAIL = 8.0
Floats = NDArray[np.float64]


class Accuracy(NamedTuple):
    error: float  # relative L2
    bound: float  # what it is allowed to be; 0 where only elements are judged
    bad: NDArray[np.int64]  # flat indices of the elements beyond their own limits
    largest: float  # absolute error
    excess: float  # how many times the limit the worst is; above 1 it has failed


class Comparison:
    """`sensitivity` is how far each element moves for a relative change of 1 in the inputs."""

    def __init__(self, reference: Array, actual: Array, limits: Limits, lenient: bool) -> None:
        """With `lenient`, NaN and Inf on one side only are passed over."""
        self.limits, self._lenient = limits, lenient
        self.number = float_format(actual.dtype.name)
        self.reference, self.actual = as_real(reference).reshape(-1), as_real(actual).reshape(-1)
        self.scale = 0.0  # what an absolute threshold is a share of
        self.rounded_scalars: Floats | None = None  # how far each element moves if they are
        self.sensitivity: Floats | None = None
        self._rms = self._rms_sensitivity = 0.0

    @np.errstate(all="ignore")
    def measure(self) -> Accuracy:
        limits, count = self.limits, max(self.reference.size, 1)
        norm = sensitivity = 0.0
        if limits.standard not in ELEMENTWISE and self.number:
            for part, expected, _ in self._chunks():
                norm = math.hypot(norm, _norm(expected))
                if self.sensitivity is not None:
                    moves = self.sensitivity[part]
                    sensitivity = math.hypot(sensitivity, _norm(moves[np.isfinite(moves)]))
            self._rms, self._rms_sensitivity = (x / math.sqrt(count) for x in (norm, sensitivity))
        distance = largest = excess = total = shifted = 0.0
        bad = [np.empty(0, np.int64)]
        for part, expected, error in self._chunks():
            total = math.hypot(total, _norm(expected))
            if not error.any():
                continue
            allowed = self._allowed(part, expected)
            error[np.isinf(allowed)] = 0.0
            largest = max(largest, float(error.max()))
            distance = math.hypot(distance, _norm(error[np.isfinite(error)]))
            if (beyond := np.flatnonzero(error > allowed)).size:
                bad.append(beyond + part.start)
                excess = max(excess, float((error[beyond] / allowed[beyond]).max()))
            if self.rounded_scalars is not None:
                shifted = math.hypot(shifted, _norm(self.rounded_scalars[part]))
        bound = 0.0
        if limits.standard not in ELEMENTWISE and self.number:
            bound = (limits.own + limits.wide) * norm + (limits.wide + limits.narrow) * sensitivity
            bound += limits.floor * math.sqrt(count) + shifted
            excess = max(excess, distance / bound)
        total = total or distance or 1.0
        return Accuracy(distance / total, bound / total, np.concatenate(bad), largest, excess)

    @np.errstate(all="ignore")
    def allowances(self) -> Floats:
        """Each element's limit, as of the last measurement."""
        parts = [self._allowed(part, expected) for part, expected, _ in self._chunks()]
        return np.concatenate([np.empty(0), *parts])

    @np.errstate(all="ignore")
    def distances(self, other: Array, at: NDArray[np.int64] | None = None) -> Floats:
        """From another reference, or some of its elements. Infinite where none can be given."""
        theirs = as_real(other).reshape(-1)
        ours = self.reference if at is None else self.reference[at]
        if theirs.size != ours.size:
            return np.full(ours.size, np.inf)
        if self.number is None:
            return np.where(ours != theirs, np.inf, 0.0)
        moved = np.abs(theirs.astype(np.float64) - ours)
        moved[(ours == theirs) | (np.isnan(ours) & np.isnan(theirs))] = 0.0
        return np.where(np.isnan(moved), np.inf, moved)

    def _chunks(self) -> Iterator[tuple[slice, Floats, Floats]]:
        """The reference, and the absolute error: infinite where only one side is a number."""
        for start in range(0, self.reference.size, _CHUNK):
            part = slice(start, start + _CHUNK)
            expected, found = self.reference[part], self.actual[part]
            if self.number is None:
                differs = expected != found
                yield part, np.ones(expected.size), differs.astype(np.float64)
                continue
            expected, found = expected.astype(np.float64, copy=False), found.astype(np.float64)
            error = np.abs(found - expected)
            if not math.isfinite(error.sum()) or np.abs(expected).max() > self.number.largest:
                expected, error = self._beyond_range(expected, found, self.number)
            yield part, expected, error

    def _beyond_range(
        self, expected: Floats, found: Floats, number: FloatFormat
    ) -> tuple[Floats, Floats]:
        """A result that the dtype cannot hold rightly overflows."""
        top = number.largest
        overflows = (np.abs(expected) > top) & np.isnan(found) & (number.roundoff > 2.0**-8)
        alike = overflows | (np.isnan(expected) & np.isnan(found))
        error = np.abs(found.clip(-top, top) - expected.clip(-top, top))
        one_sided = np.isnan(error) | (np.isinf(found) & (error > top * number.roundoff * 8))
        one_sided |= np.isinf(expected) & (error > 0)
        error[one_sided] = 0.0 if self._lenient else np.inf
        error[alike] = 0.0
        return np.where(np.abs(expected) <= top, expected, 0.0), error

    def _allowed(self, part: slice, expected: Floats) -> Floats:
        limits, number = self.limits, self.number
        size = np.abs(expected)
        if number is None:
            allowed = np.zeros(size.size)
        elif limits.standard == EXACT:
            is_held = expected.astype(self.actual.dtype).astype(np.float64) == expected
            allowed = np.where(is_held, 0.0, 0.501 * _ulp(size, number))
        elif limits.standard in ELEMENTWISE:
            allowed = (limits.own + limits.wide) * size + (limits.floor + limits.wide * self.scale)
            if limits.ulps:
                allowed += limits.ulps * _ulp(size, number)
        else:
            spread = limits.wide * self._rms + (limits.wide + limits.narrow) * self._rms_sensitivity
            allowed = _TAIL / 2 * (limits.own + limits.wide) * size
            allowed += _TAIL * (spread + limits.floor / 4)
        if self.sensitivity is not None:
            gain = 1.0 if limits.standard in ELEMENTWISE else _TAIL
            moves = self.sensitivity[part]
            weight = gain * (limits.narrow + limits.wide)
            allowed += np.where(np.isinf(moves), np.inf, weight * moves)
        if self.rounded_scalars is not None:
            allowed += self.rounded_scalars[part]
        return allowed


def peak(array: Array) -> float:
    """The largest finite magnitude."""
    flat, largest = as_real(array).reshape(-1), 0.0
    for start in range(0, flat.size, _CHUNK):
        sizes = np.abs(flat[start : start + _CHUNK].astype(np.float64))
        top = float(sizes.max())
        largest = max(largest, top if top < math.inf else sizes[sizes < np.inf].max(initial=0.0))
    return largest


def _ulp(size: Floats, number: FloatFormat) -> Floats:
    binade = (size.view(np.uint64) & _EXPONENT).view(np.float64)
    return np.maximum(2 * number.roundoff * binade, number.spacing)


def _norm(x: Floats) -> float:
    squares = float(np.einsum("i,i->", x, x))  # not BLAS, whose threads would fight the trainer's
    if 1e-280 < squares < math.inf:
        return math.sqrt(squares)
    top = float(np.abs(x).max(initial=0.0))
    return top * math.sqrt(np.square(x / top).sum()) if 0 < top < math.inf else top
