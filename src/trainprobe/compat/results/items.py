"""Takes a dump's entries apart into items, each of which is a row of a result table."""

import re
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from trainprobe.formats.msprobe.entries import JsonEntries
from trainprobe.formats.msprobe.unparsed import Converter, parsed
from trainprobe.schema.hidden import is_hidden
from trainprobe.store.redaction.scalars import redact_key, redact_scalar

ABSENT = "N/A"
STATISTICS, TENSOR, CHECKSUM = "statistics", "tensor", "md5"
_MAX_DEPTH = 64
_SECTIONS = (
    ("input_args", ".input", False),
    ("input", ".input", False),
    ("input_kwargs", ".input", False),
    ("parameters", ".parameters", False),
    ("output", ".output", True),
)
_NO_STATISTICS = (None, None, None, None)
_HIDDEN_NUMBERS: dict[str, int] = {}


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


class _Tensors(Converter[Any]):
    def convert(self, value: Any) -> Any:
        """A tensor becomes a tuple of the fields that its items share. All else stays as it is."""
        if type(value) is not dict or "shape" not in value or type(value.get("type")) is not str:
            return value
        get = value.get
        needs = get("requires_grad")
        return (
            str(get("dtype")),
            str(value["shape"]),
            "True" if needs else ABSENT if needs is None else "False",
            (get("Max"), get("Min"), get("Mean"), get("Norm")),
            get("md5"),
            get("data_name"),
        )


def items_of(name: str, entry: Any) -> list[Item]:
    """Inputs, then parameters, then outputs."""
    return _items_of(name, entry, _Tensors())


def _items_of(name: str, entry: Any, tensors: _Tensors) -> list[Item]:
    """`entry` may be an outline."""
    items: list[Item] = []
    if name.endswith(".debug") or type(entry) is not dict:
        _add(items, "", True, parsed(entry), tensors, 0)
    elif ".parameters_grad" in name and "input_args" not in entry:
        for key, value in entry.items():
            is_wrapped = type(value) is list and len(value) == 1
            value = tensors.convert_all(value)[0] if is_wrapped else parsed(value)
            _add(items, f".{key}", True, value, tensors, 0)
    else:
        for section, key, is_output in _SECTIONS:
            if not (value := entry.get(section)):
                continue
            if type(value) is list:
                keys, values = _positions(key, len(value)), value
            elif type(value) is dict and "type" not in value and "class_type" not in value:
                keys, values = [f"{key}.{inner}" for inner in value], [*value.values()]
            else:
                _add(items, key, is_output, parsed(value), tensors, 0)
                continue
            for index, inner in enumerate(tensors.convert_all(values)):
                if type(inner) is tuple:
                    items.append(Item(keys[index], is_output, *inner))
                else:
                    _add(items, keys[index], is_output, inner, tensors, 1)
    return items


def _add(
    items: list[Item], key: str, is_output: bool, value: Any, tensors: _Tensors, depth: int
) -> None:
    value = tensors.convert(value)
    if type(value) is tuple:
        items.append(Item(key, is_output, *value))
    elif type(value) is dict:
        if type(kind := value.get("type")) is str:
            items.append(_scalar(key, is_output, kind, value))
            return
        if type(value.get("class_type")) is str:  # one of a batch of sends and receives
            value = {"tensor": value.get("tensor")}
        for name, inner in value.items() if depth < _MAX_DEPTH else ():
            _add(
                items, f"{key}.{_numbered(redact_key(name))}", is_output, inner, tensors, depth + 1
            )
    elif type(value) is list:
        for index, inner in enumerate(value) if depth < _MAX_DEPTH else ():
            _add(items, f"{key}.{index}", is_output, inner, tensors, depth + 1)
    elif value is None:
        items.append(Item(key, is_output))
    else:
        items.append(_scalar(key, is_output, "", {"value": value}))


@lru_cache(1024)
def _positions(key: str, count: int) -> list[str]:
    return [f"{key}.{index}" for index in range(count)]


def _scalar(key: str, is_output: bool, kind: str, described: dict[str, Any]) -> Item:
    value = described.get("value", described.get("group_ranks"))
    if isinstance(value, str) and not kind.startswith(("torch.", "mindspore.")):
        value = _numbered(redact_scalar(_path(key), value))
    dtype, shape = str(type(value)), "[]"
    if isinstance(value, list | dict):
        dtype, shape, value = kind, f"[{len(value)}]", str(value)
    return Item(key, is_output, dtype, shape, ABSENT, (value,) * 4, None, None, True)


def _path(key: str) -> str:
    """`.input.1.0` as `args[1][0]`, and `.input.mode` as `mode`."""
    path = re.sub(r"\.(\d+)(?![^.])", r"[\1]", key)
    return re.sub(r"^\.\w+(?=\[)", "args", path).removeprefix(".input.")


def _numbered(text: str) -> str:
    """A table shows which hidden texts are equal by a number, and never by their digest."""
    if not is_hidden(text):
        return text
    return f"<hidden {_HIDDEN_NUMBERS.setdefault(text, len(_HIDDEN_NUMBERS) + 1)}>"


class Dump:
    """One dump.json or debug.json. It is read anew each time that it is walked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries = JsonEntries(path, "data", outlines=True)

    def __iter__(self) -> Iterator[tuple[str, list[Item]]]:
        tensors = _Tensors()
        return ((name, _items_of(name, entry, tensors)) for name, entry in self._entries)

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
