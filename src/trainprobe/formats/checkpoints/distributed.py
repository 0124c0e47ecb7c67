"""torch.distributed.checkpoint: an index of chunks, each a torch.save file inside a larger one."""

import io
import math
import re
from functools import partial
from itertools import product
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
from trainprobe.formats.pickles import describe, type_name
from trainprobe.formats.torch_archives import MAX_DESCRIPTION, TorchArchive
from trainprobe.store.files import read_bounded

INDEX = ".metadata"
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
        metadata = describe(io.BytesIO(read_bounded(index, MAX_DESCRIPTION))).state
        places = _places(folder, metadata["storage_data"])
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.origin.endswith(".BytesStorageMetadata"):
                checkpoint.others.append(str(name))
                continue
            chunks = []
            for chunk in entry.state["chunks"]:
                start, shape = (checked_shape(chunk.state[key]) for key in ("offsets", "sizes"))
                if 0 not in shape:
                    chunks.append(_Chunk(start, shape, *places[name, start]))
            properties = entry.state["properties"].state
            dtype = type_name(
                properties["dtype"] if isinstance(properties, dict) else properties[0]
            )
            shape = checked_shape(entry.state["size"])
            stacks = _stacks(name, shape, chunks) if is_megatron else []
            for at, own in _unstacked(shape[: len(stacks)], chunks).items():
                part, read = name, partial(_assemble, dtype, shape, own, at)
                for (pattern, numbered), number in zip(stacks, at, strict=True):
                    part = re.sub(pattern, numbered.format(number), part, count=1)
                checkpoint.add(part, Weight(dtype, shape[len(at) :], index, read))
        # Where saving flattened nested dictionaries, this has each name's keys.
        paths = metadata.get("planner_data")
        for keys in paths.values() if isinstance(paths, dict) else ():
            if isinstance(keys, tuple | list) and len(keys) > 1:
                checkpoint.sections.add(str(keys[0]))


def _places(folder: Path, listed: dict[Any, Any]) -> dict[Any, tuple[Path, tuple[int, int], bool]]:
    """By name and start: each chunk's file, its stretch there, and whether it is encoded."""
    places, files = {}, dict[str, tuple[Path, int]]()
    for key, place in listed.items():
        if (name := place.state["relative_path"]) not in files:
            files[name] = (file := file_within(folder, name)), file.stat().st_size
        offset, length = checked_shape((place.state["offset"], place.state["length"]))
        if offset + length > files[name][1]:
            raise ValueError(f"{name} is cut short")
        is_encoded = bool(place.state.get("transform_descriptors"))
        found = files[name][0], (offset, length), is_encoded
        places[key.state["fqn"], key.state.get("offset")] = found
    return places


def _stacks(name: str, shape: tuple[int, ...], chunks: list[_Chunk]) -> list[tuple[str, str]]:
    """None are taken apart where a damaged shape has more layers than its chunks could hold."""
    stacks = [stack for stack in _STACKS if re.search(stack[0], name)]
    layers, room = math.prod(shape[: len(stacks)]), sum(chunk.stretch[1] for chunk in chunks)
    return stacks if len(shape) > len(stacks) and 0 < layers <= room else []


def _unstacked(lead: tuple[int, ...], chunks: list[_Chunk]) -> dict[tuple[int, ...], list[_Chunk]]:
    """The chunks that hold a part of each index of the leading axes."""
    found: dict[tuple[int, ...], list[_Chunk]] = {at: [] for at in product(*map(range, lead))}
    for chunk in chunks:
        spans = zip(chunk.start, chunk.shape, lead, strict=False)
        for at in product(*(range(start, min(start + n, end)) for start, n, end in spans)):
            found[at].append(chunk)
    return found


def _assemble(
    dtype: str, shape: tuple[int, ...], chunks: list[_Chunk], at: tuple[int, ...]
) -> NDArray[Any]:
    """The part of a tensor whose leading indices are `at`."""
    lead = len(at)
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
            raise ValueError(f"a chunk's dtype is not the one in {INDEX}")
        within = tuple(index - start for index, start in zip(at, chunk.start, strict=False))
        return np.asarray(archive.load(archive.contents).reshape(chunk.shape)[within])
