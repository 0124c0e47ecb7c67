"""The public face of monitoring. A framework is imported only when a monitor starts."""

import functools
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from trainprobe.analysis.trend.alerts import Alert, gravity, incidents
from trainprobe.analysis.trend.watcher import Watcher
from trainprobe.capture import frameworks
from trainprobe.capture.monitoring.plan import Plan
from trainprobe.capture.nested import storable_text
from trainprobe.capture.options import Numbers, Patterns, parse_count
from trainprobe.formats.documents import read_document
from trainprobe.report import history_tables, trend
from trainprobe.report.verdict import printable
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.schema.history import Block
from trainprobe.session import Recorder, describe_failure, open_recorder, record
from trainprobe.store.history import HistoryWriter, StoredRank, history_files

if TYPE_CHECKING:
    from trainprobe.capture.mindspore.monitor.watching import MindSporeWatch
    from trainprobe.capture.torch.monitor.watching import TorchWatch

Rows = list[dict[str, Any]]
_CONTROL, _CONTROL_SECONDS, _CONTROL_BYTES = "monitor.yaml", 1.0, 1 << 20
_CONTROL_FORM = "Write lines such as `measures: default, activations` and `every: 10`."
_QUIET = 50  # measured steps after an alert in which only a graver one is told
_MOST_RECORDINGS = 3


@dataclass(frozen=True)
class _Settings:
    folder: Path
    metrics: Mapping[str, Callable[[Any], Any]]
    alerts: bool
    on_alert: Callable[[dict[str, Any]], object] | None
    record_on_alert: int
    csv: bool
    tensorboard: bool
    callback: Callable[[Rows], object] | None
    resume: bool | int
    overwrite: bool


class Monitor:
    """What `monitor` returns: a context manager, inside which the training is watched."""

    def __init__(self, model: Any, optimizer: Any, plan: Plan, settings: _Settings) -> None:
        self._model, self._optimizer, self._plan, self._settings = model, optimizer, plan, settings
        self._run: _Run | None = None

    def __enter__(self) -> "Monitor":
        framework = frameworks.framework_of(self._model, self._optimizer)
        frameworks.require(framework)
        if not _is_scheduler(framework):
            self._run = _Run(framework, self._model, self._optimizer, self._plan, self._settings)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close(describe_failure(error))

    def step(self) -> None:
        """End the present step. After the first call, optimizers no longer end steps."""
        if self._run is not None:
            self._run.end_step_by_hand()

    def log(self, name: str, value: Any) -> None:
        """Keep a number with the present step. One named like a loss is watched for spikes."""
        if self._run is not None:
            self._run.watch.log(storable_text(str(name)), value)

    def configure(self, **options: Any) -> None:
        """Change `measures`, `targets`, `steps`, `ranks` or `every`, from the next step on."""
        if self._run is None:
            self._plan = self._plan.changed(options)
        else:
            self._run.plan = self._run.plan.changed(options)


class _Run:
    def __init__(
        self, framework: str, model: Any, optimizer: Any, plan: Plan, settings: _Settings
    ) -> None:
        self._framework = framework
        start_watch, (self._rank, self._world_size) = _prepare(framework, model, optimizer, plan)
        self.plan, self._settings, self._process = plan, settings, os.getpid()
        self._undo = ExitStack()
        self._step = self._first_step()
        self._writer: HistoryWriter | None = None
        self._outputs: list[Callable[[Rows], object]] = []
        self._problem, self._ended_steps = "", 0
        if self._rank in plan.ranks:
            try:
                self._open_outputs()
            except OSError as error:
                raise TrainprobeError(
                    f"cannot write into {settings.folder}: {error.strerror}. "
                    "Choose a folder that you can write to."
                ) from None
        self.watch: TorchWatch | MindSporeWatch = start_watch(settings.metrics, self)
        self._watcher = Watcher(self.watch.sampler.readings.series, self._rank)
        self._last_alert: Alert | None = None
        self._recorder: Recorder | None = None
        self._recordings = self._record_until = 0
        self._control_due, self._control_stamp = 0.0, 0
        self._safely(self._begin_step)

    def _first_step(self) -> int:
        folder, resume = self._settings.folder, self._settings.resume
        files = history_files(folder)
        own = files.get(self._rank, [])
        if resume is True:
            return int(StoredRank(own).steps.max(initial=-1)) + 1
        if resume is not False:
            return resume
        if own and not self._settings.overwrite:
            raise TrainprobeError(
                f"{folder} already holds a monitored run. Choose another folder, go on with "
                "resume=True (--resume), or replace it with overwrite=True (--overwrite)."
            )
        larger = [p for rank, paths in files.items() if rank >= self._world_size for p in paths]
        for path in own + larger * (self._settings.overwrite and self._rank == 0):
            with suppress(OSError):  # then opening the new file says why
                path.unlink()
        return 0

    def _open_outputs(self) -> None:
        settings, name = self._settings, f"rank{self._rank}"
        if settings.tensorboard:
            writer = self._undo.enter_context(
                _summary_writer(settings.folder / "tensorboard" / name)
            )
            self._outputs.append(history_tables.TensorBoardLog(writer))
        self._writer = HistoryWriter(settings.folder, self._rank, self._world_size)
        if settings.csv:
            goes_on = settings.resume is not False
            self._outputs.append(history_tables.CsvLog(settings.folder / f"{name}.csv", goes_on))
        if settings.callback:
            self._outputs.append(settings.callback)

    def on_first_update(self, count: int | None) -> None:
        if self._settings.resume is True and count is not None and not self._ended_steps:
            was_live, self._step = bool(self.watch.sampler.measures), count
            if was_live != self.plan.wants(count, self._rank):
                self._begin_step()
        if self._writer is not None and self._framework == frameworks.TORCH:
            from trainprobe.capture.torch.setup import keep_setup

            keep_setup(self._settings.folder, self._rank, self.watch.models, self.watch.optimizers)
        elif self._writer is not None:
            from trainprobe.capture.mindspore.setup import SetupKeeper

            keeper = SetupKeeper(self._settings.folder, self._rank)
            keeper.take("first update", self.watch.models)
            keeper.add_optimizer(self.watch.optimizers[0])

    def end_step_by_hand(self) -> None:
        was_automatic, self.watch.has_automatic_steps = self.watch.has_automatic_steps, False
        if not (was_automatic and self._ended_steps):  # otherwise an optimizer has just ended it
            self._safely(self.on_step_end)

    def on_step_end(self) -> None:
        block = self.watch.end_step(self._step)
        if block is not None:
            self._publish(block)
        if self._recorder is not None and self._step >= self._record_until:
            self._stop_recording()
        self._step, self._ended_steps = self._step + 1, self._ended_steps + 1
        self._begin_step()

    def on_failure(self, error: Exception) -> None:
        if not self._problem:
            self._problem = f"monitoring stopped at step {self._step}: {error!a}"
            self.watch.stop()
            warn(f"{self._problem}. The training goes on")

    def close(self, failure: str) -> None:
        self._safely(self._stop_recording)
        self._recordings = _MOST_RECORDINGS  # no step is left to record
        if os.getpid() == self._process:
            self._safely(self._finish)
        unmatched = self.watch.sampler.targets.unmatched
        self.watch.close()
        if os.getpid() != self._process:
            return
        with suppress(OSError), self._undo:
            if self._writer is not None:
                self._writer.close(self._problem, failure)
        if not (self._ended_steps or self._problem or failure):
            warn("the monitor saw no optimizer step. Call its step() where a step ends")
        elif unmatched and self._writer is not None:
            warn(f"the monitor's target {unmatched[0]!r} matched nothing")

    def _finish(self) -> None:
        """A training that stops itself at a NaN never ends that step."""
        if (block := self.watch.end_early(self._step)) is not None:
            self._publish(block)
        if self._settings.alerts and (alerts := self._watcher.finish()):
            self._tell(alerts)

    def _safely(self, action: Callable[[], None]) -> None:
        try:
            if not self._problem or action == self._stop_recording:
                action()
        except Exception as error:
            self.on_failure(error)

    def _begin_step(self) -> None:
        if time.monotonic() >= self._control_due:
            self._control_due = time.monotonic() + _CONTROL_SECONDS
            self._follow_control_file()
        self.watch.begin_step(self.plan, self.plan.wants(self._step, self._rank))

    def _follow_control_file(self) -> None:
        path = self._settings.folder / _CONTROL
        try:
            stamp, self._control_stamp = self._control_stamp, path.stat().st_mtime_ns
            if stamp != self._control_stamp:
                given = read_document(path, _CONTROL_BYTES, _CONTROL_FORM) or {}
                if not isinstance(given, dict):
                    raise TrainprobeError(f"it is not a list of options. {_CONTROL_FORM}")
                self.plan = self.plan.changed({k: v or None for k, v in given.items()})
        except OSError:
            pass
        except TrainprobeError as error:
            warn(f"{path} is ignored: {error}")

    def _publish(self, block: Block) -> None:
        series = self.watch.sampler.readings.series
        if self._writer is None:  # this rank was chosen later
            self._open_outputs()
        assert self._writer is not None
        self._writer.append(series, block)
        rows = history_tables.readings(series, block, self._rank) if self._outputs else []
        for output in list(self._outputs):
            if not _call_users(output, rows):
                self._outputs.remove(output)
        if self._settings.alerts and (alerts := self._watcher.feed(block)):
            self._tell(alerts)

    def _tell(self, alerts: list[Alert]) -> None:
        """One incident is told once."""
        last, gravest = self._last_alert, min(alerts, key=gravity)
        is_new = last is None or self._step > last.step + _QUIET * self.plan.every
        if last is not None and not is_new and gravity(gravest) >= gravity(last):
            self._last_alert = Alert(last.rule, self._step, last.rank, last.key, last.reason)
            return
        self._last_alert = Alert(gravest.rule, self._step, gravest.rank, gravest.key, "")
        data = trend.incident_data(incidents(alerts, self.plan.every)[0])
        print(printable(f"trainprobe: {data['kind']} at {trend.headline(data)}"), file=sys.stderr)
        if self._settings.on_alert:
            _call_users(self._settings.on_alert, data)
        count = self._settings.record_on_alert
        if count and self._recordings < _MOST_RECORDINGS and open_recorder() is None:
            # Its step 0 is what is left of this one, and its last lets the one before it end.
            folder = self._settings.folder / f"after-step-{self._step}"
            recorder = record(self.watch.models, folder, steps=f"1-{count}", overwrite=True)
            self._recorder, self._record_until = recorder.__enter__(), self._step + count + 1
            self._recordings += 1

    def _stop_recording(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.__exit__(None, None, None)


def _is_scheduler(framework: str) -> bool:
    if framework != frameworks.MINDSPORE:
        return False
    from trainprobe.capture.mindspore.settings import is_scheduler

    return is_scheduler()


def _prepare(
    framework: str, model: Any, optimizer: Any, plan: Plan
) -> tuple[Callable[..., Any], tuple[int, int]]:
    """What starts the framework's watch, and the rank and world size. It refuses wrong input."""
    if framework == frameworks.MINDSPORE:
        from trainprobe.capture.mindspore.monitor.watching import prepare

        return prepare(model, optimizer, plan)
    from trainprobe.capture.torch.monitor.watching import TorchWatch
    from trainprobe.capture.torch.recorder import as_models, rank_and_world_size

    return functools.partial(TorchWatch, as_models(model), optimizer), rank_and_world_size()


def _call_users(function: Callable[[Any], object], argument: Any) -> bool:
    try:
        function(argument)
    except Exception as error:
        warn(f"an output of the monitor raised {error!r}. The training goes on")
        return False
    return True


def _summary_writer(folder: Path) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise TrainprobeError(
            "tensorboard=True needs TensorBoard. Install it with `pip install tensorboard`."
        ) from None
    return SummaryWriter(str(folder))


def monitor(
    model: Any,
    optimizer: Any,
    folder: str | os.PathLike[str],
    *,
    measures: Patterns = None,
    targets: Patterns = None,
    steps: Numbers = None,
    ranks: Numbers = None,
    every: int = 1,
    metrics: Mapping[str, Callable[[Any], Any]] | None = None,
    alerts: bool = True,
    on_alert: Callable[[dict[str, Any]], object] | None = None,
    record_on_alert: int = 0,
    csv: bool = False,
    tensorboard: bool = False,
    callback: Callable[[Rows], object] | None = None,
    resume: bool | int = False,
    overwrite: bool = False,
) -> Monitor:
    """Watch the training inside the `with` block, into `folder`. All ranks pass the same folder.

    Args:
        model: A module, a list of modules, or None to take those that the optimizer updates.
        optimizer: An optimizer, a wrapper or a list of them, or None to take each that steps.
        measures: What to measure: "default", "all", or names from docs/monitor.md.
        targets: Only modules and parameters whose path matches, such as `"blocks.*.attn"`.
        steps: Steps to measure, from 0: `"100-"`, `[0, "10-20"]`.
        ranks: Ranks to measure, written like `steps`.
        every: Measure only the steps that are multiples of this.
        metrics: Your own, by name. Each takes a copy of every measured tensor, and gives a number.
        alerts: Say on stderr when an incident begins.
        on_alert: Is then called with the incident, as `trainprobe trend --json` gives it.
        record_on_alert: Then record so many steps in full, into a folder inside `folder`.
        csv: Also write each rank's rows as CSV.
        tensorboard: Also write them for TensorBoard.
        callback: Is called with each measured step's rows, as a list of dictionaries.
        resume: Go on in a folder that holds a run: from this step, or with True from the
            optimizer's own count of updates, or else from the last stored step.
        overwrite: Replace a run that is already in `folder`.
    """
    if not isinstance(folder, str | os.PathLike):
        raise TrainprobeError(
            "the third argument must be a folder. Call monitor(model, optimizer, folder)."
        )
    if metrics and not (isinstance(metrics, Mapping) and all(map(callable, metrics.values()))):
        raise TrainprobeError("metrics: give a dictionary of functions, by their names.")
    for name, function in ("callback", callback), ("on_alert", on_alert):
        if function is not None and not callable(function):
            raise TrainprobeError(f"{name}: give a function, not a {type(function).__name__}.")
    if hasattr(model, "param_groups"):
        raise TrainprobeError("the model comes first. Call monitor(model, optimizer, folder).")
    if resume is not False and overwrite:
        raise TrainprobeError("resume and overwrite cannot be combined. Choose one of them.")
    if (record_on_alert or on_alert) and not alerts:
        raise TrainprobeError("record_on_alert and on_alert need alerts. Leave out alerts=False.")
    chosen = {"measures": measures, "targets": targets, "steps": steps, "ranks": ranks}
    settings = _Settings(
        folder=Path(folder).expanduser().absolute(),
        metrics={storable_text(str(name)): f for name, f in (metrics or {}).items()},
        alerts=alerts,
        on_alert=on_alert,
        record_on_alert=parse_count("record_on_alert", record_on_alert, 0),
        csv=csv,
        tensorboard=tensorboard,
        callback=callback,
        resume=resume if isinstance(resume, bool) else parse_count("resume", resume, 0),
        overwrite=overwrite,
    )
    return Monitor(model, optimizer, Plan().changed(chosen | {"every": every}), settings)
