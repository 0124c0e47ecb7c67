"""The Python interface of `msprobe.mindspore`. The names listed here are public."""

from importlib import import_module
from typing import Any

# Loaded on first use: most of them import MindSpore.
_HOMES = {
    "MsprobeInitStep": "mindspore.callbacks",
    "MsprobeStep": "mindspore.callbacks",
    "PrecisionDebugger": "mindspore.debugger",
    "TrainerMon": "trainer_monitors.trainer",
    "seed_all": "mindspore.seeding",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainprobe.compat.mindspore' has no attribute {name!r}")
    return getattr(import_module(f"trainprobe.compat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
