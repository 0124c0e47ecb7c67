"""The public face of monitoring. A framework is imported only when a monitor starts."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import TracebackType
from typing import Any

from trainprobe.api.monitor_session import MonitorSession, Rows, Settings, prepare_folder
from trainprobe.api.session import describe_failure
from trainprobe.capture import frameworks
from trainprobe.capture.monitor.plan import Plan
from trainprobe.capture.nested import storable_text
from trainprobe.capture.options import Numbers, Patterns, parse_count
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path
from trainprobe.store.claims import Claim


class Monitor:
    """What `monitor` returns: a context manager, inside which the training is watched."""

    def __init__(self, model: Any, optimizer: Any, plan: Plan, settings: Settings) -> None:
        self._model, self._optimizer, self._plan, self._settings = model, optimizer, plan, settings
        self._session: MonitorSession | None = None

    def __enter__(self) -> "Monitor":
        framework = frameworks.framework_of(self._model, self._optimizer)
        framework.require()
        if not framework.is_scheduler():
            self._session = MonitorSession(
                framework, self._model, self._optimizer, self._plan, self._settings
            )
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close(describe_failure(error))

    def step(self) -> None:
        """End the present step. After the first call, optimizers no longer end steps."""
        if self._session is not None:
            self._session.end_step_by_hand()

    def log(self, name: str, value: Any) -> None:
        """Keep a number with the present step. One named like a loss is watched for spikes."""
        if self._session is not None:
            self._session.watch.log(storable_text(str(name)), value)

    def configure(self, **options: Any) -> None:
        """Change `measures`, `modules`, `steps`, `ranks` or `every`, from the next step on."""
        if self._session is None:
            self._plan = self._plan.changed(options)
        else:
            self._session.plan = self._session.plan.changed(options)


def prepare(monitor: Monitor, rank: int, world_size: int) -> None:
    prepare_folder(monitor._settings, rank, world_size)


def close_files(monitor: Monitor, problem: str) -> None:
    session, monitor._session = monitor._session, None
    if session is not None:
        session.close(problem)


def with_claim(monitor: Monitor, claim: Claim) -> Monitor:
    return Monitor(None, None, monitor._plan, replace(monitor._settings, claim=claim))


def monitor(
    model: Any,
    optimizer: Any,
    folder: str | os.PathLike[str],
    *,
    measures: Patterns = None,
    modules: Patterns = None,
    steps: Numbers = None,
    ranks: Numbers = None,
    every: int = 1,
    metrics: Mapping[str, Callable[[Any], Any]] | None = None,
    alerts: bool = True,
    on_alert: Callable[[dict[str, Any]], object] | None = None,
    record_on_alert: int = 0,
    on_request: int = 0,
    csv_log: bool = False,
    tensorboard: bool = False,
    callback: Callable[[Rows], object] | None = None,
    resume: bool | int = False,
    overwrite: bool = False,
) -> Monitor:
    """Watch the training inside the `with` block, into `folder`. All ranks pass the same folder.

    Args:
        model: A module, a list of modules, or None to take those that the optimizer updates.
        optimizer: An optimizer, a wrapper or a list of them, or None to take each that steps.
        folder: Where the history is stored. `trainprobe trend` reads it.
        measures: What to measure: "default", "all", or names from docs/monitor.md.
        modules: Only modules and parameters whose path matches, such as `"blocks.*.attn"`.
        steps: Steps to measure, from 0: `"100-"`, `[0, "10-20"]`.
        ranks: Ranks to measure, written like `steps`.
        every: Measure only the steps that are multiples of this.
        metrics: Your own, by name. Each takes a copy of every measured tensor, and gives a number.
        alerts: Say on stderr when an incident begins.
        on_alert: Is then called with the incident, as `trainprobe trend --json` gives it.
        record_on_alert: Then record so many steps in full, into a folder inside `folder`.
        on_request: So many steps are recorded whenever a file `record` appears in `folder`, or the
            process gets SIGUSR2. Without it, the file asks for 3, and the signal is left alone.
        csv_log: Also write each rank's rows as CSV.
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
    chosen = {"measures": measures, "modules": modules, "steps": steps, "ranks": ranks}
    settings = Settings(
        folder=user_path(folder).absolute(),
        metrics={storable_text(str(name)): f for name, f in (metrics or {}).items()},
        alerts=alerts,
        on_alert=on_alert,
        record_on_alert=parse_count("record_on_alert", record_on_alert, 0),
        on_request=parse_count("on_request", on_request, 0),
        csv_log=csv_log,
        tensorboard=tensorboard,
        callback=callback,
        resume=resume if isinstance(resume, bool) else parse_count("resume", resume, 0),
        overwrite=overwrite,
    )
    return Monitor(model, optimizer, Plan().changed(chosen | {"every": every}), settings)
