"""Gives each kernel and collective its step, where the capture only marks the steps."""

import numpy as np

from trainprobe.numerics.intervals import Times
from trainprobe.schema.profile import COMMUNICATION, COMPUTE, RUNTIME, UNKNOWN, Capture, Mark, Table


def number_steps(capture: Capture) -> None:
    """A kernel belongs to the step that launched it, or else to the one in which it starts."""
    kernels, marks = capture.kernels, sorted(capture.marks, key=lambda mark: mark.start)
    starts = np.array([mark.start for mark in marks], np.int64)
    numbers = np.array([UNKNOWN, *(mark.step for mark in marks), UNKNOWN])
    if marks and (kernels["step"] == UNKNOWN).all():
        is_launched = (kernels["launch"] != UNKNOWN) & marks[0].is_on_host
        times = np.where(is_launched, kernels["launch"], kernels["start"])
        turns = np.searchsorted(starts, times, "right") + (is_launched & (times > marks[-1].end))
        for device in np.unique(kernels["device"]):
            own = kernels["device"] == device
            turns[own] = _in_turn(kernels[own], turns[own], is_launched[own])
        kernels["step"] = numbers[turns]
    _check_launches(capture)
    whole = kernels[kernels["kind"] == COMMUNICATION]
    steps = dict(zip(whole["start"].tolist(), whole["step"].tolist(), strict=True))
    for each in capture.collectives:
        if each.step == UNKNOWN:
            around = int(numbers[np.searchsorted(starts, each.start, "right")])
            each.step = steps.get(each.start, around)


def _check_launches(capture: Capture) -> None:
    """A profiler whose buffer is full drops kernels. Such a step would look idle."""
    kernels, host = capture.kernels, capture.host
    named = [n for text, n in capture.texts.numbers.items() if "LaunchKernel" in text]
    launches = np.sort(host["start"][(host["kind"] == RUNTIME) & np.isin(host["name"], named)])
    seen, steps = kernels["launch"], set(np.unique(kernels["step"]).tolist())

    # While a CUDA graph is captured, launches run no kernel.
    named = [n for text, n in capture.texts.numbers.items() if "StreamBeginCapture" in text]
    seen = np.sort(np.append(seen, host["start"][np.isin(host["name"], named)]))

    def holds(times: Times, mark: Mark) -> bool:
        return bool(np.searchsorted(times, mark.start) < np.searchsorted(times, mark.end))

    for mark in capture.marks if len(kernels) else ():
        if mark.step not in steps and holds(launches, mark) and not holds(seen, mark):
            capture.lost_steps.add(mark.step)
    if capture.lost_steps:
        capture.is_partial = True
        capture.warnings.append(
            f"step {min(capture.lost_steps)} launches kernels that were not captured, "
            "and is left out"
        )


def _in_turn(kernels: Table, turns: Times, is_launched: Times) -> Times:
    """The host runs ahead of the device, and a side stream may prefetch for a later step.

    Steps would then overlap and count time twice. So the busiest stream says which step runs.
    """
    leads = (kernels["kind"] == COMPUTE) & is_launched
    if not leads.any():
        return turns
    work = np.bincount(kernels["lane"][leads], (kernels["end"] - kernels["start"])[leads])
    leaders = np.flatnonzero(leads & (kernels["lane"] == work.argmax()))
    leaders = leaders[np.argsort(kernels["start"][leaders], kind="stable")]
    running = np.concatenate([[0], np.maximum.accumulate(turns[leaders]), [turns.max()]])
    place = np.searchsorted(kernels["start"][leaders], kernels["start"], "right")
    return np.clip(turns, running[place], running[place + 1])
