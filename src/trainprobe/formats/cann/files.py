"""One file of a dump: a 64-bit length, a `DumpData` message of that length, and its tensors.

The numbers of the fields and of the dtypes are those of CANN's dump_data.proto.
"""

import io
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats import protobuf
from trainprobe.formats.cann import layouts
from trainprobe.formats.guards import MAX_AXES, MAX_NAME
from trainprobe.formats.torch_archives import read_flat, reading
from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import opened

_MAX_HEADER, _MAX_TENSORS = 4 << 20, 10_000
_DTYPES = {
    1: "float32", 2: "float16", 3: "int8", 4: "uint8", 5: "int16", 6: "uint16", 7: "int32",
    8: "int64", 9: "uint32", 10: "uint64", 11: "bool", 12: "float64", 16: "complex64",
    17: "complex128", 18: "int8", 19: "int16", 20: "int32", 21: "uint8", 22: "uint16",
    27: "bfloat16", 34: "float8_e5m2", 35: "float8_e4m3fn",
    # The others are read as bytes.
    0: "undefined", 13: "string", 23: "resource", 28: "int4", 29: "uint1", 30: "int2", 31: "uint2",
    32: "complex32", 33: "hifloat8", 36: "float8_e8m0", 37: "float6_e3m2", 38: "float6_e2m3",
    39: "float4_e2m1", 40: "float4_e1m2",
}  # fmt: skip
_TIME, _OUTPUT, _INPUT, _BUFFER, _NAME, _WORKSPACE = 2, 3, 4, 5, 6, 8
_TILING_DATA = 7  # an `input_type`
# In the order of their bytes after the message.
_FIELDS = {
    _INPUT: {1: "dtype", 2: "layout", 3: "shape", 5: "size", 6: "original", 7: "groups", 11: "use"},
    _OUTPUT: {
        1: "dtype", 2: "layout", 3: "shape", 4: "order", 6: "size", 7: "original", 8: "groups"
    },
    _BUFFER: {3: "size"},
    _WORKSPACE: {3: "size"},
}  # fmt: skip
_ORIGINAL_FORMAT = 4  # in an output's `original_op`


@dataclass(frozen=True)
class Stored:
    """An input or an output, where and how it lies in its file."""

    path: Path
    is_output: bool
    slot: int
    dtype: str
    layout: str
    shape: layouts.Shape
    original: layouts.Shape
    groups: int
    start: int
    size: int
    order: str = ""  # of the original shape's axes, if the dump says

    @property
    def name(self) -> str:
        return f"{'output' if self.is_output else 'input'}.{self.slot}"

    @property
    def is_decoded(self) -> bool:
        return numpy_dtype(self.dtype) is not None

    def as_stored(self) -> NDArray[Any]:
        """Its bytes, if it is not decoded."""
        with _reading(self.path):
            if (dtype := numpy_dtype(self.dtype)) is None:
                return read_flat(self.path, self.start, self.size, np.dtype(np.uint8))
            array = read_flat(self.path, self.start, math.prod(self.shape), dtype)
            return (array.view(np.uint8) != 0 if dtype.kind == "b" else array).reshape(self.shape)

    def plain(self) -> layouts.Plain:
        if not self.is_decoded:
            return layouts.Plain(self.as_stored())
        with _reading(self.path):
            stored = self.as_stored()
            return layouts.undo(stored, self.layout, self.original, self.groups, self.order)


class Orders:
    """Only outputs state their order. An input has that of the latest output of its form."""

    def __init__(self) -> None:
        self._latest: dict[tuple[Any, ...], str] = {}

    def completed(self, tensor: Stored) -> Stored:
        form = tensor.path.parent, tensor.dtype, tensor.layout, tensor.shape, tensor.original
        if not tensor.is_output:
            return replace(tensor, order=self._latest.get(form, ""))
        self._latest[form] = tensor.order
        return tensor


@dataclass
class KernelFile:
    name: str = ""
    time: int = 0
    tensors: list[Stored] = field(default_factory=list)
    spare_bytes: int = 0  # after all that the message describes


def read_kernel_file(path: Path) -> KernelFile:
    with _reading(path), opened(path) as file:
        found, described = _message(file)
        start, end = file.tell(), file.seek(0, 2)
        for side, items in described.items():
            for slot, item in enumerate(items):
                if side in (_INPUT, _OUTPUT) and (tensor := _tensor(path, side, slot, item, start)):
                    found.tensors.append(tensor)
                start += item.get("size", 0)
        if start > end:
            raise ValueError(f"it is cut short after {end:,} bytes")
        found.spare_bytes = end - start
        return found


def is_kernel_file(path: Path) -> bool:
    """For a file whose name does not tell. The format has no magic number."""
    try:
        with opened(path) as file:
            described = _message(file)[1]
    except (TrainprobeError, OSError, ValueError):
        return False
    return any("size" in item for side in (_INPUT, _OUTPUT) for item in described[side])


def _reading(path: Path) -> AbstractContextManager[None]:
    return reading(path, "a kernel's tensors", "Copy it again, or dump again.")


def _message(file: IO[bytes]) -> tuple[KernelFile, dict[int, list[dict[str, Any]]]]:
    prefix = file.read(8)
    length = int.from_bytes(prefix, "little")
    if len(prefix) == 8 and not 0 < length <= _MAX_HEADER:
        raise ValueError("it does not begin with the length of a header of up to 4 MiB")
    header = file.read(length) if len(prefix) == 8 else b""
    if not header or len(header) < length:
        raise ValueError("it is cut short in its header")
    message, found = io.BytesIO(header), KernelFile()
    described: dict[int, list[dict[str, Any]]] = {side: [] for side in _FIELDS}
    for number, extent in protobuf.fields(message, length):
        if number in _FIELDS and extent >= 0:
            described[number].append(dict(_item(message, extent, _FIELDS[number])))
            if len(described[number]) > _MAX_TENSORS:
                raise ValueError(f"it has over {_MAX_TENSORS:,} inputs, outputs or buffers")
        elif number == _NAME:
            found.name = protobuf.text(message, extent)[:MAX_NAME]
        elif number == _TIME and extent < 0:
            found.time = ~extent
    return found, described


def _item(message: IO[bytes], length: int, names: dict[int, str]) -> Iterator[tuple[str, Any]]:
    for number, extent in protobuf.fields(message, message.tell() + length):
        if (name := names.get(number)) is None:
            continue
        if (name in ("shape", "original", "order")) != (extent >= 0):
            raise ValueError("its header is damaged")
        if name == "order":
            yield name, _order(message, extent)
        else:
            yield name, _shape(message, extent) if extent >= 0 else ~extent


def _order(message: IO[bytes], length: int) -> str:
    """NCHW is number 0, which a message leaves out. An empty one says nothing."""
    found = dict(protobuf.fields(message, message.tell() + length))
    return layouts.NAMES.get(~found.get(_ORIGINAL_FORMAT, ~0), "") if found else ""


def _shape(message: IO[bytes], length: int) -> layouts.Shape:
    shape: list[int] = []
    for number, extent in protobuf.fields(message, message.tell() + length):
        shape += protobuf.integers(message, extent) if number == 1 else ()
        if len(shape) > MAX_AXES:
            raise ValueError(f"a tensor in it has over {MAX_AXES} axes")
    return tuple(shape)


def _tensor(path: Path, side: int, slot: int, item: dict[str, Any], start: int) -> Stored | None:
    """None for an optional argument that was not given, and for the kernel's own settings."""
    size, shape, original = item.get("size", 0), item.get("shape", ()), item.get("original", ())
    if not (size or 0 in shape) or item.get("use") == _TILING_DATA:
        return None
    dtype = _DTYPES.get(number := item.get("dtype", 0), f"number {number}")
    layout = layouts.NAMES.get(number := item.get("layout", 0), f"number {number}")
    # A device's buffer may be longer than its tensor.
    if (element := numpy_dtype(dtype)) and math.prod(shape) * element.itemsize > size:
        which = "output" if side == _OUTPUT else "input"
        raise ValueError(f"the shape of its {which} {slot} does not fit its {size:,} bytes")
    return Stored(
        path, side == _OUTPUT, slot, dtype, layout, shape, original, item.get("groups", 0), start,
        size, item.get("order", ""),
    )  # fmt: skip
