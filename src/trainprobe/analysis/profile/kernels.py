"""What a device computed, who asked for it, and why it stood idle."""

from typing import Any

import numpy as np
from msgspec import Struct

from trainprobe.analysis.profile.breakdown import busy
from trainprobe.analysis.profile.calls import Calls
from trainprobe.analysis.profile.critical_path import DISPATCH_NS
from trainprobe.formats.profiles.lanes import by_lane
from trainprobe.numerics.intervals import Times, own_lengths
from trainprobe.schema.profile import (
    COMPUTE,
    KERNEL,
    OPERATOR,
    RUNTIME,
    UNKNOWN,
    Capture,
    Table,
    blank,
)

LONGEST_GAPS = 10
_CAUSES = ("host", "between kernels", "waiting on the device", "unknown")


class Tally(Struct):
    count: int = 0
    total_us: float = 0.0
    min_us: float = float("inf")
    max_us: float = 0.0
    cube_flop: float = 0.0
    vector_flop: float = 0.0

    def add(self, other: "Tally") -> None:
        self.count += other.count
        self.total_us += other.total_us
        self.min_us, self.max_us = min(self.min_us, other.min_us), max(self.max_us, other.max_us)
        self.cube_flop += other.cube_flop
        self.vector_flop += other.vector_flop


class Gap(Struct):
    start_ns: int
    length_us: float
    cause: str
    before_kernel: str
    operator: str  # which launched that kernel
    scope: str


def launchers(calls: Calls, kernels: Table) -> tuple[Times, Times]:
    """The names of the operator and of the scope around each kernel's launch; 0 if unknown."""
    names, kinds = calls.spans["name"], calls.spans["kind"]
    rows = calls.launching(kernels)
    is_call = (kinds == RUNTIME) & ~calls.named("Node@launch".__eq__)  # its caller says more
    operators = np.where(calls.inner[rows], calls.inner[rows], calls.innermost(is_call)[rows])
    return names[operators], calls.scopes[rows]


def tallies(
    capture: Capture, kernels: Table, launched_by: tuple[Times, Times]
) -> dict[str, dict[str, Tally]]:
    """Computing kernels by type, name, launching operator and scope."""
    computes, texts = kernels["kind"] == COMPUTE, capture.texts.listed()
    keys = {
        "type": kernels["type"],
        "name": kernels["name"],
        "operator": launched_by[0],
        "scope": launched_by[1],
    }
    return {name: _tally(kernels[computes], key[computes], texts) for name, key in keys.items()}


def host_tallies(capture: Capture) -> dict[str, dict[str, Tally]]:
    """Where the host does the work: each operator's time, less that of those it calls."""
    operators = capture.host[capture.host["kind"] == OPERATOR]
    spans = blank(KERNEL, len(operators))
    for own in by_lane(operators["lane"]).values():
        spans["end"][own] = own_lengths(operators["start"][own], operators["end"][own])
    return {"host_operator": _tally(spans, operators["name"], capture.texts.listed())}


def _tally(kernels: Table, keys: Any, texts: list[str]) -> dict[str, Tally]:
    order = np.argsort(keys, kind="stable")
    names, firsts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    if not len(names):
        return {}
    lengths = (kernels["end"] - kernels["start"])[order]
    times = [reduce.reduceat(lengths, firsts) / 1000 for reduce in (np.add, np.minimum, np.maximum)]
    flops = [np.add.reduceat(kernels[name][order], firsts) for name in ("cube", "vector")]
    columns = (column.tolist() for column in (names, counts, *times, *flops))
    return {texts[name]: Tally(*numbers) for name, *numbers in zip(*columns, strict=True) if name}


def idle_gaps(
    capture: Capture, kernels: Table, launched_by: tuple[Times, Times]
) -> tuple[dict[str, float], list[Gap]]:
    """Microseconds by cause, and the longest gaps. The host is the cause if it launched late."""
    work, texts = busy(kernels), capture.texts.listed()
    starts, ends = work.ends[:-1], work.starts[1:]
    order = np.argsort(kernels["start"], kind="stable")
    following = order[np.searchsorted(kernels["start"][order], ends)]
    launches, lengths = kernels["launch"][following], ends - starts
    is_known = launches != UNKNOWN
    causes = np.select(
        [is_known & (launches >= starts), lengths < DISPATCH_NS, is_known], [0, 1, 2], 3
    )
    totals = {
        name: int(lengths[causes == number].sum()) / 1000 for number, name in enumerate(_CAUSES)
    }
    gaps = []
    for index in np.argsort(-lengths, kind="stable")[:LONGEST_GAPS].tolist():
        kernel = following[index]
        names = (texts[column[kernel]] for column in (kernels["name"], *launched_by))
        gaps.append(
            Gap(int(starts[index]), int(lengths[index]) / 1000, _CAUSES[causes[index]], *names)
        )
    return {name: total for name, total in totals.items() if total}, gaps
