"""Computing time by operator, module and source line, with FLOPs and bytes where shapes show."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from trainprobe.analysis.profile.activities import Activity
from trainprobe.analysis.profile.calls import Calls, Mask, Rows
from trainprobe.analysis.profile.critical_path import Amounts
from trainprobe.analysis.profile.steps import Steps
from trainprobe.numerics.intervals import Times
from trainprobe.operators.work import COMPOSITE, Work, has_flops, work_of
from trainprobe.schema.profile import COMPUTE, OPERATOR, Inputs

_REDUCED = re.compile(r"tf32|tensorop_s\d+gemm|s1688|xf32|_MX_", re.IGNORECASE)
_PASSING = Inputs()


class Cost(Struct):
    """Sums over steps and ranks."""

    forward_us: float = 0.0  # all that is not backward
    backward_us: float = 0.0
    idle_us: float = 0.0  # of the device, while the host was there
    flop: float = 0.0

    def add(self, other: "Cost") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Form(NamedTuple):
    """Calls of one operator on inputs of one shape."""

    operator: str
    shapes: str
    dtype: str
    flop: float | None  # of one call
    bytes: int | None


Costs = dict[str, dict[str, Cost]]  # by "operators", "modules" and "sources"
Forms = dict[Form, tuple[int, float]]  # their calls and microseconds


class Computing:
    """Each kernel, or where the host computes each operator's own time, with its call's work."""

    def __init__(self, steps: Steps) -> None:
        calls, kernels = steps.calls, steps.kernels
        self._steps, self._inputs = steps, list(calls.capture.inputs)
        if len(kernels):
            self.rows = steps.launched
            self.lengths = (kernels["end"] - kernels["start"]) * steps.is_counted
            self.lengths *= kernels["kind"] == COMPUTE
        else:
            self.rows, self.lengths = _own_times(steps)
        owners, is_passing = (each[self.rows] for each in _owners(calls))
        names, inputs = calls.spans["name"][owners], calls.spans["inputs"][owners]
        inputs[is_passing] = len(self._inputs)
        self._inputs.append(_PASSING)
        self._calls = owners.astype(np.int64)
        if len(kernels):  # one of Ascend's kernels says more than an operator without shapes
            is_own = (owners == 0) | ((inputs == 0) & (kernels["inputs"] != 0))
            names, inputs = np.where(is_own, (kernels["type"], kernels["inputs"]), (names, inputs))
            self._calls[is_own] = len(calls.spans) + np.flatnonzero(is_own)
        keys, self.kinds = np.unique(names.astype(np.int64) << 32 | inputs, return_inverse=True)
        self._keys = [(calls.text(key >> 32), self._inputs[key % 2**32]) for key in keys.tolist()]
        self.works: list[Work] = [
            Work(0, None, "") if key[1] is _PASSING else work_of(*key) for key in self._keys
        ]
        # A call's FLOPs are booked with its first kernel.
        timed = np.flatnonzero(self.lengths > 0)
        replays = kernels["launch"][timed] * (steps.is_replayed[timed]) if len(kernels) else 0
        self._is_first = np.zeros(len(self.rows), bool)
        self._is_first[timed[_firsts(self._calls[timed], replays)]] = True
        self.flops: Amounts = self.each([work.flop or 0 for work in self.works]) * self._is_first
        self._is_reduced = np.zeros(len(self.works), bool)
        if len(kernels):
            is_reduced = np.array([bool(_REDUCED.search(text)) for text in calls.texts])
            self._is_reduced[self.kinds[is_reduced[kernels["name"]]]] = True
            lacks = self.each([work.flop is None for work in self.works]) > 0
            self.flops += np.where(lacks & (self.lengths > 0), kernels["cube"], 0)

    def each(self, values: list[Any]) -> Amounts:
        """From a value for each of `works` to one for each kernel."""
        return np.array(values, np.float64)[self.kinds]

    def dtype(self, kind: int) -> str:
        dtype = self.works[kind].dtype
        is_tf32 = dtype == "float32" and self._is_reduced[kind] and self.works[kind].flop != 0
        return "tf32" if is_tf32 else dtype

    def shapes(self, kind: int) -> str:
        return _printed(self._keys[kind][1])

    def forms(self) -> Forms:
        size = len(self.works)
        counts, times, flops = (
            np.bincount(self.kinds, each, size).tolist()
            for each in (self._is_first, self.lengths, self.flops)
        )
        found: Forms = {}
        for kind, (work, count) in enumerate(zip(self.works, counts, strict=True)):
            if count:
                flop = flops[kind] / count if flops[kind] or work.flop is not None else None
                name = self._keys[kind][0]
                form = Form(name, self.shapes(kind), self.dtype(kind), flop, work.bytes)
                before = found.get(form, (0, 0.0))
                found[form] = before[0] + int(count), before[1] + times[kind] / 1000
        return found

    def costs(self, idle: Amounts) -> Costs:
        calls, host = self._steps.calls, self._steps.host
        is_backward = calls.is_backward[self.rows]
        idle = idle * (host.activities != Activity.PROFILER)
        if not len(self._steps.kernels):
            idle = idle * ~host.is_computing
        found: Costs = {}
        keys = {"operators": calls.operators, "modules": calls.modules, "sources": calls.sources}
        for title, key in keys.items():
            size, own = len(calls.texts), key[self.rows]
            columns = np.stack(
                [
                    np.bincount(own, self.lengths * ~is_backward, size) / 1000,
                    np.bincount(own, self.lengths * is_backward, size) / 1000,
                    # A piece of the host's time may hold several operators.
                    np.bincount(key[host.rows], idle, size) / 1000 * (title != "operators"),
                    np.bincount(own, self.flops, size),
                ],
                axis=1,
            )
            found[title] = defaultdict(Cost)
            for name in np.flatnonzero(columns.any(axis=1)).tolist():
                if name:
                    found[title][calls.text(name)].add(Cost(*columns[name].tolist()))
        return found


def _firsts(calls: Times, replays: Any) -> Times:
    """The first kernel of each call. Each replay of a graph makes its calls again."""
    replays = np.broadcast_to(replays, calls.shape)
    order = np.lexsort((calls, replays))
    is_new = (np.diff(calls[order], prepend=-1) != 0) | (np.diff(replays[order], prepend=-1) != 0)
    firsts: Times = order[is_new]
    return firsts


def _own_times(steps: Steps) -> tuple[Rows, Times]:
    calls, spans = steps.calls, steps.calls.spans
    is_operator = spans["kind"] == OPERATOR
    rows = np.flatnonzero(is_operator & steps.windows.holds(spans["start"]))
    lengths = spans["end"][rows] - spans["start"][rows]
    inside = np.bincount(calls.innermost(is_operator)[calls.parents[rows]], lengths, len(spans))
    computes = np.isin(calls.activities[rows], (Activity.UNKNOWN, Activity.OPTIMIZER))
    return rows, np.maximum(lengths - inside[rows].astype(np.int64), 0) * computes


def _owners(calls: Calls) -> tuple[Rows, Mask]:
    """For each span, the call whose work it does: the outermost with FLOPs, or else its own.

    And whether that call only passes its FLOPs on to others, as `linear` does to `addmm`.
    """
    is_composite, may_count = calls.named(COMPOSITE.__contains__), calls.named(has_flops)
    counts = calls.is_named & may_count
    is_plain = counts & ~is_composite
    counts = is_plain | (counts & ~calls.holding(calls.parents[np.flatnonzero(counts)]))
    owners = calls.outermost(counts)
    return np.where(owners != 0, owners, calls.inner), (owners == 0) & may_count[calls.inner]


def _printed(inputs: Inputs) -> str:
    tensors = (shape for shape, dtype in zip(inputs.shapes, inputs.dtypes, strict=True) if dtype)
    return " ".join(f"[{', '.join(map(str, shape))}]" for shape in tensors if shape)
