"""Follows the trainers that decide on an update themselves: no hook fires when they skip one."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from trainprobe.capture.patching import wrap
from trainprobe.capture.script_hooks import after_import
from trainprobe.capture.torch_base import private

_INNER = ("optimizer", "optim", "base_optimizer", "chained_optimizers", "optimizers")
_DEEPEST = 8
_STEPS = {
    "megatron.core.optimizer.optimizer": [
        ("MixedPrecisionOptimizer", "step"),
        ("ChainedOptimizer", "step"),
    ],
    "deepspeed.runtime.engine": [("DeepSpeedEngine", "_take_model_step")],
}

# Is given the call that it is to make, the trainer, and its loss scale or None.
Around = Callable[[Callable[[], Any], Any, Any], Any]


class TrainerSteps(ExitStack):
    def __init__(self, around: Around) -> None:
        super().__init__()
        self._around, self._inside = around, threading.local()
        for name in _STEPS:
            self.enter_context(after_import(name, self._wrap))

    def remove(self) -> None:
        self.close()

    def _wrap(self, module: Any) -> None:
        for name, method in _STEPS[module.__name__]:
            if hasattr(kind := getattr(module, name, None), method):
                self.enter_context(wrap(kind, method, self._step))

    def _step(self, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(self._inside, "step", False) or not args:
            return original(*args, **kwargs)
        self._inside.step = True
        try:
            call = functools.partial(original, *args, **kwargs)
            return self._around(call, args[0], _loss_scale(args[0]))
        finally:
            self._inside.step = False


def clip_factor(trainer: Any, result: Any) -> float:
    """That it has put on the gradients in the step that gave `result`. 0 if it does not say.

    Its kernels for that may bypass the dispatcher.
    """
    if hasattr(trainer, "gradient_clipping"):
        limit, norm = trainer.gradient_clipping(), trainer.get_global_grad_norm()
        if norm is not None and hasattr(trainer.optimizer, "fp32_groups"):  # it keeps the scale in
            norm = norm / (_loss_scale(trainer) or 1.0)
    else:
        limit = getattr(getattr(trainer, "config", None), "clip_grad", 0)
        norm = result[1] if isinstance(result, tuple) and len(result) > 1 else None
    if not limit or norm is None:
        return 0.0
    with private.unobserved():
        factor = float(limit) / (float(norm) + 1e-6)
    return factor if 0 <= factor < 1 else 1.0


def _loss_scale(trainer: Any) -> Any:
    for each in _wrapped(trainer):
        known = getattr(each, "__dict__", {})
        if known.get("grad_scaler") is not None:
            return getattr(known["grad_scaler"], "scale", None)
        is_half = torch.float16 in (known.get("dtype"), known.get("low_precision_dtype"))
        scaler = known.get("loss_scaler") or known.get("loss_scale_config") or each
        if is_half and hasattr(scaler, "cur_scale"):
            return scaler.cur_scale
    return None


def _wrapped(given: Any, depth: int = 0) -> Iterator[Any]:
    yield given
    for inner in _directly_inside(given) if depth < _DEEPEST else ():
        yield from _wrapped(inner, depth + 1)


def _directly_inside(given: Any) -> list[Any]:
    known = getattr(given, "__dict__", {})
    is_many = isinstance(given, list | tuple)
    return list(given) if is_many else [known[name] for name in _INNER if name in known]


def inner_optimizers(given: Any, depth: int = 0) -> Iterator[torch.optim.Optimizer]:
    """Those that really update: some wrappers are optimizers too, but never call a hook."""
    inside = _directly_inside(given) if depth < _DEEPEST else []
    found = [inner for each in inside for inner in inner_optimizers(each, depth + 1)]
    if not found and isinstance(given, torch.optim.Optimizer) and hasattr(given, "param_groups"):
        found = [given]
    return iter({id(each): each for each in found}.values())
