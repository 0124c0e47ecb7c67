"""What torch.save writes: a description that is read at once, and tensors read one at a time."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats import pickles
from trainprobe.formats.guards import (
    MAX_EXPANSION,
    expands_too_far,
    read_member,
)
from trainprobe.formats.pickles import PickledTensor
from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import opened, unreadable

MAX_DESCRIPTION = 256 << 20  # one tensor's pickle takes some 200 bytes
MAX_REPEATED = 1 << 30  # bytes beyond those in the file, which `expand` makes
_CAUSES: dict[type, str] = {
    EOFError: "it is cut short or damaged",
    MemoryError: "it is damaged, or too large for this machine's memory",
}
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def is_torch_file(start: bytes) -> bool:
    """From its first 32 bytes."""
    return start.startswith(b"PK\3\4") or (start[:1] == b"\x80" and _OLD_MAGIC in start)


@contextmanager
def reading(path: Path, what: str, remedy: str) -> Iterator[None]:
    """Turns whatever a missing or damaged file raises into an error for the user."""
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from None
    except (*pickles.DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        is_worded = isinstance(error, ValueError | zipfile.BadZipFile | pickles.RefusedError)
        cause = str(error).rstrip(".")[:300] if is_worded else ""
        cause = cause or _CAUSES.get(type(error), "it is damaged")
        raise TrainprobeError(f"cannot read {what} from {path}: {cause}. {remedy}") from None


def repeated_bytes(tensor: PickledTensor) -> int:
    dtype = numpy_dtype(tensor.dtype)
    return max(math.prod(tensor.shape) - _reach(tensor), 0) * (dtype.itemsize if dtype else 0)


def _reach(tensor: PickledTensor) -> int:
    """From its first element to its last, in its storage."""
    return 1 + sum(max(n - 1, 0) * s for n, s in zip(tensor.shape, tensor.strides, strict=True))


def read_flat(path: Path, start: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Read, not mapped: a file that shrinks under a map kills the process."""
    if start + count * dtype.itemsize > path.stat().st_size:
        raise ValueError("it is cut short")
    return np.fromfile(path, np.uint8, count * dtype.itemsize, offset=start).view(dtype)


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._length)[whence], 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._at, 0)
        self._file.seek(self._start + self._at)
        data = self._file.read(left if size < 0 else min(size, left))
        self._at += len(data)
        return data


class TorchArchive:
    """A whole file, or a stretch of one. Use it within `reading`."""

    def __init__(
        self, path: Path, stretch: tuple[int, int] | None = None, keep_others: bool = True
    ) -> None:
        self.path = path
        self._start, self._length = stretch or (0, path.stat().st_size)
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._old_places: dict[str, tuple[int, int]] = {}
        self._is_swapped = False
        self.description_bytes = 0
        with opened(path) as file:
            if stretch is None and file.read(1) == b"\x80":
                self.contents = self._read_old(file, keep_others)
                return
        with self._opened() as archive:
            self.contents = self._read_zip(archive, keep_others)

    def load(self, tensor: PickledTensor, verify: bool = False) -> NDArray[Any]:
        """`verify` tests the checksum, and reads all that the storage holds before the tensor."""
        dtype = numpy_dtype(tensor.dtype)
        if dtype is None:
            raise ValueError(f"its dtype {tensor.dtype} is not known")
        if 0 in tensor.shape:
            return np.empty(tensor.shape, dtype)
        if repeated_bytes(tensor) > MAX_REPEATED:
            raise ValueError(f"a tensor repeats its elements to over {MAX_REPEATED >> 30} GiB")
        reach = _reach(tensor)
        skipped, member = tensor.offset * dtype.itemsize, self._members.get(tensor.key)
        start, size = (0, member.file_size) if member else self._old_places[tensor.key]
        end = skipped + reach * dtype.itemsize
        if end > size:
            raise ValueError("its shape does not fit its data")
        if member and (verify or member.compress_type != zipfile.ZIP_STORED):
            with self._opened() as archive:
                flat = np.frombuffer(read_member(archive, member, end), dtype, reach, skipped)
        else:
            start = self._data_start(member) if member else start
            flat = read_flat(self.path, start + skipped, reach, dtype)
        flat = flat.byteswap() if self._is_swapped else flat
        strides = [step * dtype.itemsize for step in tensor.strides]
        array = np.lib.stride_tricks.as_strided(
            flat.view(f"V{dtype.itemsize}"), tensor.shape, strides
        ).view(dtype)
        array = np.conj(array) if tensor.flags.get("conj") else array
        return np.asarray(-array if tensor.flags.get("neg") else array)

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        with self.path.open("rb") as file:
            try:
                archive = zipfile.ZipFile(_Window(file, self._start, self._length))
            except zipfile.BadZipFile:
                raise ValueError("it is cut short or damaged") from None
            with archive:
                yield archive

    def _data_start(self, member: zipfile.ZipInfo) -> int:
        start = self._start + member.header_offset
        header = read_flat(self.path, start, 30, np.dtype(np.uint8)).tobytes()
        if not header.startswith(b"PK\3\4"):
            raise ValueError("its list of contents is damaged")
        return start + 30 + int(sum(struct.unpack_from("<HH", header, 26)))

    def _read_zip(self, archive: zipfile.ZipFile, keep_others: bool) -> Any:
        members = {member.filename: member for member in archive.infolist()}
        name = next((name for name in members if name.endswith("/data.pkl")), None)
        if name is None:
            raise ValueError("it is an archive that torch.save did not write")
        size = self.description_bytes = members[name].file_size
        if size > MAX_DESCRIPTION or expands_too_far(size, self._length):
            raise ValueError(
                f"its description takes over {MAX_DESCRIPTION >> 20} MiB, "
                f"or over {MAX_EXPANSION} times the file"
            )
        folder = name.removesuffix("data.pkl")
        self._members = {key.removeprefix(f"{folder}data/"): m for key, m in members.items()}
        if order := members.get(f"{folder}byteorder"):
            self._is_swapped = read_member(archive, order, 3) == b"big"
        return pickles.describe(io.BytesIO(read_member(archive, members[name], size)), keep_others)

    def _read_old(self, file: IO[bytes], keep_others: bool) -> Any:
        """Before PyTorch 1.6: five pickles in a row, then each storage after its length."""
        types: dict[str, str] = {}
        # Mapped, so that a damaged length neither allocates nor reads beyond the limit.
        start: Any = mmap(file.fileno(), min(self._length, MAX_DESCRIPTION), access=ACCESS_READ)
        with start:
            contents, keys = [pickles.describe(start, keep_others, types) for _ in range(5)][3:]
            self.description_bytes = file.seek(start.tell())
        for key in keys:
            dtype = numpy_dtype(types[key])
            if dtype is None:
                raise ValueError("it holds a storage of an unknown dtype")
            size = int.from_bytes(file.read(8), "little") * dtype.itemsize
            self._old_places[key] = file.tell(), size
            if file.tell() + size > self._length:
                raise ValueError("it is cut short")
            file.seek(size, 1)
        return contents
