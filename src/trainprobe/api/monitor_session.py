"""Takes each step of a monitored training to its file, outputs and alerts."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainprobe.analysis.trend.alerts import Alert, gravity, incidents
from trainprobe.analysis.trend.watcher import Watcher
from trainprobe.api.recording import Recorder, record
from trainprobe.api.session import open_session
from trainprobe.capture.disk import ROW_BYTES, JobDisk, given_reserve, stop_reason
from trainprobe.capture.frameworks import Framework
from trainprobe.capture.monitor.plan import Plan
from trainprobe.capture.requests import Requests, request_on_signal
from trainprobe.capture.signals import pass_on_if_from_handler
from trainprobe.formats.documents import read_document
from trainprobe.report import history_tables, trend
from trainprobe.report.verdict import printable
from trainprobe.schema.errors import TrainprobeError, say, warn
from trainprobe.schema.history import VALUE, Block, Closing
from trainprobe.store import layout
from trainprobe.store.claims import Claim, NotClaimedError
from trainprobe.store.files import make_folder, protect, remove
from trainprobe.store.history import HistoryWriter, StoredRank, history_files, is_of_another_size

Rows = list[dict[str, Any]]
_CONTROL, _CONTROL_SECONDS, _CONTROL_BYTES = "monitor.yaml", 1.0, 1 << 20
_CONTROL_FORM = "Write lines such as `measures: default, activations` and `every: 10`."
_QUIET = 50  # measured steps after an alert in which only a graver one is told
_MOST_RECORDINGS = 3


@dataclass(frozen=True)
class Settings:
    folder: Path
    metrics: Mapping[str, Callable[[Any], Any]]
    alerts: bool
    on_alert: Callable[[dict[str, Any]], object] | None
    record_on_alert: int
    on_request: int
    csv_log: bool
    tensorboard: bool
    callback: Callable[[Rows], object] | None
    resume: bool | int
    overwrite: bool
    claim: Claim | None = None  # without one, the files are made at once


class MonitorSession:
    def __init__(
        self, framework: Framework, model: Any, optimizer: Any, plan: Plan, settings: Settings
    ) -> None:
        self._backend = backend = framework.backend()
        start_watch = backend.prepare_watch(model, optimizer, plan)
        self._rank, self._world_size = backend.rank_and_world_size()
        self.plan, self._settings, self._process = plan, settings, os.getpid()
        self._undo = ExitStack()
        self._disk = JobDisk(settings.folder, framework, self._world_size, plan.ranks, plan.steps)
        is_later = settings.claim is not None and settings.resume is False
        self._step = 0 if is_later else _first_step(settings, self._rank, self._world_size)
        self._writer: HistoryWriter | None = None
        self._outputs: list[Callable[[Rows], object]] = []
        self._problem, self._ended_steps = "", 0
        self._closing: Closing | None = None
        self._modules: dict[str, bool] = {}  # each pattern, and whether it has matched
        self._has_measured = False
        if not settings.claim:
            self._create()
        self.watch = start_watch(settings.metrics, self)
        self._watcher = Watcher(self.watch.sampler.readings.series, self._rank)
        self._last_alert: Alert | None = None
        self._recorder: Recorder | None = None
        self._recordings = self._record_until = 0
        self._control_due, self._control_stamp = 0.0, 0
        self._requests = Requests(settings.folder, settings.on_request, self._world_size)
        if settings.on_request:
            request_on_signal(settings.folder, self._undo)
        self._safely(self._begin_step)

    def _create(self) -> None:
        # Where no rank of the job is selected, the first leaves a file, so that `trend` says so.
        is_none = not any(rank in self.plan.ranks for rank in range(self._world_size))
        if self._rank not in self.plan.ranks and not (is_none and self._rank == 0):
            return
        if self._settings.claim and self._settings.resume is False:
            _first_step(self._settings, self._rank, self._world_size)
        with _refused_if_unwritable(self._settings.folder):
            self._open_outputs()

    def _hold(self, is_update: bool = True) -> None:
        """Raises NotClaimedError if the run is not this process's to write."""
        if self._settings.claim:
            self._settings.claim.hold(self._create, is_update)

    def _open_outputs(self) -> None:
        settings, name = self._settings, f"rank{self._rank}"
        if settings.tensorboard:
            folder = make_folder(settings.folder, "tensorboard", name)
            writer = self._undo.enter_context(_summary_writer(folder))
            protect(folder)
            self._outputs.append(history_tables.TensorBoardLog(writer))
        selected = self.plan.ranks.spans
        self._writer = HistoryWriter(
            settings.folder, self._rank, self._world_size, selected, self._disk
        )
        if settings.csv_log:
            goes_on = settings.resume is not False
            self._outputs.append(history_tables.CsvLog(settings.folder / f"{name}.csv", goes_on))
        if settings.callback:
            self._outputs.append(settings.callback)

    def on_first_update(self, count: int | None) -> None:
        if self._settings.resume is True and count is not None and not self._ended_steps:
            was_live, self._step = bool(self.watch.sampler.measures), count
            if was_live != self.plan.wants(count, self._rank):
                self._begin_step()
        self._hold()
        if self._writer is not None:
            keeper = self._backend.config_keeper(self._settings.folder, self._rank)
            keeper.take("first update", self.watch.models)
            for optimizer in self.watch.optimizers:
                keeper.add_optimizer(optimizer)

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
        self._requests.poll(self._step + 1)
        if self._step + 1 in self._requests:
            last = max(high for low, high in self._requests.spans if low <= self._step + 1)
            self._record(last - self._step)
        self._step, self._ended_steps = self._step + 1, self._ended_steps + 1
        self._begin_step()

    def on_failure(self, error: Exception) -> None:
        pass_on_if_from_handler(error)
        if not self._problem:
            self._problem = f"monitoring stopped at step {self._step}: {stop_reason(error)}"
            self.watch.stop()
            if not isinstance(error, NotClaimedError):
                warn(f"{self._problem}. The training goes on")

    def close(self, failure: str) -> None:
        self._safely(self._stop_recording)
        self._recordings = _MOST_RECORDINGS  # no step is left to record
        if os.getpid() == self._process:
            self._safely(self._finish)
        self.watch.close()
        if os.getpid() != self._process:
            return
        with suppress(OSError), self._undo:
            if self._writer is not None:
                self._writer.close(self._problem, failure, self._closing, self._modules)
        if not (self._ended_steps or self._problem or failure):
            warn("the monitor saw no optimizer step. Call its step() where a step ends")
        elif unmatched := [text for text, has_matched in self._modules.items() if not has_matched]:
            warn(f"modules={unmatched[0]!r} matched nothing")
        elif self._writer and self.plan.measures and not (self._has_measured or failure):
            warn("the monitor measured nothing. Look at its steps, ranks, every and measures")

    def _finish(self) -> None:
        """A training that stops itself at a NaN never ends that step."""
        self._hold(is_update=False)
        if (block := self.watch.end_early(self._step)) is not None:
            self._publish(block)
        if self._has_measured:
            self._closing = self.watch.look_at_close(max(self._step - 1, 0))
        if self._settings.alerts and (alerts := self._watcher.finish(self._closing)):
            self._tell(alerts)
        if self._ended_steps and (count := self.watch.unseen_updates()):
            self._problem = (
                f"the monitor missed at least {count:,} updates after step {self._step - 1:,}, "
                "perhaps those of a new or a compiled optimizer. Pass None as the optimizer, or "
                "call run.step()"
            )
            warn(self._problem)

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
        is_live = self.plan.wants(self._step, self._rank, self.watch.has_just_skipped)
        self.watch.begin_step(self.plan, is_live)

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
        self._hold()
        if self._writer is None:  # this rank was chosen later
            self._open_outputs()
        assert self._writer is not None
        self._disk.measure(lambda: self.watch.models, self.watch.optimizers)
        self._writer.append(series, block)
        self._has_measured = self._has_measured or any(
            count and each.key.kind != VALUE
            for each, count in zip(series, block.rows["count"][0], strict=True)
        )
        self._modules = self.watch.sampler.targets.found()
        rows = history_tables.readings(series, block, self._rank) if self._outputs else []
        if logs := self._settings.csv_log + self._settings.tensorboard:
            self._disk.take(logs * len(rows) * ROW_BYTES)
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
        say(printable(f"{data['kind']} at {trend.headline(data)}"))
        if self._settings.on_alert:
            _call_users(self._settings.on_alert, data)
        count = self._settings.record_on_alert
        if count and self._recordings < _MOST_RECORDINGS:
            self._recordings += self._record(count)

    def _record(self, count: int) -> bool:
        """The next steps, unless the process is recording already."""
        if open_session() is not None:
            return False
        # Its step 0 is what is left of this one, and its last lets the one before it end.
        folder = make_folder(self._settings.folder, f"after-step-{self._step}")
        steps = f"1-{min(count, 10**17)}"
        recorder = record(self.watch.models, folder, steps=steps, overwrite=True)
        self._recorder, self._record_until = recorder.__enter__(), self._step + count + 1
        return True

    def _stop_recording(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.__exit__(None, None, None)


def _first_step(settings: Settings, own_rank: int, world_size: int) -> int:
    """It also refuses or removes another run."""
    folder, resume = settings.folder, settings.resume
    if layout.is_recorded(folder):  # the two would share their configurations
        raise TrainprobeError(f"{folder} holds a recording. Monitor into another folder.")
    files = history_files(folder)
    own = files.get(own_rank, [])
    if resume is True:
        return int(StoredRank(own).steps.max(initial=-1)) + 1
    if resume is not False:
        return resume
    larger = [rank for rank in files if rank >= world_size]
    is_taken = own or larger or is_of_another_size(files, world_size)
    if is_taken and not settings.overwrite:
        raise TrainprobeError(
            f"{folder} already holds a monitored run. Choose another folder, go on with "
            "resume=True (--resume), or replace it with overwrite=True (--overwrite)."
        )
    stale = list(own)
    for rank in larger if own_rank == 0 else ():
        stale += [*files[rank], layout.config_file(folder, rank), folder / f"rank{rank}.csv"]
    for path in stale:
        with suppress(OSError):  # then opening the new file says why
            remove(path)
    return 0


@contextmanager
def _refused_if_unwritable(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainprobeError(
            f"cannot write into {folder}: {error.strerror}. Choose a folder that you can write to."
        ) from None


def prepare_folder(settings: Settings, rank: int, world_size: int) -> None:
    """Refuse what starting would, and clear the folder, for a monitor that starts later."""
    if settings.tensorboard and not find_spec("tensorboard"):
        _summary_writer(settings.folder)
    given_reserve()
    _first_step(settings, rank, world_size)
    with _refused_if_unwritable(settings.folder):
        tempfile.TemporaryFile(dir=make_folder(settings.folder)).close()


def _call_users(function: Callable[[Any], object], argument: Any) -> bool:
    try:
        function(argument)
    except Exception as error:
        pass_on_if_from_handler(error)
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
