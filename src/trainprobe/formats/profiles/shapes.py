"""The shapes and dtypes of a call's inputs, as torch.profiler and Ascend's tools write them."""

import math
from typing import Any

from trainprobe.formats.guards import MAX_AXES
from trainprobe.schema.profile import Inputs, Shape

_DTYPES = {
    "float32": "float float32",
    "float64": "double float64",
    "float16": "half float16",
    "bfloat16": "bfloat16 bf16",
    "int64": "long longint int64",
    "int32": "int int32",
    "int16": "short shortint int16",
    "int8": "signedchar char int8",
    "uint8": "unsignedchar uint8",
    "bool": "bool",
}
_NAMES = {spelling: name for name, each in _DTYPES.items() for spelling in each.split()}


def inputs_of(
    dims: Any, types: Any, values: Any = None, strides: Any = None, outputs: Any = None
) -> Inputs:
    """Each is a list, or text with `;` between its entries."""
    shapes, steps = _shapes(dims), _shapes(strides)
    dtypes = [*map(_dtype, _entries(types)), *[""] * len(shapes)][: len(shapes)]
    # An expanded tensor has fewer elements in memory than in its shape.
    elements = tuple(
        math.prod(size for size, step in zip(shape, own, strict=True) if step)
        if len(own) == len(shape)
        else math.prod(shape)
        for shape, own in zip(shapes, (*steps, *[()] * len(shapes)), strict=False)
    )
    scalars = tuple(map(str, _entries(values)))
    return Inputs(shapes, tuple(dtypes), elements, scalars, _shapes(outputs))


def _entries(given: Any) -> list[Any]:
    if isinstance(given, str):
        return given.strip('"').split(";") if given not in ("", "N/A") else []
    return given if isinstance(given, list) else []


def _shapes(given: Any) -> tuple[Shape, ...]:
    return tuple(map(_shape, _entries(given)))


def _shape(entry: Any) -> Shape:
    """Empty for a scalar, a list of tensors, and whatever is no shape."""
    if isinstance(entry, str):
        words = [word.strip() for word in entry.split(",")]
        entry = [int(word) if word.isdecimal() and len(word) < 19 else None for word in words]
    is_shape = isinstance(entry, list) and len(entry) <= MAX_AXES
    if is_shape and all(type(size) is int and size >= 0 for size in entry):
        return tuple(entry) if math.prod(filter(None, entry)) < 2**80 else ()
    return ()


def _dtype(entry: Any) -> str:
    """Empty for what is no tensor. Older traces call scalars `Int`, `Double` and `Bool`."""
    text = str(entry).strip()
    name = text.lower().removeprefix("c10::").removeprefix("dt_").replace(" ", "")
    return "" if text.istitle() else "float8" if name.startswith("float8") else _NAMES.get(name, "")
