"""Which values describe a block of memory, through views and in-place writes.

`native/memory.h` is the twin of `Region`, `Memory` and `MemoryMap`.
"""

import math
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

from msgspec import Struct

from trainprobe.schema.records import NONE, Origin

# Bounds the work per write when one buffer is cut into very many views.
_MAX_REGIONS = 512

_Key = tuple[int, int]  # first byte and order


class Layout(Struct, frozen=True, gc=False):
    """A spec's geometry, worked out once."""

    spec: int
    order: int  # equal for views that list the same elements in the same order
    itemsize: int
    extent: int  # bytes from the first element to the end of the last
    size: int  # bytes of distinct elements


def lay_out(
    spec: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, element: Hashable
) -> Layout:
    merged: list[tuple[int, int]] = []
    for length, stride in zip(shape, strides, strict=True):
        if merged and length != 1 and merged[-1][1] == length * stride:
            merged[-1] = merged[-1][0] * length, stride
        elif length != 1:
            merged.append((length, stride))
    extent = 0 if 0 in shape else 1 + sum((length - 1) * stride for length, stride in merged)
    size = min(extent, math.prod(length for length, stride in merged if stride))
    order = hash(repr((element, merged)))
    return Layout(spec, order, itemsize, extent * itemsize, size * itemsize)


# Structs, here and below, because one is made for nearly every operator and they are built in C.
class Region(Struct, eq=False, gc=False):
    """The present contents of some elements, in one order."""

    value: int  # holds the fingerprint for its aliases too
    spec: int
    start: int
    end: int
    size: int
    fingerprint: bytes = b""
    taken: bool = False
    saved: bool = False
    aliases: dict[int, int] | None = None  # the values of other specs with the same order

    def covers(self, start: int, end: int) -> bool:
        return self.start <= start and end <= self.end and self.size == self.end - self.start

    def alias(self, spec: int) -> int:
        return self.aliases.get(spec, NONE) if self.aliases else NONE

    def add_alias(self, spec: int, value: int) -> None:
        self.aliases = {**(self.aliases or {}), spec: value}


class Memory(Struct, eq=False, gc=False):
    """One allocation. `background` is the origin of the bytes that no entry of `writes` covers."""

    step: int
    background: Origin | None
    computed: bool
    volatile: bool  # may be written where the recorder cannot see
    regions: dict[_Key, Region] = {}
    writes: list[Region] = []
    earlier: dict[_Key, Region] = {}
    gradient_version: int = NONE  # of the tensor, when it was last seen as a gradient
    dropped: int = 0  # bytes of the writes that no longer fit into `writes`

    @property
    def key(self) -> int:
        return id(self)

    @property
    def is_written(self) -> bool:
        return bool(self.writes)

    def find(self, start: int, order: int) -> Region | None:
        return self.regions.get((start, order))

    def holds_garbage(self, start: int, end: int) -> bool:
        if self.background != Origin.UNINITIALISED:
            return False
        return not any(write.covers(start, end) for write in self.writes)

    def last_write(self, start: int, end: int) -> Region | None:
        return next((w for w in reversed(self.writes) if w.start < end and start < w.end), None)

    def carry_into(self, step: int) -> None:
        """Values are numbered by step, so a new step starts by knowing none."""
        self.earlier = self.regions if step == self.step + 1 else {}
        self.step, self.regions, self.writes = step, {}, []
        if self.background != Origin.UNINITIALISED:
            self.background = Origin.CARRIED if self.computed else Origin.EXTERNAL

    def explain(self, start: int, order: int, end: int) -> tuple[Origin, tuple[int, ...], int]:
        """Origin, sources and prior value of a region that is read for the first time."""
        key = start, order
        if not self.writes and self.background is not None:
            prior = self.earlier.get(key)
            return self.background, (), prior.value if prior else NONE
        touching = [write for write in self.writes if write.start < end and start < write.end]
        sources = tuple(write.value for write in touching)
        if self.background is None or _cover(touching, start, end):
            return Origin.REREAD, sources, NONE
        prior = None if touching else self.earlier.get(key)
        return self.background, sources, prior.value if prior else NONE

    def add_region(self, value: int, start: int, layout: Layout) -> Region:
        if len(self.regions) >= _MAX_REGIONS:
            del self.regions[next(iter(self.regions))]
        region = Region(value, layout.spec, start, start + layout.extent, layout.size)
        self.regions[start, layout.order] = region
        return region

    def add_write(self, region: Region) -> None:
        self.writes.append(region)

    def describe(self, region: Region, capacity: int) -> None:
        """Let `region` stand for all earlier writes that it covers."""
        start, end = region.start, region.end
        if self.writes and region.size == end - start:
            self.writes = [w for w in self.writes if w.start < start or end < w.end]
        self.writes.append(region)
        if region.size >= capacity:
            self.background, self.dropped = None, 0
            return
        if len(self.writes) > _MAX_REGIONS:
            self.dropped += self.writes.pop(0).size
            if self.background != Origin.UNINITIALISED:
                self.background = Origin.UNRECORDED
        if self.background == Origin.UNINITIALISED:
            parts = {(write.start, write.end): write.size for write in self.writes}
            if self.dropped + sum(parts.values()) >= capacity:
                self.background = Origin.UNRECORDED if self.dropped else None

    def invalidate(self, start: int, end: int) -> None:
        self.regions = {k: r for k, r in self.regions.items() if r.end <= start or end <= r.start}
        self.earlier = {k: r for k, r in self.earlier.items() if r.end <= start or end <= r.start}

    def forget(self, origin: Origin) -> None:
        self.regions, self.earlier, self.writes = {}, {}, []
        self.background, self.computed, self.dropped = origin, True, 0


def _cover(writes: list[Region], start: int, end: int) -> bool:
    """One write, or many side by side, as in a bucket of gradients."""
    for write in sorted(writes, key=lambda write: write.start):
        if write.start <= start and write.size == write.end - write.start:
            start = max(start, write.end)
    return start >= end and bool(writes)


class _Watch(weakref.ref[Any]):
    __slots__ = ("memory",)
    memory: Memory


class MemoryMap:
    """Finds a storage's Memory without keeping the storage alive."""

    new: type[Memory] = Memory

    def __init__(self) -> None:
        self._watches: dict[int, _Watch] = {}

    def find(self, storage: object, step: int) -> Memory | None:
        watch = self._watches.get(id(storage))
        if watch is None:
            return None
        if watch.memory.step != step:
            watch.memory.carry_into(step)
        return watch.memory

    def bind(self, storage: object, memory: Memory) -> Memory:
        # No Python runs in this callback: a signal's exception would be lost there.
        watch = _Watch(storage, partial(self._watches.pop, id(storage)))
        watch.memory, self._watches[id(storage)] = memory, watch
        return memory
