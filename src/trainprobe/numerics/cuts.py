"""The places that a rank's tensor may have in the whole that one process would hold.

Nothing says how a plain activation is split, so each likely way is fingerprinted. The comparison
keeps the one whose whole has the other run's size.
"""

import fnmatch
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainprobe.schema.parallel import ParallelLayout

DECLARED = "declared"
# Beyond this many ranks, a job hardly ever has a layout of one kind alone.
MOST_GUESSED_RANKS = 8

Shape = tuple[int, ...]


class Seat(NamedTuple):
    """A rank's index and the size of its group, along each axis."""

    name: str = ""  # empty unless it is a guess
    data: tuple[int, int] = (0, 1)
    tensor: tuple[int, int] = (0, 1)
    layout: ParallelLayout = ParallelLayout()


class Box(NamedTuple):
    cut: str
    whole: Shape
    start: Shape
    shape: Shape
    within: tuple[slice, ...] = ()  # of the rank's tensor, if it is not all of it

    @property
    def offset(self) -> int:
        offset = 0
        for length, index in zip(self.whole, self.start, strict=True):
            offset = offset * length + index
        return offset

    @property
    def is_in_place(self) -> bool:
        """Whether its elements have the same positions in the whole as in the rank's tensor."""
        return not (any(self.start) or self.within) and self.whole[1:] == self.shape[1:]

    def along(self, cut: str, dim: int, start: int, length: int) -> "Box":
        """This whole as a part of a larger one."""
        whole, starts = list(self.whole), list(self.start)
        whole[dim], starts[dim] = length, starts[dim] + start
        return self._replace(cut=cut, whole=tuple(whole), start=tuple(starts))


def entire(cut: str, shape: Shape) -> Box:
    return Box(cut, shape, (0,) * len(shape), shape)


def seat_in(layout: ParallelLayout, rank: int, world_size: int) -> Seat:
    data, tensor = (layout.line(axis, rank, world_size) for axis in ("data", "tensor"))
    return Seat("", (data.index(rank), len(data)), (tensor.index(rank), len(tensor)), layout)


def guessed_seats(rank: int, world_size: int) -> list[Seat]:
    place = rank, world_size
    return [Seat("data? ", data=place), Seat("tensor? ", tensor=place), Seat("pipeline? ")]


def is_over_micro_batches(cut: str) -> bool:
    return cut.endswith("micro")


def activation_boxes(
    shape: Shape, is_float: bool, seat: Seat, micro_batch: int, declared: Box | None = None
) -> Iterator[Box]:
    """Each cut once for the present model call, and once over all micro-batches."""
    if not shape or 0 in shape:
        return
    # With the sequence first, token ids and masks still have the batch first.
    batch = seat.layout.batch_dim if is_float and len(shape) >= 3 else 0
    boxes = [declared or entire(seat.name + "rows", shape)]
    index, size = seat.tensor
    if size > 1 and declared is None and is_float:
        for dim in [len(shape) - 1, *([1 - batch] if len(shape) >= 3 else [])]:
            cut = f"{seat.name}dim {dim}"
            boxes.append(boxes[0].along(cut, dim, index * shape[dim], size * shape[dim]))
    (index, size), count = seat.data, seat.layout.micro_batches
    for box in boxes:
        rows, offsets = box.whole[batch], seat.layout.batch_offsets
        first = offsets[index] if offsets else index * rows
        if count:
            among_all = (first if offsets else first * count) + micro_batch * rows
        else:  # then each round of model calls is taken to share out the next rows
            among_all = micro_batch * size * rows + first
        if batch == 0:  # the length of the first dimension moves no element
            yield box.along(box.cut, 0, first, first + rows)
            yield box.along(f"{box.cut} micro", 0, among_all, among_all + rows)
        elif not offsets:
            yield box.along(box.cut, batch, first, size * rows)
            if micro_batch < count:
                yield box.along(f"{box.cut} micro", batch, among_all, count * size * rows)


def weight_boxes(
    shape: Shape, seat: Seat, name: str, dim: int | None = None, stride: int = 1
) -> Iterator[Box]:
    """`stride` counts the fused matrices along `dim`, of which each rank holds a slice."""
    index, size = seat.tensor
    if size == 1 or not shape or 0 in shape:
        return
    if dim is None:
        patterns = seat.layout.shards.items()
        dim = next((d for pattern, d in patterns if fnmatch.fnmatchcase(name, pattern)), None)
    if dim is None:
        for tried in range(min(len(shape), 2)):
            cut, length = f"{seat.name}dim {tried}", shape[tried]
            yield entire(cut, shape).along(cut, tried, index * length, size * length)
    elif -len(shape) <= dim < len(shape) and shape[dim] % stride == 0:
        dim, length = dim % len(shape), shape[dim] // stride
        for fused in range(stride):
            part = (*shape[:dim], length, *shape[dim + 1 :])
            within = (*[slice(None)] * dim, slice(fused * length, (fused + 1) * length))
            box = entire(DECLARED, part)._replace(within=within if stride > 1 else ())
            yield box.along(DECLARED, dim, (fused * size + index) * length, size * shape[dim])


def subscript(start: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(low, low + length) for low, length in zip(start, shape, strict=True))
