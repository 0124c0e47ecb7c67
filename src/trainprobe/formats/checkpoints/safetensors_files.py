"""One safetensors file. The library's NumPy reader knows neither bfloat16 nor the 8-bit floats."""

from functools import partial
from pathlib import Path

import msgspec

from trainprobe.formats.checkpoints.stored import Checkpoint, Weight, checked_shape
from trainprobe.formats.torch_archives import read_flat
from trainprobe.schema.dtypes import numpy_dtype

_MAX_HEADER = 100_000_000  # the format's own limit
_TYPES = {
    "BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}  # fmt: skip


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def read_safetensors(path: Path, checkpoint: Checkpoint) -> None:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER:
            raise ValueError(f"its header is larger than {_MAX_HEADER:,} bytes")
        header = file.read(length)
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(entry, type=_Entry) for name, entry in raw.items()}
    except msgspec.DecodeError as error:
        raise ValueError(f"its header is damaged ({error})") from None
    for name, entry in entries.items():
        (begin, end), dtype = entry.data_offsets, numpy_dtype(_TYPES.get(entry.dtype, ""))
        if not 0 <= begin <= end <= size - 8 - length:
            raise ValueError("it is cut short")
        if dtype is None:
            checkpoint.unreadable[name] = f"its dtype {entry.dtype} is not known"
            continue
        read = partial(read_flat, path, 8 + length + begin, (end - begin) // dtype.itemsize, dtype)
        weight = Weight(dtype.name, checked_shape(entry.shape), path, read)
        if weight.size * dtype.itemsize != end - begin:
            raise ValueError(f"the shape of {name!r} does not fit its data")
        checkpoint.add(name, weight)
