"""Findings in which the host does something other than feeding the device."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainprobe.analysis.profile.activities import Activity
from trainprobe.analysis.profile.calls import Mask
from trainprobe.analysis.profile.finding import Finding
from trainprobe.analysis.profile.findings.host_time import HostTime, largest
from trainprobe.schema.profile import OPERATOR, PYTHON

_WORKERS = re.compile(r"MultiProcessing|: _try_get_data|multiprocessing/")
_RESTART = re.compile(r"dataloader\.py\(\d+\): (__iter__|_shutdown_workers)")
_WAITING = re.compile(
    r"(queue|threading|concurrent/futures/\w+|multiprocessing/\w+)\.py|acquire of"
)


def pauses(host: HostTime) -> Iterator[Finding]:
    for find in (
        _loader,
        _collections,
        _compilation,
        _allocation,
        _python,
        _cpu_operators,
        _slow_calls,
        _communication,
    ):
        yield from find(host)


def _loader(host: HostTime) -> Iterator[Finding]:
    if not host.is_worth(pieces := host.of(Activity.DATA_LOADER)):
        return
    steps, calls = host.steps, host.calls
    inside = (calls.activities == Activity.DATA_LOADER) & steps.live.holds(calls.spans["start"])
    has_workers = (inside & calls.named(_WORKERS.search)).any()
    is_restarted = (inside & calls.named(_RESTART.search)).any()
    source, share = host.place(pieces)
    if not has_workers:
        detail = "batches are made in the training process"
        advice = "Give the DataLoader workers: num_workers, up to the number of free cores."
    elif is_restarted:
        detail, advice = (
            "its workers are started anew",
            "Keep one DataLoader for all epochs, with persistent_workers=True.",
        )
    else:
        detail = "the training waits for its workers"
        advice = "Raise num_workers, or make a sample cheaper, as by decoding the data once."
    yield Finding(
        kind="data loader",
        time_us=host.gain(pieces),
        where="DataLoader" + f", in {source}" * (share > 0.25),
        detail=f"{detail}, for {steps.work[pieces].sum() / 1e6 / steps.count:,.1f} ms a step",
        advice=advice,
    )


def _collections(host: HostTime) -> Iterator[Finding]:
    if not host.is_worth(pieces := host.of(Activity.GARBAGE_COLLECTION)):
        return
    rows = host.entries(Activity.GARBAGE_COLLECTION)
    is_asked = host.calls.named(lambda name: "collect" in name)[rows].any()
    yield Finding(
        kind="garbage collection",
        time_us=host.gain(pieces),
        where=host.asked_at(rows) or "Python's garbage collector",
        detail=host.how_often(rows, "collection"),
        advice="Remove this gc.collect(), or call it only every few hundred steps."
        if is_asked
        else "Call gc.freeze() once the model and data are built, or gc.disable() with a "
        "gc.collect() every few hundred steps.",
    )


def _compilation(host: HostTime) -> Iterator[Finding]:
    if not host.is_worth(pieces := host.of(Activity.COMPILATION)):
        return
    rows, marks = host.entries(Activity.COMPILATION), host.steps.marks
    starts = host.calls.spans["start"][rows]
    is_again = len(marks) > 1 and (starts > min(mark.end for mark in marks)).any()
    yield Finding(
        kind="recompilation" if is_again else "compilation",
        time_us=host.gain(pieces),
        where=host.asked_at(rows) or "torch.compile",
        detail=host.how_often(rows, "compilation"),
        advice="Run with TORCH_LOGS=recompiles to see which guard fails. Pass a value that "
        "changes as a tensor, or mark a size that changes with torch._dynamo.mark_dynamic."
        if is_again
        else "Profile later steps. If those compile too, TORCH_LOGS=recompiles says why.",
    )


def _allocation(host: HostTime) -> Iterator[Finding]:
    pieces, syncs = host.of(Activity.ALLOCATION), host.steps.syncs
    syncs = host.calls.activities[syncs] == Activity.ALLOCATION
    if not (host.is_worth(pieces) or syncs.any()):
        return
    rows = host.entries(Activity.ALLOCATION)
    frees = rows[host.calls.named(re.compile("Free|emptyCache|Unmap").search)[rows]]
    yield Finding(
        kind="allocation",
        time_us=host.gain(pieces, syncs=syncs),
        where=host.asked_at(frees) or host.asked_at(rows) or "the caching allocator",
        detail="memory goes to or from the driver in " + host.how_often(rows, "call"),
        advice="Do not call empty_cache() in the loop. If the allocator frees by itself, "
        "memory is nearly full: set PYTORCH_ALLOC_CONF=expandable_segments:True."
        if len(frees)
        else "Profile later steps. If those allocate too, pad batches to a few fixed sizes.",
    )


def _python(host: HostTime) -> Iterator[Finding]:
    if not host.is_worth(python := host.of(Activity.PYTHON)):
        return
    steps, calls, places = host.steps, host.calls, _python_places(host)
    for place in largest(places[python], steps.work[python], host.least):
        pieces = python & (places == place)
        own = calls.spans["source"][calls.frames[host.timeline.rows]]
        line, share = host.place(pieces, own)
        callee, callee_share = host.place(pieces, host.timeline.callees[host.timeline.rows])
        # The rest of a function that syncs is worth only what would be left without the sync.
        function = host.functions[np.bincount(own[pieces], steps.work[pieces]).argmax()]
        syncs = host.functions[calls.sources[steps.syncs]] == function
        syncs &= bool(syncs.any()) and host.is_for_reading(function)
        where = line if share > 0.5 else calls.text(place) or _between(host, pieces)
        called = f"called from {calls.text(place)}" * bool(
            place and host.functions[place] != function
        )
        callee = re.sub(r" at 0x\w+", "", callee)
        yield Finding(
            kind="python",
            time_us=host.gain(pieces, syncs) - steps.gain_us(syncs=syncs),
            where=where,
            detail=(
                ", ".join(filter(None, [f"mostly in {callee}" * (callee_share > 0.5), called]))
                or "Python code that runs no operator"
            )
            + host.in_some_steps(host.timeline.edges[:-1][pieces], steps.work[pieces]),
            advice="It waits for another thread or process. Speed that one up, or let more of them "
            "work ahead."
            if callee_share > 0.5 and _WAITING.search(callee)
            else "Take this work out of the step: do it once, less often, or in another process.",
        )


def _python_places(host: HostTime) -> Any:
    """A function that calls no operator counts as a whole, with the functions that it calls."""
    calls, spans = host.calls, host.calls.spans
    has_operators = calls.holding(np.flatnonzero(spans["kind"] == OPERATOR))
    is_frame = (spans["kind"] == PYTHON) & (spans["source"] != 0)
    whole = spans["source"][calls.outermost(is_frame & ~has_operators)]
    frames = np.where(whole != 0, whole, host.functions[spans["source"][calls.frames]])
    return np.where(frames != 0, frames, calls.scopes)[host.timeline.rows]


def _between(host: HostTime, pieces: Mask) -> str:
    """Without stacks, the operators before and after its longest stretch."""
    calls, spans = host.calls, host.calls.spans
    longest = np.flatnonzero(pieces)[host.steps.work[pieces].argmax()]
    is_outer = (calls.outer == np.arange(len(spans))) & (calls.lanes == host.timeline.main)
    rows = np.flatnonzero(is_outer)
    turn = int(np.searchsorted(spans["start"][rows], host.timeline.edges[longest], "right"))
    names = [calls.text(spans["name"][row]) for row in rows[max(turn - 1, 0) : turn + 1]]
    words = ["after", "before"][turn == 0 :]
    said = " and ".join(f"{word} {name}" for word, name in zip(words, names, strict=False))
    return f"Python code {said}".strip()


def _cpu_operators(host: HostTime) -> Iterator[Finding]:
    chosen, rows = host.of(Activity.CPU_OPERATORS), host.timeline.rows
    places = host.functions[host.sources]
    for place in largest(places[chosen], host.steps.work[chosen], host.least):
        pieces = chosen & (places == place)
        operator = host.place(pieces, host.calls.operators[rows])[0]
        yield Finding(
            kind="cpu operator",
            time_us=host.gain(pieces),
            where=" in ".join(filter(None, (operator, host.place(pieces)[0]))),
            detail="it computes on the CPU while the device waits",
            advice="Put its tensors on the device first, or move it into the DataLoader.",
        )


def _slow_calls(host: HostTime) -> Iterator[Finding]:
    if not host.is_worth(chosen := host.of(Activity.SLOW_CALLS) & ~host.timeline.is_waiting):
        return
    calls, rows = host.calls, host.timeline.rows
    names = calls.spans["name"][rows]
    for name in largest(names[chosen], host.steps.work[chosen], host.least):
        pieces = chosen & (names == name)
        places = calls.text(name), host.place(pieces, calls.operators[rows])[0]
        yield Finding(
            kind="slow call",
            time_us=host.gain(pieces),
            where=" in ".join(dict.fromkeys(filter(None, (*places, host.place(pieces)[0])))),
            detail="the host is held for milliseconds by " + host.how_often(rows[pieces], "call"),
            advice="A first call for a shape loads and tunes kernels. Profile later steps, or pad "
            "batches to a few sizes.",
        )


def _communication(host: HostTime) -> Iterator[Finding]:
    if host.is_worth(pieces := host.of(Activity.COMMUNICATION)):
        yield Finding(
            kind="communication",
            time_us=host.gain(pieces),
            where="gloo's collectives",
            detail="the program waits for them",
            advice="Use the device's own backend (NCCL or HCCL) instead of gloo."
            if len(host.steps.kernels)
            else "Send less: 16-bit gradients, or no_sync() while accumulating.",
        )
