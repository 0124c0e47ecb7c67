"""Opt-in changes that let runs on different devices see the same random numbers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from trainprobe.capture.interventions.fused_dropout import fused_dropout_off
from trainprobe.capture.patching import Patch
from trainprobe.capture.torch_base import private
from trainprobe.operators.draws import WITHOUT_DROPOUT
from trainprobe.schema.errors import warn

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_HALF_PRECISION = (torch.float16, torch.bfloat16)
# These draw inside a larger kernel, whose arithmetic must stay on the device.
_FUSED = ("attention", "rnn", "lstm", "gru")
_MASK_BITS = 128  # Ascend pads its masks to a multiple


@contextmanager
def dropout_off() -> Iterator[None]:
    """Dropout modules and functions, attention and recurrent layers all get a rate of 0."""

    def keep_all(x: torch.Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        return kwargs["input"] if x is None else x

    def recurrent(original: Callable[..., Any]) -> Callable[..., Any]:
        # The rate is the only float among the arguments, in each overload.
        return lambda *args: original(*(0.0 if isinstance(a, float) else a for a in args))

    def attention(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("dropout_p", None)
        return attend(*args[:4], *[0.0][: len(args) > 4], *args[5:], **kwargs)

    attend, functions = functional.scaled_dot_product_attention, private.functions_behind_layers()
    with ExitStack() as patches:
        for name in (name + suffix for name in _DROPOUTS for suffix in ("", "_")):
            for owner in torch, functions:
                patches.enter_context(Patch(owner, name, keep_all))
        for name in _RECURRENT:
            patches.enter_context(Patch(functions, name, recurrent(getattr(torch, name))))
        patches.enter_context(Patch(functional, "scaled_dot_product_attention", attention))
        patches.callback(fused_dropout_off().remove)
        yield


class RandomOnCpu(private.TorchDispatchMode):
    """Draws from the CPU's generator, in fp32 for lower precisions, and copies the result over."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._warned = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return private.entry_point(func)(*args, **kwargs)
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        name = func.__name__.partition(".")[0]
        if device.type == "meta":
            return func(*args, **kwargs)
        if name in ("native_dropout", "_npu_dropout"):
            is_off = args[2:] == (False,)
            return func(*args, **kwargs) if is_off else _dropout_as_on_cpu(*args[:2])
        is_fused = any(word in name for word in _FUSED)
        if is_fused or "out" in kwargs or not private.has_cpu_kernel(func):
            if device.type != "cpu" and (not is_fused or _has_dropout(func, args, kwargs)):
                self._warn(func)
            return func(*args, **kwargs)
        dtype = kwargs.get("dtype") or (tensors[0].dtype if tensors else torch.get_default_dtype())
        if device.type == "cpu" and (dtype not in _HALF_PRECISION or name.startswith("bernoulli")):
            return func(*args, **kwargs)
        return _draw_on_cpu(func, args, kwargs, device, dtype)

    def _warn(self, func: Any) -> None:
        if not self._warned:
            self._warned = True
            warn(f"{func} draws its random numbers on the device. Record with dropout=False too.")


def _has_dropout(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    names = (argument.name for argument in private.schema(func).arguments)
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return any(
        given.get(name, off) != off for name, off in {**WITHOUT_DROPOUT, "dropout": 0}.items()
    )


def _dropout_as_on_cpu(x: torch.Tensor, rate: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The mask has the form that the device's own backward kernel reads."""
    noise = torch.empty_like(x, device="cpu").bernoulli_(1 - rate)
    mask = noise.bool()
    if x.device.type == "npu":  # a bit for each element, the lowest first
        bits = np.pad(mask.reshape(-1).numpy(), (0, -x.numel() % _MASK_BITS))
        mask = torch.from_numpy(np.packbits(bits, bitorder="little"))
    noise = noise.div_(1 - rate) if rate < 1 else noise
    return x * noise.to(x.device), mask.to(x.device)


def _draw_on_cpu(
    func: Any, args: Any, kwargs: dict[str, Any], device: torch.device, dtype: torch.dtype
) -> Any:
    def on_cpu(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to("cpu", torch.float32 if value.dtype in _HALF_PRECISION else value.dtype)
        if isinstance(value, torch.Generator):
            return value if value.device.type == "cpu" else None
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return (
            torch.float32 if isinstance(value, torch.dtype) and value in _HALF_PRECISION else value
        )

    drawn = func(*map(on_cpu, args), **{name: on_cpu(value) for name, value in kwargs.items()})
    if func.__name__.partition(".")[0].endswith("_"):
        return args[0].copy_(drawn)

    def moved(result: torch.Tensor) -> torch.Tensor:
        is_cast_back = dtype in _HALF_PRECISION and result.dtype == torch.float32
        return result.to(device, dtype if is_cast_back else result.dtype)

    return tuple(map(moved, drawn)) if isinstance(drawn, tuple) else moved(drawn)
