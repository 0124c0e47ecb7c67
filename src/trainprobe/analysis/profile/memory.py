"""A rank's peak memory, what was alive then, and what was never released."""

import numpy as np
from msgspec import Struct

from trainprobe.analysis.profile.activities import Activity
from trainprobe.analysis.profile.finding import stack_of
from trainprobe.analysis.profile.host_timeline import HostTimeline
from trainprobe.formats.profiles.lanes import by_lane
from trainprobe.schema.profile import UNKNOWN, USAGE, Capture, Table, Texts

_LARGEST, _TIMELINE_POINTS = 10, 400
_PREFERRED = ("PTA", "MindSpore", "GPU", "GE", "CPU")  # components are never added up


class Holder(Struct):
    name: str
    blocks: int
    bytes: int


class Peak(Struct):
    allocated_bytes: int | None
    reserved_bytes: int | None
    time_ns: int
    is_lower_bound: bool = False  # the capture lacks totals, so more may have been in use

    @property
    def size(self) -> int:
        return self.allocated_bytes or self.reserved_bytes or 0


class Memory(Struct):
    component: str  # whose peak `alive_at_peak` is for
    peaks: dict[str, Peak]
    blocks: int
    alive_at_peak: list[Holder]  # of the blocks that the capture saw
    by_module: list[Holder]  # the same blocks, by the module or phase that allocated them
    earlier_bytes: int  # of the peak, allocated before the capture began
    never_released_blocks: int
    never_released: list[Holder]

    def peak_bytes(self) -> int:
        return self.peaks[self.component].size


def memory_of(capture: Capture, host: HostTimeline) -> Memory | None:
    blocks, peaks = capture.blocks, {}
    for name, usage in capture.usage.items():
        allocated, reserved = (int(usage[key].max()) for key in ("allocated", "reserved"))
        time = usage["time"][usage["reserved" if allocated == UNKNOWN else "allocated"].argmax()]
        known = [None if size == UNKNOWN else size for size in (allocated, reserved)]
        peaks[name] = Peak(known[0], known[1], int(time), name in capture.lower_bounds)
    if len(blocks) and not any(peak.size for peak in peaks.values()):
        peaks["blocks"] = _peak_of(blocks)
    # The fullest device of the most telling component. Totals of 0 throughout say nothing.
    fullest = sorted((n for n in peaks if peaks[n].size), key=lambda name: -peaks[name].size)
    if not fullest:
        return None
    ranked = (name for first in _PREFERRED for name in fullest if name.split()[:1] == [first])
    component, texts = next(ranked, fullest[0]), capture.texts.listed()
    if (device := capture.usage_devices.get(component, UNKNOWN)) != UNKNOWN:
        blocks = blocks[np.isin(blocks["device"], (device, UNKNOWN))]
    time, is_kept = peaks[component].time_ns, blocks["end"] == UNKNOWN
    # The table of blocks and the timeline take their times a few microseconds apart.
    alive = blocks[(blocks["start"] <= time + 1000) & (is_kept | (blocks["end"] > time))]
    seen = alive[alive["start"] != UNKNOWN]
    points = capture.usage.get(component)
    first = 0 if points is None else int(points["allocated"][points["time"].argmin()])
    return Memory(
        component,
        peaks,
        len(blocks),
        _holders(alive, texts),
        _by_module(seen, host),
        max(min(peaks[component].size - int(seen["size"].sum()), first), 0),
        int(is_kept.sum()),
        _holders(blocks[is_kept], texts),
    )


def _by_module(blocks: Table, host: HostTimeline) -> list[Holder]:
    calls, named = host.calls, blocks.copy()
    rows, labels = host.doing(blocks["start"]), Texts()
    if not (calls.modules[rows].any() or calls.sources[rows].any()):
        return []
    keys = calls.modules, calls.sources, calls.is_backward, calls.activities
    places, inverse = np.unique([key[rows] for key in keys], axis=1, return_inverse=True)
    numbers = []
    for module, source, is_backward, activity in places.T.tolist():
        name = stack_of(calls.text(module)) or calls.text(source)
        if activity in (Activity.OPTIMIZER, Activity.DATA_LOADER):
            name = Activity(activity).label
        numbers.append(labels(f"{name} (backward)".lstrip() if is_backward else name))
    named["name"] = np.array(numbers)[inverse.ravel()]
    return _holders(named, labels.listed())


def _peak_of(blocks: Table) -> Peak:
    """Of the fullest device."""
    usage = np.concatenate([_usage_of(blocks[rows]) for rows in by_lane(blocks["device"]).values()])
    highest = usage[usage["allocated"].argmax()]
    return Peak(int(highest["allocated"]), None, int(highest["time"]), True)


def _usage_of(blocks: Table) -> Table:
    released = blocks[blocks["end"] != UNKNOWN]
    times = np.append(released["end"], blocks["start"])
    changes = np.append(-released["size"], blocks["size"])
    order, usage = np.argsort(times, kind="stable"), np.full(len(times), UNKNOWN, USAGE)
    usage["time"], usage["allocated"] = times[order], changes[order].cumsum()
    return usage


def _holders(blocks: Table, texts: list[str]) -> list[Holder]:
    names, inverse, counts = np.unique(blocks["name"], return_inverse=True, return_counts=True)
    sizes = np.bincount(inverse, blocks["size"], len(names))
    largest = np.argsort(-sizes, kind="stable")[:_LARGEST]
    return [Holder(texts[names[i]] or "(unknown)", int(counts[i]), int(sizes[i])) for i in largest]


def timelines(capture: Capture) -> dict[str, Table]:
    """By component. The points are thinned to the largest of each stretch, so no peak is lost."""
    usage = capture.usage or ({"blocks": _usage_of(capture.blocks)} if len(capture.blocks) else {})
    thinned = {}
    for name, points in usage.items():
        points = points[np.argsort(points["time"], kind="stable")]
        key = "reserved" if points["allocated"].max() == UNKNOWN else "allocated"
        length = -(-len(points) // _TIMELINE_POINTS)
        sizes = np.pad(points[key], (0, -len(points) % length), "edge").reshape(-1, length)
        thinned[name] = points[np.arange(0, len(points), length) + sizes.argmax(axis=1)]
    return thinned
