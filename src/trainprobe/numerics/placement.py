"""Where the elements of a shard lie in the tensor that it is part of."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple


class Placement(NamedTuple):
    """The logical index of an element is `offset` plus its coordinates times `strides`."""

    offset: int
    strides: tuple[int, ...]
    global_count: int

    def as_pairs(self) -> "Placement":
        """The placement of a complex shard's real view."""
        strides = (*(2 * stride for stride in self.strides), 1)
        return Placement(2 * self.offset, strides, 2 * self.global_count)


def place(shape: Sequence[int], offset: int, global_shape: Sequence[int] | None) -> Placement:
    """A shard with the global tensor's rank is a box in it. Any other is a flat run."""
    count = math.prod(shape)
    global_count = offset + count if global_shape is None else math.prod(global_shape)
    outer = global_shape if global_shape is not None and len(global_shape) == len(shape) else shape
    strides = tuple(math.prod(outer[dim + 1 :]) for dim in range(len(shape)))
    fits = offset >= 0 and global_count < 2**63 and (count == 0 or offset + count <= global_count)
    if fits and count and outer is global_shape:
        fits = all(
            offset // stride % whole + size <= whole
            for size, whole, stride in zip(shape, outer, strides, strict=True)
        )
    if not fits:
        raise ValueError(
            f"a shard of shape {tuple(shape)} at offset {offset} "
            f"does not fit a tensor of shape {global_shape}"
        )
    return Placement(offset, strides, global_count)


def pieces(
    shape: Sequence[int], placement: Placement, limit: int
) -> Iterator[tuple[tuple[int | slice, ...], int]]:
    """Cuts a shard into boxes of at most `limit` elements: each one's subscript and offset."""
    if math.prod(shape) <= limit:
        yield (), placement.offset
        return
    cut = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= limit)
    step = limit // math.prod(shape[cut + 1 :])
    for *outer, start in product(*map(range, shape[:cut]), range(0, shape[cut], step)):
        shift = sum(i * s for i, s in zip((*outer, start), placement.strides, strict=False))
        yield (*outer, slice(start, start + step)), placement.offset + shift
