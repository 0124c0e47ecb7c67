"""Takes a MindSpore process's set-up, for `diff-config`. It draws no random number."""

import platform
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mindspore as ms

from trainprobe.capture.mindspore import elements, settings
from trainprobe.capture.mindspore.monitor.names import named_parameters
from trainprobe.capture.nested import storable_text
from trainprobe.capture.setups import files, host
from trainprobe.schema.errors import warn
from trainprobe.schema.setup import VERSION, Settings, Setup
from trainprobe.store.redaction import redact_setting
from trainprobe.store.setups import write_setup

_MAX_OPTIMIZERS, _MAX_GROUPS = 8, 256
_SWITCHES = ("mode", "deterministic", "pynative_synchronize")


class SetupKeeper:
    """Waits for the model's first call, since an unedited script sets itself up after the start."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._directory = files.working_directory()
        self._setup: Setup | None = None
        self._optimizers: list[int] = []

    def take(self, moment: str, models: Sequence[Any]) -> None:
        if self._setup is not None:
            return
        size = settings.rank_and_world_size()[1]
        setup = self._setup = Setup(version=VERSION, moment=moment, world_size=size)
        parts: dict[str, Callable[[], object]] = {
            "packages": lambda: host.packages() | {"mindspore": str(ms.__version__)},
            "devices": _devices,
            "environment": host.environment,
            "switches": lambda: {name: str(ms.get_context(name)) for name in _SWITCHES},
            "seeds": lambda: host.seeds() | {"mindspore": str(ms.get_seed())},
            "random_states": host.random_states,
            "model": lambda: _model(models),
        }
        for name, take in parts.items():
            with files.noting_failure(setup, name):
                setattr(setup, name, take())
        with files.noting_failure(setup, "arguments"):
            files.add_program(setup, self._folder, self._directory)
        self._write(setup)

    def add_optimizer(self, optimizer: Any) -> None:
        """At its first update, before a schedule has moved on."""
        known, setup = self._optimizers, self._setup
        if setup and id(optimizer) not in known and len(known) < _MAX_OPTIMIZERS:
            known.append(id(optimizer))
            with files.noting_failure(setup, "optimizers"):
                setup.optimizers = (setup.optimizers or {}) | _optimizer(optimizer, len(known) - 1)
            self._write(setup)

    def _write(self, setup: Setup) -> None:
        try:
            write_setup(self._folder, self._rank, setup)
        except Exception as error:
            warn(f"the set-up was not kept ({str(error).rstrip('.')}). The training goes on.")


def _devices() -> Settings:
    target = str(ms.get_context("device_target"))
    return {"processor": platform.machine(), "accelerator": "none" if target == "CPU" else target}


def _model(models: Sequence[Any]) -> Settings | None:
    sizes: Counter[str] = Counter()
    for _, weight in named_parameters(models).values():
        sizes[f"{elements.dtype_name(weight.dtype)} parameters"] += weight.size
        sizes["frozen parameters"] += 0 if weight.requires_grad else weight.size
    return {name: f"{size:,}" for name, size in sizes.items()} or None


def _optimizer(optimizer: Any, index: int) -> Settings:
    prefix, groups = f"optimizer {index}, " * bool(index), settings.parameter_groups(optimizer)
    found = {f"{prefix}class": type(optimizer).__name__, f"{prefix}groups": str(len(groups))}
    for number, group in enumerate(groups[:_MAX_GROUPS]):
        for key, value in group.items():
            if isinstance(value, int | float | str | tuple):
                text = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
                name = storable_text(f"{prefix}group {number}: {key}")
                found[name] = redact_setting(str(key), storable_text(text))
    return found
