"""Turns a dump's descriptions of tensors into fingerprints, each only once."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from trainprobe.formats.guards import MAX_AXES
from trainprobe.formats.msprobe.folders import tensor_file
from trainprobe.formats.msprobe.unparsed import Converter
from trainprobe.formats.tensor_files import read_tensor
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.numerics.statistics import from_checksum, from_statistics
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE

_OLD_TYPES = {"half": "float16", "float": "float32", "double": "float64", "long": "int64"}


class Tensor(Struct, eq=False, gc=False):
    """Equal descriptions share one object."""

    dtype: str
    shape: tuple[int, ...]
    fingerprint: bytes
    requires_grad: bool
    contents: Any  # equal for tensors that hold the same values, as far as can be told
    statistics: Any  # equal also for the same values in another order
    file: Path | None = None
    spec: int = NONE  # once the tables have been asked


class TensorReader(Converter[Any]):
    def __init__(self, dump_file: Path) -> None:
        self._dump_file = dump_file
        self._known: dict[Any, Tensor] = {}
        self._forms: dict[Any, tuple[str, tuple[int, ...], int]] = {}
        self.files = self.missing_files = self.statistics = self.checksums = self.measured = 0
        self.unreadable = 0

    def convert(self, value: Any) -> Any:
        """A Tensor if `value` describes one, None if it does so badly, and else `value` itself."""
        if type(value) is not dict or "shape" not in value or "dtype" not in value:
            return value
        get = value.get
        if type(get("type")) is not str:
            return value
        try:
            dtype, shape, size = self._form(value["dtype"], value["shape"])
            key = (
                dtype, shape, get("Min"), get("Max"), get("Mean"), get("Norm"), get("md5"),
                get("data_name"), get("requires_grad"),
            )  # fmt: skip
            tensor = self._known.get(key)
            if tensor is None:
                tensor = self._known[key] = self._describe(size, *key)
        except (TypeError, ValueError, OverflowError):
            self.unreadable += 1
            return None
        return tensor

    def _form(self, kind: Any, lengths: Any) -> tuple[str, tuple[int, ...], int]:
        shape = tuple(lengths)
        for length in shape:
            if type(length) is not int or not 0 <= length < 1 << 63:
                raise ValueError("not a shape")
        form = self._forms.get((kind, shape))
        if form is None:
            if len(shape) > 2 * MAX_AXES:  # PyTorch's own limit
                raise ValueError("not a shape")
            short = str(kind).rpartition(".")[2].lower().rstrip("_")
            form = self._forms[kind, shape] = _OLD_TYPES.get(short, short), shape, math.prod(shape)
        return form

    def _describe(
        self, size: int, dtype: str, shape: Any, low: Any, high: Any, mean: Any, norm: Any,
        checksum: Any, data_name: Any, requires_grad: Any,
    ) -> Tensor:  # fmt: skip
        checksum = str(checksum) if checksum else ""
        tensor = Tensor(dtype, shape, b"", requires_grad in (True, "True"), None, None)
        if low is not None and high is not None:
            low, high = float(low), float(high)
            if norm is not None and math.isnan(float(norm)) and math.isfinite(low + high):
                low = high = math.nan  # MindSpore's maximum passes over a NaN; its sums do not
            mean = math.nan if mean is None else float(mean)
            norm = math.nan if norm is None else float(norm)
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
