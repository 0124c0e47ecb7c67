"""msprobe's TrainerMon."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from trainprobe.compat.config_section import Section
from trainprobe.compat.monitor.collection import Collection
from trainprobe.compat.monitor.requests import EVERYTHING, Record, Request
from trainprobe.compat.monitor.session import Session
from trainprobe.compat.monitor.settings import Settings, config_file, read_settings
from trainprobe.compat.trainer_monitors.adapters import adapter_for
from trainprobe.formats.text import read_text
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.schema.paths import user_path
from trainprobe.store.atomic import write_text

Metrics = dict[str, dict[str, Any]]
_SWITCH = re.compile(r'("dynamic[-_ ]on"\s*:\s*)"?\w+"?', re.IGNORECASE)


class TrainerMon:
    """Watches a training as the JSON file says, into `$MONITOR_OUTPUT_DIR`.

    `process_group` is the pipeline's, and names an anomaly's stage. A parameter's `main_grad`
    is used wherever it has one, and the optimizer's type is found, so the others change nothing.
    """

    _wrapped_optimizer: ClassVar[Any] = None

    def __init__(
        self,
        config_file_path: str | os.PathLike[str],
        process_group: Any = None,
        params_have_main_grad: bool = True,
        opt_ty: str | None = None,
    ) -> None:
        self._path, self._group = config_file(config_file_path), process_group
        self._settings = read_settings(self._path)
        self._run: _Run | None = None

    def set_monitor(
        self,
        model: Any,
        optimizer: Any = None,
        grad_acc_steps: Any = 1,
        tp_group: Any = None,
        dp_group: Any = None,
        start_iteration: int = 0,
    ) -> None:
        """Start watching. Micro batches are counted as they come, and ranks keep their own rows."""
        if isinstance(optimizer, int):  # the order of msprobe's manual
            optimizer = None if isinstance(grad_acc_steps, int) else grad_acc_steps
        given = Section({"start_iteration": start_iteration}, "set_monitor")
        first = given.at_least("start_iteration", 0, 0)
        self.stop()
        self._run = _Run(self._path, self._settings, self._group, model, optimizer, first)

    def monitor_gnorm_with_ad(
        self,
        model: Any,
        grad_acc_steps: int = 1,
        optimizer: Any = None,
        tp_group: Any = None,
        dp_group: Any = None,
        start_iteration: int = 0,
    ) -> None:
        """The older form of `set_monitor`. Without an optimizer, it takes each that steps."""
        wrapped, TrainerMon._wrapped_optimizer = TrainerMon._wrapped_optimizer, None
        chosen = wrapped if optimizer is None else optimizer
        self.set_monitor(model, chosen, start_iteration=start_iteration)

    @classmethod
    def set_wrapped_optimizer(cls, optimizer: Any) -> None:
        """Name the optimizer for the next `monitor_gnorm_with_ad`."""
        TrainerMon._wrapped_optimizer = optimizer

    def reload_xy(self, xy_distribution: bool = False) -> None:
        """Switch activations and their gradients on or off. Call it between two steps."""
        self._started().switch_activations(bool(xy_distribution))

    def generate_wgrad_metrics(self) -> tuple[Metrics, Metrics]:
        """The reduced and the unreduced gradients of the last measured step, by tag and op."""
        return self._started().latest("grad_reduced"), self._started().latest("grad_unreduced")

    def generate_xy_metrics(self) -> tuple[Metrics, Metrics]:
        """The activations and their gradients of the last measured step, by tag and op."""
        return self._started().latest("actv"), self._started().latest("actv_grad")

    def stop(self) -> None:
        """Remove the hooks and complete the output, as the end of the process does."""
        if self._run is not None:
            self._run.session.close()

    def _started(self) -> "_Run":
        if self._run is None:
            raise TrainprobeError("this TrainerMon watches no model yet. Call set_monitor first.")
        return self._run


class _Run:
    def __init__(
        self, path: Path, settings: Settings, group: Any, model: Any, optimizer: Any, first: int
    ) -> None:
        root = os.environ.get("MONITOR_OUTPUT_DIR") or "monitor_output"
        self._path, self._root = path, user_path(root).absolute()
        self._is_dynamic = os.environ.get("DYNAMIC_MONITOR", "").strip().lower() in ("true", "1")
        self._stamp, self._needs_structure = self._file_stamp(), settings.prints_structure
        self.session = Session(self, adapter_for, model, optimizer, first)
        self._pipeline = self.session.framework.pipeline(group)
        self._collection = self._collect(settings)
        self._is_on = settings.is_on or not self._is_dynamic
        try:
            if self._is_on and self.session.rank in settings.schedule.ranks:
                self._collection.open()
        except TrainprobeError:
            self.session.close(quietly=True)
            raise
        self.session.begin_step()

    def request(self, step: int) -> Request | None:
        if self._is_dynamic:
            self._follow_file()
        settings, count = self._collection.settings, self._collection.count
        if not (self._is_on and settings.schedule.wants(step, self.session.rank, count)):
            return None
        if self._needs_structure:
            return Request(forward=EVERYTHING, backward=EVERYTHING)
        return settings.request

    def publish(self, step: int, records: list[Record]) -> None:
        collection = self._collection
        if self._needs_structure:
            self._needs_structure = False
            collection.write_structure(records)
            return
        collection.add(step, records)
        if collection.count >= collection.settings.schedule.times:
            collection.close()
            if self._is_dynamic:
                self._switch_off()

    def finish(self) -> None:
        self._collection.close()
        start, ended = self._collection.settings.schedule.start, self.session.step
        if self._is_on and start >= ended > 0:
            warn(f"start_step: {start} was never reached: the run ended in step {ended}")

    def switch_activations(self, is_on: bool) -> None:
        settings = self._collection.settings
        modules = settings.with_activations * is_on
        request = replace(settings.request, forward=modules, backward=modules)
        self._collection.settings = replace(settings, request=request)
        self.session.begin_step()

    def latest(self, file: str) -> Metrics:
        scalar = self.session.framework.scalar
        return {
            self._collection.tag(line): {op: scalar(v) for op, v in line.values.items()}
            for line in self._collection.lines
            if line.file == file and line.record.values
        }

    def _collect(self, settings: Settings) -> Collection:
        return Collection(settings, self._root, self.session, self._pipeline)

    def _file_stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_mtime_ns, status.st_size
        return None

    def _follow_file(self) -> None:
        stamp, self._stamp = self._stamp, self._file_stamp()
        if self._stamp in (stamp, None):
            return
        try:
            settings = read_settings(self._path)
            collection = self._collect(settings)
            if settings.is_on and self.session.rank in settings.schedule.ranks:
                collection.open()
        except TrainprobeError as error:  # someone is editing it
            warn(f"the monitor goes on as it was: {error}")
            return
        self._is_on, self._needs_structure = settings.is_on, settings.prints_structure
        self._collection.close()
        if settings.is_on:
            self._collection = collection

    def _switch_off(self) -> None:
        """The first of the monitored ranks says in the file that the collection has ended."""
        self._is_on, ranks = False, self._collection.settings.schedule.ranks
        if self._file_stamp() != self._stamp or any(r in ranks for r in range(self.session.rank)):
            return
        try:
            text = _SWITCH.sub(r"\1false", read_text(self._path, 16 << 20))
            write_text(self._path.resolve(), text)
        except TrainprobeError as error:
            warn(f"the collection has ended, but dynamic_on stays true: {error}")
