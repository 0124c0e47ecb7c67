"""Takes a dump's entries apart into items, each of which is a row of a result table."""

import zlib
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any

from msgspec import Struct

from trainprobe.formats.msprobe.entries import JsonEntries

ABSENT = "N/A"
STATISTICS, TENSOR, CHECKSUM = "statistics", "tensor", "md5"
_MAX_DEPTH = 64
_SECTIONS = {
    "input_args": ".input",
    "input": ".input",
    "input_kwargs": ".input",
    "parameters": ".parameters",
    "output": ".output",
}
_description = itemgetter("dtype", "shape", "requires_grad")
_statistics = itemgetter("Max", "Min", "Mean", "Norm")
_PLAIN_FIELDS = 8  # those, and `type`
_NEEDS = {True: "True", False: "False"}
_NO_STATISTICS = (None, None, None, None)


class Item(Struct, gc=False):
    key: str  # what follows the entry's name, such as `.input.0`
    is_output: bool
    dtype: str = ABSENT
    shape: str = ABSENT
    requires_grad: str = ABSENT
    statistics: tuple[Any, ...] = _NO_STATISTICS  # max, min, mean and L2 norm
    checksum: Any = None
    file: Any = None
    is_scalar: bool = False

    def checksum_text(self) -> str:
        if self.is_scalar:
            text = str(self.statistics[0]).encode("utf-8", "backslashreplace")
            return f"{zlib.crc32(text):08x}"
        return ABSENT if self.checksum is None else str(self.checksum)


def items_of(name: str, entry: Any) -> list[Item]:
    """Inputs, then parameters, then outputs."""
    items: list[Item] = []
    if name.endswith(".debug") or type(entry) is not dict:
        _add(items, "", True, entry, 0)
    elif ".parameters_grad" in name and "input_args" not in entry:
        for key, value in entry.items():
            is_wrapped = type(value) is list and len(value) == 1
            _add(items, f".{key}", True, value[0] if is_wrapped else value, 0)
    else:
        for section, key in _SECTIONS.items():
            if value := entry.get(section):
                _add(items, key, section == "output", value, 0)
    return items


def _add(items: list[Item], key: str, is_output: bool, value: Any, depth: int) -> None:
    if type(value) is dict:
        kind = value.get("type")
        if type(kind) is not str:
            if type(value.get("class_type")) is str:  # one of a batch of sends and receives
                value = {"tensor": value.get("tensor")}
            for name, inner in value.items() if depth < _MAX_DEPTH else ():
                _add(items, f"{key}.{name}", is_output, inner, depth + 1)
        elif "shape" in value:
            get = value.get
            needs = get("requires_grad")
            items.append(
                Item(
                    key,
                    is_output,
                    str(get("dtype")),
                    str(value["shape"]),
                    "True" if needs else ABSENT if needs is None else "False",
                    (get("Max"), get("Min"), get("Mean"), get("Norm")),
                    get("md5"),
                    get("data_name"),
                )
            )
        else:
            items.append(_scalar(key, is_output, kind, value))
    elif type(value) is list:
        for position, inner in zip(_positions(key, len(value)), value, strict=False):
            try:  # most are tensors with all their fields
                dtype, shape, needs = _description(inner)
                text, statistics = _shape_text(*shape), _statistics(inner)
                item = Item(position, is_output, dtype + "", text, _NEEDS[needs], statistics)
            except (KeyError, TypeError):
                if depth < _MAX_DEPTH:
                    _add(items, position, is_output, inner, depth + 1)
            else:
                if len(inner) > _PLAIN_FIELDS:
                    item.checksum, item.file = inner.get("md5"), inner.get("data_name")
                items.append(item)
    elif value is None:
        items.append(Item(key, is_output))
    else:
        items.append(_scalar(key, is_output, "", {"value": value}))


@lru_cache(1024)
def _positions(key: str, count: int) -> list[str]:
    return [f"{key}.{index}" for index in range(count)]


@lru_cache(4096)
def _shape_text(*shape: int) -> str:
    return str(list(shape))


def _scalar(key: str, is_output: bool, kind: str, described: dict[str, Any]) -> Item:
    value = described.get("value", described.get("group_ranks"))
    dtype, shape = str(type(value)), "[]"
    if isinstance(value, list | dict):
        dtype, shape, value = kind, f"[{len(value)}]", str(value)
    return Item(key, is_output, dtype, shape, ABSENT, (value,) * 4, None, None, True)


class Dump:
    """One dump.json or debug.json. It is read anew each time that it is walked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries = JsonEntries(path, "data")

    def __iter__(self) -> Iterator[tuple[str, list[Item]]]:
        return ((name, items_of(name, entry)) for name, entry in self._entries)

    def names(self) -> list[str]:
        return [name for name, _ in self._entries]

    @property
    def problem(self) -> str:
        return self._entries.problem

    def contents(self) -> tuple[str, bool]:
        """The richest mode that the dump allows, and whether it holds saved values."""
        mode, is_debug = STATISTICS, self.path.name.lower() == "debug.json"
        for name, items in self:
            is_debug = name.endswith(".debug")
            if tensors := [item for item in items if item.checksum or item.shape[1:2].isdigit()]:
                if any(item.checksum for item in tensors):
                    mode = CHECKSUM
                if not all(item.is_scalar for item in tensors):
                    break
        task = str(self._entries.header.get("task")).lower()
        return TENSOR if task in ("tensor", "overflow_check") else mode, is_debug
