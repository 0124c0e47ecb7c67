"""The tensors that a checkpoint of PyTorch models and optimizers would hold."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from trainprobe.capture.disk import Held
from trainprobe.capture.torch.models import living_modules
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import has_data, unwrap


def held_by(models: Iterable[Any], optimizers: Iterable[Any]) -> tuple[list[Held], list[Held]]:
    modules = {id(module): module for model in models for module in model.modules()}
    own = [
        tensor
        for module in modules.values()
        for buffers in (False, True)
        for _, tensor in private.own_tensors(module, buffers)
    ]
    # An optimizer's parameters may be master copies, which no model has.
    state = [
        [[group["params"] for group in each.param_groups], list(each.state.values())]
        for each in optimizers
    ]
    with private.unobserved():
        return _sizes(own), _sizes(tree_leaves(state))


def living() -> tuple[list[Any], list[Any]]:
    """All models and optimizers that the process has built."""
    optimizers = [
        each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)
    ]
    return list(living_modules()), optimizers


def _sizes(values: Iterable[Any]) -> list[Held]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested
            local, form = (value, "meta" * value.is_meta) if is_plain else unwrap(value)
            if has_data(form):
                found.append(Held(value, local.numel(), local.element_size(), value.requires_grad))
    return found
