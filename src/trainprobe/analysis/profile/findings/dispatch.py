"""Findings in how the host feeds the device: in too small portions, or waiting for each."""

import re
from collections.abc import Iterator

import numpy as np

from trainprobe.analysis.profile.activities import COMPILED, Activity
from trainprobe.analysis.profile.calls import Mask
from trainprobe.analysis.profile.critical_path import DISPATCH_NS
from trainprobe.analysis.profile.finding import WHOLE_STEP, Finding, heaviest
from trainprobe.analysis.profile.findings.host_time import HostTime, largest
from trainprobe.schema.numerals import percent
from trainprobe.schema.profile import OPERATOR

_TINY_NS = 10_000  # about what a launch costs the host
_MANY, _SOME = 50, 3  # launches in a step: of one function, and of all
_USUAL_SHARE = 0.1  # healthy eager trainings spend up to 7% of a profiled step on dispatch
_FUSED_PASSES = 2.5  # a fused update moves as much memory as so many elementwise operators
_LOOP_SHARE = 0.95  # of the host's time in a loop over the weights, which a fused update saves
_FUSED = re.compile(r"_fused_|fused|apply_adam|multi_tensor_(?!apply_kernel)", re.IGNORECASE)


def dispatching(host: HostTime) -> Iterator[Finding]:
    for find in _optimizer, _syncs, _launches:
        yield from find(host)


def _optimizer(host: HostTime) -> Iterator[Finding]:
    calls, computing, steps = host.calls, host.computing, host.steps
    inside = calls.activities == Activity.OPTIMIZER
    is_operator = inside & (calls.spans["kind"] == OPERATOR)
    if not is_operator.any() or (is_operator & calls.named(_FUSED.search)).any():
        return
    lengths = computing.lengths * inside[computing.rows]
    lengths = lengths * (computing.each([work.flop == 0 for work in computing.works]) > 0)
    by_operator = np.bincount(calls.operators[computing.rows], lengths)
    passes = max(int((by_operator > lengths.sum() / 50).sum()), 1)
    share = max(1 - _FUSED_PASSES / passes, 0.0)
    pieces, is_computing = host.of(Activity.OPTIMIZER), host.timeline.is_computing
    elementwise = lengths.sum() / max((computing.lengths * inside[computing.rows]).sum(), 1)
    # A foreach update has few launches, and a fused one as much Python for each weight.
    is_foreach = (is_operator & calls.named(lambda name: "_foreach_" in name)).any()
    count = int((is_operator & (calls.outer == np.arange(len(inside)))).sum())
    overhead = share if is_foreach or count < _MANY * steps.count else _LOOP_SHARE
    saved = pieces * np.where(is_computing, share, overhead) * (elementwise or 1.0)
    fused = np.where(lengths < _TINY_NS, overhead > share, share) * lengths
    rows = np.flatnonzero(calls.named(lambda name: name.startswith("Optimizer.step#")))
    yield Finding(
        kind="optimizer",
        time_us=host.gain_after_others(host.is_named, saved, fused if len(steps.kernels) else None),
        where=heaviest(calls.spans["name"][rows], None, calls.texts)[0].partition("#")[2],
        detail=f"{steps.in_a_step(count, 'operator')}, none of them fused",
        advice="Use a fused optimizer, such as torch_npu.optim.NpuFusedAdamW."
        if calls.capture.is_ascend
        else "Create it with fused=True; if it has no such option, compile its step.",
    )


def _syncs(host: HostTime) -> Iterator[Finding]:
    steps, calls = host.steps, host.calls
    rows = steps.syncs
    is_own = (rows != 0) & ~host.copying & (calls.activities[rows] < Activity.HOST_SYNC)
    askers = calls.outer[rows]
    keys = host.functions[calls.sources[rows]].astype(np.int64) << 32 | calls.operators[rows]
    lengths = calls.spans["end"][rows] - calls.spans["start"][rows] + _TINY_NS
    is_sync, python = host.of(Activity.HOST_SYNC), host.of(Activity.PYTHON)
    functions = host.functions[host.sources]
    for key in largest(keys[is_own], lengths[is_own], host.least / 4):
        own = is_own & (keys == key)
        is_here = functions == (function := key >> 32)
        others = host.is_named & ~(python & is_here & host.is_for_reading(function))
        asked = is_sync & is_here & (calls.operators[host.timeline.rows] == key % 2**32)
        name = calls.text(calls.spans["name"][np.where(askers, askers, rows)[own][0]])
        source = heaviest(calls.sources[rows[own]], lengths[own], calls.texts)[0]
        yield Finding(
            kind="host sync",
            time_us=host.gain_after_others(others, asked, syncs=own),
            where=" in ".join(filter(None, (name, source))),
            detail=steps.in_a_step(own.sum(), "sync"),
            advice=_sync_advice(name),
        )


def _launches(host: HostTime) -> Iterator[Finding]:
    """Of one function, if that has most of the tiny kernels; or else of the whole step."""
    steps, calls, computing = host.steps, host.calls, host.computing
    pieces, rows, has_device = (
        host.of(Activity.LAUNCHES),
        computing.rows,
        len(steps.kernels) > 0,
    )
    counted = (computing.lengths > 0) & (calls.activities[rows] < Activity.OPTIMIZER)
    counted &= has_device | (calls.outer[rows] == rows)
    spans = steps.kernels if has_device else calls.spans[rows]
    is_tiny = counted & (spans["end"] - spans["start"] < (_TINY_NS if has_device else DISPATCH_NS))
    functions = host.functions[calls.sources[rows]]
    tiny = np.bincount(functions[is_tiny], minlength=2)
    function, source = int(tiny[1:].argmax()) + 1, ""
    there = (counted & (functions == function)).sum()
    if tiny[function] > max(tiny.sum() / 2, there / 2, _MANY * steps.count):
        pieces &= host.functions[host.sources] == function
        counted, is_tiny = counted & (functions == function), is_tiny & (functions == function)
        source = host.place(pieces)[0]
    if counted.sum() < _SOME * steps.count:
        return
    share = float(is_tiny.sum() / counted.sum())
    operator = heaviest(calls.operators[rows[counted]], None, calls.texts)[0]
    saved = computing.lengths * is_tiny * bool(source) if has_device else None
    others = host.is_named | host.of(Activity.OPTIMIZER)
    time = host.gain_after_others(others, pieces, saved)
    if not source and 1000 * time * steps.count < _USUAL_SHARE * steps.whole:
        return
    count = steps.in_a_step(counted.sum(), "kernel" if has_device else "operator")
    yield Finding(
        kind="tiny kernels" if share > 0.5 else "launches",
        time_us=time,
        where=source or WHOLE_STEP + f", most often {operator}" * bool(operator),
        detail=f"{count}, and the host cannot start them faster"
        if share <= 0.5
        else f"{count}, {percent(share)} of them shorter than the host's work to start one",
        advice="Work on whole tensors instead of their parts in a loop, or compile this function."
        if source
        else _launch_advice(host, counted),
    )


def _launch_advice(host: HostTime, counted: Mask) -> str:
    steps, calls = host.steps, host.calls
    if not len(steps.kernels):
        is_compiled = calls.named(COMPILED.match).any()
        return "Use larger batches" + ", or torch.compile" * (not is_compiled) + "."
    if calls.capture.is_ascend:
        return "Run the step in graph mode, or use larger batches."
    if steps.is_replayed[counted].mean() > 0.5:
        return "Most come from a CUDA graph already. Capture the rest too, or use larger batches."
    return (
        "Run the step in a CUDA graph, as with torch.compile(mode='reduce-overhead'), or use "
        "larger batches."
    )


def _sync_advice(name: str) -> str:
    if "Synchronize" in name:
        return "Remove this synchronize(). To time the device, use its events."
    if name in ("aten::to", "aten::copy_", "aten::_to_copy"):
        return (
            "Copy from or into pinned memory with non_blocking=True, and create constant tensors "
            "on the device once."
        )
    if re.search("item|is_nonzero|_local_scalar|equal|allclose", name):
        return (
            "Keep the value on the device: add it up in a tensor and read that every so many "
            "steps, and choose with torch.where instead of `if`."
        )
    return (
        "Its result's shape depends on values. Use a form with fixed shapes, such as torch.where "
        "or a product with the mask."
    )
