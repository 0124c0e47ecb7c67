"""Arithmetic on sets of half-open integer intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]


class Union(NamedTuple):
    """Sorted, with gaps between them."""

    starts: Times
    ends: Times

    @property
    def length(self) -> int:
        return int((self.ends - self.starts).sum())

    @property
    def span(self) -> int:
        return int(self.ends[-1] - self.starts[0]) if len(self.starts) else 0

    def joined(self, other: "Union") -> "Union":
        return union(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def covered(self, times: Times) -> Times:
        """How much of it lies before each time."""
        if not len(self.starts):
            return np.zeros(len(times), np.int64)
        turns = np.maximum(np.searchsorted(self.starts, times, "right") - 1, 0)
        lengths = self.ends - self.starts
        found: Times = (lengths.cumsum() - lengths)[turns]
        found += np.clip(times - self.starts[turns], 0, lengths[turns])
        return found

    def holds(self, times: Times) -> NDArray[np.bool_]:
        ends = np.append(np.iinfo(np.int64).min, self.ends)
        return times < ends[np.searchsorted(self.starts, times, "right")]

    def without(self, other: "Union") -> "Union":
        edges = np.sort(np.concatenate([*self, *other]), kind="stable")
        kept = self.holds(edges[:-1]) & ~other.holds(edges[:-1]) & (np.diff(edges) > 0)
        return union(edges[:-1][kept], edges[1:][kept])

    def outside(self, other: "Union") -> int:
        """The length that `other` does not cover."""
        return self.joined(other).length - other.length


def union(starts: Times, ends: Times) -> Union:
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(np.maximum(starts, ends)[order])
    begins = np.append(True, starts[1:] > reach[:-1])[: len(starts)]
    return Union(starts[begins], reach[np.roll(begins, -1)])


def _nesting(starts: Times, ends: Times) -> tuple[Times, Times, Times]:
    """The intervals' order and, counted from 1 in that order, their ends and enclosing ones."""
    order = np.lexsort((-ends, starts))
    # A first interval that holds everything stands for "none".
    ends = np.append(np.iinfo(np.int64).max, ends[order])
    return order, ends, enclosing(ends, np.zeros(1, np.int64))


def enclosing(ends: Times, firsts: Times) -> Times:
    """The one around each interval, in the order of their starts. Interval 0 holds all.

    Those from each of `firsts` on are apart from the ones before, as on another thread.
    """
    outer = np.arange(-1, len(ends) - 1)
    outer[0] = outer[firsts[firsts < len(ends)]] = 0
    waiting = np.arange(1, len(ends))
    while len(waiting := waiting[ends[outer[waiting]] < ends[waiting]]):
        outer[waiting] = outer[outer[waiting]]
    return outer


def own_lengths(starts: Times, ends: Times) -> Times:
    """Each interval's length, less that of the intervals directly inside it."""
    order, _, outer = _nesting(starts, ends)
    lengths = ends - starts
    inside = np.zeros(len(outer), np.int64)
    np.add.at(inside, outer[1:], lengths[order])
    lengths[order] -= inside[1:]
    own: Times = np.maximum(lengths, 0)
    return own


def innermost(starts: Times, ends: Times, times: Times) -> Times:
    """For each time, the last interval to start of those that hold it, ends included; or -1."""
    order, ends, outer = _nesting(starts, ends)
    found = np.searchsorted(starts[order], times, "right")
    waiting = np.arange(len(times))
    while len(waiting := waiting[ends[found[waiting]] < times[waiting]]):
        found[waiting] = outer[found[waiting]]
    result: Times = np.append(-1, order)[found]
    return result
