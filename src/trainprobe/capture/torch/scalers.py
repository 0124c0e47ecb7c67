"""Follows gradient scalers' steps: when one skips an update, no optimizer's hook fires."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.amp.grad_scaler import GradScaler

from trainprobe.capture.patching import Patch, Patches, wrap

_installed: list[Patches] = []  # the oldest first


class ScalerSteps:
    """`around` is given the call that it is to make, the scaler and the optimizer.

    A subclass may have a `step` that never calls PyTorch's, as torch_npu's does. So each is
    wrapped, also one that is imported later.
    """

    def __init__(self, around: Callable[[Callable[[], Any], Any, Any], Any]) -> None:
        self._around, self._patches, self._inside = around, Patches(), threading.local()
        earlier = vars(GradScaler).get("__init_subclass__")

        def on_subclass(kind: type[GradScaler], /, **options: Any) -> None:
            inherited = super(GradScaler, kind).__init_subclass__
            (earlier.__get__(None, kind) if earlier else inherited)(**options)
            if self._patches in _installed:
                self._wrap(kind)

        self._wrap(GradScaler)
        self._patches.add(Patch(GradScaler, "__init_subclass__", classmethod(on_subclass)))
        _installed.append(self._patches)

    def __enter__(self) -> "ScalerSteps":
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()

    def remove(self) -> None:
        if self._patches in _installed:
            _installed.remove(self._patches)
        self._patches.remove()

    def _wrap(self, kind: type[GradScaler]) -> None:
        if callable(vars(kind).get("step")):
            self._patches.add(wrap(kind, "step", self._step))
        for subclass in kind.__subclasses__():
            self._wrap(subclass)

    def _step(self, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(self._inside, "step", False):  # through `super()`
            return original(*args, **kwargs)
        optimizer = args[1] if len(args) > 1 else kwargs.get("optimizer")
        self._inside.step = True
        try:
            return self._around(functools.partial(original, *args, **kwargs), args[0], optimizer)
        finally:
            self._inside.step = False


@contextmanager
def scalers_unwrapped() -> Iterator[None]:
    """The compiler must not trace the wrappers."""
    with ExitStack() as lifted:
        for patches in reversed(_installed):
            lifted.enter_context(patches.lifted())
        yield
