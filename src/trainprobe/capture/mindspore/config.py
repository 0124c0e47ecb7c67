"""Takes a MindSpore process's configuration, for `diff-config`. It draws no random number."""

import platform
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mindspore as ms

from trainprobe.capture.config import files, host, keeper
from trainprobe.capture.mindspore import elements, settings
from trainprobe.capture.mindspore.monitor.names import named_parameters
from trainprobe.schema.config import VERSION, Configuration, Settings

_SWITCHES = ("mode", "deterministic", "pynative_synchronize")


class Keeper(keeper.ConfigKeeper):
    def _take(self, moment: str, models: Sequence[Any], in_forward: bool) -> Configuration:
        config = Configuration(
            version=VERSION, moment=moment, world_size=settings.rank_and_world_size()[1]
        )
        parts: dict[str, Callable[[], object]] = {
            "packages": lambda: host.packages() | {"mindspore": str(ms.__version__)},
            "devices": _devices,
            "environment": host.environment,
            "switches": lambda: {name: str(ms.get_context(name)) for name in _SWITCHES},
            "seeds": lambda: host.seeds() | {"mindspore": str(ms.get_seed())},
            "random_states": host.random_states,
            "model": lambda: _model(models),
        }
        keeper.fill(config, parts)
        with files.noting_failure(config, "arguments"):
            files.add_program(config, self._folder, self._directory)
        return config

    def _optimizer(self, optimizer: Any, index: int) -> Settings:
        groups = settings.parameter_groups(optimizer)
        return keeper.optimizer_settings(optimizer, index, groups, _texts)


def _devices() -> Settings:
    target = str(ms.get_context("device_target"))
    return {"processor": platform.machine(), "accelerator": "none" if target == "CPU" else target}


def _model(models: Sequence[Any]) -> Settings | None:
    sizes: Counter[str] = Counter()
    for _, weight in named_parameters(models).values():
        sizes[f"{elements.dtype_name(weight.dtype)} parameters"] += weight.size
        sizes["frozen parameters"] += 0 if weight.requires_grad else weight.size
    return {name: f"{size:,}" for name, size in sizes.items()} or None


def _texts(group: dict[str, Any]) -> Iterator[tuple[object, str]]:
    for key, value in group.items():
        if isinstance(value, int | float | str | tuple):
            yield key, " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
