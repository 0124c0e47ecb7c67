"""Turns one entry of a dump into named tensors and scalars, in little memory."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from trainprobe.formats.msprobe.folders import tensor_file
from trainprobe.formats.msprobe.names import BACKWARD, GRADIENTS, SAVED, EntryName, parse_name
from trainprobe.formats.tensor_files import read_tensor
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.numerics.statistics import from_checksum, from_statistics
from trainprobe.schema.errors import TrainprobeError

_OLD_TYPES = {"half": "float16", "float": "float32", "double": "float64", "long": "int64"}
_MAX_DEPTH = 32
# As PyTorch's operators name them, so that a call here can be paired with one of theirs.
_FIRST_ARGUMENTS = ("self", "other")


class Tensor(Struct, eq=False, gc=False):
    """Equal descriptions share one object."""

    dtype: str
    shape: tuple[int, ...]
    fingerprint: bytes
    requires_grad: bool
    contents: Any  # equal for tensors that hold the same values, as far as can be told
    statistics: Any  # equal also for the same values in another order
    file: Path | None = None


class Items(Struct, gc=False):
    names: list[str] = []
    tensors: list[Tensor] = []
    scalars: dict[str, Any] = {}


class Entry(Struct, gc=False):
    label: str
    name: EntryName
    inputs: Items
    outputs: Items
    parameters: Items | None = None
    is_recomputed: bool = False
    is_update: bool = False


class ItemReader:
    def __init__(self, dump_file: Path) -> None:
        self._dump_file = dump_file
        self._known: dict[Any, Tensor] = {}
        self._types: dict[Any, str] = {}
        self.files = self.missing_files = self.statistics = self.checksums = self.measured = 0

    def entry(self, label: str, given: Any) -> Entry:
        name, inputs, outputs = parse_name(label), Items(), Items()
        entry = Entry(label, name, inputs, outputs)
        if name.direction == SAVED:
            self._add(inputs, name.name, given, 0)
        elif not isinstance(given, dict):
            return entry
        elif name.direction == GRADIENTS:
            for key, value in given.items():
                self._add(outputs, key, value[0] if isinstance(value, list) and value else value, 0)
        else:
            positional = _listed(given.get("input" if name.direction == BACKWARD else "input_args"))
            for index, value in enumerate(positional):
                is_named = index < 2 and not name.is_module
                self._add(
                    inputs, _FIRST_ARGUMENTS[index] if is_named else f"args[{index}]", value, 0
                )
            if isinstance(keywords := given.get("input_kwargs"), dict):
                for key, value in keywords.items():
                    self._add(inputs, key, value, 0)
            results = _listed(given.get("output"))
            self._add(outputs, "out", results[0] if len(results) == 1 else results, 0)
            if isinstance(weights := given.get("parameters"), dict) and weights:
                entry.parameters = Items()
                for key, value in weights.items():
                    self._add(entry.parameters, key, value, 0)
            entry.is_recomputed = given.get("is_recompute") is True
        return entry

    def _add(self, items: Items, path: str, value: Any, depth: int) -> None:
        if type(value) is dict:
            kind = value.get("type")
            if "shape" in value and "dtype" in value and type(kind) is str:
                if (tensor := self._tensor(value)) is not None:
                    items.names.append(path)
                    items.tensors.append(tensor)
            elif type(kind) is str:
                items.scalars[path] = _scalar(kind, value)
            elif depth < _MAX_DEPTH:
                for key, item in value.items():
                    self._add(items, f"{path}.{key}", item, depth + 1)
        elif type(value) is list and depth < _MAX_DEPTH:
            for index, item in enumerate(value):
                self._add(items, f"{path}[{index}]", item, depth + 1)

    def _tensor(self, given: dict[str, Any]) -> Tensor | None:
        get = given.get
        try:
            key = (
                given["dtype"], tuple(given["shape"]), get("Min"), get("Max"), get("Mean"),
                get("Norm"), get("md5"), get("data_name"), get("requires_grad"),
            )  # fmt: skip
            return self._known.get(key) or self._known.setdefault(key, self._describe(*key))
        except (TypeError, ValueError, OverflowError):
            return None

    def _describe(
        self, kind: Any, shape: Any, low: Any, high: Any, mean: Any, norm: Any, checksum: Any,
        data_name: Any, requires_grad: Any,
    ) -> Tensor:  # fmt: skip
        if not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError("not a shape")
        if kind not in self._types:
            short = str(kind).rpartition(".")[2].lower().rstrip("_")
            self._types[kind] = _OLD_TYPES.get(short, short)
        dtype, size, checksum = self._types[kind], math.prod(shape), str(checksum or "")
        tensor = Tensor(dtype, shape, b"", requires_grad in (True, "True"), None, None)
        if low is not None and high is not None:
            low, high = float(low), float(high)
            mean, norm = (math.nan if x is None else float(x) for x in (mean, norm))
            self.measured += 1
            # The last bits of a norm depend on the order of the elements.
            tensor.statistics = repr((size, low, high)) if low != low else (size, low, high)
            if size == 1 and not dtype.startswith("complex"):
                tensor.fingerprint = fingerprint_array(np.array(high))
            else:
                tensor.fingerprint = from_statistics(low, high, mean, norm, checksum)
                self.statistics += not (checksum or data_name)
        elif not size:
            tensor.fingerprint = fingerprint_array(np.zeros(0))
        elif checksum:
            tensor.fingerprint = from_checksum(checksum)
            self.checksums += not data_name
        if data_name not in (None, "-1", -1):
            self._load(tensor, data_name)
        tensor.contents = (size, dtype, tensor.fingerprint[:8]) if tensor.fingerprint else None
        return tensor

    def _load(self, tensor: Tensor, data_name: Any) -> None:
        """A file of another shape was left by an earlier run."""
        self.files += 1
        path = tensor_file(self._dump_file, data_name)
        try:
            array = None if path is None else read_tensor(path)
            if array is not None and array.shape == tensor.shape:
                tensor.fingerprint, tensor.file = fingerprint_array(array), path
        except (TrainprobeError, ValueError):
            pass
        self.missing_files += tensor.file is None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _scalar(kind: str, given: dict[str, Any]) -> Any:
    value = given.get("value", given.get("group_ranks"))
    if kind.startswith(("torch.", "mindspore.")) and not kind.endswith(("Size", "ReduceOp")):
        return {"object": kind}  # types, devices and groups say nothing of the result
    if isinstance(value, str):
        return value.encode("utf-8", "backslashreplace").decode()
    return value if isinstance(value, int | float | list) or value is None else {"object": kind}
