"""The fingerprint in plain torch operators, for a batch of equally placed pieces.

Nothing here waits for the device, and only float64 input needs float64. There is no matrix
product, which TF32 and autocast would round, and no scatter, which is not deterministic. A shift's
left operand has the shape of its result, because Ascend's does not broadcast.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainprobe.numerics.fingerprint import (
    BUCKETS,
    Fingerprint,
    is_mask_fill,
    rescale,
)
from trainprobe.numerics.plain_scan import (
    BUCKET_KEYS,
    DOUBLE_TAG,
    GOLDEN,
    INTEGER_TAG,
    MIX_FIRST,
    MIX_SECOND,
    NAN_WORD,
)

# All that a batch may run, views aside. Check a new one against each vendor's list of dtypes.
OPERATORS = frozenset(
    """__lshift__ __rshift__ _to_copy abs add amax amin bitwise_and bitwise_not bitwise_or
    bitwise_xor cat clamp clone copy_ cumsum eq gather ge le lt masked_fill mul nan_to_num ne neg
    new_full new_ones rsub stack sub sum trunc where""".split()
)
_NARROW_INTEGERS = (torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16)
_WIDE_INTEGERS = (torch.int32, torch.uint32, torch.int64, torch.uint64)
_TOP_BIT = -(2**63)
# Wide integers are summed exactly, as four limbs: 2**31 products of two of them fit an int64.
_LIMB_BITS, _LIMBS = 16, 4


class Layout(NamedTuple):
    """A piece, as runs of consecutive logical indices."""

    dtype: torch.dtype  # what it is scanned as: float32, float64 or int64
    integer: bool
    unsigned: bool  # uint64, held in int64
    offset: int
    run: int
    outer: tuple[tuple[int, int], ...]  # size and index stride of the dimensions around the run
    rows: int  # of BUCKETS indices, that one run can touch
    elements: int

    @property
    def slots(self) -> int:
        return self.elements // self.run * self.rows * BUCKETS

    @property
    def cost(self) -> int:
        """The scratch memory needed, in float32 elements."""
        return self.slots * {torch.float32: 1, torch.float64: 2, torch.int64: 4}[self.dtype]


def layout_of(piece: Tensor, offset: int, strides: Sequence[int]) -> Layout:
    dims = [dim for dim in zip(piece.shape, strides, strict=True) if dim[0] != 1]
    run = 1
    while dims and dims[-1][1] == run:
        run *= dims.pop()[0]
    lead = BUCKETS - 1 if any(stride % BUCKETS for _, stride in dims) else offset % BUCKETS
    rows = -(-(lead + run) // BUCKETS)
    source = piece.dtype
    wide = source in _WIDE_INTEGERS
    dtype = torch.int64 if wide else source if source is torch.float64 else torch.float32
    integer, unsigned = wide or source in _NARROW_INTEGERS, source is torch.uint64
    return Layout(dtype, integer, unsigned, offset, run, tuple(dims), rows, piece.numel())


class RowKeys(NamedTuple):
    """What a scan needs of its layout alone. Keeping it saves thirty launches."""

    lanes: Tensor
    lane_bits: Tensor
    shuffles: Tensor  # these have a number for each row
    signs: Tensor
    weights: Tensor
    starts: Tensor  # in its run; a row may begin before that does


def scan(values: Tensor, layout: Layout, keys: RowKeys) -> Tensor:
    """Reduces (pieces, elements) to a row of int64 for each piece, which `read` decodes."""
    (x, inside, signs), weights = _by_bucket(values, layout, keys), keys.weights
    if layout.dtype is torch.int64:
        columns = _scan_integers(values, x, weights, signs, layout.unsigned)
    else:
        columns = _scan_floats(x, inside, weights, signs)
    return torch.cat([column.reshape(len(values), -1) for column in columns], 1)


def _signed(constant: int) -> int:
    return constant - 2**64 if constant >= 2**63 else constant


def _shift(z: Tensor, bits: int) -> Tensor:
    """A logical right shift."""
    mask: int = 2 ** (64 - bits) - 1
    return (z >> bits) & mask


def _fold(z: Tensor) -> Tensor:
    return z ^ _shift(z, 32)


def _count_from(like: Tensor, first: int, n: int) -> Tensor:
    # Unlike arange, this gives a tensor of the same subclass.
    return like.new_ones(n, dtype=torch.int64).cumsum(0) + (first - 1)


def row_keys(values: Tensor, layout: Layout) -> RowKeys:
    """On the device of `values`, and of their subclass."""
    lanes = _count_from(values, 0, BUCKETS)
    if layout.outer:
        starts = values.new_full((1,), layout.offset, dtype=torch.int64)
        for size, stride in layout.outer:
            starts = (starts.unsqueeze(1) + _count_from(values, 0, size) * stride).reshape(-1)
        starts = starts.reshape(-1, 1, 1)
        rows = (starts >> 6) + _count_from(values, 0, layout.rows).reshape(1, -1, 1)
    else:
        rows = _count_from(values, layout.offset >> 6, layout.rows).reshape(1, -1, 1)
    z = rows * _signed(GOLDEN)
    z = (z ^ _shift(z, 30)) * _signed(MIX_FIRST)
    z = (z ^ _shift(z, 27)) * _signed(MIX_SECOND)
    z = z ^ _shift(z, 31)
    more = _fold(z) * _signed(GOLDEN)
    weights = (_shift(more, 32) | 1).reshape(-1, 1)
    shuffles, lane_bits = (more >> 26) & (BUCKETS - 1), lanes.new_ones(BUCKETS) << lanes
    within = rows * BUCKETS - (starts if layout.outer else layout.offset)
    return RowKeys(lanes, lane_bits, shuffles, z, weights, within)


def _by_bucket(
    values: Tensor, layout: Layout, keys: RowKeys
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Arranges the values as (pieces, rows, buckets), with zeros where a row reaches past a run.

    Also returns which slots hold an element (None if all do), and the signs.
    """
    lane = keys.lanes ^ keys.shuffles
    signs = ((keys.signs & keys.lane_bits) != 0).reshape(-1, BUCKETS)
    pieces = len(values)
    if layout.slots == layout.elements:
        index = lane.reshape(1, -1, BUCKETS).expand(pieces, -1, -1)
        return values.reshape(pieces, -1, BUCKETS).gather(2, index), None, signs
    position = lane + keys.starts
    index = position.clamp(0, layout.run - 1)
    inside = (index == position).reshape(-1, BUCKETS)
    index = index.reshape(1, len(keys.starts), -1).expand(pieces, -1, -1)
    x = values.reshape(pieces, -1, layout.run).gather(2, index).reshape(pieces, -1, BUCKETS)
    return x.masked_fill(~inside, 0), inside, signs


def _narrow_words(x: Tensor) -> Tensor:
    bits = x.view(torch.int32)
    bits = bits.masked_fill(bits == -(2**31), 0).masked_fill(x != x, NAN_WORD)
    return bits.long() & 0xFFFFFFFF


def _integer_words(bits: Tensor, size: Tensor, narrow: Tensor) -> Tensor:
    # float32 holds it if no more than 24 bits lie between its highest and lowest set bits.
    lowest_bit = size & -size
    exact = (_shift(size, 24) < lowest_bit) | (lowest_bit <= 0)
    return torch.where(exact, _narrow_words(narrow), _fold(bits ^ INTEGER_TAG))


def _double_words(x: Tensor) -> Tensor:
    narrow = x.float()
    whole = (x.trunc() == x) & (x >= -(2.0**63)) & (x < 2.0**64)
    integer = torch.where(x >= 2.0**63, x - 2.0**64, x).masked_fill(~whole, 0).long()
    wide = _fold(torch.where(whole, integer ^ INTEGER_TAG, x.view(torch.int64) ^ DOUBLE_TAG))
    return torch.where((narrow.double() == x) | (x != x), _narrow_words(narrow), wide)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int64 if x.dtype is torch.float64 else torch.int32)


def _normalise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Scales each piece to a peak near 1, so that squares fit. Also returns the power of two."""
    fraction, bias = (52, 1023) if x.dtype is torch.float64 else (23, 127)
    biased = (_bits(x.abs().amax((1, 2), keepdim=True)) >> fraction).clamp(1, 2 * bias - 1)
    return x * ((2 * bias - biased) << fraction).view(x.dtype), (biased - bias).long()


def _scan_floats(x: Tensor, inside: Tensor | None, weights: Tensor, signs: Tensor) -> list[Tensor]:
    words = _double_words(x) if x.dtype is torch.float64 else _narrow_words(x)
    nonzero = (words != 0).sum((1, 2))
    words = (words * weights).sum(1)
    fill = is_mask_fill(x)
    counts = [flags.sum((1, 2)) for flags in (x != x, x == math.inf, x == -math.inf, fill)]

    finite = x.nan_to_num(0.0, 0.0, 0.0)
    absent = finite != x if inside is None else (finite != x) | ~inside
    floats = [
        x.masked_fill(absent, math.inf).amin((1, 2)),
        x.masked_fill(absent, -math.inf).amax((1, 2)),
    ]
    exponents = []
    for left_out in (~fill, fill):
        part, exponent = _normalise(finite.masked_fill(left_out, 0))
        floats += [part.sum((1, 2)), (part * part).sum((1, 2))]
        exponents.append(exponent)
    sketch = torch.where(signs, -part, part).sum(1)
    packed = _bits(torch.cat([torch.stack(floats, 1), sketch], 1)).long()
    return [words, (fill * weights).sum(1), nonzero, *counts, *exponents, packed]


def _scan_integers(
    values: Tensor, x: Tensor, weights: Tensor, signs: Tensor, unsigned: bool
) -> list[Tensor]:
    limbs = [x >> (_LIMB_BITS * i) for i in range(_LIMBS)]
    signed_top = limbs[-1]
    limbs = [limb & (2**_LIMB_BITS - 1) for limb in limbs]
    if unsigned:
        narrow = torch.where(x < 0, _shift(x, 1).float() * 2, x.float())
        words, values = _integer_words(x, x, narrow), values ^ _TOP_BIT
    else:
        words, limbs[-1] = _integer_words(x, x.abs(), x.float()), signed_top
    stacked = torch.stack(limbs, 1)
    products = torch.stack([(stacked * limb.unsqueeze(1)).sum((2, 3)) for limb in limbs], 1)
    return [
        (words * weights).sum(1),
        (x != 0).sum((1, 2)),
        values.amin(1),
        values.amax(1),
        stacked.sum((2, 3)),
        products,
        torch.where(signs, -stacked, stacked).sum(2),
    ]


def read(table: NDArray[np.int64], layout: Layout, lengths: Sequence[int]) -> Iterator[Fingerprint]:
    """Decodes what `scan` returned, into fingerprints with sketches of these lengths."""
    reader = _read_integers if layout.dtype is torch.int64 else _read_floats
    return reader(_hashes(table[:, :BUCKETS]), table[:, BUCKETS:], layout, lengths)


def _hashes(words: NDArray[np.int64]) -> list[int]:
    hashes: list[int] = (words.view(np.uint64) * BUCKET_KEYS).sum(1).tolist()
    return hashes


def _read_floats(
    hashes: list[int], table: NDArray[np.int64], layout: Layout, lengths: Sequence[int]
) -> Iterator[Fingerprint]:
    fill_words, counts, exponents, packed = np.split(table, np.cumsum([BUCKETS, 5, 2]), axis=1)
    if layout.dtype is torch.float64:
        floats = packed.view(np.float64)
    else:
        floats = packed.astype(np.int32).view(np.float32).astype(np.float64)
    finite = layout.elements - counts[:, 1:4].sum(1, keepdims=True)
    powers = exponents.astype(np.int32)
    with np.errstate(all="ignore"):
        means = np.ldexp(floats[:, 2:6:2] / finite, powers).sum(1)
        norms = np.ldexp(np.sqrt(floats[:, 3:6:2]), powers)
    sketches = rescale(floats[:, 6:], powers[:, 1:])
    rows = zip(
        hashes, _hashes(fill_words), counts.tolist(), floats[:, :2].tolist(), means.tolist(),
        norms.tolist(), sketches, lengths, strict=True,
    )  # fmt: skip
    for hashed, mask_hash, tally, (low, high), mean, (fill_norm, body_norm), sketch, n in rows:
        nonzero, nan, posinf, neginf, masked = tally
        if low > high:
            low = high = mean = math.nan
        else:
            mean = min(max(mean, low), high)
            low, high = (int(low), int(high)) if layout.integer else (low + 0.0, high + 0.0)
        yield Fingerprint(
            hashed, low, high, mean, math.hypot(fill_norm, body_norm), nan, posinf, neginf,
            layout.elements - nonzero, masked, mask_hash, body_norm, sketch[:n],
        )  # fmt: skip


def _read_integers(
    hashes: list[int], table: NDArray[np.int64], layout: Layout, lengths: Sequence[int]
) -> Iterator[Fingerprint]:
    # Python's integers join the limbs without overflow or rounding.
    head, sums, products, sketches = np.split(
        table.astype(object), np.cumsum([3, _LIMBS, _LIMBS**2]), axis=1
    )
    places = np.array([1 << (_LIMB_BITS * i) for i in range(_LIMBS)], object)
    bias = -_TOP_BIT if layout.unsigned else 0
    for i, (nonzero, low, high) in enumerate(head):
        norm = math.sqrt(products[i].dot(np.outer(places, places).reshape(-1)))
        sketch = places.dot(sketches[i].reshape(_LIMBS, BUCKETS)[:, : lengths[i]])
        mean = sums[i].dot(places) / layout.elements
        yield Fingerprint(
            hashes[i], low + bias, high + bias, mean, norm, 0, 0, 0,
            layout.elements - nonzero, 0, 0, norm, sketch.astype(np.float64),
        )  # fmt: skip
