"""msprobe's Python interface. The names listed here are public; everything else is private."""

from importlib import import_module
from typing import Any

# Loaded on first use: most of them import PyTorch.
_HOMES = {
    "CSV2DBConfig": "monitor.databases",
    "GradComparator": "monitor.grad_comparator",
    "TrainerMon": "trainer_monitors.trainer",
    "TrainerMonitorV2": "trainer_monitors.trainer_v2",
    "csv2db": "monitor.databases",
    "csv2tensorboard_by_step": "monitor.boards",
    "ConfigChecker": "config_check.checker",
    "SingleComparator": "single.comparing",
    "SingleSave": "single.saving",
    "PrecisionDebugger": "pytorch.debugger",
    "compare": "results.api",
    "compare_distributed": "results.api",
    "module_dump": "pytorch.debugger",
    "module_dump_end": "pytorch.debugger",
    "random_save": "pytorch.seeding",
    "seed_all": "pytorch.seeding",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainprobe.compat' has no attribute {name!r}")
    return getattr(import_module(f"trainprobe.compat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
