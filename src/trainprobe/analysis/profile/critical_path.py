"""The kernels that a step waits for, and how long it would take with some work left out.

The host launches kernels in order, and runs ahead of the device until a sync. A kernel starts when
it has been launched and the one before it has ended. So the stretch between two syncs takes as long
as the host's work, or as the latest of: a launch, and then all the device's work from there on.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.profile.breakdown import busy
from trainprobe.formats.profiles.lanes import by_lane
from trainprobe.numerics.intervals import Times
from trainprobe.schema.profile import UNKNOWN, Table

Amounts = NDArray[np.float64]

DISPATCH_NS = 30_000  # a queued kernel follows the last within this, unless it waits for something
LONGEST_LATENCY_NS = 300_000  # from a launch to an idle device, through Ascend's task queue too
_OVERLAP_NS = 5_000  # by which a kernel may begin before the end of the one that it follows
_LEAST_GAP_NS, _USUAL_LATENCY_NS = 1_000, 10_000


def critical_kernels(kernels: Table) -> Times:
    """In order. From the last one back, each follows the one that ended last before it began."""
    if not len(kernels):
        return np.zeros(0, np.int64)
    order = np.argsort(kernels["end"], kind="stable")
    starts, ends = kernels["start"][order], kernels["end"][order]
    turns = np.arange(len(order))
    before = np.minimum(np.searchsorted(ends, starts, "right"), turns) - 1
    for own in by_lane(kernels["lane"][order]).values():  # its own stream's, if that is as near
        later, earlier = own[1:], own[:-1]
        is_near = np.abs(starts[later] - ends[earlier]) <= _OVERLAP_NS
        before[later[is_near]] = earlier[is_near]
    # Most follow the one just before them, so the path is taken in stretches.
    jumps = np.flatnonzero((before != turns - 1) | (turns == 0))
    firsts = jumps[np.searchsorted(jumps, turns, "right") - 1]
    is_on_path, turn = np.zeros(len(order), bool), len(order) - 1
    while turn >= 0:
        is_on_path[firsts[turn] : turn + 1] = True
        turn = before[firsts[turn]]
    return order[is_on_path]


class Path:
    """The critical kernels, with what lies before each."""

    def __init__(self, kernels: Table, launches: Times, start: int, has_host: bool) -> None:
        self.rows = critical_kernels(kernels)
        starts, ends, launches = (
            x[self.rows] for x in (kernels["start"], kernels["end"], launches)
        )
        before = np.append(start, ends[:-1])[: len(ends)]
        starts = np.clip(before, starts, ends)
        self.lengths, gaps = ends - starts, np.maximum(starts - before, 0)
        unseen = np.where((gaps >= DISPATCH_NS) & has_host, starts, start - 1)
        is_known = launches != UNKNOWN
        self.launches = np.where(is_known, launches, unseen)
        waits, is_late = starts - self.launches, self.launches >= before
        usual = np.median(waits[is_late & is_known]) if (is_late & is_known).any() else None
        usual = _USUAL_LATENCY_NS if usual is None else min(max(usual, 0), LONGEST_LATENCY_NS)
        is_late |= is_known & (self.launches + usual >= before)
        work = busy(kernels)  # other streams' kernels in a gap take their time in any case
        others = np.maximum(work.covered(starts) - work.covered(before), 0)
        self.gaps = np.where(is_late, np.minimum(gaps, others + _LEAST_GAP_NS), gaps)
        self.latencies = np.where(is_late, waits, np.minimum(waits, usual * is_known))
        self.ends = ends

    def caught_up(self, times: Times) -> Times:
        """When the device has done all that was launched up to each time."""
        launched = np.maximum.accumulate(self.launches)
        done: Times = np.append(0, self.ends)[np.searchsorted(launched, times, "right")]
        return done


class Replay:
    """`edges` bound the pieces of the host's time. `syncs` are those at which it has waited.

    Steps of a loop repeat, so the last stretch goes on in the first. Kernels of other steps are
    left out, and so is the time that it takes to fill the device's queue once.
    """

    def __init__(self, path: Path, edges: Times, syncs: Times, is_own: Any, repeats: bool) -> None:
        self._path, self._syncs, self._is_own, self._repeats = path, syncs, is_own, repeats
        launches = np.clip(path.launches, edges[0], edges[-1])
        self._pieces = np.minimum(np.searchsorted(edges, launches, "right"), len(edges) - 1) - 1
        lengths = np.maximum(edges[self._pieces + 1] - edges[self._pieces], 1)
        self._fractions = (launches - edges[self._pieces]) / lengths
        self._splits = np.searchsorted(np.maximum.accumulate(launches), edges[syncs], "right")

    def time(self, work: Amounts, saved: Any = 0.0, kept: Any = slice(None)) -> float:
        """With this work for each piece, this much less for each kernel, and only these syncs."""
        path, host = self._path, np.append(0.0, work.cumsum())
        edges = np.concatenate([[0], self._syncs[kept], [len(work)]])
        splits = np.concatenate([[0], self._splits[kept], [len(path.rows)]])
        lengths = np.maximum(path.lengths - saved, 0.0) * self._is_own
        gaps = path.gaps * ((lengths > 0) | (path.lengths == 0) | (path.gaps > DISPATCH_NS))
        device = np.append(0.0, (gaps * self._is_own + lengths).cumsum())
        launches = host[self._pieces] + self._fractions * work[self._pieces]
        leads = np.where(self._is_own, launches + path.latencies + lengths - device[1:], -np.inf)
        # For each stretch: the host's work, the device's, and when the device is done.
        on_host, on_device = np.diff(host[edges]), np.diff(device[splits])
        done, has_kernels = on_device.copy(), np.diff(splits) > 0
        if has_kernels.any():
            lead = (
                np.maximum.reduceat(leads, splits[:-1][has_kernels]) - host[edges[:-1][has_kernels]]
            )
            done[has_kernels] = np.maximum(
                done[has_kernels], device[splits[1:][has_kernels]] + lead
            )
        times = np.maximum(on_host, done)
        if not self._repeats:
            return float(times.sum())
        if len(times) == 1:
            return float(max(on_host[0], on_device[0]))
        return float(times[1:-1].sum() + max(on_host[-1] + times[0], done[-1] + on_device[0]))
