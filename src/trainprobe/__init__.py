"""Finds where and why a training run diverges from its reference, turns NaN or is slow.

The names listed here are the public interface. Everything else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainprobe.api.equivalence import assert_equivalent
    from trainprobe.api.monitoring import Monitor, monitor
    from trainprobe.api.porting import copy_weights
    from trainprobe.api.recording import Recorder, record, save_setup, seed_everything
    from trainprobe.api.verdicts import compare, diagnose, find_nonfinite
    from trainprobe.replay.registry import register_reference
    from trainprobe.report.verdict import Verdict
    from trainprobe.schema.errors import DivergenceError, TrainprobeError, TrainprobeWarning
    from trainprobe.schema.findings import Culprit

__version__ = "0.1.0"
__all__ = [
    "Culprit",
    "DivergenceError",
    "Monitor",
    "Recorder",
    "TrainprobeError",
    "TrainprobeWarning",
    "Verdict",
    "assert_equivalent",
    "compare",
    "copy_weights",
    "diagnose",
    "find_nonfinite",
    "monitor",
    "record",
    "register_reference",
    "save_setup",
    "seed_everything",
]

# Loaded on first use, so that importing the package and `trainprobe --help` cost nothing.
_HOMES = {
    "Culprit": "schema.findings",
    "DivergenceError": "schema.errors",
    "Monitor": "api.monitoring",
    "Recorder": "api.recording",
    "TrainprobeError": "schema.errors",
    "TrainprobeWarning": "schema.errors",
    "Verdict": "report.verdict",
    "assert_equivalent": "api.equivalence",
    "compare": "api.verdicts",
    "copy_weights": "api.porting",
    "diagnose": "api.verdicts",
    "find_nonfinite": "api.verdicts",
    "monitor": "api.monitoring",
    "record": "api.recording",
    "register_reference": "replay.registry",
    "save_setup": "api.recording",
    "seed_everything": "api.recording",
}


def __getattr__(name: str) -> Any:
    if name == "callbacks":
        return import_module("trainprobe.callbacks")
    if name not in _HOMES:
        raise AttributeError(f"module 'trainprobe' has no attribute {name!r}")
    return getattr(import_module(f"trainprobe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
