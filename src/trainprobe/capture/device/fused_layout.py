"""What the host and the fused kernel agree on: how a tensor is walked, and what comes back.

The kernel sees a tensor as runs of consecutive indices, with up to four dimensions around them. A
slot is the part of one run that lies in one row of 64 indices, and so has one set of keys.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics.fingerprint import (
    BUCKETS,
    PLAIN_EXPONENTS,
    Fingerprint,
    encode,
    merge,
    plain_layout,
    rescale,
)
from trainprobe.numerics.placement import Placement

# Eight threads share a slot, so each computes its keys once for eight elements.
SHARERS = 8
THREADS = 128
# Neither depends on the device, so the order of the sums depends on the tensor alone.
MAX_PROGRAMS = 1024
MIN_TURNS = 8  # of a program's loop, to repay the reductions at its end

# A record is WIDTH 64-bit words: the sketch, then sums of floats, sums of integers, and maxima.
SUM, SQUARES, BODY_SQUARES = range(BUCKETS, BUCKETS + 3)
HASH, MASK_HASH, COUNT, NONZERO, NAN, POSINF, NEGINF, MASKED = range(BUCKETS + 3, BUCKETS + 11)
NOT_LOW, HIGH = BUCKETS + 11, BUCKETS + 12  # as integers of the same order; the first inverted
# In scratch record n, these two tell which records add up to result n.
FIRST, PARTS = BUCKETS + 13, BUCKETS + 14
WIDTH = BUCKETS + 16

# Float64 values are parted by size at 2**±BAND_EDGE, and each band is summed at a scale of its
# own, where squares neither overflow nor vanish.
BAND_EDGE, BAND_EXPONENT, BANDS = 400, 600, 3

_PLAIN = plain_layout(BUCKETS)
_OUTER = 4
_INT32_ROOM = 2**31 - 2**20  # the kernel counts slots in 32 bits, and a little past the last
_WIDE_INTEGERS = ("int32", "uint32", "int64", "uint64")


class Plan(NamedTuple):
    """One launch. The sizes and strides are in `geometry`, in the order of the kernel's own."""

    dtype: str
    programs: int
    bands: int
    geometry: tuple[int, ...]
    reach: int  # in elements, from the first to just past the last
    length: int  # of the sketch


class _Dim(NamedTuple):
    size: int
    stride: int
    index_stride: int


_NO_DIM = _Dim(1, 0, 0)


def plan_for(
    dtype: str, shape: Sequence[int], strides: Sequence[int], placement: Placement
) -> Plan | None:
    """None if the tensor is empty, or past what the kernel can walk."""
    if 0 in shape:
        return None
    dims = _joined(list(map(_Dim, shape, strides, placement.strides)))
    reach = 1 + sum((dim.size - 1) * dim.stride for dim in dims)
    run = dims.pop(0) if dims and dims[0].index_stride == 1 else _NO_DIM
    if len(dims) > _OUTER:
        return None
    period = math.gcd(BUCKETS, *(dim.index_stride for dim in dims))
    latest_start = BUCKETS - period + placement.offset % period
    rows = -(-(latest_start + run.size) // BUCKETS)
    slots = rows * math.prod(dim.size for dim in dims)
    if max(slots, run.stride) > _INT32_ROOM:
        return None
    # The first dimension turns faster than a run's rows. In a transpose, that lets neighbouring
    # slots share their cache lines.
    dims.sort(key=lambda dim: dim.stride)
    if len(dims) < _OUTER and not (dims and dims[0].stride < run.stride):
        dims.insert(0, _NO_DIM)
    sizes, steps, index_steps = zip(*dims, *[_NO_DIM] * (_OUTER - len(dims)), strict=True)
    geometry = (slots, rows, run.stride, *sizes[:-1], run.size, placement.offset)
    programs = min(-(-slots * SHARERS // (THREADS * MIN_TURNS)), MAX_PROGRAMS)
    bands = BANDS if dtype == "float64" else 1
    length = min(placement.global_count, BUCKETS)
    return Plan(dtype, programs, bands, (*geometry, *steps, *index_steps), reach, length)


def _joined(dims: list[_Dim]) -> list[_Dim]:
    """Innermost first, without those of size 1, and with those that step as one made one."""
    joined: list[_Dim] = []
    for dim in reversed(dims):
        if dim.size == 1:
            continue
        size, stride, index_stride = joined[-1] if joined else _NO_DIM
        if joined and (dim.stride, dim.index_stride) == (size * stride, size * index_stride):
            joined[-1] = _Dim(size * dim.size, stride, index_stride)
        else:
            joined.append(dim)
    return joined


def read(words: NDArray[np.int64], plans: Sequence[Plan]) -> list[bytes]:
    """The fingerprints in a table of records, which has one for each band of each plan."""
    table = words.reshape(-1, WIDTH)
    ranks = table[:, NOT_LOW : HIGH + 1] ^ np.array([-1, 0])
    ranges = (ranks ^ ((ranks >> 63) & (2**63 - 1))).view(np.float64)
    is_plain, plain = _as_plain(table, ranges)

    def part(row: int, plan: Plan, exponent: int) -> tuple[Fingerprint, int]:
        ends = ranks[row] if plan.dtype in _WIDE_INTEGERS else ranges[row]
        return _part(table[row], ends.tolist(), plan, exponent)

    found, row, size = [], 0, _PLAIN.itemsize
    for plan in plans:
        if plan.bands > 1:
            bands = [part(row + band, plan, (band - 1) * BAND_EXPONENT) for band in range(BANDS)]
            found.append(encode(merge(bands)))
        elif is_plain[row] and plan.length == BUCKETS and "float" in plan.dtype:
            found.append(plain[row * size : (row + 1) * size])
        else:
            found.append(encode(part(row, plan, 0)[0]))
        row += plan.bands
    return found


@np.errstate(all="ignore")
def _as_plain(table: NDArray[np.int64], ranges: NDArray[np.float64]) -> tuple[list[bool], bytes]:
    """Encodes all records at once as ordinary floats, and says for which that is right."""
    floats, (low, high) = table.view(np.float64), ranges.T + 0.0
    out = np.zeros(len(table), _PLAIN)
    out["hash"], out["length"] = table[:, HASH].view(np.uint64), BUCKETS
    out["minimum"], out["maximum"], out["sketch"] = low, high, floats[:, :BUCKETS]
    out["mean"] = (floats[:, SUM] / table[:, COUNT]).clip(low, high)
    out["norm"], out["zeros"] = np.sqrt(floats[:, SQUARES]), table[:, COUNT] - table[:, NONZERO]
    exponents = np.frexp(np.abs(floats[:, :BUCKETS]).max(1))[1]
    is_plain = (np.abs(exponents) <= PLAIN_EXPONENTS) & ~table[:, NAN : MASKED + 1].any(1)
    return is_plain.tolist(), out.tobytes()


def _part(
    record: NDArray[np.int64], ends: list[Any], plan: Plan, exponent: int
) -> tuple[Fingerprint, int]:
    floats, tallies = record.view(np.float64), record[HASH:NOT_LOW].view(np.uint64).tolist()
    total, squares, body_squares = floats[SUM:HASH].tolist()
    hashed, mask_hash, count, nonzero, nan, posinf, neginf, masked = tallies
    finite, scale = count - nan - posinf - neginf, 2.0**exponent
    low, high = ends
    if not finite:
        low = high = math.nan
    elif plan.dtype in _WIDE_INTEGERS:
        low, high = (rank + (plan.dtype == "uint64") * 2**63 for rank in ends)
    elif "float" in plan.dtype:
        low, high = low + 0.0, high + 0.0
    else:
        low, high = int(low), int(high)
    mean = float(min(max(total / finite * scale, low), high)) if finite else math.nan
    sketch = floats[: plan.length]
    return Fingerprint(
        hashed, low, high, mean, math.sqrt(squares) * scale, nan, posinf, neginf,
        count - nonzero, masked, mask_hash, math.sqrt(body_squares) * scale,
        rescale(sketch, exponent) if exponent else sketch,
    ), count  # fmt: skip
