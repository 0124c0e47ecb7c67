"""Reads from the profiler's event tree what its trace leaves out: lines, and modules' paths."""

import sys
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from trainprobe.capture.profiling import private
from trainprobe.capture.profiling.origins import Origin, origin_of
from trainprobe.capture.signals import own_errors_suppressed
from trainprobe.capture.torch.models import living_modules
from trainprobe.capture.torch.monitor.names import named_modules

_MODULE = "nn.Module: "


@dataclass
class Extras:
    events: int = 0
    lines: dict[int, str] = field(default_factory=dict)  # by the start of the call, in ns
    modules: dict[str, str] = field(default_factory=dict)


def read_extras(profiler: Any) -> Extras:
    """As much as this release of PyTorch shows."""
    extras, called = Extras(), dict[str, tuple[int, str]]()
    with own_errors_suppressed():
        for call in private.python_calls(profiler):
            extras.events += 1
            if call is None:
                continue
            if call.module:
                called[call.name.removeprefix(_MODULE)] = call.module
            if origin_of(call.file) is Origin.OTHER:
                line = f"{call.file}({call.line}): {call.function}"
                extras.lines[call.start_ns] = sys.intern(line)
    with own_errors_suppressed():
        extras.modules = _paths(called)
    return extras


def _paths(called: dict[str, tuple[int, str]]) -> dict[str, str]:
    """Where several models have parts, their paths begin with the models' classes."""
    modules, addresses = list(living_modules()), {address for address, _ in called.values()}
    inner = {id(child) for module in modules for child in module.children()}
    entered = {id(_unwrapped(module)) for module in modules if id(module) in addresses}
    trees = [list(named_modules([root])) for root in modules if id(root) not in inner]
    trees.sort(key=lambda tree: (id(tree[0][1]) not in entered, -len(tree)))  # may share parts
    places: dict[tuple[int, str], tuple[int, str]] = {}
    for number, tree in enumerate(trees):
        for path, module in tree:
            places.setdefault(_key(module), (number, path))
    for module in modules:  # a wrapper shares the path of what it wraps
        if id(module) in addresses and (place := places.get(_key(_unwrapped(module)))):
            places.setdefault(_key(module), place)
    found = {name: places[key] for name, key in sorted(called.items()) if key in places}
    with_parts = sorted({number for number, path in found.values() if path})
    roots = {number: type(trees[number][0][1]).__name__ for number, _ in found.values()}
    classes = [roots[number] for number in with_parts]
    for at, (number, kind) in enumerate(zip(with_parts, classes, strict=True)):
        if classes.count(kind) > 1:
            roots[number] = f"{kind}_{classes[:at].count(kind)}"
    return {
        name: f"{roots[number]}.{path}" if path and len(with_parts) > 1 else path or roots[number]
        for name, (number, path) in found.items()
    }


def _key(module: nn.Module) -> tuple[int, str]:
    """The class tells a module from an earlier one at its address."""
    return id(module), type(module).__name__


def _unwrapped(module: nn.Module) -> nn.Module:
    return next(named_modules([module]), ("", module))[1]
