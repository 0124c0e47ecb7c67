"""Full tensors, in bounded safetensors files."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import SavedTensor, Spec
from trainprobe.store.appending import require_in_place
from trainprobe.store.atomic import atomic_output
from trainprobe.store.files import make_folder, open_plain
from trainprobe.store.layout import tensor_file
from trainprobe.store.space import Space

FILE_BYTES = 64 << 20  # also bounds the copies that wait in memory
_ENTRY_BYTES = 160  # what a tensor adds to a file's header, at most
_MAX_HEADER = 100_000_000  # the format's own limit
# Dtypes that every supported safetensors release can name. Others are stored as bytes.
_NATIVE = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# The format allows any padding. NumPy's own is shorter, so this marks a file as trainprobe's.
_NPY_HEADER = 1024 - 10
NPY_START = b"\x93NUMPY\1\0" + _NPY_HEADER.to_bytes(2, "little")


def _digest(array: NDArray[Any], dtype: str) -> str:
    digest = hashlib.sha256(dtype.encode())
    digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]


class TensorWriter:
    """Writes equal tensors once, and no more than `budget` bytes in all."""

    def __init__(self, process_file: Path, budget: int, space: Space | None = None) -> None:
        self._process_file, self._space = process_file, space or Space(process_file.parent)
        self.room = budget
        self._files: dict[str, int] = {}
        self._number = 0
        self._waiting: dict[str, NDArray[Any]] = {}
        self.waiting_bytes = 0

    def add(self, value: int, array: NDArray[Any]) -> SavedTensor | None:
        """Take over a contiguous array that nobody else writes. None: over the budget."""
        dtype = array.dtype.name
        key = _digest(array, dtype)
        if key not in self._files:
            cost = array.nbytes + _ENTRY_BYTES
            if cost > self.room:
                return None
            self.room -= cost
            self.waiting_bytes += cost
            self._files[key] = self._number
            self._waiting[key] = array if dtype in _NATIVE else array.reshape(-1).view(np.uint8)
        return SavedTensor(value, self._files[key], key, dtype)

    def flush(self) -> None:
        if self._waiting:
            path, run = tensor_file(self._process_file, self._number), self._process_file.parent
            require_in_place(run)
            self._space.take(self.waiting_bytes)
            make_folder(run, path.parent.name)
            with atomic_output(path) as scratch:
                try:
                    safetensors.numpy.save_file(self._waiting, scratch)
                except safetensors.SafetensorError as error:  # how it reports a full disk
                    raise OSError(str(error)) from error
                require_in_place(run)
            self._number += 1
            self._waiting, self.waiting_bytes = {}, 0


class TensorReader:
    """Maps tensors into memory one at a time, as flat arrays."""

    def __init__(self, process_file: Path) -> None:
        self._process_file = process_file
        self._last: tuple[int, int, dict[str, Any]] = (-1, 0, {})

    def __call__(self, saved: SavedTensor, spec: Spec) -> NDArray[Any]:
        path = tensor_file(self._process_file, saved.file)
        try:
            start, entries = self._index(saved.file, path)
            begin, end = entries[saved.key]["data_offsets"]
            raw: NDArray[np.uint8] = np.empty(0, np.uint8)
            if end > begin:
                raw = np.asarray(np.memmap(path, np.uint8, "r", start + begin, end - begin))
            dtype = numpy_dtype(saved.dtype)
            if dtype is None or _digest(raw, saved.dtype) != saved.key:
                raise ValueError("its contents have changed")
            if raw.size != math.prod(spec.shape) * dtype.itemsize:
                raise ValueError(f"it has no tensor of the shape {list(spec.shape)}")
            return raw.view(dtype)
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            OverflowError,
            RecursionError,
        ) as error:
            cause = error.strerror if isinstance(error, OSError) else f"it is damaged ({error})"
            raise TrainprobeError(
                f"cannot read a saved tensor from {path}: {cause}. Copy the run's whole folder."
            ) from error

    def _index(self, number: int, path: Path) -> tuple[int, dict[str, Any]]:
        # The library's NumPy reader copies whole tensors and does not know bfloat16.
        if self._last[0] != number:
            with open_plain(path) as file:
                length = int.from_bytes(file.read(8), "little")
                if length > _MAX_HEADER:
                    raise ValueError("not a safetensors file")
                self._last = number, 8 + length, json.loads(file.read(length))
        return self._last[1:]


def write_npy(array: NDArray[Any], path: Path, is_marked: bool = False) -> None:
    """Dtypes that NumPy cannot name, such as bfloat16, are widened exactly to float32."""
    if array.dtype.name.startswith(("bfloat", "float8")):
        array = array.astype(np.float32)
    with atomic_output(path) as scratch, scratch.open("wb") as file:
        if is_marked:
            array = np.asarray(array, order="C")
            header = repr(np.lib.format.header_data_from_array_1_0(array))
            file.write(NPY_START + f"{header.ljust(_NPY_HEADER - 1)}\n".encode())
            file.write(array.reshape(-1).view(np.uint8).data)
        else:
            np.save(file, array, allow_pickle=False)
