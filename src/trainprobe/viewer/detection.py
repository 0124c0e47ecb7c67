"""Tells what kind of input a path is, for `view`, which takes them all."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from trainprobe.api.config import open_configs
from trainprobe.formats.cann.folders import find_cann_dump
from trainprobe.formats.checkpoints.opening import open_checkpoint
from trainprobe.formats.mindspore.folders import find_kernel_dump
from trainprobe.formats.msprobe.folders import find_dump
from trainprobe.formats.msprobe.monitor_folders import find_starts
from trainprobe.formats.parts import PARTS
from trainprobe.formats.profiles.sources import find_sources
from trainprobe.formats.saved_values import is_single_save
from trainprobe.formats.tensor_folders import open_tensor_files
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store import layout
from trainprobe.store.history import history_files


def _is_run(path: Path) -> object:
    if path.suffix == ".trainprobe" or layout.is_recorded(path):
        return True
    return find_dump(path) or any((path / p).is_dir() for p in PARTS) or find_kernel_dump(path)


def _is_monitored(path: Path) -> object:
    return path.suffix == ".monitor" or (path.is_dir() and history_files(path)) or find_starts(path)


def _is_checkpoint(path: Path) -> bool:
    """A file with one tensor is better shown as that tensor."""
    return len(open_checkpoint(path).weights) > 1 or path.suffix not in (".pt", ".pth")


# Those that are told by their names come first, and those that accept much come last.
_TESTS: list[tuple[str, Callable[[Path], object]]] = [
    ("saved values", is_single_save),
    ("run", _is_run),
    ("monitored run", _is_monitored),
    ("profile", find_sources),
    ("run", find_cann_dump),
    ("checkpoint", _is_checkpoint),
    ("run", open_tensor_files),
    ("configuration", open_configs),
]


def kind_of_inputs(paths: Sequence[Path]) -> str:
    first, *others = map(_kind_of, paths)
    if not others or others == [first]:
        return first
    for kind in "saved values", "configuration":  # a run holds these too
        if {first, *others} == {"run", kind}:
            return kind
    raise TrainprobeError(
        f"{paths[0]} is a {first}, and {paths[1]} a {others[0]}. Give two of one kind."
    )


def _kind_of(path: Path) -> str:
    if not os.path.exists(path):
        raise TrainprobeError(f"there is no {path}. Check the path.")
    for kind, test in _TESTS:
        try:
            if test(path):
                return kind
        except (TrainprobeError, OSError):
            continue
    raise TrainprobeError(
        f"{path} is no run, dump, monitored run, profile, checkpoint or configuration. "
        "If it is meant to be one, that kind's own command says what is wrong with it."
    )
