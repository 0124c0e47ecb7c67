"""The process's rank, its seeds, and optimizers' settings under PyTorch's names."""

import os
from contextlib import suppress
from typing import Any

import mindspore as ms
from mindspore import communication

from trainprobe.capture import frameworks, ranks
from trainprobe.capture.mindspore import elements
from trainprobe.schema.optimizer_formulas import FORMULAS

_SETTINGS = {"eps": "eps", "epsilon": "eps", "nesterov": "nesterov", "use_nesterov": "nesterov"}
_SETTINGS |= {"momentum": "momentum", "dampening": "dampening", "use_amsgrad": "amsgrad"}
_WITH_FORMULAS = ("mindspore.nn.", "mindspore.experimental.")


def rank_and_world_size() -> tuple[int, int]:
    if communication.GlobalComm.INITED and not frameworks.MINDSPORE.is_scheduler():
        return communication.get_rank(), communication.get_group_size()
    return ranks.without_group(frameworks.MINDSPORE)


def seed_framework(seed: int, deterministic: bool) -> None:
    ms.set_seed(seed % 2**31)  # initializers, and the kernels of `ops`
    ms.manual_seed(seed % 2**31)  # the kernels of `mint`
    if deterministic:
        os.environ.setdefault("HCCL_DETERMINISTIC", "true")
        with suppress(RuntimeError):  # it has been set, and can be only once
            ms.set_deterministic(True)


def parameter_groups(optimizer: Any) -> list[dict[str, Any]]:
    """Without the parameters."""
    if hasattr(optimizer, "param_groups"):
        groups = [{n: v for n, v in g.items() if n != "params"} for g in optimizer.param_groups]
    else:
        shared = {
            new: vars(optimizer)[own] for own, new in _SETTINGS.items() if own in vars(optimizer)
        }
        if hasattr(optimizer, "beta1") and hasattr(optimizer, "beta2"):
            shared["betas"] = optimizer.beta1, optimizer.beta2
        if hasattr(optimizer, "momentum"):
            shared["momentum"] = optimizer.momentum
        rates = optimizer.learning_rate
        rates = list(rates) if optimizer.is_group_lr else [rates] * len(optimizer.parameters)
        decays = optimizer.weight_decay
        decays = list(decays) if optimizer.is_group else [decays] * len(rates)
        own = dict.fromkeys(
            (_plain(rate, optimizer), _plain(decay, optimizer) if decays_at_all else 0.0)
            for rate, decay, decays_at_all in zip(rates, decays, _decayed(optimizer), strict=True)
        )
        groups = [{"lr": rate, "weight_decay": decay, **shared} for rate, decay in own]
    kind = type(optimizer)
    if kind.__name__ in FORMULAS and kind.__module__.startswith(_WITH_FORMULAS):
        groups = [{**group, "formula": FORMULAS[kind.__name__]} for group in groups]
    plain = ({name: _plain(value, optimizer) for name, value in g.items()} for g in groups)
    return [{name: value for name, value in g.items() if value is not None} for g in plain]


def _decayed(optimizer: Any) -> list[bool]:
    """Without groups, MindSpore spares every weight that has `beta` or `gamma` in its name."""
    return list(getattr(optimizer, "decay_flags", [True] * len(optimizer.parameters)))


def _plain(value: Any, optimizer: Any) -> Any:
    if isinstance(value, ms.nn.Cell):  # a schedule. A user's own might not bear another call
        if not type(value).__module__.startswith("mindspore."):
            return None
        value = value(optimizer.global_step)
    if isinstance(value, ms.Tensor):
        # Through its shortest text, so that fp32's 0.01 is 0.01.
        return float(str(elements.copied(value).reshape(-1)[0])) if value.size == 1 else None
    if isinstance(value, tuple | list):
        items = tuple(_plain(item, optimizer) for item in value) if len(value) == 2 else (None,)
        return None if None in items else items
    return value
