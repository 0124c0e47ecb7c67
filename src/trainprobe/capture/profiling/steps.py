"""Tells where steps end, as a monitor that measures nothing finds it."""

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainprobe.capture.monitor.watch import Owner
from trainprobe.capture.patching import Patch
from trainprobe.capture.profiling import private
from trainprobe.capture.torch.compile_gate import Region
from trainprobe.capture.torch.module_hooks import ModuleHooks
from trainprobe.capture.torch.monitor.watching import TorchWatch
from trainprobe.capture.torch.stacks.steps import inner_optimizers
from trainprobe.capture.torch_base.private import graph_task


class StepWatch(TorchWatch):
    """All its hooks are global, so the gate hides them from the compiler."""

    def __init__(self, owner: Owner) -> None:
        super().__init__([], None, {}, owner)
        self._ended, self._updates_before = 0, 0
        self._latecomers: set[int] = set()
        self._waiting: Callable[[], None] | None = None
        self._wait: Patch | ModuleHooks | None = None
        self._update: FrameType | None = None  # whose end is waited for
        self._undo.enter_context(register_optimizer_step_pre_hook(self._before))
        self._undo.enter_context(register_optimizer_step_post_hook(self._after))
        self._undo.callback(self._stop_waiting)
        self.gate.listeners.append(self)

    def at_model_call(self, action: Callable[[], None]) -> None:
        """Once. The hook is there only until then, as it slows every module down."""
        self._stop_waiting()
        self._waiting, self._wait = action, ModuleHooks(self._before_module)

    def end_step_then(self, action: Callable[[], None]) -> None:
        """Calls `action` as soon as a profiler can be started, stopped or given a new mark."""
        self.end_step(self._ended)
        update = _outermost_update()
        if isinstance(self._wait, Patch):
            if update is self._update:
                return  # a subclass's step has called its base's, and both have hooks
            self._go_on()  # this release leaves annotations in another way
            update = None
        self._ended += 1
        if graph_task() != -1:  # the engine restores the thread's profiler after each node
            self.at_model_call(action)
            return
        self._stop_waiting()
        if update is not None:
            self._update, self._waiting = update, action
            self._wait = private.after_annotation(update, self._go_on)
        if self._wait is None:
            self._stop_waiting()
            action()

    def enter_compiled(self, region: Region) -> None:
        self._updates_before = self._updates
        if region.module is not None or region.models:
            self._before_module()

    def leave_compiled(self, region: Region, result: Any) -> None:
        if self._updates == self._updates_before:
            for optimizer in region.optimizers:
                self._discover(optimizer, (), {})
                for inner in inner_optimizers(optimizer):
                    self._before(inner, (), {})
                    self._after(inner, (), {})

    def _adopt(self, optimizer: Any, trainer: Any = None) -> None:
        # One for the very weights of another takes its place.
        known = len(self.optimizers)
        self.optimizers[:] = [o for o in self.optimizers if _weights(o) != _weights(optimizer)]
        self.optimizers.append(optimizer)
        # The first optimizer has ended step 0 alone. Counted in step 1, the others would make
        # every later step end between two updates of one iteration.
        if self._ended == 1 and not self._updated and len(self.optimizers) > known:
            self._latecomers.add(id(optimizer))

    def _before(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and self._knows(optimizer):
            self._safely(self._announce, optimizer)

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and self._knows(optimizer):
            super()._after(optimizer, args, kwargs)

    def _skip_update(self, optimizer: Any) -> None:
        self._discover(optimizer, (), {})  # a GradScaler often skips step 0, for all optimizers
        super()._skip_update(optimizer)

    def _note_update(self, optimizer: Any) -> None:
        if id(optimizer) in self._latecomers:
            self._latecomers.remove(id(optimizer))
        else:
            super()._note_update(optimizer)

    def _count_of(self, optimizer: Any) -> None:
        """Reading it would wait for the device."""

    def _safely(self, action: Callable[..., object], *args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        # What a CUDA graph captures is not run, and stopping a profiler would break the capture.
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            super()._safely(action, *args)

    def _before_module(self, *details: object) -> None:
        if isinstance(self._wait, ModuleHooks) and graph_task() == -1:
            self._go_on()

    def _go_on(self) -> None:
        action = self._waiting
        self._stop_waiting()
        if action is not None:
            self._safely(action)

    def _stop_waiting(self) -> None:
        if self._wait is not None:
            self._wait.remove()
        self._waiting = self._wait = self._update = None


def _weights(optimizer: Any) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())
    return {id(weight) for group in groups for weight in group["params"]} or {id(optimizer)}


def _outermost_update() -> FrameType | None:
    """The frame that holds an `Optimizer.step#...` annotation open around the hooks."""
    code = private.update_wrapper()
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is code]
    return frames[-1] if frames else None
