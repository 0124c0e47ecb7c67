"""Drives trainprobe's monitor by msprobe's requests, and gives each step back as records."""

import atexit
import math
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from trainprobe.capture import frameworks
from trainprobe.capture.disk import JobDisk, stop_reason
from trainprobe.capture.monitor.plan import Plan
from trainprobe.capture.options import Spans
from trainprobe.capture.selection import PatternSet
from trainprobe.compat.monitor.adapters import Chosen, NewAdapter
from trainprobe.compat.monitor.requests import Names, Record, Request
from trainprobe.report.history_tables import readings
from trainprobe.schema import history
from trainprobe.schema.errors import warn
from trainprobe.schema.history import GRADIENT, LOCAL_GRADIENT, MICRO_GRADIENT, Block, Key
from trainprobe.schema.run import WRAPPER_NAMES

_SCALED = (history.ACTIVATION_GRADIENT, MICRO_GRADIENT, LOCAL_GRADIENT, GRADIENT)
_USUAL_SKIPS = 24  # in a row, while a gradient scaler looks for its scale
_STAGE = re.compile(r"(?:(\d+):)?(.*)", re.DOTALL)


class Client(Protocol):
    def request(self, step: int) -> Request | None:
        """Is called as each step begins. None leaves the step out."""

    def publish(self, step: int, records: list[Record]) -> None: ...

    def finish(self) -> None: ...


class Session:
    def __init__(
        self,
        client: Client,
        new_adapter: NewAdapter,
        model: Any,
        optimizer: Any,
        first_step: int = 0,
    ) -> None:
        self.step = first_step
        self.on_tensor: Callable[[Key, Any], None] | None = None
        self._client, self._first_step, self._process = client, first_step, os.getpid()
        self._request: Request | None = None
        self._checked: Request | None = None
        self._described: dict[Key, tuple[list[int], str] | None] = {}  # in the order of the rows
        self._disk: JobDisk | None = None
        self._turns: Counter[str] = Counter()
        self._skips, self._has_failed, self._is_open = 0, False, True
        self.framework = framework = new_adapter(model, optimizer, self, self._place)
        self.models, self.watch, self.sides = framework.models, framework.watch, framework.sides
        self.rank, self.watch.sampler.observer = framework.rank(), self._observe
        atexit.register(self.close)

    def begin_step(self) -> None:
        """Also starts the present step again, with another request."""
        self._safely(self._begin_step)

    def end_step(self) -> None:
        self._safely(self.on_step_end)

    def close(self, quietly: bool = False) -> None:
        if self._is_open and os.getpid() == self._process:
            self._is_open = False
            atexit.unregister(self.close)
            self.framework.close()
            self._client.finish()
            if self.step == self._first_step and not (self._has_failed or quietly):
                warn("the monitor saw no step end, so it wrote nothing")

    def take_room(self, folder: Path, size: int) -> None:
        """Raises NoRoomError instead of letting so many bytes be written into `folder`."""
        if self._disk is None:
            framework = frameworks.framework_of(self.models)
            self._disk = JobDisk.of_this_process(folder, framework, Spans(), Spans())
        self._disk.measure(lambda: self.models, self.watch.optimizers)
        self._disk.take(size)

    def split(self, name: str) -> tuple[int, str]:
        """The virtual stage, and the name within it."""
        stage, _, rest = name.partition(".")
        return (int(stage), rest) if len(self.models) > 1 and stage.isdecimal() else (0, name)

    def on_first_update(self, count: int | None) -> None:
        pass  # msprobe counts from the step that it is given

    def on_step_end(self) -> None:
        if (block := self.watch.end_step(self.step)) is not None:
            self._client.publish(self.step, self._records(block))
        self.step += 1
        self._begin_step()

    def on_failure(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            self.watch.stop()
            reason = stop_reason(error)
            warn(f"monitoring stopped at step {self.step}: {reason}. The training goes on")

    def _safely(self, action: Callable[[], None]) -> None:
        try:
            if self._is_open and not self._has_failed:
                action()
        except Exception as error:
            self.on_failure(error)

    def _begin_step(self) -> None:
        self.rank = self.framework.rank() if self.step == self._first_step else self.rank
        request = self._request = self._client.request(self.step)
        self._described, self._turns = {}, Counter()
        self.sides.remove()
        self.watch.sampler.readings.clear()
        if request is None:
            self.watch.begin_step(Plan(), False)
            return
        if request != self._checked:
            self._checked = request
            self._warn_of_unmatched(request)
        # A step is live while it has a measure, and the module's sides are none of the engine's.
        plan = Plan(request.measures | {"msprobe"}, self._patterns(request.targets))
        self.watch.begin_step(plan, True)
        groups = request.forward, request.backward, request.linear, request.attention
        self.sides.look(self.models, Chosen(*map(self._patterns, groups)), request)
        if request.earlier_moments:
            self.watch.sampler.guarded(self._measure_moments)

    def _patterns(self, names: Names) -> Names:
        patterns: list[str] = []
        for match in filter(None, map(_STAGE.fullmatch, names)):
            parts = match[2].split(".")
            paths = [match[2]]
            while len(parts) > 1 and parts.pop(0) in WRAPPER_NAMES:
                paths.append(".".join(parts))
            stages = [int(match[1])] if match[1] else range(len(self.models))
            for stage in stages if match[2] != "*" else ():
                prefix = f"{stage}." if len(self.models) > 1 or stage else ""
                patterns += (f"{prefix}{path}".rstrip(".") for path in paths)
            patterns += ["*"] * (match[2] == "*")
        return tuple(patterns)

    def _warn_of_unmatched(self, request: Request) -> None:
        known = self.framework.names()
        wanted = (*request.targets, *request.forward, *request.linear, *request.attention)
        for name in dict.fromkeys(wanted):
            patterns = PatternSet("targets", self._patterns((name,)))
            if not patterns.matches(known):
                warn(
                    f"the monitor's target {name!r} matches nothing. Names look like {known[-1]!r}"
                )

    def _measure_moments(self) -> None:
        for name, state, _ in self.framework.states():
            for kind in history.MOMENTS:
                if self.framework.floats(state.get(kind)) is not None:
                    self.watch.sampler.tensor(Key(kind, name), state[kind])

    def _observe(self, key: Key, tensor: Any) -> None:
        request, sampler = self._request, self.watch.sampler
        if request is None:
            return
        if key.kind == LOCAL_GRADIENT and request.each_micro_batch:  # the sum so far
            sampler.tensor(Key(MICRO_GRADIENT, key.name, self._turns[key.name]), tensor)
            self._turns[key.name] += 1
            return
        self._described[key] = list(tensor.shape), self.framework.type_name(tensor)
        if (wide := self.framework.floats(tensor)) is not None:
            if request.counts_nans:
                sampler.number(key._replace(metric="nans"), (wide != wide).sum())
            if (eps := request.eps.get(key.kind)) is not None:
                small = ((abs(wide) < eps) | (wide == 0)).sum()
                sampler.number(key._replace(metric="zeros"), small)
        if self.on_tensor:
            self.on_tensor(key, tensor)

    def _place(self, keys: list[Key]) -> None:
        for key in keys:
            self._described[key] = self._described.pop(key, None)

    def _records(self, block: Block) -> list[Record]:
        """A healthy gradient scaler overflows now and then. Those gradients are left out."""
        self._skips = (self._skips + 1) * bool(block.skipped[0])
        values: dict[Key, dict[str, float]] = {key: {} for key in self._described}
        for row in readings(self.watch.sampler.readings.series, block, self.rank):
            key = Key(row["kind"], row["name"], row["micro"])
            if key in self._described:
                values[key] |= _values(row, self._described[key], values[key])
            elif key.kind == GRADIENT and not row["metric"]:
                values[key] = {}
        records = []
        for key, found in values.items():
            if not (key.kind in _SCALED and 0 < self._skips < _USUAL_SKIPS):
                described = self._described.get(key) or (None, "")
                records.append(Record(key, *self.split(key.name), found, *described))
        return records


def _values(row: dict[str, Any], described: Any, known: dict[str, float]) -> dict[str, float]:
    if row["metric"]:
        count = math.prod(described[0]) if row["metric"] == "zeros" else 1
        return {row["metric"]: row["value"] / count}
    if described is None:
        return {}
    found = {op: math.nan if row["nonfinite"] else row[op] for op in ("norm", "min", "max", "mean")}
    return found | {"nans": row["nonfinite"], "zeros": row["zeros"]} | known
