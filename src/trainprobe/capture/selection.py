"""Decides which calls are recorded and whose tensors are saved."""

import fnmatch
import re
from collections.abc import Iterable

from msgspec import Struct

from trainprobe.capture.options import Options
from trainprobe.schema.run import spellings


class PatternSet:
    """Shell-style patterns that remember whether they ever matched."""

    def __init__(self, option: str, patterns: Iterable[str]) -> None:
        self.option = option
        self._tests = {text: re.compile(fnmatch.translate(text)).match for text in patterns}
        self.unmatched = list(self._tests)

    def __bool__(self) -> bool:
        return bool(self._tests)

    def found(self) -> dict[str, bool]:
        """Each pattern, and whether it has matched."""
        return {text: text not in self.unmatched for text in self._tests}

    def matches(self, names: Iterable[str]) -> bool:
        if not self._tests:
            return False
        known = [each for name in names for each in spellings(name)]
        hits = {t for name in known for t, test in self._tests.items() if t == name or test(name)}
        self.unmatched = [text for text in self.unmatched if text not in hits]
        return bool(hits)


def operator_names(name: str, overload: str) -> list[str]:
    """`aten.add_.Tensor` answers to that, to `aten.add_`, `add_` and `add`."""
    short = name.partition(".")[2]
    return [f"{name}.{overload}", name, short, name.rstrip("_"), short.rstrip("_")]


def enclosing_paths(path: str) -> list[str]:
    """From the model's own, which is empty, down to `path`."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


class Choice(Struct, frozen=True, gc=False):
    """What the patterns say of one module or operator."""

    recorded: bool
    saved: bool
    opens_scope: bool = False
    closes_scope: bool = False


class Selection:
    def __init__(self, options: Options) -> None:
        self._modules = PatternSet("modules", options.modules)
        self._operators = PatternSet("operators", options.operators)
        self._tensors = PatternSet("tensors", options.tensors)
        self._first = PatternSet("scope", options.scope[:1])
        self._last = PatternSet("scope", options.scope[1:])
        self.outside = Choice(not self._modules, "*" in options.tensors)
        self._extra = PatternSet("tensors", ())
        self.changed = False

    def save_for_one_step(self, pattern: str) -> None:
        self.changed = bool(pattern or self._extra)
        self._extra = PatternSet("tensors", filter(None, [pattern]))

    def module(self, path: str, parent: Choice) -> Choice:
        """A module that matches includes all that it contains."""
        recorded = self._modules.matches([path]) or parent.recorded
        saved = self._saves([path]) or parent.saved
        return Choice(recorded, saved, self._first.matches([path]), self._last.matches([path]))

    def operator(self, name: str, overload: str, is_kernel: bool = False) -> Choice:
        """`is_kernel`: the overload is a MindSpore kernel's name, which it answers to as well."""
        names = operator_names(name, overload) + [overload] * is_kernel
        recorded = self._operators.matches(names) or not self._operators
        saved = self._saves(names)
        return Choice(recorded, saved, self._first.matches(names), self._last.matches(names))

    @property
    def saves_any(self) -> bool:
        return bool(self._tensors or self._extra)

    def saves_parameter(self, name: str) -> bool:
        return self.saves_any and self._saves([name])

    def _saves(self, names: list[str]) -> bool:
        return self._tensors.matches(names) or self._extra.matches(names)

    def unmatched(self) -> list[str]:
        sets = self._modules, self._operators, self._tensors, self._first, self._last
        return [f"{each.option}={text!r}" for each in sets for text in each.unmatched]
