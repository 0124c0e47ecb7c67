"""Opens whatever can stand for a checkpoint. The kind is detected, never declared."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from trainprobe.formats.checkpoints import deepspeed, distributed, megatron
from trainprobe.formats.checkpoints.mindspore_files import is_mindspore, read_mindspore
from trainprobe.formats.checkpoints.safetensors_files import is_safetensors, read_safetensors
from trainprobe.formats.checkpoints.stored import Checkpoint, file_within, reading_weights
from trainprobe.formats.checkpoints.torch_files import read_torch
from trainprobe.formats.checkpoints.training_state import leave_out_training_state
from trainprobe.formats.pickles import PickledTensor
from trainprobe.formats.text import read_text
from trainprobe.formats.torch_archives import TorchArchive, is_torch_file
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path
from trainprobe.store.files import opened

_MAX_INDEX = 100_000_000
_LFS = b"version https://git-lfs"
_READERS = (
    ("safetensors", is_safetensors, read_safetensors),
    ("torch", is_torch_file, read_torch),
    ("MindSpore", is_mindspore, read_mindspore),
)
# What a folder is taken for, in order. Only safetensors files are shards without an index.
_CONTENTS = (
    *("*.safetensors.index.json", "model.safetensors", "*.safetensors", "*.index.json"),
    *("pytorch_model.bin", "*.ckpt", "*.pt", "*.pth", "*.bin"),
)
_SHARD = re.compile(r"-\d+-of-(\d+)\.safetensors$")
# What trainers save beside the weights, and the same weights in another format.
_NO_OTHER_WEIGHTS = re.compile(
    r"\.|pytorch_model[\w-]*\.bin$"
    r"|(optimizer|scheduler|scaler|sampler|training_args|rng_state|random_states)[_\d]*\.(pth?|bin)$"
)


def open_checkpoint(location: str | os.PathLike[str], everything: bool = False) -> Checkpoint:
    """`everything` keeps the optimizer's tensors and other training state."""
    path = user_path(location)
    checkpoint = Checkpoint(path, "")
    with reading_weights(path):
        if _stands_for_its_folder(path):
            _read_folder(path.parent, checkpoint)
        elif path.is_dir():
            _read_folder(path, checkpoint)
        else:
            _read_file(path, checkpoint)
    if not everything:
        leave_out_training_state(checkpoint)
    if not checkpoint.weights and not checkpoint.unreadable:
        remedy = (
            "Add --training-state to compare that."
            if checkpoint.left_out
            else "Is it the right file?"
        )
        raise TrainprobeError(f"{path} holds no weights. {remedy}")
    if len(checkpoint.weights) > 1 and not any(each.size for each in checkpoint.weights.values()):
        raise TrainprobeError(
            f"all weights in {path} are empty, as ZeRO-3 leaves them outside their modules. "
            "Give the folder that DeepSpeed has saved, or gather the weights before saving."
        )
    return checkpoint


def is_checkpoint(path: Path) -> bool:
    """Whether it is meant to be one, sound or not. Files of one bare tensor each are none."""
    if not path.is_dir():
        return _stands_for_its_folder(path) or _holds_weights(path)
    if (path / megatron.TRACKER).is_file() or (path / distributed.INDEX).is_file():
        return True
    if megatron.rank_folders(path) or deepspeed.is_deepspeed(deepspeed.step_folder(path)):
        return True
    firsts = (min(path.glob(pattern), default=None) for pattern in _CONTENTS)
    return any(path.glob("*.distcp")) or any(f.is_file() and _holds_weights(f) for f in firsts if f)


def _stands_for_its_folder(path: Path) -> bool:
    is_index = path.name in (distributed.INDEX, megatron.TRACKER, deepspeed.TRACKER)
    return (is_index or deepspeed.is_partition(path)) and path.is_file()


def _holds_weights(path: Path) -> bool:
    with opened(path) as file:
        start = file.read(1 << 16)
    if is_torch_file(start[:32]):
        with suppress(TrainprobeError), reading_weights(path):
            return not isinstance(TorchArchive(path, keep_others=False).contents, PickledTensor)
        return True
    if path.suffix.lower() == ".json":
        return b'"weight_map"' in start
    # Text that begins with empty lines looks like MindSpore's format, which has no magic number.
    is_binary = bool(re.search(rb"[\x01-\x08\x0e-\x19]", start))
    return is_safetensors(start) or (is_mindspore(start) and is_binary) or start.startswith(_LFS)


def _read_folder(folder: Path, checkpoint: Checkpoint) -> None:
    if (folder / megatron.TRACKER).is_file():
        folder = megatron.iteration_folder(folder)
    if (folder / distributed.INDEX).is_file():
        checkpoint.format = "torch distributed checkpoint"
        return distributed.read_distributed(folder, checkpoint)
    if megatron.rank_folders(folder):
        return megatron.read_megatron(folder, checkpoint)
    # Hugging Face's Trainer saves the gathered model beside DeepSpeed's folder.
    is_exported = any(next(folder.glob(pattern), None) for pattern in _CONTENTS[:5])
    if not is_exported and deepspeed.is_deepspeed(step := deepspeed.step_folder(folder)):
        return deepspeed.read_deepspeed(step, checkpoint)
    if any(folder.glob("*.distcp")):
        raise TrainprobeError(
            f"{folder} has no {distributed.INDEX}, so saving did not finish or the hidden file "
            "was not copied. Copy the whole folder."
        )
    for pattern in _CONTENTS:
        files = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(files) > 1 and pattern != "*.safetensors":
            names = ", ".join(file.name for file in files[:4])
            raise TrainprobeError(f"{folder} holds several checkpoints ({names}). Give one file.")
        if files:
            if (shard := _SHARD.search(files[0].name)) and int(shard[1]) > len(files):
                raise TrainprobeError(
                    f"{folder} has {len(files)} of {int(shard[1])} shards. Copy the others."
                )
            for file in files:
                _read_file(file, checkpoint)
            return _list_unread(folder, checkpoint)
    raise TrainprobeError(
        f"{folder} holds no checkpoint. Give a safetensors, torch or MindSpore file, or a folder "
        f"with such shards, with {distributed.INDEX}, or from Megatron or DeepSpeed."
    )


def _list_unread(folder: Path, checkpoint: Checkpoint) -> None:
    """Heads, adapters and the parts of a pipeline lie beside the main weights, or below them."""
    read = {weight.source for weight in checkpoint.weights.values()}
    patterns = "*.safetensors", "*/*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt"
    found = sorted({path for pattern in patterns for path in folder.glob(pattern)} - read)
    names = (path.relative_to(folder).as_posix() for path in found)
    checkpoint.unread_files = [name for name in names if not _NO_OTHER_WEIGHTS.match(name)]


def _read_file(path: Path, checkpoint: Checkpoint, may_be_index: bool = True) -> None:
    with reading_weights(path):
        if may_be_index and path.suffix.lower() == ".json":
            return _read_index(path, checkpoint)
        with opened(path) as file:
            start = file.read(32)
        for name, is_one, read in _READERS:
            if is_one(start):
                checkpoint.format = name
                return read(path, checkpoint)
    if start.startswith(_LFS):
        raise TrainprobeError(f"{path} is only a Git LFS pointer. Run `git lfs pull`.")
    raise TrainprobeError(
        f"{path} is not a safetensors, torch or MindSpore file. "
        "If it is encrypted or packed, unpack it first."
    )


def _read_index(path: Path, checkpoint: Checkpoint) -> None:
    try:
        index = json.loads(read_text(path, _MAX_INDEX))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict):
        raise ValueError("it is not an index of shards: it has no weight_map")
    for name in dict.fromkeys(files.values()):
        _read_file(file_within(path.parent, name), checkpoint, may_be_index=False)
    for name in files.keys() - {*checkpoint.weights, *checkpoint.unreadable, *checkpoint.others}:
        raise ValueError(f"it lists {name!r}, which {files[name]} does not hold")
