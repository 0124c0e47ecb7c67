"""Switches off one heuristic or constant of the comparison at a time."""

import re
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import trainprobe.api.verdicts  # noqa: F401  (importing the stages registers their heuristics)
from trainprobe.analysis.graph.heuristics import HEURISTICS

_PACKAGE = "trainprobe.analysis.compare"
_SHARED = "trainprobe.analysis.graph.quantiser_faults"  # with `diagnose`
_DEFINITION = re.compile(r"^((?:_?[A-Z][A-Z0-9_]+(?:, )?)+) = ", re.MULTILINE)
# A threshold is switched off by moving it out of the way, in one direction or the other.
FACTORS = 1e-6, 1e6
# These judge nothing. They limit the work or the length of a report, or are facts of a format.
_NO_THRESHOLDS = frozenset(
    "_BATCH _FP32 _LONGEST_CHAIN _LOOK_BACK _MANY_LEAVES _MAX_FURTHER _MAX_ROUTE _MOST_ANCESTORS "
    "_MOST_EXCESSES _MOST_VERSIONS _MOST_EXPLAINED _MOST_GAPS _MOST_NOTES _MOST_RATIOS _MOST_TERMS "
    "_MOST_TRIED _NOTABLE _LAST_CALLS _SAMPLES LARGEST_SCREENED _AT_ONCE _MOST_GUESSES _MOST_PAIRS "
    "_MOST_RIVALS _MOST_SAMPLES _MOST_TWINS _PATIENCE _PROBES _RECENT RESUMED _COLUMNS".split()
)


def _never(*arguments, **keywords):
    return False


def _modules():
    return [
        module for name, module in sys.modules.items() if name.startswith((f"{_PACKAGE}.", _SHARED))
    ]


@cache
def constants() -> dict[str, tuple[object, str]]:
    """The thresholds that the stages define, as `module.NAME`."""
    found = {}
    for module in _modules():
        for names in _DEFINITION.findall(Path(module.__file__).read_text()):
            for name in names.split(", "):
                value = getattr(module, name)
                parts = value if type(value) is tuple else (value,)
                if (
                    name not in _NO_THRESHOLDS
                    and parts
                    and all(type(each) in (int, float) and each for each in parts)
                ):
                    home = module.__name__.removeprefix(f"{_PACKAGE}.")
                    found[f"{home.removeprefix('trainprobe.analysis.')}.{name}"] = module, name
    return dict(sorted(found.items()))


def switches() -> list[str]:
    return [*sorted(HEURISTICS), *constants()]


@contextmanager
def switched_off(name: str, factor: float = 0.0):
    """A heuristic never applies, and a constant is multiplied by `factor`."""
    if name in HEURISTICS:
        function = HEURISTICS[name]
        code, function.__code__ = function.__code__, _never.__code__
        try:
            yield
        finally:
            function.__code__ = code
        return
    home, attribute = constants()[name]
    value = getattr(home, attribute)
    with ExitStack() as patches:
        for module in _modules():
            if module is home or (attribute[0] != "_" and vars(module).get(attribute) is value):
                patches.enter_context(patch.object(module, attribute, _times(value, factor)))
        yield


def _times(value, factor):
    if type(value) is tuple:
        return tuple(_times(each, factor) for each in value)
    return max(round(value * factor), 1) if type(value) is int else value * factor
