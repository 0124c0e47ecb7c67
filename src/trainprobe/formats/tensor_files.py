"""Reads single tensors from .npy and .pt files, with no framework and without running any code."""

import io
import math
import pickle
import zipfile
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.errors import TrainprobeError

SUFFIXES = (".npy", ".pt", ".pth")
_MAX_DESCRIPTION = 1 << 20  # one tensor's pickle takes some 200 bytes
_MAX_EXPANSION = 1 << 31  # elements beyond those that the file holds
_STORAGES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128", "Untyped": "uint8",
}  # fmt: skip
_DAMAGE = (ValueError, TypeError, KeyError, IndexError, AttributeError, EOFError, OverflowError)


class _Tensor(NamedTuple):
    key: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    flags: dict[str, bool]


def _tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> _Tensor:
    """What follows is requires_grad, hooks, the type for untyped storages, and lazy flags."""
    dtype = next((each for each in rest[2:] if isinstance(each, str)), storage[1])
    flags = next((each for each in rest[2:] if isinstance(each, dict)), {})
    return _Tensor(str(storage[2]), dtype, offset, tuple(shape), tuple(strides), flags)


class _Describer(pickle.Unpickler):
    """Imports nothing. The few names that a tensor's pickle uses stand for plain records."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module.partition(".")[0] == "torch":
            if name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
                return lambda *arguments: _tensor(*arguments)
            if name in ("_rebuild_parameter", "_rebuild_device_tensor_from_cpu_tensor"):
                return lambda tensor, *_: tensor
            if name == "_rebuild_from_type_v2":
                return lambda rebuild, _, arguments, state: rebuild(*arguments)
            if name.removesuffix("Storage") in _STORAGES:
                return _STORAGES[name.removesuffix("Storage")]
            if name in ("Tensor", "Parameter") or name.startswith(
                ("float", "bfloat", "uint", "int")
            ):
                return name
        raise pickle.UnpicklingError(f"it holds {module}.{name}, which only running code can load")

    def persistent_load(self, pid: Any) -> Any:
        return tuple(pid)


def read_tensor(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            start = file.read(6)
        if start == b"\x93NUMPY":
            return _read_npy(path)
        if not start.startswith(b"PK"):
            raise ValueError("it is neither a .npy file nor in torch.save's present format")
        with zipfile.ZipFile(path) as archive:
            return _read_pt(archive)
    except OSError as error:
        raise TrainprobeError(
            f"cannot read {path}: {error.strerror or error}. Check the path."
        ) from None
    except (
        *_DAMAGE,
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        zlib.error,
        RuntimeError,
        MemoryError,
    ) as error:
        raise TrainprobeError(
            f"cannot read a tensor from {path}: {str(error).rstrip('.') or 'it is damaged'}. "
            "Save one dense tensor with torch.save or numpy.save."
        ) from None


def _read_npy(path: Path) -> NDArray[Any]:
    array: NDArray[Any] = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    if array.dtype.kind == "V" and array.itemsize == 2 and not array.dtype.names:
        return array.view(np.dtype(numpy_dtype("bfloat16")))  # NumPy has no name for it
    if array.dtype.kind not in "biufc":
        raise ValueError(f"its elements are {array.dtype}, not numbers")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _read_pt(archive: zipfile.ZipFile) -> NDArray[Any]:
    names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    if not names:
        raise ValueError("it is an archive that torch.save did not write")
    folder = names[0].removesuffix("data.pkl")
    with archive.open(names[0]) as file:
        found = _Describer(io.BytesIO(file.read(_MAX_DESCRIPTION))).load()
    if not isinstance(found, _Tensor):
        raise ValueError(f"it holds a {type(found).__name__}, not one tensor")
    dtype, numbers = numpy_dtype(found.dtype), (found.offset, *found.shape, *found.strides)
    if dtype is None:
        raise ValueError(f"its type {found.dtype} is not known")
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("its shape is damaged")
    if 0 in found.shape:
        return np.empty(found.shape, dtype)
    reach = 1 + sum((n - 1) * step for n, step in zip(found.shape, found.strides, strict=True))
    member = archive.getinfo(f"{folder}data/{found.key}")
    if (found.offset + reach) * dtype.itemsize > member.file_size or math.prod(
        found.shape
    ) > reach + _MAX_EXPANSION:
        raise ValueError("its shape does not fit its data")
    with archive.open(member) as file:
        flat = np.frombuffer(file.read((found.offset + reach) * dtype.itemsize), dtype)[
            found.offset :
        ]
    if len(flat) < reach:
        raise ValueError("it is cut short")
    if (
        f"{folder}byteorder" in archive.namelist()
        and archive.open(f"{folder}byteorder").read(3) == b"big"
    ):
        flat = flat.byteswap()
    strides = [step * dtype.itemsize for step in found.strides]
    array = np.lib.stride_tricks.as_strided(
        flat.view(f"V{dtype.itemsize}"), found.shape, strides
    ).view(dtype)
    array = np.conj(array) if found.flags.get("conj") else array
    return np.asarray(-array if found.flags.get("neg") else array)
