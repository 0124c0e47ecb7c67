"""msprobe's PrecisionDebugger, and the functions that go with it."""

import atexit
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from trainprobe.compat.config import read_config
from trainprobe.compat.config_section import Section, read_json_object
from trainprobe.compat.monitor.grad_probe import GradProbe
from trainprobe.compat.pytorch import internals
from trainprobe.compat.pytorch.api_list import Api
from trainprobe.compat.pytorch.patching import Patches
from trainprobe.compat.pytorch.steps import Steps
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.session import open_recorder

Models = nn.Module | Sequence[nn.Module] | None
_Path = str | os.PathLike[str]


class PrecisionDebugger:
    """Dumps what runs between `start` and `stop`. Arguments outrank the file at `config_path`.

    A process has one debugger, so its methods can be called on the class as well.
    """

    _instance: ClassVar["PrecisionDebugger | None"] = None

    def __init__(
        self,
        config_path: _Path | None = None,
        task: str | None = None,
        dump_path: _Path | None = None,
        level: str | None = None,
        model: Models = None,
        step: Sequence[int | str] | None = None,
    ) -> None:
        if step is None and _is_step_list(model):  # version 26 has `step` in this place
            model, step = None, model
        if not isinstance(config_path, str | os.PathLike | None):
            raise TrainprobeError(f"config_path must be a file's path, not {config_path!r}.")
        self._path = None if config_path is None else Path(config_path).expanduser().absolute()
        folder = os.fspath(dump_path) if isinstance(dump_path, os.PathLike) else dump_path
        overrides = {"task": task, "dump_path": folder, "level": level, "step": step}
        earlier = PrecisionDebugger._instance
        is_bare = self._path is None and not any(overrides.values())
        config = (
            earlier._steps.config if earlier and is_bare else read_config(self._path, overrides)
        )
        # Scripts construct it inside their loops, and expect the steps to count on.
        if earlier and replace(earlier._steps.config, dump_enable=config.dump_enable) == config:
            vars(self).update(vars(earlier))
            self._steps.models = self._steps.models if model is None else _checked(model)
            return
        _close()
        self._steps: Steps = Steps(config)
        self._loader, self._probes = Patches(), ExitStack()
        self._steps.models = _checked(model)
        PrecisionDebugger._instance = self
        if config.enable_dataloader:
            self._loader.add(internals.loader_iterator(), "__next__", self._around_batch)
        # A recording that is open ends first, and takes a copy of the dump.
        if recorder := open_recorder():
            recorder.attachments.before_exit.append(_close)

    @classmethod
    def start(
        cls,
        model: Models = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: Mapping[str, int] | None = None,
    ) -> None:
        """Start dumping, if this step and rank are selected.

        Args:
            model: One or a list. Needed for L0 and mix, `token_range` and `load`.
            token_range: The first and the last model call to dump, counted from 0 in each step.
            rank_id: The rank, for a process outside torch.distributed.
            scheduled_tokens: The token count of each request in the batch, for `request_id`.
        """
        debugger = _debugger()
        steps, config = debugger._steps, debugger._steps.config
        if config.task == "grad_probe":
            steps.dumper.warn_once("start does nothing in the task grad_probe. Call monitor(model)")
            return
        steps.models = steps.models if model is None else _checked(model)
        steps.modules.tokens = _tokens(token_range)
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
        _debugger()._steps.stop()

    @classmethod
    def forward_backward_dump_end(cls) -> None:
        """The older name of `stop`."""
        cls.stop()

    @classmethod
    def step(cls) -> None:
        """End the step. The next has a folder of its own, and counts calls from 0."""
        _debugger()._steps.step()

    @classmethod
    def set_init_step(cls, step: int) -> None:
        """Give the present step this number, as after resuming from a checkpoint."""
        steps = _debugger()._steps
        if steps.dumper.folder is not None:
            raise TrainprobeError("this step is being dumped. Call set_init_step before start.")
        steps.number = _count("set_init_step", step)

    @classmethod
    def save(cls, variable: Any, name: str, save_backward: bool = True) -> None:
        """At level debug, dump any nested value, and the gradients of its tensors."""
        if torch.compiler.is_compiling() or (debugger := PrecisionDebugger._instance) is None:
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
        steps = _debugger()._steps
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
        _debugger()._steps.set_custom_api(module, api, None)

    @classmethod
    def monitor(cls, model: Any) -> None:
        """Start the task grad_probe: summarise the gradients at each optimizer step."""
        debugger = _debugger()
        config = debugger._steps.config
        if config.task != "grad_probe":
            raise TrainprobeError(
                f"monitor starts the task grad_probe, and this is {config.task}. Call start(model)."
            )
        debugger._probes.close()
        probe = GradProbe(config, model, debugger._steps.number)
        debugger._probes.callback(probe.session.close)
        debugger._steps.dumper.ended = True  # this task has no dump to miss

    def _read_switch(self) -> None:
        config = self._steps.config
        if config.dump_enable is not None and self._path is not None:
            try:
                top = Section(read_json_object(self._path), str(self._path))
                config.dump_enable = top.flag("dump_enable", config.dump_enable)
            except TrainprobeError as error:  # someone is editing it
                self._steps.dumper.warn_once(f"dump_enable stays as it was: {error}")

    def _around_batch(self, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        steps = self._steps
        if not steps.dumper.in_own_process():
            return original(*args, **kwargs)
        if steps.has_batch:
            steps.step()
        steps.has_batch = False
        batch = original(*args, **kwargs)
        steps.has_batch = True
        self.start()
        return batch


def module_dump(module: nn.Module, dump_name: str) -> None:
    """Dump `module` as `Module.<dump_name>.<Class>`, and no APIs until `module_dump_end`."""
    if not isinstance(module, nn.Module) or not isinstance(dump_name, str) or not dump_name:
        raise TrainprobeError("module_dump takes a torch.nn.Module and a name for its entries.")
    _debugger()._steps.name_module(module, dump_name)


def module_dump_end() -> None:
    """Dump APIs again."""
    _debugger()._steps.apis.muted = False


def _debugger() -> PrecisionDebugger:
    if PrecisionDebugger._instance is None:
        raise TrainprobeError("there is no debugger yet. Construct a PrecisionDebugger first.")
    return PrecisionDebugger._instance


def _close(error: BaseException | None = None) -> None:
    debugger, PrecisionDebugger._instance = PrecisionDebugger._instance, None
    if debugger is not None:
        debugger._loader.remove()
        debugger._probes.close()
        debugger._steps.close(error)


@atexit.register
def _close_at_exit() -> None:
    try:
        _close(getattr(sys, "last_value", None))
    except TrainprobeError as error:
        warn(str(error))


def _is_step_list(given: Any) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(x, int | str) for x in given)


def _checked(model: Any) -> Models:
    models = model if isinstance(model, list | tuple) and model else [model]
    if model is not None and not all(isinstance(each, nn.Module) for each in models):
        raise TrainprobeError(
            f"the model must be a torch.nn.Module or a list of them, not {type(model).__name__}."
        )
    return model  # type: ignore[no-any-return]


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
