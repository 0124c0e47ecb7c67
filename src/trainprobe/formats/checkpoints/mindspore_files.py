"""MindSpore's .ckpt: a protocol buffer, walked without reading the tensors' bytes."""

import zlib
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats import protobuf
from trainprobe.formats.checkpoints.stored import Checkpoint, Weight, checked_shape, element_type
from trainprobe.formats.torch_archives import read_flat
from trainprobe.schema.dtypes import numpy_dtype

_TRAILER, _MARK = 17, b"crc_num"
_BLOCK = 1 << 22


@dataclass
class _Entry:
    name: str = ""
    dtype: str = "map"  # an entry without a tensor is a hash table's
    dims: list[int] = field(default_factory=list)
    pieces: list[tuple[int, int]] = field(default_factory=list)  # start and length


def is_mindspore(start: bytes) -> bool:
    """It has no magic number, but begins with an entry, its length, and a name."""
    after = next((i for i, byte in enumerate(start[1:], 2) if byte < 0x80), 0)
    return start[:1] == b"\n" and start[after : after + 1] == b"\n"


def read_mindspore(path: Path, checkpoint: Checkpoint) -> None:
    entries: list[_Entry] = []
    with path.open("rb") as file:
        end = _verified_length(file, path.stat().st_size)
        file.seek(0)
        for number, length in protobuf.fields(file, end):
            if number != 1 or length < 0:
                raise ValueError("it is damaged or encrypted")
            entry = _entry(file, file.tell() + length)
            if entries and entries[-1].name == entry.name:  # a large tensor comes in pieces
                entries[-1].pieces += entry.pieces
            else:
                entries.append(entry)
    for entry in entries:
        dtype, size = numpy_dtype(entry.dtype), sum(length for _, length in entry.pieces)
        if entry.dtype == "str":
            checkpoint.others.append(entry.name)
        elif dtype is None:
            checkpoint.unreadable[entry.name] = f"its dtype {entry.dtype} is not known"
        else:
            # Older releases write a scalar's shape as [0].
            shape = () if entry.dims == [0] and size else checked_shape(entry.dims)
            weight = Weight(entry.dtype, shape, path, partial(_load, path, entry))
            if weight.size * dtype.itemsize != size:
                raise ValueError(f"the shape of {entry.name!r} does not fit its data")
            checkpoint.add(entry.name, weight)


def _load(path: Path, entry: _Entry) -> NDArray[Any]:
    pieces = [read_flat(path, *piece, np.dtype(np.uint8)) for piece in entry.pieces]
    raw = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])
    return raw.view(element_type(entry.dtype))


def _verified_length(file: IO[bytes], size: int) -> int:
    """Without the checksum at the end, if there is one."""
    file.seek(max(size - _TRAILER, 0))
    trailer = file.read()
    if not trailer.startswith(_MARK):
        return size
    file.seek(0)
    end, checksum = size - _TRAILER, 0
    for start in range(0, end, _BLOCK):
        checksum = zlib.crc32(file.read(min(_BLOCK, end - start)), checksum)
    if checksum != int.from_bytes(trailer[len(_MARK) :], "big"):
        raise ValueError("its checksum does not match")
    return end


def _entry(file: IO[bytes], end: int) -> _Entry:
    entry = _Entry()
    for number, length in protobuf.fields(file, end):
        if number == 1:
            entry.name = protobuf.text(file, length)
        elif number == 2:
            for inner, extent in protobuf.fields(file, file.tell() + length):
                if inner == 1:
                    entry.dims += protobuf.integers(file, extent)
                elif inner == 2:
                    entry.dtype = protobuf.text(file, extent).lower()
                elif inner == 3 and extent >= 0:
                    entry.pieces.append((file.tell(), extent))
    return entry
