"""Which values describe a block of memory, through views and in-place writes."""

import math
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from trainprobe.schema.records import NONE, Origin

# Bounds the work per write when one buffer is cut into very many views.
_MAX_REGIONS = 512


class Layout(NamedTuple):
    """A spec's geometry, worked out once."""

    spec: int
    order: Hashable  # equal for views that list the same elements in the same order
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
    return Layout(spec, repr((element, merged)), itemsize, extent * itemsize, size * itemsize)


class Region:
    """The present contents of some elements, in one order."""

    __slots__ = ("end", "fingerprint", "saved", "size", "start", "taken", "value", "values")

    def __init__(self, value: int, start: int, layout: Layout) -> None:
        self.value = value  # holds the fingerprint for all of `values`
        self.values = {layout.spec: value}
        self.start, self.end, self.size = start, start + layout.extent, layout.size
        self.fingerprint = b""
        self.taken = self.saved = False

    def covers(self, start: int, end: int) -> bool:
        return self.start <= start and end <= self.end and self.size == self.end - self.start


class Memory:
    """One allocation. `background` is the origin of the bytes that no entry of `writes` covers."""

    __slots__ = ("background", "computed", "earlier", "regions", "step", "volatile", "writes")

    def __init__(self, step: int, background: Origin | None) -> None:
        self.step, self.background = step, background
        self.computed = background != Origin.EXTERNAL
        self.volatile = False  # may be written where the recorder cannot see
        self.regions: dict[tuple[int, Hashable], Region] = {}
        self.earlier: dict[tuple[int, Hashable], Region] = {}
        self.writes: list[Region] = []

    def carry_into(self, step: int) -> None:
        """Values are numbered by step, so a new step starts by knowing none."""
        self.earlier = self.regions if step == self.step + 1 else {}
        self.step, self.regions, self.writes = step, {}, []
        if self.background != Origin.UNINITIALISED:
            self.background = Origin.CARRIED if self.computed else Origin.EXTERNAL

    def explain(self, key: tuple[int, Hashable], end: int) -> tuple[Origin, tuple[int, ...], int]:
        """Origin, sources and prior value of a region that is read for the first time."""
        start = key[0]
        touching = [write for write in self.writes if write.start < end and start < write.end]
        sources = tuple(write.value for write in touching)
        if self.background is None or any(write.covers(start, end) for write in touching):
            return Origin.REREAD, sources, NONE
        prior = None if touching else self.earlier.get(key)
        return self.background, sources, prior.value if prior else NONE

    def remember(self, key: tuple[int, Hashable], region: Region) -> None:
        if len(self.regions) >= _MAX_REGIONS:
            del self.regions[next(iter(self.regions))]
        self.regions[key] = region

    def describe(self, region: Region, capacity: int) -> None:
        """Let `region` stand for all earlier writes that it covers."""
        self.writes = [w for w in self.writes if not region.covers(w.start, w.end)]
        self.writes.append(region)
        if len(self.writes) > _MAX_REGIONS:
            del self.writes[0]
            self.background = Origin.UNRECORDED
        elif region.size >= capacity:
            self.background = None
        elif self.background == Origin.UNINITIALISED:
            parts = {(write.start, write.end): write.size for write in self.writes}
            if sum(parts.values()) >= capacity:
                self.background = None

    def invalidate(self, start: int, end: int) -> None:
        self.regions = {k: r for k, r in self.regions.items() if r.end <= start or end <= r.start}
        self.earlier = {k: r for k, r in self.earlier.items() if r.end <= start or end <= r.start}

    def forget(self, origin: Origin) -> None:
        self.regions, self.earlier, self.writes = {}, {}, []
        self.background, self.computed = origin, True


class _Watch(weakref.ref[Any]):
    __slots__ = ("key", "memory")
    key: int
    memory: Memory


class MemoryMap:
    """Finds a storage's Memory without keeping the storage alive."""

    def __init__(self) -> None:
        watches: dict[int, _Watch] = {}
        self.watches = watches
        self._drop = lambda watch: watches.pop(watch.key, None)

    def bind(self, storage: object, memory: Memory) -> Memory:
        watch = _Watch(storage, self._drop)
        watch.key, watch.memory = id(storage), memory
        self.watches[watch.key] = watch
        return memory
