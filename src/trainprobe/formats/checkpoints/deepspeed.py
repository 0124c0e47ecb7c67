"""DeepSpeed's folders: joins the master weights from ZeRO's flat partitions."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats.checkpoints.stored import (
    Checkpoint,
    Weight,
    checked_shape,
    element_type,
    file_within,
    reading_weights,
)
from trainprobe.formats.checkpoints.torch_files import add_tensors
from trainprobe.formats.pickles import PickledTensor
from trainprobe.formats.text import encodable, read_text
from trainprobe.formats.torch_archives import TorchArchive
from trainprobe.numerics.casts import are_equal
from trainprobe.schema.errors import TrainprobeError

TRACKER = "latest"
_FILE = re.compile(
    r"(?:(?:bf16_)?zero_pp_rank_(\d{1,6})_)?mp_rank_(\d{1,4})_(model|optim)_states\.pt"
)

_Flat = tuple[TorchArchive, PickledTensor]
_Run = tuple[TorchArchive, PickledTensor, int, int]  # with its first element and length


def step_folder(folder: Path) -> Path:
    """The one that `latest` names, if there is such a file beside DeepSpeed's folders."""
    if not ((folder / TRACKER).is_file() and any(folder.glob("*/*_model_states.pt"))):
        return folder
    tag = read_text(folder / TRACKER, 1000).strip()
    found = next((each for each in folder.iterdir() if each.name == tag and each.is_dir()), None)
    if found is None:
        raise TrainprobeError(
            f"{folder / TRACKER} names {tag[:80]!r}, which is missing. Give a step's folder."
        )
    return found


def is_partition(path: Path) -> bool:
    """Such a file means nothing alone. ZeRO-3's model files hold empty weights."""
    return bool((name := _FILE.fullmatch(path.name)) and name[1])


def is_deepspeed(folder: Path) -> bool:
    return any(_FILE.fullmatch(path.name) for path in folder.iterdir())


def read_deepspeed(folder: Path, checkpoint: Checkpoint) -> None:
    models, optimizers = _archives(folder, "model"), _archives(folder, "optim")
    if not models:
        raise TrainprobeError(f"{folder} has no *_model_states.pt. Gather the files of all ranks.")
    state, stored = models[0].contents, Checkpoint(models[0].path, "")
    add_tensors(models[0], state["module"], stored)
    settings = [archive.contents["optimizer_state_dict"] for archive in optimizers]
    is_split = models[0].path.name.startswith("zero_pp")
    stage = _stage(folder, settings, len(models) if is_split else 0)
    shapes = state["param_shapes"] if stage else []
    joined = dict(_of_stage_3(optimizers, shapes) if is_split else _of_stage_2(optimizers, shapes))
    for name, shape in (state.get("frozen_param_shapes") or {}).items() if is_split else ():
        parts = [(each, each.contents["frozen_param_fragments"][name]) for each in models]
        joined[name] = _weight(shape, _runs(parts, 0, math.prod(checked_shape(shape))))
    for name, first in (state.get("shared_params") or {}).items():
        joined |= {name: joined[first]} if first in joined else {}
    for name, weight in ({} if is_split else joined).items():
        if copy := stored.weights.get(name):
            joined[name] = replace(weight, read=partial(_checked, name, weight, copy, checkpoint))
    for name, weight in (stored.weights | joined).items():
        checkpoint.add(name, weight)
    checkpoint.unreadable.update(stored.unreadable)
    checkpoint.format = (
        f"DeepSpeed, ZeRO-{stage} on {len(optimizers)} ranks" if stage else "DeepSpeed"
    )
    checkpoint.left_out += ["optimizer"] * bool(stage or state.get("optimizer"))
    others = (path.name for path in sorted(folder.glob("*model_states.pt")))
    checkpoint.unread_files = [encodable(name) for name in others if not _FILE.fullmatch(name)]


def _archives(folder: Path, kind: str) -> list[TorchArchive]:
    names = (_FILE.fullmatch(path.name) for path in folder.iterdir())
    found = sorted((int(m[1] or 0), int(m[2]), m[0]) for m in names if m and m[3] == kind)
    if any(model_rank for _, model_rank, _ in found):
        raise TrainprobeError(
            f"{folder} is also cut by tensor or pipeline parallelism, and its files do not say "
            "how. Convert it with DeepSpeed's ds_to_universal.py, or export the whole model."
        )
    if [rank for rank, _, _ in found] != list(range(len(found))):
        raise TrainprobeError(
            f"{folder} lacks a rank's *_{kind}_states.pt, or has it twice. Gather the files of "
            "one checkpoint from all machines."
        )
    archives = []
    for _, _, name in found:
        with reading_weights(folder / name):
            archives.append(TorchArchive(file_within(folder, name)))
    return archives


def _stage(folder: Path, settings: Sequence[Any], split_models: int) -> int:
    """0 if the model's own file is all there is to read."""
    if not (settings or split_models):
        return 0
    given = settings[0]["partition_count"] if settings else split_models
    counts = set(given) if isinstance(given, list) else {given}
    if len(counts) > 1:
        raise TrainprobeError(
            f"the experts in {folder} have partitions of their own, which are not joined. "
            "Export the whole model."
        )
    if counts != {len(settings)} or split_models not in (0, len(settings)):
        raise TrainprobeError(
            f"{folder} was saved by {int(*counts)} ranks, and has not the files of each. "
            "Gather them from all machines."
        )
    stage = settings[0].get("zero_stage", 1)  # the optimizer for bf16 does not say
    return int(stage if isinstance(stage, int) else stage.arguments[0])  # an enum


def _flats(optimizers: Sequence[TorchArchive], key: str) -> list[list[_Flat]]:
    return [[(a, flat) for flat in a.contents["optimizer_state_dict"][key]] for a in optimizers]


def _of_stage_2(optimizers: Sequence[TorchArchive], shapes: Any) -> Iterator[tuple[str, Weight]]:
    """Each group's weights lie in a row, which is cut between the ranks."""
    ranks = _flats(optimizers, "single_partition_of_fp32_groups")
    for number, group in enumerate(shapes):
        paddings = optimizers[0].contents["optimizer_state_dict"].get("param_alignment_paddings")
        flats, offset = [own[number] for own in ranks], 0
        for place, (name, shape) in enumerate(group.items()):
            size = math.prod(checked_shape(shape))
            yield name, _weight(shape, _runs(flats, offset, size))
            offset += size + (paddings[number][place] if paddings else 0)
        if sum(flat.shape[0] for _, flat in flats) - offset > 4 * len(flats):
            raise ValueError("its partitions are larger than its weights")


def _of_stage_3(optimizers: Sequence[TorchArchive], shapes: Any) -> Iterator[tuple[str, Weight]]:
    """Each weight is cut between the ranks, and a rank's parts lie in a row."""
    ranks, offset = _flats(optimizers, "fp32_flat_groups"), 0
    for name, shape in (item for group in shapes for item in group.items()):
        size = math.prod(checked_shape(shape))
        part = -(-size // len(ranks))
        lengths = (max(min(part, size - rank * part), 0) for rank in range(len(ranks)))
        runs = (_runs(own, offset, n) for own, n in zip(ranks, lengths, strict=True))
        yield name, _weight(shape, [run for own in runs for run in own])
        offset += part
    if any(sum(flat.shape[0] for _, flat in own) != offset for own in ranks):
        raise ValueError("its partitions do not fit its weights")


def _runs(flats: Sequence[_Flat], offset: int, length: int) -> list[_Run]:
    """Where these elements lie, if the `flats` stand in a row."""
    found = []
    for archive, flat in flats:
        if not isinstance(flat, PickledTensor) or len(flat.shape) != 1:
            raise ValueError("a partition in it is damaged")
        if (taken := min(length, flat.shape[0] - offset)) > 0:
            found.append((archive, flat, offset, taken))
            length -= taken
        offset = max(offset - flat.shape[0], 0)
    if length:
        raise ValueError("its partitions are smaller than its weights")
    return found


def _weight(shape: Any, runs: list[_Run]) -> Weight:
    dtype, source = (runs[0][1].dtype, runs[0][0].path) if runs else ("float32", Path())
    memory = tuple((archive.path, flat.key, first) for archive, flat, first, _ in runs)
    return Weight(dtype, checked_shape(shape), source, partial(_joined, runs, dtype), memory)


def _joined(runs: list[_Run], dtype: str) -> NDArray[Any]:
    parts = [np.empty(0, element_type(dtype))]
    for archive, flat, first, length in runs:
        with reading_weights(archive.path):
            start = flat.offset + first * flat.strides[0]
            parts.append(archive.load(flat._replace(offset=start, shape=(length,))))
    return np.concatenate(parts)


def _checked(name: str, master: Weight, copy: Weight, checkpoint: Checkpoint) -> NDArray[Any]:
    """The model computes with the copy."""
    values, rounded = master.load(), copy.load()
    with np.errstate(all="ignore"):
        if values.shape != rounded.shape or not are_equal(values.astype(rounded.dtype), rounded):
            checkpoint.conflicts[name] = f"its copy in {copy.source.name} is not its master's"
    return values
