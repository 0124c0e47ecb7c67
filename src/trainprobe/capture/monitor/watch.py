"""Finds where a monitor's steps end, from the updates that a framework's hooks report."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from trainprobe.capture.monitor.plan import Plan
from trainprobe.capture.monitor.sampling import BaseSampler
from trainprobe.capture.signals import pass_on_if_from_handler
from trainprobe.schema.errors import warn
from trainprobe.schema.history import VALUE, Block, Closing, Key


class Owner(Protocol):
    def on_first_update(self, count: int | None) -> None:
        """`count` is the number of updates that the optimizer has made, if it knows."""

    def on_step_end(self) -> None: ...

    def on_failure(self, error: Exception) -> None: ...


class Watch(ABC):
    sampler: BaseSampler

    def __init__(self, models: list[Any] | None, owner: Owner, tensor_type: type) -> None:
        """Without models, it takes those that it sees updated."""
        self.models, self._finds_models = models or [], models is None
        self.optimizers: list[Any] = []
        self.has_automatic_steps, self.has_just_skipped = True, False
        self._owner, self._tensor_type, self._process = owner, tensor_type, os.getpid()
        self._is_open, self._has_begun = True, False
        self._updated: list[Any] = []  # in the present step
        self._updates = 0

    @abstractmethod
    def begin_step(self, plan: Plan, is_live: bool) -> None: ...

    @abstractmethod
    def end_step(self, step: int) -> Block | None: ...

    @abstractmethod
    def end_early(self, step: int) -> Block | None:
        """An unfinished step, if it has a NaN or Inf that no scaler expects."""

    @abstractmethod
    def look_at_close(self, step: int) -> Closing:
        """Measures every persistent tensor. No step can follow."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _count_of(self, optimizer: Any) -> int | None:
        """How many updates it has made."""

    def unseen_updates(self) -> int:
        """Since the last step ended. 0 where that cannot be told."""
        return 0

    def log(self, name: str, value: Any) -> None:
        try:
            number = value if isinstance(value, self._tensor_type) else float(value)
        except (TypeError, ValueError, OverflowError):
            warn(f"the monitor leaves out {name}: a {type(value).__name__} is not a number")
        else:
            self.sampler.guarded(self.sampler.number, Key(VALUE, name), number)

    def stop(self) -> None:
        """Safe inside a hook, where the optimizer's own hooks must stay as they are."""
        self._is_open = False
        self.sampler.follow(Plan(), False)

    def _safely(self, action: Callable[..., object], *args: Any) -> None:
        if self._is_open and os.getpid() == self._process:
            try:
                action(*args)
            except Exception as error:
                pass_on_if_from_handler(error)
                self._owner.on_failure(error)

    def _knows(self, optimizer: Any) -> bool:
        return any(optimizer is each for each in self.optimizers)

    def _announce(self, optimizer: Any) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._owner.on_first_update(self._count_of(optimizer))
        elif self.has_automatic_steps and any(optimizer is each for each in self._updated):
            self._owner.on_step_end()  # another optimizer sat this step out

    def _note_update(self, optimizer: Any) -> None:
        self._updated.append(optimizer)
        if self.has_automatic_steps and len(self._updated) >= len(self.optimizers):
            self._owner.on_step_end()
