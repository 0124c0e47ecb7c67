"""Follows the calls of all modules, for recorder, monitor, interventions and msprobe's interface.

Global hooks leave the model untouched: it can be copied or pickled meanwhile, and fast paths that
look for hooks on a module stay on. Even an idle one sends every module call down a slower path.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from trainprobe.capture.nested import Flattened
from trainprobe.capture.torch.context import flattened
from trainprobe.capture.torch_base import private

# Each is given the module and its positional arguments, and last the frame of the call, which has
# the keyword arguments. `Before` may return other positional arguments; `After` sees the result.
Before = Callable[[nn.Module, Any, FrameType], Any]
After = Callable[[nn.Module, Any, Any, FrameType], None]


class ModuleHooks:
    """Are in place once they are made. Neither is called from code that is being compiled."""

    def __init__(
        self, before: Before | None = None, after: After | None = None, after_errors: bool = False
    ) -> None:
        """With `after_errors`, `after` is also called when the module raises an Exception."""
        self._handles = []
        if before is not None:

            def pre_hook(module: nn.Module, args: Any) -> Any:
                if torch.compiler.is_compiling():
                    return None
                return before(module, args, sys._getframe(1))

            self._handles.append(register_module_forward_pre_hook(pre_hook))
        if after is not None:

            def hook(module: nn.Module, args: Any, result: Any) -> None:
                if not torch.compiler.is_compiling():
                    after(module, args, result, sys._getframe(1))

            self._handles.append(register_module_forward_hook(hook, always_call=after_errors))

    def __enter__(self) -> "ModuleHooks":
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def call_arguments(args: Any, frame: FrameType) -> Flattened:
    leaves = flattened(args=args)
    for name, value in private.keyword_arguments(frame).items():
        leaves.add(name, value)
    return leaves


def has_ended(call: FrameType | None, frame: FrameType | None) -> bool:
    """A KeyboardInterrupt leaves a module without calling its hooks."""
    while frame is not None and frame is not call:
        frame = frame.f_back
    return frame is None
