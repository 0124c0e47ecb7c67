"""Findings in the host's time. Each is worth what the replay gains without it."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainprobe.analysis.profile.activities import Activity
from trainprobe.analysis.profile.calls import Mask, Rows
from trainprobe.analysis.profile.costs import Computing
from trainprobe.analysis.profile.critical_path import DISPATCH_NS, Amounts
from trainprobe.analysis.profile.findings import LEAST_SHARE, Finding, heaviest
from trainprobe.analysis.profile.steps import Steps
from trainprobe.schema.profile import OPERATOR, PYTHON, SCOPE

_MOST_PLACES = 3  # for one kind
_TINY_NS = 10_000  # about what a launch costs the host
_MANY, _SOME = 50, 10  # launches in a step: of one function, and of all
_FUSED_PASSES = 2.5  # a fused update moves as much memory as so many elementwise operators
_LOOP_SHARE = 0.95  # of the host's time in a loop over the weights, which a fused update saves
_FUSED = re.compile(r"_fused_|fused|apply_adam|multi_tensor_(?!apply_kernel)", re.IGNORECASE)


class HostFindings:
    """`copies` are the kernels of another finding, which has their syncs too."""

    def __init__(self, steps: Steps, computing: Computing, idle: Amounts, copies: Mask) -> None:
        self._steps, self._calls, self._host = steps, steps.calls, steps.host
        self._computing, self._idle = computing, idle
        self._least = LEAST_SHARE / 2 * steps.whole
        self._sources = self._calls.sources[self._host.rows]
        self._functions, outer = self._calls.functions(), self._calls.outer
        self._copying = np.isin(outer[steps.syncs], outer[steps.launched[copies]])
        self._copying &= outer[steps.syncs] != 0
        self._named = self._of(Activity.PYTHON, Activity.SLOW_CALLS, Activity.CPU_OPERATORS)
        self._named |= self._host.activities > Activity.HOST_SYNC

    def __iter__(self) -> Iterator[Finding]:
        for find in (
            *(self._loader, self._collections, self._compilation, self._allocation),
            *(self._optimizer, self._python, self._cpu_operators, self._slow_calls),
            *(self._communication, self._syncs, self._launches),
        ):
            yield from find()

    def _of(self, *activities: Activity) -> Mask:
        return np.isin(self._host.activities, activities)

    def _is_worth(self, pieces: Mask) -> bool:
        return bool(self._steps.work[pieces].sum() > self._least)

    def _gain(self, pieces: Mask, syncs: Any = None) -> float:
        """Activities for which the device waits longer take their share first."""
        activities = self._host.activities
        is_larger = np.bincount(activities, self._idle, len(Activity)) > self._idle[pieces].sum()
        is_larger[activities[pieces]] = False
        return self._gain_after_others(self._named & is_larger[activities], pieces, syncs=syncs)

    def _place(self, pieces: Mask, names: Any = None) -> tuple[str, float]:
        names = self._sources if names is None else names
        return heaviest(names[pieces], self._steps.work[pieces], self._calls.texts)

    def _entries(self, activity: Activity) -> Rows:
        """The outermost spans of an activity, within the steps."""
        calls = self._calls
        inside = calls.activities == activity
        is_entry = inside & (calls.activities[calls.parents] < activity)
        return np.flatnonzero(is_entry & self._steps.live.holds(calls.spans["start"]))

    def _asked_at(self, rows: Rows) -> str:
        spans = self._calls.spans[rows]
        lengths = spans["end"] - spans["start"]
        return heaviest(self._calls.sources[rows], lengths, self._calls.texts)[0]

    def _how_often(self, rows: Rows, noun: str) -> str:
        """One long pause is not a cost of every step."""
        starts = np.sort([mark.start for mark in self._steps.marks])
        hit = len(np.unique(np.searchsorted(starts, self._calls.spans["start"][rows], "right")))
        some = f", in {hit} of {self._steps.count} steps" * (0 < hit < len(starts))
        return f"{len(rows):,} {noun}{'s' * (len(rows) != 1)}{some}"

    def _loader(self) -> Iterator[Finding]:
        if not self._is_worth(pieces := self._of(Activity.DATA_LOADER)):
            return
        steps, calls, rows = self._steps, self._calls, self._entries(Activity.DATA_LOADER)
        has_workers = calls.named(re.compile("MultiProcessing|_try_get_data").search).any()
        is_restarted = calls.named(re.compile(r"dataloader\.py\(\d+\): __iter__").search)[rows]
        lengths = calls.spans["end"][rows] - calls.spans["start"][rows]
        source, share = self._place(pieces)
        if not has_workers:
            detail = "batches are made in the training process"
            advice = "Give the DataLoader workers: num_workers=4 or more, with pin_memory=True."
        elif 2 * lengths[is_restarted].sum() > lengths.sum():
            detail, advice = "its workers are started anew", "Set persistent_workers=True."
        else:
            detail = "the training waits for its workers"
            advice = "Raise num_workers, or make a sample cheaper, as by decoding the data once."
        yield Finding(
            kind="data loader",
            time_us=self._gain(pieces),
            where="DataLoader" + f", in {source}" * (share > 0.25),
            detail=f"{detail}, for {steps.work[pieces].sum() / 1e6 / steps.count:,.1f} ms a step",
            advice=advice,
        )

    def _collections(self) -> Iterator[Finding]:
        if not self._is_worth(pieces := self._of(Activity.GARBAGE_COLLECTION)):
            return
        rows = self._entries(Activity.GARBAGE_COLLECTION)
        is_asked = self._calls.named(lambda name: "collect" in name)[rows].any()
        yield Finding(
            kind="garbage collection",
            time_us=self._gain(pieces),
            where=self._asked_at(rows) or "Python's garbage collector",
            detail=self._how_often(rows, "collection"),
            advice="Remove this gc.collect(), or call it only every few hundred steps."
            if is_asked
            else "Call gc.freeze() once the model and data are built, or gc.disable() with a "
            "gc.collect() every few hundred steps.",
        )

    def _compilation(self) -> Iterator[Finding]:
        if not self._is_worth(pieces := self._of(Activity.COMPILATION)):
            return
        rows, marks = self._entries(Activity.COMPILATION), self._steps.marks
        starts = self._calls.spans["start"][rows]
        is_again = len(marks) > 1 and (starts > min(mark.end for mark in marks)).any()
        yield Finding(
            kind="recompilation" if is_again else "compilation",
            time_us=self._gain(pieces),
            where=self._asked_at(rows) or "torch.compile",
            detail=self._how_often(rows, "compilation"),
            advice="Run with TORCH_LOGS=recompiles to see which guard fails. Pass a value that "
            "changes as a tensor, or mark a size that changes with torch._dynamo.mark_dynamic."
            if is_again
            else "Profile later steps. If those compile too, TORCH_LOGS=recompiles says why.",
        )

    def _allocation(self) -> Iterator[Finding]:
        pieces, syncs = self._of(Activity.ALLOCATION), self._steps.syncs
        syncs = self._calls.activities[syncs] == Activity.ALLOCATION
        if not (self._is_worth(pieces) or syncs.any()):
            return
        rows = self._entries(Activity.ALLOCATION)
        frees = rows[self._calls.named(re.compile("Free|emptyCache|Unmap").search)[rows]]
        yield Finding(
            kind="allocation",
            time_us=self._gain(pieces, syncs=syncs),
            where=self._asked_at(frees) or self._asked_at(rows) or "the caching allocator",
            detail="memory goes to or from the driver in " + self._how_often(rows, "call"),
            advice="Do not call empty_cache() in the loop. If the allocator frees by itself, "
            "memory is nearly full: set PYTORCH_ALLOC_CONF=expandable_segments:True."
            if len(frees)
            else "Profile later steps. If those allocate too, pad batches to a few fixed sizes.",
        )

    def _optimizer(self) -> Iterator[Finding]:
        calls, computing, steps = self._calls, self._computing, self._steps
        inside = calls.activities == Activity.OPTIMIZER
        is_operator = inside & (calls.spans["kind"] == OPERATOR)
        if not is_operator.any() or (is_operator & calls.named(_FUSED.search)).any():
            return
        lengths = computing.lengths * inside[computing.rows]
        lengths = lengths * (computing.each([work.flop == 0 for work in computing.works]) > 0)
        by_operator = np.bincount(calls.operators[computing.rows], lengths)
        passes = max(int((by_operator > lengths.sum() / 50).sum()), 1)
        share = max(1 - _FUSED_PASSES / passes, 0.0)
        pieces, is_computing = self._of(Activity.OPTIMIZER), self._host.is_computing
        elementwise = lengths.sum() / max((computing.lengths * inside[computing.rows]).sum(), 1)
        # A foreach update has few launches, and a fused one as much Python for each weight.
        is_foreach = (is_operator & calls.named(lambda name: "_foreach_" in name)).any()
        count = int((is_operator & (calls.outer == np.arange(len(inside)))).sum())
        overhead = share if is_foreach or count < _MANY * steps.count else _LOOP_SHARE
        host = pieces * np.where(is_computing, share, overhead) * (elementwise or 1.0)
        rows = self._entries(Activity.OPTIMIZER)
        yield Finding(
            kind="optimizer",
            time_us=self._gain_after_others(
                self._named, host, share * lengths if len(steps.kernels) else None
            ),
            where=heaviest(calls.spans["name"][rows], None, calls.texts)[0].partition("#")[2],
            detail=f"{steps.in_a_step(count, 'operator')}, none of them fused",
            advice="Use a fused optimizer, such as torch_npu.optim.NpuFusedAdamW."
            if calls.capture.is_ascend
            else "Create it with fused=True; if it has no such option, compile its step.",
        )

    def _python_places(self) -> Any:
        """A function that calls no operator counts as a whole, with the functions that it calls."""
        calls, spans = self._calls, self._calls.spans
        has_operators = calls.holding(np.flatnonzero(spans["kind"] == OPERATOR))
        is_frame = (spans["kind"] == PYTHON) & (spans["source"] != 0)
        whole = spans["source"][calls.outermost(is_frame & ~has_operators)]
        scopes = spans["name"][calls.innermost(spans["kind"] == SCOPE)]
        frames = np.where(whole != 0, whole, spans["source"][calls.frames])
        return np.where(frames != 0, frames, scopes)[self._host.rows]

    def _python(self) -> Iterator[Finding]:
        if not self._is_worth(python := self._of(Activity.PYTHON)):
            return
        steps, calls, places = self._steps, self._calls, self._python_places()
        for place in _largest(places[python], steps.work[python], self._least):
            pieces = python & (places == place)
            own = calls.spans["source"][calls.frames[self._host.rows]]
            line, share = self._place(pieces, own)
            callee, callee_share = self._place(pieces, self._host.callees[self._host.rows])
            # The rest of a function that syncs is worth only what would be left without the sync.
            function = self._functions[np.bincount(own[pieces], steps.work[pieces]).argmax()]
            syncs = self._functions[calls.sources[steps.syncs]] == function
            syncs &= bool(syncs.any()) and self._is_for_reading(function)
            where = line if share > 0.5 else calls.text(place) or self._between(pieces)
            called = f"called from {calls.text(place)}" * (where != calls.text(place) != "")
            callee = re.sub(r" at 0x\w+", "", callee)
            yield Finding(
                kind="python",
                time_us=self._gain(pieces, syncs) - steps.gain_us(syncs=syncs),
                where=where,
                detail=", ".join(
                    filter(None, [f"mostly in {callee}" * (callee_share > 0.5), called])
                )
                or "Python code that runs no operator",
                advice="Take this work out of the step: do it once, less often, or in another "
                "process.",
            )

    def _is_for_reading(self, source: int) -> bool:
        """Whether a function is there to read results, as opposed to being the training loop."""
        calls, spans = self._calls, self._calls.spans
        function = self._functions[source]
        is_frame = (spans["kind"] == PYTHON) & (self._functions[spans["source"]] == function)
        inside = calls.innermost(is_frame)[self._computing.rows] != 0
        lengths = self._computing.lengths
        return bool(function and 2 * lengths[inside].sum() < lengths.sum())

    def _between(self, pieces: Mask) -> str:
        """Without stacks, the operators before and after its longest stretch."""
        calls, spans = self._calls, self._calls.spans
        longest = np.flatnonzero(pieces)[self._steps.work[pieces].argmax()]
        is_outer = (calls.outer == np.arange(len(spans))) & (spans["lane"] == self._host.main)
        rows = np.flatnonzero(is_outer)
        turn = int(np.searchsorted(spans["start"][rows], self._host.edges[longest], "right"))
        names = [calls.text(spans["name"][row]) for row in rows[max(turn - 1, 0) : turn + 1]]
        words = ["after", "before"][turn == 0 :]
        said = " and ".join(f"{word} {name}" for word, name in zip(words, names, strict=False))
        return f"Python code {said}".strip()

    def _cpu_operators(self) -> Iterator[Finding]:
        chosen, rows = self._of(Activity.CPU_OPERATORS), self._host.rows
        places = self._functions[self._sources]
        for place in _largest(places[chosen], self._steps.work[chosen], self._least):
            pieces = chosen & (places == place)
            operator = self._place(pieces, self._calls.operators[rows])[0]
            yield Finding(
                kind="cpu operator",
                time_us=self._gain(pieces),
                where=" in ".join(filter(None, (operator, self._place(pieces)[0]))),
                detail="it computes on the CPU while the device waits",
                advice="Put its tensors on the device first, or move it into the DataLoader.",
            )

    def _slow_calls(self) -> Iterator[Finding]:
        if not self._is_worth(chosen := self._of(Activity.SLOW_CALLS) & ~self._host.is_waiting):
            return
        calls, rows = self._calls, self._host.rows
        names = calls.spans["name"][rows]
        for name in _largest(names[chosen], self._steps.work[chosen], self._least):
            pieces = chosen & (names == name)
            places = calls.text(name), self._place(pieces, calls.operators[rows])[0]
            yield Finding(
                kind="slow call",
                time_us=self._gain(pieces),
                where=" in ".join(dict.fromkeys(filter(None, (*places, self._place(pieces)[0])))),
                detail="the host is held for milliseconds by "
                + self._how_often(rows[pieces], "call"),
                advice="A first call for a shape loads and tunes kernels: profile later steps, "
                "pad batches to a few sizes, or turn torch.backends.cudnn.benchmark off.",
            )

    def _communication(self) -> Iterator[Finding]:
        if self._is_worth(pieces := self._of(Activity.COMMUNICATION)):
            yield Finding(
                kind="communication",
                time_us=self._gain(pieces),
                where="gloo's collectives",
                detail="the program waits for them",
                advice="Use the device's own backend (NCCL or HCCL) instead of gloo."
                if len(self._steps.kernels)
                else "Send less: 16-bit gradients, or no_sync() while accumulating.",
            )

    def _gain_after_others(
        self, others: Mask, host: Any, device: Any = None, syncs: Any = None
    ) -> float:
        """A faster host would also hide other findings behind the device. They count only once."""
        gain = self._steps.gain_us
        if not others.any():
            return gain(host, device, syncs)
        after = gain(np.maximum(others, host), device, syncs) - gain(others)
        return min(gain(host, device, syncs), after)

    def _syncs(self) -> Iterator[Finding]:
        steps, calls = self._steps, self._calls
        rows = steps.syncs
        is_own = (rows != 0) & ~self._copying & (calls.activities[rows] < Activity.HOST_SYNC)
        askers = calls.outer[rows]
        keys = self._functions[calls.sources[rows]].astype(np.int64) << 32 | calls.operators[rows]
        lengths = calls.spans["end"][rows] - calls.spans["start"][rows] + _TINY_NS
        is_sync, python = self._of(Activity.HOST_SYNC), self._of(Activity.PYTHON)
        functions = self._functions[self._sources]
        for key in _largest(keys[is_own], lengths[is_own], self._least / 4):
            own = is_own & (keys == key)
            is_here = functions == (function := key >> 32)
            others = self._named & ~(python & is_here & self._is_for_reading(function))
            asked = is_sync & is_here & (calls.operators[self._host.rows] == key % 2**32)
            name = calls.text(calls.spans["name"][np.where(askers, askers, rows)[own][0]])
            source = heaviest(calls.sources[rows[own]], lengths[own], calls.texts)[0]
            yield Finding(
                kind="host sync",
                time_us=self._gain_after_others(others, asked, syncs=own),
                where=" in ".join(filter(None, (name, source))),
                detail=steps.in_a_step(own.sum(), "sync"),
                advice=_sync_advice(name),
            )

    def _launches(self) -> Iterator[Finding]:
        """Of one function, if that has most of the tiny kernels; or else of the whole step."""
        steps, calls, computing = self._steps, self._calls, self._computing
        pieces, rows, has_device = (
            self._of(Activity.LAUNCHES),
            computing.rows,
            len(steps.kernels) > 0,
        )
        counted = (computing.lengths > 0) & (calls.activities[rows] < Activity.OPTIMIZER)
        counted &= has_device | (calls.outer[rows] == rows)
        spans = steps.kernels if has_device else calls.spans[rows]
        is_tiny = counted & (
            spans["end"] - spans["start"] < (_TINY_NS if has_device else DISPATCH_NS)
        )
        functions = self._functions[calls.sources[rows]]
        tiny = np.bincount(functions[is_tiny], minlength=2)
        function, source = int(tiny[1:].argmax()) + 1, ""
        there = (counted & (functions == function)).sum()
        if tiny[function] > max(tiny.sum() / 2, there / 2, _MANY * steps.count):
            pieces &= self._functions[self._sources] == function
            counted, is_tiny = counted & (functions == function), is_tiny & (functions == function)
            source = self._place(pieces)[0]
        if counted.sum() < _SOME * steps.count:
            return
        share = float(is_tiny.sum() / counted.sum())
        operator = heaviest(calls.operators[rows[counted]], None, calls.texts)[0]
        saved = computing.lengths * is_tiny * bool(source) if has_device else None
        others = self._named | self._of(Activity.OPTIMIZER)
        graph = "graph mode" if calls.capture.is_ascend else "torch.compile"
        if has_device and not calls.capture.is_ascend:
            graph = "a CUDA graph, as with torch.compile(mode='reduce-overhead')"
        count = steps.in_a_step(counted.sum(), "kernel" if has_device else "operator")
        yield Finding(
            kind="tiny kernels" if share > 0.5 else "launches",
            time_us=self._gain_after_others(others, pieces, saved),
            where=source or "the whole step" + f", most often {operator}" * bool(operator),
            detail=f"{count}, {share:.0%} of them shorter than the host's work to start one",
            advice="Work on whole tensors instead of looping over their parts, or compile this "
            "function."
            if source
            else f"Run the step in {graph}, or use larger batches.",
        )


def _largest(keys: Any, weights: Any, least: float) -> list[int]:
    numbers, inverse = np.unique(keys, return_inverse=True)
    totals = np.bincount(inverse, weights, len(numbers))
    order = np.argsort(-totals, kind="stable")[:_MOST_PLACES]
    largest: list[int] = numbers[order[totals[order] > least]].tolist()
    return largest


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
