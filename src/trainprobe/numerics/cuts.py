"""The places that a rank's tensor may have in the whole that one process would hold.

Nothing says how a plain activation is split, so each likely way is fingerprinted. The comparison
keeps the one whose whole has the other run's size.
"""

import fnmatch
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainprobe.schema.parallel import Lines, ParallelLayout

DECLARED = "declared"
FLAT = " flat"  # ends the cut of a piece that a sharded optimizer has taken out of a weight
# Beyond this many ranks, a job hardly ever has a layout of one kind alone.
MOST_GUESSED_RANKS = 8

Shape = tuple[int, ...]


class Seat(NamedTuple):
    """A rank's index and the size of its group, along each axis."""

    name: str = ""  # empty unless it is a guess
    data: tuple[int, int] = (0, 1)
    tensor: tuple[int, int] = (0, 1)
    layout: ParallelLayout = ParallelLayout()
    context: tuple[int, int] = (0, 1)
    expert: tuple[int, int] = (0, 1)
    expert_tensor: tuple[int, int] = (0, 1)
    is_read: bool = False  # from a trainer, which does not say how micro-batches are dealt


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

    def dealt(self, cut: str, dim: int, starts: Sequence[int], length: int) -> Iterator["Box"]:
        """As `along`, where equal parts of this whole go to several places."""
        size, own = self.whole[dim] // len(starts), self.start[dim]
        for number, start in enumerate(starts):
            low, high = max(number * size, own), min((number + 1) * size, own + self.shape[dim])
            shape = (*self.shape[:dim], high - low, *self.shape[dim + 1 :])
            within = (*[slice(None)] * dim, slice(low - own, high - own))
            part = self if shape == self.shape else self._replace(shape=shape, within=within)
            if low < high:
                yield part.along(cut, dim, start - number * size + low - own, length)


def entire(cut: str, shape: Shape) -> Box:
    return Box(cut, shape, (0,) * len(shape), shape)


def seat_in(lines: Lines, rank: int, layout: ParallelLayout, is_read: bool = False) -> Seat:
    data, tensor, context, expert, expert_tensor = (
        (line.index(rank), len(line)) if rank in line else (0, 1)
        for line in (lines.data, lines.tensor, lines.context, lines.expert, lines.expert_tensor)
    )
    return Seat("", data, tensor, layout, context, expert, expert_tensor, is_read)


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
        heads = [2] if batch == 1 and len(shape) == 4 else []
        for dim in [len(shape) - 1, *heads, *([1 - batch] if len(shape) >= 3 else [])]:
            cut = f"{seat.name}dim {dim}"
            boxes.append(boxes[0].along(cut, dim, index * shape[dim], size * shape[dim]))
    if seat.context[1] > 1 and len(shape) > 1:
        boxes += [each for box in boxes for each in _in_the_sequence(box, 1 - batch, seat)]
    for box in boxes:
        yield from _in_the_batch(box, batch, seat, micro_batch)


def _in_the_sequence(box: Box, dim: int, seat: Seat) -> Iterator[Box]:
    """A rank has one stretch of it, or one from each end, which evens out causal attention."""
    (index, size), length = seat.context, box.whole[dim]
    yield box.along(f"stretch {box.cut}", dim, index * length, size * length)
    if length % 2 == 0:
        starts = index * length // 2, (2 * size - 1 - index) * length // 2
        yield from box.dealt(f"ends {box.cut}", dim, starts, size * length)


def _in_the_batch(box: Box, dim: int, seat: Seat, micro_batch: int) -> Iterator[Box]:
    (index, size), count = seat.data, seat.layout.micro_batches
    rows, offsets = box.whole[dim], seat.layout.batch_offsets
    first = offsets[index] if offsets else index * rows
    by_turns = micro_batch * size * rows + first  # each round of model calls takes the next rows
    in_a_row = (first if offsets else first * count) + micro_batch * rows
    among_all = {f"{box.cut} micro": in_a_row if count else by_turns}
    if seat.is_read and count and size > 1:
        among_all[f"turns {box.cut} micro"] = by_turns
    if dim == 0:  # the length of the first dimension moves no element
        for cut, start in {box.cut: first, **among_all}.items():
            yield box.along(cut, 0, start, start + rows)
    elif not offsets:
        yield box.along(box.cut, dim, first, size * rows)
        for cut, start in among_all.items() if micro_batch < count else ():
            yield box.along(cut, dim, start, count * size * rows)


def weight_boxes(
    own: Box, seat: Seat, name: str, dim: int | None = None, stride: int = 1
) -> Iterator[Box]:
    """`own` lies in a rank's share of a weight. `stride` counts the fused matrices along `dim`, of
    which each rank holds a slice."""
    (index, size), shape = seat.tensor, own.whole
    if size == 1 or not shape or 0 in shape:
        return
    if dim is None:
        patterns = seat.layout.shards.items()
        dim = next((d for pattern, d in patterns if fnmatch.fnmatchcase(name, pattern)), None)
    if dim is None:
        for tried in range(min(len(shape), 2)):
            cut, length = f"{seat.name}dim {tried}", shape[tried]
            yield own.along(cut, tried, index * length, size * length)
    elif -len(shape) <= dim < len(shape) and shape[dim] % stride == 0:
        dim, length = dim % len(shape), shape[dim] // stride
        starts = [(fused * size + index) * length for fused in range(stride)]
        yield from own.dealt(DECLARED, dim, starts, size * shape[dim])


def run_boxes(shape: Shape, first: int, length: int) -> Iterator[Box]:
    """The fewest boxes that hold these consecutive elements of a tensor, in their order."""
    end = first + length
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while first < end:
        dim = next(d for d, s in enumerate(strides) if first % s == 0 and first + s <= end)
        start = tuple(first // stride % size for stride, size in zip(strides, shape, strict=True))
        count = min((end - first) // strides[dim], shape[dim] - start[dim])
        yield Box(DECLARED, shape, start, (*[1] * dim, count, *shape[dim + 1 :]))
        first += count * strides[dim]


def subscript(start: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(low, low + length) for low, length in zip(start, shape, strict=True))
