"""Turns off the dropout that vendors' attention kernels draw for themselves."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from trainprobe.capture.patching import Patch, Patches, wrap
from trainprobe.capture.torch_base import private
from trainprobe.operators import Role, lookup
from trainprobe.operators.draws import WITHOUT_DROPOUT

_Rates = dict[str, int]  # the arguments' positions


def fused_dropout_off() -> Patches:
    """flash-attn and Transformer Engine hand their rate to an autograd Function, which keeps it
    for backward. Ascend's kernels are called as operators."""
    patches, apply = Patches(), vars(torch.autograd.Function)["apply"].__func__

    @functools.wraps(apply)
    def apply_without(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(functools.partial(apply, function), _function_rates(function), args, kwargs)

    def call_without(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return _call(
            functools.partial(original, args[0]), _operator_rates(args[0]), args[1:], kwargs
        )

    patches.add(Patch(torch.autograd.Function, "apply", classmethod(apply_without)))
    for kind in type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor):
        patches.add(wrap(kind, "__call__", call_without))
    return patches


def _call(run: Callable[..., Any], rates: _Rates, args: Any, kwargs: dict[str, Any]) -> Any:
    for name, position in rates.items():
        if name in kwargs:
            kwargs = {**kwargs, name: WITHOUT_DROPOUT[name]}
        elif position < len(args) and isinstance(args[position], float):
            args = (*args[:position], WITHOUT_DROPOUT[name], *args[position + 1 :])
    return run(*args, **kwargs)


def _rates(names: Iterable[str]) -> _Rates:
    return {name: position for position, name in enumerate(names) if name in WITHOUT_DROPOUT}


@functools.lru_cache(1024)
def _function_rates(function: Any) -> _Rates:
    try:
        names = list(inspect.signature(function.forward).parameters)
    except (TypeError, ValueError):  # it is written in C++
        return {}
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    return _rates(names[takes_context:])


@functools.lru_cache(4096)
def _operator_rates(operator: Any) -> _Rates:
    if Role.ATTENTION not in lookup(operator.__name__.partition(".")[0]).roles:
        return {}
    if hasattr(type(operator), "overloads"):
        operator = getattr(operator, operator.overloads()[0])
    return _rates(argument.name for argument in private.schema(operator).arguments)
