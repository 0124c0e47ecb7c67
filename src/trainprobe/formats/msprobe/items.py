"""Turns one entry of a dump into named tensors and scalars, in little memory."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from trainprobe.formats.guards import MAX_NAME
from trainprobe.formats.msprobe.names import BACKWARD, GRADIENTS, SAVED, EntryName, parse_name
from trainprobe.formats.msprobe.tensors import Tensor, TensorReader
from trainprobe.formats.msprobe.unparsed import parsed
from trainprobe.formats.text import encodable

_MAX_DEPTH = 32
# As PyTorch's operators name them, so that a call here can be paired with one of theirs.
_FIRST_ARGUMENTS = ("self", "other")
_NO_SCALARS: dict[str, Any] = {}


class Items(Struct, frozen=True, gc=False):
    names: tuple[str, ...] = ()
    tensors: tuple[Tensor, ...] = ()
    scalars: dict[str, Any] = {}


NO_ITEMS = Items()


class Entry(Struct, gc=False):
    label: str
    name: EntryName
    inputs: Items = NO_ITEMS
    outputs: Items = NO_ITEMS
    parameters: Items = NO_ITEMS
    is_recomputed: bool = False
    is_update: bool = False


def read_entry(label: str, given: Any, reader: TensorReader) -> Entry:
    """`given` may be an outline."""
    if len(label) > MAX_NAME:
        label, reader.unreadable = label[:MAX_NAME], reader.unreadable + 1
    name = parse_name(label)
    if name.direction == SAVED:
        return Entry(label, name, _items((name.name,), [parsed(given)], reader))
    if type(given) is not dict:
        return Entry(label, name)
    if name.direction == GRADIENTS:
        found = [
            reader.convert_all(value[:1])[0] if type(value) is list and value else parsed(value)
            for value in given.values()
        ]
        return Entry(label, name, NO_ITEMS, _items(tuple(given), found, reader))
    values = _listed(given.get("input" if name.direction == BACKWARD else "input_args"), reader)
    names = _argument_names(len(values), name.is_module)
    if (keywords := given.get("input_kwargs")) and type(keywords) is dict:
        names, values = (*names, *keywords), values + reader.convert_all([*keywords.values()])
    inputs, results = _items(names, values, reader), _listed(given.get("output"), reader)
    entry = Entry(label, name, inputs, _items(_result_names(len(results)), results, reader))
    if (weights := given.get("parameters")) and type(weights) is dict:
        entry.parameters = _items(tuple(weights), reader.convert_all([*weights.values()]), reader)
    entry.is_recomputed = given.get("is_recompute") is True
    return entry


def _listed(value: Any, reader: TensorReader) -> list[Any]:
    if type(value) is list:
        return reader.convert_all(value)
    return [] if value is None else [parsed(value)]


@lru_cache(256)
def _argument_names(count: int, is_module: bool) -> tuple[str, ...]:
    first = () if is_module else _FIRST_ARGUMENTS[:count]
    return (*first, *(f"args[{index}]" for index in range(len(first), count)))


@lru_cache(256)
def _result_names(count: int) -> tuple[str, ...]:
    return ("out",) if count == 1 else tuple(f"out[{index}]" for index in range(count))


def _items(names: tuple[str, ...], values: Sequence[Any], reader: TensorReader) -> Items:
    for value in values:
        if type(value) is not Tensor:
            break
    else:
        return Items(names, tuple(values), _NO_SCALARS)
    paths: list[str] = []
    tensors: list[Tensor] = []
    scalars: dict[str, Any] = {}
    waiting = [(path, value, 0) for path, value in zip(names[::-1], values[::-1], strict=True)]
    while waiting:
        path, value, depth = waiting.pop()
        value = reader.convert(value)
        if type(value) is Tensor:
            paths.append(path)
            tensors.append(value)
        elif type(value) is dict and type(value.get("type")) is str:
            scalars[path] = _scalar(value["type"], value)
        elif type(value) in (dict, list) and (depth >= _MAX_DEPTH or len(path) > MAX_NAME):
            reader.unreadable += 1
        elif type(value) is dict:
            waiting += [(f"{path}.{key}", value[key], depth + 1) for key in reversed(value)]
        elif type(value) is list:
            waiting += [(f"{path}[{i}]", value[i], depth + 1) for i in reversed(range(len(value)))]
    return Items(tuple(paths), tuple(tensors), scalars)


def _scalar(kind: str, given: dict[str, Any]) -> Any:
    value = given.get("value", given.get("group_ranks"))
    if kind.startswith(("torch.", "mindspore.")) and not kind.endswith(("Size", "ReduceOp")):
        return {"object": kind}  # types, devices and groups say nothing of the result
    if isinstance(value, str):
        return encodable(value)
    return value if isinstance(value, int | float | list) or value is None else {"object": kind}
