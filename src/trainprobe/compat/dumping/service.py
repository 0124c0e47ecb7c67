"""`debugger.service`, through which RL trainers give each of their stages a dump of its own."""

import os
from collections.abc import Callable
from typing import Any

from trainprobe.compat.config_section import Section
from trainprobe.compat.dumping.steps import BaseSteps

# By msprobe's name of each.
_READABLE = {"list": "listed"} | {
    name: name
    for name in "task level scope tensor_list summary_mode async_dump dump_enable".split()
}


class _View:
    """It looks the debugger up at each use, since another may have taken its place."""

    _name: str
    _steps: Callable[[], BaseSteps]

    def __init__(self, steps: Callable[[], BaseSteps]) -> None:
        vars(self)["_steps"] = steps

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"trainprobe's {self._name} has no {name!r}. See docs/msprobe.md.")

    def __setattr__(self, name: str, value: Any) -> None:
        self._steps().dumper.warn_once(
            f"setting {self._name}.{name} has no effect. Only service.config.dump_path can be "
            "changed; for other settings, construct another PrecisionDebugger"
        )


class ServiceConfig(_View):
    _name = "service.config"

    @property
    def dump_path(self) -> str:
        return str(self._steps().dump_path)

    def __getattr__(self, name: str) -> Any:
        if name not in _READABLE:
            return super().__getattr__(name)
        value = getattr(self._steps().config, _READABLE[name])
        return list(value) if isinstance(value, tuple) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "dump_path":
            super().__setattr__(name, value)
            return
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        given = Section({name: text}, self._name)
        self._steps().redirect(given.path(name) or given.refuse(name, "name a folder."))


class Service(_View):
    _name = "service"

    @property
    def config(self) -> ServiceConfig:
        return ServiceConfig(self._steps)

    @property
    def current_iter(self) -> int:
        return self._steps().number

    @property
    def first_start(self) -> bool:
        return not self._steps().has_started

    @property
    def init_step(self) -> int:
        return self._steps().first_number

    @property
    def loop(self) -> int:
        return self.current_iter - self.init_step

    @property
    def should_stop_service(self) -> bool:
        """Whether nothing more will be dumped: the last chosen step is over, or the dump ended."""
        steps = self._steps()
        return steps.dumper.ended or steps.is_past_its_steps

    @property
    def primitive_switch(self) -> bool:
        dumper = self._steps().dumper
        return dumper.on and dumper.in_tokens and not dumper.ended

    @property
    def cur_token_id(self) -> int:
        return self._steps().dumper.token + 1

    @property
    def model(self) -> Any:
        return self._steps().models

    @property
    def current_rank(self) -> int | None:
        return self._steps().rank_in_job

    @property
    def current_pid(self) -> int:
        return os.getpid()

    @property
    def dump_iter_dir(self) -> str | None:
        """Of the step that was dumped last."""
        folder = self._steps().step_folder
        return None if folder is None else str(folder)

    def __setattr__(self, name: str, value: Any) -> None:
        # Trainers set it to have another model hooked, which each `start` does here anyway.
        if name != "first_start":
            super().__setattr__(name, value)

    def reset_status(self) -> None:
        """End the dump. The step keeps its number, and a later dump into its folder adds to it."""
        self._steps().reset()

    _reset_status = reset_status
