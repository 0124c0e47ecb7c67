"""Splits a device's time into computing, communication and idleness."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from trainprobe.numerics.intervals import Union, union
from trainprobe.schema.profile import (
    COMMUNICATION,
    COMPUTE,
    COPY,
    RECEIVING,
    UNKNOWN,
    Capture,
    Exchange,
    Mark,
    Table,
)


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
    host_us: float | None = None  # from one step's mark to its end


def breakdowns(capture: Capture, kernels: Table) -> tuple[Breakdown, list[Breakdown]]:
    """The total and each step, of one device's kernels."""
    marks = {mark.step: mark for mark in capture.marks if mark.is_on_host}
    receives = [each for each in capture.exchanges if each.type in RECEIVING]
    if len(kernels) or not capture.given_steps:
        total, steps = _of_events(kernels, marks, receives)
    else:
        steps, by_step = [], defaultdict(list)
        for each in receives:
            by_step[each.step].append(each)
        for number, times in sorted(capture.given_steps.items()):
            own = receives if number == UNKNOWN else by_step[UNKNOWN] + by_step[number]
            steps.append(_as_given(number, times, own))
        total = summed(steps)
        steps = [step for step in steps if step.step != UNKNOWN]
    for step in steps:
        if step.step in marks:
            step.host_us = (marks[step.step].end - marks[step.step].start) / 1000
        if step.preparing_us is None:
            step.preparing_us = capture.given_steps.get(step.step or 0, {}).get("preparing")
        if step.idle_before_us is None and step is steps[0] and step.preparing_us:
            step.idle_before_us = max(step.preparing_us, 0.0)
    return total, steps


def summed(parts: Sequence[Breakdown]) -> Breakdown:
    names = [field.name for field in structs.fields(Breakdown) if field.required]
    return Breakdown(**{name: sum(getattr(part, name) for part in parts) for name in names})


def _of_events(
    kernels: Table, marks: dict[int, Mark], receives: Sequence[Exchange]
) -> tuple[Breakdown, list[Breakdown]]:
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
        busy(kernels[kernels["kind"] == kind]) for kind in (COMPUTE, COMMUNICATION, COPY)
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


def _as_given(step: int, times: dict[str, float], receives: Sequence[Exchange]) -> Breakdown:
    """The vendor's Stage and Bubble are not taken over. Receives count as exposed."""
    computing, communication, exposed, free = (
        times.get(name, 0.0) for name in ("computing", "communication", "exposed", "free")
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
