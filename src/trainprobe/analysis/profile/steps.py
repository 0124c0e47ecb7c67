"""The counted steps of one device: its kernels, its host's timeline, and a replay of both."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainprobe.analysis.profile.activities import Activity
from trainprobe.analysis.profile.breakdown import Breakdown, busy
from trainprobe.analysis.profile.calls import Calls
from trainprobe.analysis.profile.critical_path import Amounts, Path, Replay
from trainprobe.analysis.profile.cuda_graphs import origins
from trainprobe.analysis.profile.host_timeline import HostTimeline
from trainprobe.analysis.profile.profiler_cost import profiler_cost
from trainprobe.formats.profiles.lanes import by_lane
from trainprobe.numerics.intervals import Union, union
from trainprobe.schema.profile import RUNTIME, UNKNOWN, Mark, Table

_LEAST_LEFT = 0.1  # of a piece's time. A call of an empty function is ten times as slow.
_LEFT_ON_CPU = 0.5  # loops of tiny operators measure 1.6 to 2.3 times as slow
_MOST_ON_DEVICES = 5.3  # times the usual cost: a traced launch costs more
_TRUSTED = 0.85  # kernels take a little longer under the profiler


class Steps:
    def __init__(
        self, calls: Calls, kernels: Table, counted: Sequence[Breakdown], device: int
    ) -> None:
        self.calls, self.kernels, self.count, self.device = calls, kernels, len(counted), device
        numbers = [step.step for step in counted if step.step is not None]
        self.is_counted = np.isin(kernels["step"], numbers) | (not numbers)
        launched = calls.launching(kernels)
        # A kernel is on its way when its launch returns, which may first have loaded its code.
        returns = np.minimum(calls.spans["end"][launched], kernels["start"])
        is_call = (calls.spans["kind"][launched] == RUNTIME) & (returns > kernels["launch"])
        self.launches = np.where(is_call, returns, kernels["launch"])
        self.is_replayed = calls.named(lambda name: "GraphLaunch" in name)[launched]
        self.launched, self.unplaced = origins(calls, kernels, launched, self.is_replayed)
        marks = {mark.step: mark for mark in calls.capture.marks if mark.is_on_host}
        self.marks = [marks[number] for number in numbers if number in marks]
        self.windows = self._windows(counted, marks)
        marked = np.array([mark[1:3] for mark in self.marks], np.int64)
        self.live = self.windows.joined(union(*marked.reshape(-1, 2).T))
        start, end = int(self.live.starts[0]), int(self.live.ends[-1])
        within = np.flatnonzero((kernels["end"] > start) & (kernels["start"] < end))
        own = kernels if len(within) == len(kernels) else kernels[within]
        self.path = Path(own, self.launches[within], start, has_host=len(calls.spans) > 1)
        self.critical = within[self.path.rows]
        if len(marked):  # the host's time after its last step is not the steps' own
            end = int(marked.max())
        edges = np.concatenate([*self.live, marked.ravel()]).clip(start, end)
        host = self.host = HostTimeline(calls, launched, self.path, edges)
        waits = host.waits
        chosen = np.flatnonzero(waits.is_sync & (waits.ends >= start) & (waits.ends <= end))
        chosen = chosen[np.argsort(waits.ends[chosen], kind="stable")]
        self.syncs = waits.rows[chosen]
        cuts = np.searchsorted(host.edges, waits.ends[chosen])
        is_own = self.is_counted[self.critical]
        self._replay = Replay(self.path, host.edges, cuts, is_own, repeats=bool(self.marks))
        is_live = self.live.holds(host.edges[:-1])
        is_work = is_live & ~host.is_waiting & (host.main != UNKNOWN)
        self.work: Amounts = np.diff(host.edges) * is_work.astype(np.float64)
        seen = self._replay.time(self.work)
        self.work[host.activities == Activity.PROFILER] = 0.0
        # A host that never waits for its device times only its own work.
        timed, least = calls.capture.plain_step_us, self.path.lengths[is_own].sum() / self.count
        self.timed_us = timed if timed and 1000 * timed >= _TRUSTED * least else None
        if self.timed_us:
            self._discount_profiler(self.timed_us)
        self.whole = self._replay.time(self.work)
        self.profiler_us = (seen - self.whole) / 1000 / self.count

    def gain_us(self, host: Any = 0.0, device: Any = None, syncs: Any = None) -> float:
        """What a step gains without this share of each piece, these nanoseconds of each kernel,
        and these syncs."""
        saved = 0.0 if device is None else device[self.critical]
        kept = slice(None) if syncs is None else ~syncs
        time = self._replay.time(self.work * (1.0 - host), saved, kept)
        return max(self.whole - time, 0.0) / 1000 / self.count

    def in_a_step(self, total: Any, noun: str) -> str:
        count = float(total) / self.count
        digits = int(count < 10 and count % 1 > 0)
        return f"{count:,.{digits}f} {noun}{'s' * (count != 1)} in a step"

    def _windows(self, counted: Sequence[Breakdown], marks: dict[int, Mark]) -> Union:
        """The times that `Breakdown` counts for them."""
        kernels, rows, found = self.kernels, by_lane(self.kernels["step"]), []
        for step in counted:
            own = kernels if step.step is None else kernels[rows.get(step.step, slice(0))]
            if len(own):
                before, after = (1000 * (t or 0) for t in (step.idle_before_us, step.idle_after_us))
                found.append((own["start"].min() - round(before), own["end"].max() + round(after)))
            elif step.step in marks:
                found.append(marks[step.step][1:3])
            elif len(host := busy(self.calls.capture.host).starts):
                found.append((host[0], self.calls.capture.host["end"].max()))
        return union(*np.array(found or [(0, 0)], np.int64).T)

    def _discount_profiler(self, timed_us: float) -> None:
        """As much of its cost as explains why a usual step takes longer than one without it."""
        lengths = [mark.end - mark.start for mark in self.marks] or [0]
        unusual = max(sum(lengths) - len(lengths) * float(np.median(lengths)), 0.0)
        target, cost = 1000 * timed_us * self.count + unusual, profiler_cost(self.host, self.work)
        low, high, least = 0.0, _MOST_ON_DEVICES, _LEAST_LEFT * self.work
        if not len(self.kernels):  # a CPU's arithmetic varies too much to tell more than the usual
            high, target = 1.0, _TRUSTED * target
            least = np.where(
                self.host.activities == Activity.PYTHON, least, _LEFT_ON_CPU * self.work
            )

        def less(share: float) -> Amounts:
            return np.maximum(self.work - share * cost, least)

        for _ in range(8):
            share = (low + high) / 2
            low, high = (share, high) if self._replay.time(less(share)) > target else (low, share)
        self.work = less(low)
