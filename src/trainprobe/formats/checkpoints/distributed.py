"""torch.distributed.checkpoint: an index of chunks, each a torch.save file inside a larger one."""

import io
import itertools
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats.checkpoints.stored import (
    Checkpoint,
    UncheckableError,
    Weight,
    checked_shape,
    element_type,
    file_within,
    reading_weights,
)
from trainprobe.formats.pickles import describe
from trainprobe.formats.torch_archives import MAX_DESCRIPTION, TorchArchive

INDEX = ".metadata"
_MAX_STACKED = 1 << 20
# Megatron stacks all layers, and all experts, along leading axes that it leaves out of the name.
_STACKS = ((r"(?<=\blayers)\.(?!\d)", ".{}."), (r"(?<=\.experts)\.experts\.", ".local_experts.{}."))


class _Chunk(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]
    file: Path
    stretch: tuple[int, int]
    is_encoded: bool


def read_distributed(folder: Path, checkpoint: Checkpoint) -> None:
    index = folder / INDEX
    is_megatron = (folder / "metadata.json").is_file()
    with reading_weights(index):
        if index.stat().st_size > MAX_DESCRIPTION:
            raise ValueError(f"it is larger than {MAX_DESCRIPTION >> 20} MiB")
        metadata = describe(io.BytesIO(index.read_bytes())).state
        places = {
            (key.state["fqn"], key.state.get("offset")): place.state
            for key, place in metadata["storage_data"].items()
        }
        names = {place["relative_path"] for place in places.values()}
        files = {name: file_within(folder, name) for name in names}
        sizes = {name: file.stat().st_size for name, file in files.items()}
        for place in places.values():
            if (
                sum(checked_shape((place["offset"], place["length"])))
                > sizes[place["relative_path"]]
            ):
                raise ValueError(f"{place['relative_path']} is cut short")
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.origin.endswith(".BytesStorageMetadata"):
                checkpoint.others.append(str(name))
                continue
            chunks = []
            for chunk in entry.state["chunks"]:
                start, shape = (checked_shape(chunk.state[key]) for key in ("offsets", "sizes"))
                if 0 not in shape:
                    place = places[name, start]
                    file, stretch = (
                        files[place["relative_path"]],
                        (place["offset"], place["length"]),
                    )
                    is_encoded = bool(place.get("transform_descriptors"))
                    chunks.append(_Chunk(start, shape, file, stretch, is_encoded))
            properties = entry.state["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            dtype = dtype if isinstance(dtype, str) else dtype.origin
            shape = checked_shape(entry.state["size"])
            for part, at in _unstacked(name, shape) if is_megatron else [(name, ())]:
                read = partial(_assemble, dtype, shape, chunks, at)
                checkpoint.add(part, Weight(dtype, shape[len(at) :], index, read))


def _unstacked(name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    stacks = [stack for stack in _STACKS if re.search(stack[0], name)]
    if len(shape) <= len(stacks) or math.prod(shape[: len(stacks)]) > _MAX_STACKED:
        stacks = []
    for at in itertools.product(*map(range, shape[: len(stacks)])):
        part = name
        for (pattern, numbered), number in zip(stacks, at, strict=True):
            part = re.sub(pattern, numbered.format(number), part, count=1)
        yield part, at


def _assemble(
    dtype: str, shape: tuple[int, ...], chunks: list[_Chunk], at: tuple[int, ...]
) -> NDArray[Any]:
    """The part of a tensor whose leading indices are `at`."""
    lead = len(at)
    chunks = [c for c in chunks if all(0 <= i - c.start[k] < c.shape[k] for k, i in enumerate(at))]
    if any(chunk.is_encoded or chunk.file.suffix == ".safetensors" for chunk in chunks):
        raise UncheckableError("its chunks are compressed, or not in torch.save's format")
    if sum(math.prod(chunk.shape[lead:]) for chunk in chunks) != math.prod(shape[lead:]):
        raise UncheckableError("its chunks do not add up to the whole")
    if len(chunks) == 1:
        return _load(chunks[0], dtype, at)
    whole = np.zeros(shape[lead:], element_type(dtype))
    for chunk in chunks:
        spans = zip(chunk.start[lead:], chunk.shape[lead:], strict=True)
        whole[tuple(slice(start, start + length) for start, length in spans)] = _load(
            chunk, dtype, at
        )
    return whole


def _load(chunk: _Chunk, dtype: str, at: tuple[int, ...]) -> NDArray[Any]:
    with reading_weights(chunk.file):
        archive = TorchArchive(chunk.file, chunk.stretch)
        if archive.contents.dtype != dtype:
            raise ValueError(f"a chunk's type is not the one in {INDEX}")
        within = tuple(index - start for index, start in zip(at, chunk.start, strict=False))
        return np.asarray(archive.load(archive.contents).reshape(chunk.shape)[within])
