"""msprobe's PrecisionDebugger, as far as it is the same in every framework."""

import atexit
import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from trainprobe.api.session import open_session
from trainprobe.compat.config import Config, read_config
from trainprobe.compat.config_section import Section, read_json_object
from trainprobe.compat.dumping.apis import Api
from trainprobe.compat.dumping.service import Service, ServiceConfig
from trainprobe.compat.dumping.steps import BaseSteps
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.schema.paths import user_path

_Path = str | os.PathLike[str]
_debuggers: dict[str, "BaseDebugger"] = {}  # by framework


class _Instance:
    def __get__(self, _: object, owner: type["BaseDebugger"]) -> "BaseDebugger | None":
        return _debuggers.get(getattr(owner, "_framework", ""))


class BaseDebugger(ABC):
    _instance = _Instance()  # trainers ask it whether there is a debugger yet
    _framework: ClassVar[str]
    _model_type: ClassVar[tuple[type, str]]  # with its name

    def __init__(
        self,
        config_path: _Path | None = None,
        task: str | None = None,
        dump_path: _Path | None = None,
        level: str | None = None,
        model: Any = None,
        step: Sequence[int | str] | None = None,
    ) -> None:
        if step is None and _is_step_list(model):  # version 26 has `step` in this place
            model, step = None, model
        if not isinstance(config_path, str | os.PathLike | None):
            raise TrainprobeError(f"config_path must be a file's path, not {config_path!r}.")
        self._path = None if config_path is None else user_path(config_path).absolute()
        folder = os.fspath(dump_path) if isinstance(dump_path, os.PathLike) else dump_path
        overrides = {"task": task, "dump_path": folder, "level": level, "step": step}
        earlier = _debuggers.get(self._framework)
        is_bare = self._path is None and not any(overrides.values())
        config = (
            earlier._steps.config
            if earlier and is_bare
            else read_config(self._path, overrides, self._framework)
        )
        # Scripts construct it inside their loops, and expect the steps to count on.
        if earlier and earlier._serves(config):
            vars(self).update(vars(earlier))
            if not is_bare and config.dump_path != self._first_dump_path:
                self._steps.redirect(config.dump_path)
            self._steps.models = self._steps.models if model is None else self._checked(model)
            return
        close(self._framework)
        models = self._checked(model)
        self._steps: BaseSteps = self._make_steps(config)
        self._steps.models, self._undo, self._probes = models, ExitStack(), ExitStack()
        self._first_dump_path: Path = config.dump_path
        _debuggers[self._framework] = self
        self._set_up()
        # A recording that is open ends first, and takes a copy of the dump.
        if recorder := open_session():
            recorder.attachments.before_exit.append(functools.partial(close, self._framework))

    @property
    def service(self) -> Service:
        """For `service.config.dump_path`, which may be set, and `service.reset_status()`."""
        return Service(lambda: current(self._framework)._steps)

    @property
    def config(self) -> ServiceConfig:
        """The same as `service.config`."""
        return self.service.config

    @classmethod
    def start(
        cls,
        model: Any = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: Mapping[str, int] | None = None,
    ) -> None:
        """Start dumping, if this step and rank are selected.

        Args:
            model: One or a list. Needed for L0 and mix, `token_range` and `load`.
            token_range: The first and the last model call to dump, counted from 0 in each step.
            rank_id: The rank, for a process outside any group.
            scheduled_tokens: The token count of each request in the batch, for `request_id`.
        """
        debugger = current(cls._framework)
        steps, config = debugger._steps, debugger._steps.config
        if config.task == "grad_probe":
            steps.dumper.warn_once("start does nothing in the task grad_probe. Call monitor(model)")
            return
        steps.models = steps.models if model is None else debugger._checked(model)
        steps.dumper.tokens = _tokens(token_range)
        if rank_id is not None:
            steps.given_rank = _count("rank_id", rank_id)
        needs_model = config.level in ("L0", "mix") or token_range is not None or config.load
        if needs_model and steps.models is None:
            raise TrainprobeError(
                "the levels L0 and mix, token_range and load need the model. Call start(model)."
            )
        debugger._read_switch()
        steps.dumper.adopt_process()
        steps.start(scheduled_tokens)

    @classmethod
    def stop(cls) -> None:
        """Stop dumping, and complete the step's files. `start` may follow in the same step."""
        current(cls._framework)._steps.stop()

    @classmethod
    def forward_backward_dump_end(cls) -> None:
        """The older name of `stop`."""
        cls.stop()

    @classmethod
    def step(cls) -> None:
        """End the step. The next has a folder of its own, and counts calls from 0."""
        current(cls._framework)._steps.step()

    @classmethod
    def set_init_step(cls, step: int) -> None:
        """Give the present step this number, as after resuming from a checkpoint."""
        steps = current(cls._framework)._steps
        if steps.dumper.folder is not None:
            raise TrainprobeError("this step is being dumped. Call set_init_step before start.")
        steps.number = steps.first_number = _count("set_init_step", step)

    @classmethod
    def save(cls, variable: Any, name: str, save_backward: bool = True) -> None:
        """At level debug, dump any nested value, and the gradients of its tensors."""
        if (debugger := _debuggers.get(cls._framework)) is None:
            return  # calls of it stay in models that also run without a debugger
        steps, dumper = debugger._steps, debugger._steps.dumper
        if steps.config.level != "debug":
            dumper.warn_once(f"save dumps only at level debug, and this is {steps.config.level}")
            return
        if not dumper.on:
            debugger._read_switch()
            steps.start()
        if dumper.on and dumper.in_own_process():
            dumper.guarded(steps.saved.save, variable, str(name), save_backward)

    @classmethod
    def register_custom_api(cls, module: Any, api: str, api_prefix: str | None = None) -> None:
        """Dump calls of `module.<api>` too, as `<api_prefix>.<api>`."""
        steps = current(cls._framework)._steps
        if not isinstance(api, str) or not callable(getattr(module, api, None)):
            raise TrainprobeError(
                f"register_custom_api: {module!r} has no function {api!r}. "
                "Give the module and the function's name."
            )
        prefix = api_prefix or getattr(module, "__name__", "Custom")
        steps.set_custom_api(module, api, Api(module, api, f"{prefix}.{api}"))

    @classmethod
    def restore_custom_api(cls, module: Any, api: str) -> None:
        """Undo `register_custom_api`."""
        current(cls._framework)._steps.set_custom_api(module, api, None)

    @classmethod
    def monitor(cls, model: Any) -> None:
        """Start the task grad_probe: summarise the gradients at each optimizer step."""
        debugger = current(cls._framework)
        config = debugger._steps.config
        if config.task != "grad_probe":
            raise TrainprobeError(
                f"monitor starts the task grad_probe, and this is {config.task}. Call start(model)."
            )
        debugger._probes.close()
        debugger._probes.callback(debugger._probe(model))
        debugger._steps.dumper.ended = True  # this task has no dump to miss

    def _serves(self, config: Config) -> bool:
        """A trainer that sets `dump_path` for each stage may construct a debugger for each too."""
        own = self._steps.config
        path = config.dump_path if self._steps.is_redirected else own.dump_path
        return replace(own, dump_enable=config.dump_enable, dump_path=path) == config

    def _read_switch(self) -> None:
        config = self._steps.config
        if config.dump_enable is not None and self._path is not None:
            try:
                top = Section(read_json_object(self._path), str(self._path))
                config.dump_enable = top.flag("dump_enable", config.dump_enable)
            except TrainprobeError as error:  # someone is editing it
                self._steps.dumper.warn_once(f"dump_enable stays as it was: {error}")

    @abstractmethod
    def _make_steps(self, config: Config) -> BaseSteps: ...

    @abstractmethod
    def _probe(self, given: Any) -> Callable[[], None]:
        """Starts grad_probe, and returns what ends it."""

    def _set_up(self) -> None:  # noqa: B027
        """What a new debugger does at once. `_undo` undoes it."""

    def _checked(self, model: Any) -> Any:
        kind, name = self._model_type
        models = model if isinstance(model, list | tuple) and model else [model]
        if model is not None and not all(isinstance(each, kind) for each in models):
            raise TrainprobeError(
                f"the model must be a {name} or a list of them, not {type(model).__name__}."
            )
        return model


def current(framework: str) -> BaseDebugger:
    if framework not in _debuggers:
        raise TrainprobeError("there is no debugger yet. Construct a PrecisionDebugger first.")
    return _debuggers[framework]


def close(framework: str, error: BaseException | None = None) -> None:
    if (debugger := _debuggers.pop(framework, None)) is not None:
        debugger._undo.close()
        debugger._probes.close()
        debugger._steps.close(error)


@atexit.register
def _close_at_exit() -> None:
    for framework in list(_debuggers):
        try:
            close(framework, getattr(sys, "last_value", None))
        except TrainprobeError as error:
            warn(str(error))


def _is_step_list(given: Any) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(x, int | str) for x in given)


def _count(name: str, given: Any) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__") or given < 0:
        raise TrainprobeError(f"{name}: give a whole number from 0, not {given!r}.")
    return int(given)


def _tokens(given: Sequence[int] | None) -> range | None:
    if given is None:
        return None
    ends = [_count("token_range", x) for x in given] if isinstance(given, list | tuple) else []
    if len(ends) != 2 or ends[0] > ends[1]:
        raise TrainprobeError(f"token_range: give [first, last], such as [0, 3], not {given!r}.")
    return range(ends[0], ends[1] + 1)
