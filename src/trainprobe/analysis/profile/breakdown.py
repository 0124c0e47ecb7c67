"""Splits a device's time into computing, communication and idleness."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from trainprobe.formats.profiles.lanes import by_lane
from trainprobe.numerics.intervals import Union, union
from trainprobe.schema.profile import (
    COMMUNICATION,
    COMPUTE,
    COPY,
    OPERATOR,
    RECEIVING,
    UNKNOWN,
    Capture,
    Collective,
    Mark,
    Table,
)

_STUB = 0.5  # steps of one loop are seldom so unequal


class Breakdown(Struct, kw_only=True, omit_defaults=True):
    """docs/profile.md defines each."""

    step: int | None = None
    computing_us: float
    communication_us: float
    exposed_communication_us: float
    overlapped_us: float
    copy_us: float
    free_us: float
    span_us: float
    bubble_us: float
    stage_us: float
    exposed_without_receives_us: float
    preparing_us: float | None = None
    idle_before_us: float | None = None  # since the step before, where a slow data loader shows
    idle_after_us: float | None = None  # until the step ends on the host, if no next one has that
    host_us: float | None = None  # from one step's mark to its end
    is_stub: bool = False  # marked only because the profiler was still on after the loop

    @property
    def idle_us(self) -> float:
        """Between its kernels, before them and after them."""
        return self.free_us + (self.idle_before_us or 0.0) + (self.idle_after_us or 0.0)


def breakdowns(capture: Capture, kernels: Table, device: int) -> tuple[Breakdown, list[Breakdown]]:
    """The total and each step, of one device and its kernels."""
    marks = {mark.step: mark for mark in capture.marks if mark.is_on_host}
    receives = [each for each in capture.collectives if each.type in RECEIVING]
    given = capture.given_steps.get(device, {})
    if len(kernels) or not given:
        total, steps = _of_events(kernels, marks, receives)
        if len(kernels) and marks:
            _add_host_time(steps, kernels, marks, capture.lost_steps)
        elif len(kernels) and not steps and len(capture.host):
            host, work = busy(capture.host), busy(kernels)
            total.idle_before_us = max(int(work.starts[0] - host.starts[0]), 0) / 1000
            total.idle_after_us = max(int(host.ends[-1] - work.ends[-1]), 0) / 1000
    else:
        steps, by_step = [], defaultdict(list)
        for each in receives:
            by_step[each.step].append(each)
        for number, times in sorted(given.items()):
            own = receives if number == UNKNOWN else by_step[UNKNOWN] + by_step[number]
            steps.append(_as_given(number, times, own))
        total = summed(steps)
        steps = [step for step in steps if step.step != UNKNOWN]
    for step in steps or [total]:
        if step.step in marks:
            step.host_us = (marks[step.step].end - marks[step.step].start) / 1000
        if step.preparing_us is None:
            number = UNKNOWN if step.step is None else step.step
            step.preparing_us = given.get(number, {}).get("preparing")
        if step.idle_before_us is None and step is (steps or [total])[0] and step.preparing_us:
            step.idle_before_us = max(step.preparing_us, 0.0)
    if len(steps) > 1 and not steps[-1].span_us and all(step.step in marks for step in steps):
        steps[-1].is_stub = _is_stub(capture, [marks[step.step or 0] for step in steps])
    return total, steps


def _is_stub(capture: Capture, marks: Sequence[Mark]) -> bool:
    """Whether the last is much shorter than any other, or calls far fewer operators."""
    starts = np.sort(capture.host["start"][capture.host["kind"] == OPERATOR])
    ends = np.array([(mark.start, mark.end) for mark in marks])
    sizes = np.diff(ends)[:, 0], np.diff(np.searchsorted(starts, ends))[:, 0]
    return any(size[-1] < _STUB * size[:-1].min() for size in sizes)


def _add_host_time(
    steps: Sequence[Breakdown], kernels: Table, marks: dict[int, Mark], lost: set[int]
) -> None:
    """The idle time up to each step's end on the host, unless the next step has it before it."""
    work, rows = busy(kernels), by_lane(kernels["step"])
    reach = int(kernels["start"].min())  # of the work of the steps so far
    for step in steps:
        number = step.step or 0
        if number in rows:
            reach = max(reach, int(kernels["end"][rows[number]].max()))
        if number not in marks or number in lost or (number in rows and number + 1 in rows):
            continue
        mark = marks[number]
        start = reach if number in rows else mark.start
        end = min(mark.end, marks[number + 1].start) if number + 1 in marks else mark.end
        if idle := _idle_between(work, start, end):
            step.idle_after_us = idle / 1000


def _idle_between(work: Union, start: int, end: int) -> int:
    near = slice(np.searchsorted(work.ends, start), np.searchsorted(work.starts, end))
    covered = np.minimum(work.ends[near], end) - np.maximum(work.starts[near], start)
    return max(end - start - int(covered.clip(0).sum()), 0)


def summed(parts: Sequence[Breakdown]) -> Breakdown:
    names = [field.name for field in structs.fields(Breakdown) if field.required]
    sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in names}
    return Breakdown(**sums)


def _of_events(
    kernels: Table, marks: dict[int, Mark], receives: Sequence[Collective]
) -> tuple[Breakdown, list[Breakdown]]:
    if (np.diff(kernels["step"]) < 0).any():
        kernels = kernels[np.argsort(kernels["step"], kind="stable")]
    is_receive = np.isin(kernels["start"], [each.start for each in receives])
    is_receive &= kernels["kind"] == COMMUNICATION
    numbers, work = kernels["step"].copy(), busy(kernels)
    present, steps = set(np.unique(numbers).tolist()), []
    for number in sorted({*present, *marks} - {UNKNOWN}):
        own = slice(*np.searchsorted(numbers, [number, number + 1]))
        steps.append(step := _of_kernels(kernels[own], is_receive[own]))
        step.step = number
        if number not in present:
            continue
        start = int(kernels["start"][own].min())
        if number in marks:
            step.preparing_us = (start - marks[number].start) / 1000
        earlier = int(np.searchsorted(work.starts, start))
        since = [int(work.ends[earlier - 1])] if earlier else []
        if number and number - 1 in present and since:
            step.idle_before_us = max(start - since[0], 0) / 1000
        elif number in marks:  # the time before the first step's mark is not its own
            step.idle_before_us = max(start - max([*since, marks[number].start]), 0) / 1000
    return _of_kernels(kernels, is_receive), steps


def busy(kernels: Table) -> Union:
    return union(kernels["start"], kernels["end"])


def _of_kernels(kernels: Table, is_receive: NDArray[np.bool_]) -> Breakdown:
    compute, communication, copies = (
        union(kernels["start"][is_own], kernels["end"][is_own])
        for is_own in (kernels["kind"] == kind for kind in (COMPUTE, COMMUNICATION, COPY))
    )
    bubble = busy(kernels[is_receive])
    working = compute.joined(communication)
    span = working.joined(copies).span
    exposed, copying = working.length - compute.length, copies.outside(working)
    return Breakdown(
        computing_us=compute.length / 1000,
        communication_us=communication.length / 1000,
        exposed_communication_us=exposed / 1000,
        overlapped_us=(communication.length - exposed) / 1000,
        copy_us=copying / 1000,
        free_us=(span - working.length - copying) / 1000,
        span_us=span / 1000,
        bubble_us=bubble.length / 1000,
        stage_us=(span - bubble.length) / 1000,
        exposed_without_receives_us=(exposed - bubble.outside(compute)) / 1000,
    )


def _as_given(step: int, times: dict[str, float], receives: Sequence[Collective]) -> Breakdown:
    """The vendor's Stage and Bubble are not taken over. Receives count as exposed."""
    computing, communication, exposed, free = (
        times[name] for name in ("computing", "communication", "exposed", "free")
    )
    ends = np.array([[each.start for each in receives], [each.end for each in receives]], np.int64)
    bubble, span = min(union(*ends).length / 1000, communication), computing + exposed + free
    return Breakdown(
        step=step,
        computing_us=computing,
        communication_us=communication,
        exposed_communication_us=exposed,
        overlapped_us=max(communication - exposed, 0.0),
        copy_us=0.0,
        free_us=free,
        span_us=span,
        bubble_us=bubble,
        stage_us=span - bubble,
        exposed_without_receives_us=max(exposed - bubble, 0.0),
    )
