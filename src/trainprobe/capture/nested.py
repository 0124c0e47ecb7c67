"""Takes nested values apart into named tensors and plain, storable scalars."""

import copy
import dataclasses
import enum
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

MAX_DEPTH = 100
_MAX_SUBSTITUTED_DEPTH = 8  # arguments may refer to themselves
_PLAIN = (bool, float, type(None))
_SEQUENCES = (list, tuple, deque)


def storable_text(text: str) -> str:
    """File names and data may hold lone surrogates, which UTF-8 cannot."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def storable(value: Any) -> Any:
    """A scalar as itself, and anything else as a one-key mapping that says what it was."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, enum.Enum):
        return {"symbol": value.name}
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return value.item()
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else {"integer": hex(value)}
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return storable_text(str.__str__(value))
    if isinstance(value, complex | np.complexfloating):
        return {"complex": [float(value.real), float(value.imag)]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, slice | range):
        return {type(value).__name__: [storable(x) for x in (value.start, value.stop, value.step)]}
    if type(value).__name__ in ("dtype", "device", "layout", "memory_format"):
        return {"symbol": str(value).removeprefix("torch.")}
    return {"object": type(value).__name__}


class Flattened:
    """The leaves of nested values, by path: `batch.ids[0]`."""

    def __init__(self, is_tensor: Callable[[Any], bool], limit: int, open_objects: bool) -> None:
        self.names: list[str] = []
        self.tensors: list[Any] = []
        self.scalars: dict[str, Any] = {}
        self.truncated = False
        self._is_tensor, self._room, self._open_objects = is_tensor, limit, open_objects
        self._inside: dict[int, str] = {}

    def add(self, path: str, value: Any) -> None:
        self._room -= 1
        if type(value) in _PLAIN:
            self.scalars[path] = value
        elif self._is_tensor(value):
            self.names.append(path)
            self.tensors.append(value)
        elif id(value) in self._inside:
            self.scalars[path] = {"cycle": self._inside[id(value)]}
        elif (children := self._children(path, value)) is None:
            self.scalars[path] = storable(value)
        else:
            self._inside[id(value)] = path
            for child_path, child in children:
                if self._room <= 0 or len(self._inside) > MAX_DEPTH:
                    self.truncated = True
                    break
                self.add(child_path, child)
            del self._inside[id(value)]

    def _children(self, path: str, value: Any) -> Iterable[tuple[str, Any]] | None:
        fields: Iterable[tuple[Any, Any]]
        if type(value) is tuple and len(value) == 1:  # most modules' arguments
            return ((path + "[0]", value[0]),)
        if type(value) is dict:  # most optimizers' state
            return [(f"{path}.{_key_text(key)}", item) for key, item in value.items()]
        if isinstance(value, np.ndarray):  # of strings or objects, or it would be a tensor
            return ((f"{path}[{index}]", item) for index, item in enumerate(value.flat))
        if isinstance(value, set | frozenset):
            value = sorted(value, key=lambda item: str(storable(item)))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            fields = zip(value._fields, value, strict=False)
        elif isinstance(value, _SEQUENCES):
            return ((f"{path}[{index}]", item) for index, item in enumerate(value))
        elif isinstance(value, Mapping):
            fields = value.items()
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
        elif self._open_objects and _is_plain_object(value):
            fields = list(vars(value).items())
        else:
            return None
        return ((f"{path}.{_key_text(key)}", item) for key, item in fields)


def substituted(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """`value` with `change` applied to its leaves. Only containers that change are copied."""
    keys: Iterable[Any]
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if isinstance(value, list | tuple):
        keys, items = range(len(value)), list(value)
    elif isinstance(value, dict):
        keys, items, is_record = value.keys(), list(value.values()), False
    elif is_record:
        keys = [field.name for field in dataclasses.fields(value)]
        items = [getattr(value, key, None) for key in keys]
    else:
        return change(value)
    if depth >= _MAX_SUBSTITUTED_DEPTH:
        return value
    new = [substituted(item, change, depth + 1) for item in items]
    if all(a is b for a, b in zip(items, new, strict=True)):
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(new)
    result = copy.copy(value)
    for key, item in zip(keys, new, strict=True):
        if is_record:
            object.__setattr__(result, str(key), item)  # it may be frozen
        else:
            result[key] = item
    return result


def _is_plain_object(value: Any) -> bool:
    opaque = isinstance(value, type | ModuleType | FunctionType | enum.Enum)
    return not opaque and bool(getattr(value, "__dict__", None))


def _key_text(key: Any) -> str:
    if type(key) is str and key.isascii():
        return key
    # An object's own text may hold its address, which differs from run to run.
    readable = isinstance(key, str | int | float | tuple | enum.Enum | None)
    return storable_text(str(key)) if readable else type(key).__name__
