"""Charges all of a step's time to what the device did, or else to what the host was doing."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from trainprobe.analysis.profile.activities import Activity
from trainprobe.analysis.profile.breakdown import busy
from trainprobe.analysis.profile.critical_path import DISPATCH_NS, LONGEST_LATENCY_NS, Amounts
from trainprobe.analysis.profile.steps import Steps
from trainprobe.numerics.intervals import Union, union
from trainprobe.schema.profile import UNKNOWN

OF_DEVICE = {
    "computing_us": "computing",
    "exposed_communication_us": "communication",
    "copy_us": "copies",
}
OTHER_RANKS, ON_DEVICE = "waiting for another rank", "waiting on the device"
_COMPILING_NS = 1_000_000  # Ascend's opCompile takes microseconds to find a ready binary


def compiling_operators(steps: Steps) -> Union:
    """Ascend compiles on the thread of its task queue, after the program has launched."""
    spans = steps.calls.spans
    spans = spans[steps.calls.named(lambda name: name.endswith("opCompile"))]
    spans = spans[spans["end"] - spans["start"] > _COMPILING_NS]
    return union(spans["start"], spans["end"])


def idle_times(steps: Steps) -> tuple[Amounts, dict[str, float]]:
    """Nanoseconds in which the device waited for each piece of the host's time; and the rest."""
    kernels, edges = steps.kernels, steps.host.edges
    idle = steps.windows.without(busy(kernels))
    order = np.argsort(kernels["start"], kind="stable")
    starts = np.append(kernels["start"][order], UNKNOWN)
    following = np.searchsorted(starts[:-1], idle.ends)
    launches = np.append(steps.launches[order], UNKNOWN)[following]
    is_short = (idle.ends - idle.starts < DISPATCH_NS) & (starts[following] == idle.ends)
    unseen = np.where(is_short, idle.starts, idle.ends)
    launches = np.where(launches == UNKNOWN, unseen, launches).clip(idle.starts, idle.ends)
    compiling = compiling_operators(steps)
    compiled = compiling.covered(idle.ends) - compiling.covered(launches)
    # The way from a late launch to the device goes with the host's activity.
    is_late = (launches > idle.starts) & (idle.ends - launches < LONGEST_LATENCY_NS)
    launches = np.where(is_late & (compiled == 0), idle.ends, launches)
    by_piece = np.diff(Union(idle.starts, launches).covered(edges)).astype(np.float64)
    queued = idle.ends - launches - compiled
    is_latency = queued < DISPATCH_NS
    return by_piece, {
        Activity.COMPILATION.label: float(compiled.sum()),
        Activity.LAUNCHES.label: float(queued[is_latency].sum()),
        ON_DEVICE: float(queued[~is_latency].sum()),
    }


def account(
    steps: Steps, idle: tuple[Amounts, dict[str, float]], parts: dict[str, float], time_us: float
) -> dict[str, float]:
    """Microseconds of a mean step, which add up to `time_us`."""
    charged = Counter[str]()
    charged.update(idle[1])
    totals = np.bincount(steps.host.activities, idle[0], len(Activity))
    charged.update({each.label: float(totals[each]) for each in Activity})
    found = Counter({name: parts[key] for key, name in OF_DEVICE.items()})
    rest, seen = time_us - found.total(), charged.total() / 1000 / steps.count
    scale = min(rest / seen, 1.0) if seen else 0.0
    found.update({name: scale * time / 1000 / steps.count for name, time in charged.items()})
    found.update({Activity.UNKNOWN.label: rest - scale * seen})
    return {name: time for name, time in found.most_common() if time > 1e-6}


def mean_account(weighted: Iterable[tuple[dict[str, float], int]]) -> dict[str, float]:
    totals, whole = Counter[str](), 0
    for parts, weight in weighted:
        totals.update({name: time * weight for name, time in parts.items()})
        whole += weight
    return {name: time / whole for name, time in totals.most_common()}
