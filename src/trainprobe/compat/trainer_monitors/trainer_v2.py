"""msprobe's TrainerMonitorV2."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from trainprobe.compat.monitor import outputs
from trainprobe.compat.monitor.collectives import CollectiveFilter
from trainprobe.compat.monitor.requests import Record, Request
from trainprobe.compat.monitor.session import Session
from trainprobe.compat.monitor.settings import (
    V2_MONITORS,
    SettingsV2,
    config_file,
    read_settings_v2,
)
from trainprobe.compat.trainer_monitors.adapters import adapter_for
from trainprobe.schema import history
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import output_folder

_SCOPES = {
    history.ACTIVATION: "forward",
    history.ACTIVATION_GRADIENT: "backward",
    history.GRADIENT: "reduced",
    history.WEIGHT_BEFORE: "param_origin",
    history.WEIGHT: "param_updated",
    history.COLLECTIVE: "comm",
}


class TrainerMonitorV2:
    """Watches a training as the JSON file says. `fr` outranks its `framework`."""

    def __init__(self, config_path: str | os.PathLike[str], fr: str | None = None) -> None:
        self._settings = read_settings_v2(config_file(config_path), fr)
        self._session: Session | None = None

    def start(self, model: Any = None, optimizer: Any = None, grad_acc_steps: int = 1) -> None:
        """Start watching. After `stop`, the steps count on. Micro batches need no announcing."""
        self.stop()
        output_folder(self._settings.folder)
        first = self._session.step if self._session else 0
        session = self._session = _Run(self._settings, model, optimizer, first).session
        session.watch.has_automatic_steps = (
            self._settings.follows_optimizer and optimizer is not None
        )
        session.begin_step()

    def step(self) -> None:
        """End the step, unless the optimizer does that (`patch_optimizer_step`)."""
        if self._session is None:
            raise TrainprobeError("this TrainerMonitorV2 watches no model yet. Call start first.")
        if not self._session.watch.has_automatic_steps:
            self._session.end_step()

    def stop(self) -> None:
        """Remove the hooks."""
        if self._session is not None:
            self._session.close()


class _Run:
    def __init__(self, settings: SettingsV2, model: Any, optimizer: Any, first: int) -> None:
        self._settings, self._count = settings, 0
        self._collectives = CollectiveFilter(settings.collectives)
        self._span = settings.schedule.span_of(first - 1) if first else ""
        self.session = Session(self, adapter_for, model, optimizer, first)

    def request(self, step: int) -> Request | None:
        is_due = self._settings.schedule.wants(step, self.session.rank, self._count)
        return self._settings.request if is_due else None

    def publish(self, step: int, records: list[Record]) -> None:
        settings, records = self._settings, self._collectives.kept(records)
        folder = output_folder(settings.folder, f"rank_{self.session.rank}")
        span = settings.schedule.span_of(step)
        for monitor, ops in settings.ops.items():
            path, kinds = folder / f"{monitor}_step{span}.csv", V2_MONITORS[monitor][1]
            # An earlier job's file has the same name, and its rows would pass for this one's.
            if span != self._span:
                path.unlink(missing_ok=True)
            own = [each for kind in kinds for each in records if each.key.kind == kind]
            micro = ["micro_step"] * (monitor == "weight_grad")
            rows = [
                [stage, step, name, scope, *[1] * len(micro), *(float(values[op]) for op in ops)]
                for stage, name, scope, values in self._named(own)
            ]
            if rows:
                header = ["vpp_stage", "step", "module_name", "scope", *micro, *ops]
                outputs.append_rows(path, header, rows)
        self._span, self._count = span, self._count + 1

    def finish(self) -> None:
        pass  # no file stays open

    def _named(self, records: list[Record]) -> Iterator[tuple[int, str, str, dict[str, float]]]:
        turns: Counter[str] = Counter()
        for (kind, *_), stage, name, values, *_ in (each for each in records if each.values):
            module, _, side = name.rpartition(".")
            if kind in (history.ACTIVATION, history.ACTIVATION_GRADIENT):
                side, _, number = side.partition("_")
                name = f"{module}.{'grad_' * (kind != history.ACTIVATION)}{side}.{number or 0}"
            elif kind in history.MOMENTS:
                name = f"{name}.{kind}"
            elif kind == history.COLLECTIVE:
                when = "pre" if side.startswith("input") else "post"
                stem = f"{name.partition(' ')[0]}/rank{self.session.rank}/{when}"
                name = f"{stem}_{turns[stem]}"
                turns[stem] += 1
            yield (
                stage if len(self.session.models) > 1 else -1,
                name,
                _SCOPES.get(kind, kind),
                values,
            )
