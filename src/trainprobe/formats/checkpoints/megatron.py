"""Megatron's folders of mp_rank_*: joins tensor, pipeline, virtual and expert shards."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats.checkpoints.stored import (
    Checkpoint,
    UncheckableError,
    Weight,
    element_type,
    reading_weights,
)
from trainprobe.formats.checkpoints.torch_files import add_tensors
from trainprobe.formats.text import read_text
from trainprobe.formats.torch_archives import TorchArchive
from trainprobe.numerics.casts import are_equal
from trainprobe.schema.errors import TrainprobeError

TRACKER = "latest_checkpointed_iteration.txt"
_FILES = ("model_optim_rng.pt", "model_rng.pt")
_FOLDER = re.compile(r"mp_rank_(\d{1,4})(?:_(\d{1,4}))?(?:_(\d{1,4}))?")
_LAYER = re.compile(r"^(.*?\blayers\.)(\d+)(?=\.)")
_EXPERT = re.compile(r"(\.local_experts\.|\.experts\.linear_fc[12]\.(?:weight|bias))(\d+)")
# A file does not say how a weight was cut, so its name must.
_GATED = re.compile(r"\b(linear_fc1|dense_h_to_4h)\.(weight|bias)\d*$")
_BY_ROWS = re.compile(
    r"\b(word_embeddings|word_embeddings_for_head|output_layer|linear_qkv|linear_q|linear_kv"
    r"|linear_q_proj|linear_q_up_proj|linear_kv_up_proj|query_key_value|query|key_value"
    r"|linear_fc1|dense_h_to_4h)\.(weight|bias)\d*$"
)
_BY_COLUMNS = re.compile(
    r"(\blinear_proj|\blinear_fc2|\bdense_4h_to_h|attention\.dense)\.weight\d*$"
)
_REPLICATED = re.compile(r"norm|router|position_embeddings|\.bias\d*$")


class _Rank(NamedTuple):
    stage: int
    experts: int
    tensor: int


_Shards = dict[_Rank, Weight]


def iteration_folder(folder: Path) -> Path:
    tracker = folder / TRACKER
    text = read_text(tracker, 1000).strip()
    if text != "release" and not re.fullmatch(r"[0-9]{1,12}", text):
        raise TrainprobeError(
            f"{tracker} holds neither a number nor 'release'. Give the iter_* folder instead."
        )
    found = folder / (text if text == "release" else f"iter_{int(text):07d}")
    if not found.is_dir():
        raise TrainprobeError(f"{tracker} names {found}, which is missing. Give an iter_* folder.")
    return found


def rank_folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _FOLDER.fullmatch(path.name))


def read_megatron(folder: Path, checkpoint: Checkpoint) -> None:
    chunks: dict[tuple[int, int], dict[_Rank, dict[str, Weight]]] = defaultdict(dict)
    settings: dict[str, Any] = {}
    for inner in rank_folders(folder):
        file = next((inner / n for n in _FILES if (inner / n).is_file()), inner / _FILES[0])
        with reading_weights(file):
            archive = TorchArchive(file)
            settings = _settings(archive.contents.get("args")) or settings
            rank = _rank(inner.name, settings)
            models = [key for key in archive.contents if re.fullmatch(r"model\d*", str(key))]
            if not models:
                raise ValueError("it has no entry 'model'")
            for key in models:
                part = Checkpoint(file, "")
                add_tensors(archive, archive.contents[key], part)
                checkpoint.unreadable.update(part.unreadable)
                chunks[int(key[5:] or 0), rank.stage][rank] = part.weights
            if "optimizer" in archive.contents and not checkpoint.left_out:
                checkpoint.left_out.append("optimizer")
    sizes = _sizes(folder, {rank for held in chunks.values() for rank in held}, settings)
    checkpoint.format = f"Megatron, tp={sizes.tensor} pp={sizes.stage} ep={sizes.experts}"
    for name, shards in _renumbered([chunks[key] for key in sorted(chunks)]).items():
        try:
            checkpoint.add(name, _joined(name, shards, sizes, settings, checkpoint))
        except UncheckableError as error:
            checkpoint.unreadable[name] = str(error)


def _settings(args: Any) -> dict[str, Any]:
    found = getattr(args, "state", args)
    plain = found.items() if isinstance(found, dict) else ()
    return {key: value for key, value in plain if isinstance(value, int)}


def _rank(name: str, settings: dict[str, Any]) -> _Rank:
    tensor, *rest = map(int, re.findall(r"\d+", name))
    # With one stage, the second number is the expert rank.
    if len(rest) == 1 and settings.get("expert_model_parallel_size", 1) > 1:
        rest.insert(0, 0)
    stage, experts = [*rest, 0, 0][:2]
    return _Rank(stage, experts, tensor)


def _sizes(folder: Path, ranks: set[_Rank], settings: dict[str, Any]) -> _Rank:
    stated = (
        settings.get(f"{axis}_model_parallel_size", 1) for axis in ("pipeline", "expert", "tensor")
    )
    sizes = _Rank(*(max(n, *(rank[i] + 1 for rank in ranks)) for i, n in enumerate(stated)))
    if len(ranks) != sizes.stage * sizes.experts * sizes.tensor:
        raise TrainprobeError(
            f"{folder} has {len(ranks)} mp_rank_* folders, too few for tp={sizes.tensor}, "
            f"pp={sizes.stage} and ep={sizes.experts}. Gather them from all machines."
        )
    return sizes


def _renumbered(chunks: Sequence[dict[_Rank, dict[str, Weight]]]) -> dict[str, _Shards]:
    """Each chunk of the pipeline counts its layers from 0, and each rank its experts."""
    shards: dict[str, _Shards] = defaultdict(dict)
    before: dict[str, int] = defaultdict(int)
    for chunk in chunks:
        after = dict(before)
        for rank, weights in chunk.items():
            local = 1 + max((int(m[2]) for m in map(_EXPERT.search, weights) if m), default=0)
            for name, weight in weights.items():
                if layer := _LAYER.match(name):
                    number = before[layer[1]] + int(layer[2])
                    after[layer[1]] = max(after.get(layer[1], 0), number + 1)
                    name = f"{layer[1]}{number}{name[layer.end() :]}"
                if expert := _EXPERT.search(name):
                    number = rank.experts * local + int(expert[2])
                    name = f"{name[: expert.start(2)]}{number}{name[expert.end() :]}"
                shards[name][rank] = weight
        before.update(after)
    return shards


def _joined(
    name: str, shards: _Shards, sizes: _Rank, settings: dict[str, Any], checkpoint: Checkpoint
) -> Weight:
    first = next(iter(shards.values()))
    if len(shards) == 1 and sizes.tensor == 1:
        return first
    if any((each.shape, each.dtype) != (first.shape, first.dtype) for each in shards.values()):
        raise UncheckableError("its shards differ in shape or dtype")
    axis = 0 if _BY_ROWS.search(name) else 1 if _BY_COLUMNS.search(name) else None
    if axis is None or sizes.tensor == 1:
        is_known = bool(_REPLICATED.search(name)) or (sizes.tensor == 1 and ".experts." not in name)
        read = partial(_replica, name, list(shards.values()), is_known, checkpoint)
        return replace(first, read=read, memory=None)
    if (
        ".experts." in name
        and settings.get("expert_tensor_parallel_size", sizes.tensor) != sizes.tensor
    ):
        raise UncheckableError("experts with a tensor-parallel size of their own are not joined")
    if _GATED.search(name) and not settings:
        raise UncheckableError("without 'args' in the files, it is not known whether it is gated")
    # Each rank holds its share of the gate, followed by its share of the other half.
    gated = ("swiglu", "geglu", "quick_geglu", "gated_linear_unit")
    halves = 2 if _GATED.search(name) and any(map(settings.get, gated)) else 1
    groups = itertools.groupby(sorted(shards), lambda rank: rank[:2])
    lines = [[shards[rank] for rank in ranks] for _, ranks in groups]
    if axis >= len(first.shape) or any(len(line) != sizes.tensor for line in lines):
        raise UncheckableError("some of its shards are missing")
    shape = tuple(n * sizes.tensor if i == axis else n for i, n in enumerate(first.shape))
    copies = [
        Weight(first.dtype, shape, line[0].source, partial(_concatenated, line, axis, halves))
        for line in lines
    ]
    return replace(copies[0], read=partial(_replica, name, copies, True, checkpoint))


def _concatenated(line: list[Weight], axis: int, halves: int) -> NDArray[Any]:
    outer = line[0].shape[0] if axis else halves
    whole = np.empty((outer, len(line), line[0].size // outer), element_type(line[0].dtype))
    for index, shard in enumerate(line):
        whole[:, index] = shard.load().reshape(outer, -1)
    return whole


def _replica(
    name: str, copies: list[Weight], is_known: bool, checkpoint: Checkpoint
) -> NDArray[Any]:
    first = copies[0].load()
    for copy in copies[1:]:
        if not are_equal(first, copy.load()):
            if not is_known:
                raise UncheckableError("it differs between ranks, and how it was cut is not known")
            folders = " and ".join(each.source.parent.name for each in (copies[0], copy))
            checkpoint.conflicts[name] = f"its copies in {folders} differ"
            break
    return first
