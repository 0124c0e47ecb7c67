"""Tells what kind of input a path is, for `view`, which takes them all.

A test says what an input is meant to be, not whether it is sound. So a damaged one reaches its own
command, which says what is wrong with it.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from trainprobe.api.config import holds_configs, open_configs
from trainprobe.capture.config.files import SUFFIXES as SETTINGS_SUFFIXES
from trainprobe.formats.cann.folders import find_cann_dump
from trainprobe.formats.checkpoints.opening import is_checkpoint
from trainprobe.formats.mindspore.folders import find_kernel_dump
from trainprobe.formats.msprobe.config_packs import is_pack
from trainprobe.formats.msprobe.folders import find_dump, inner_dumps
from trainprobe.formats.msprobe.monitor_folders import find_starts
from trainprobe.formats.parts import PARTS
from trainprobe.formats.profiles.sources import sources_at
from trainprobe.formats.saved_values import is_single_save
from trainprobe.formats.tensor_folders import open_tensor_files
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store import frames, layout
from trainprobe.store.files import opened, unreadable

RUN, SAVED_VALUES, MONITORED = "run", "set of saved values", "monitored run"
PROFILE, CHECKPOINT, CONFIGURATION = "profile", "checkpoint", "configuration"
COMMANDS = {  # that show one, and two
    RUN: ("nan", "compare"),
    SAVED_VALUES: (None, "compare"),
    MONITORED: ("trend", "trend"),
    PROFILE: ("profile", "profile"),
    CHECKPOINT: (None, "diff-weights"),
    CONFIGURATION: (None, "diff-config"),
}


class _Form(NamedTuple):
    kind: str
    noun: str
    test: Callable[[Path], object]
    is_last_resort: bool = False  # it fits much that is something else: a trace is JSON too


def _is_recorded(path: Path) -> bool:
    if path.is_dir():
        return layout.is_recorded(path)
    with opened(path) as file:
        return path.suffix == ".trainprobe" or file.read(len(frames.MAGIC)) == frames.MAGIC


def _is_dump(path: Path) -> object:
    parts = (path / name for name in PARTS if (path / name).is_dir())
    return any(find_dump(each) or find_kernel_dump(each) for each in (path, *parts))


def _is_monitored(path: Path) -> object:
    return path.suffix == ".monitor" or layout.is_monitored(path) or find_starts(path)


def _is_settings_file(path: Path) -> object:
    """It is read, or any damaged JSON would be called a configuration."""
    return path.is_file() and path.suffix.lower() in SETTINGS_SUFFIXES and open_configs(path)


# The first that fits counts.
_FORMS = (
    _Form(SAVED_VALUES, "a set of saved values", is_single_save),
    _Form(RUN, "a recorded run", _is_recorded),
    _Form(RUN, "a dump", _is_dump),
    _Form(MONITORED, "a monitored run", _is_monitored),
    _Form(PROFILE, "a profile", sources_at),
    _Form(RUN, "a dump", find_cann_dump),
    _Form(CONFIGURATION, "a configuration", lambda path: path.is_file() and is_pack(path)),
    _Form(CHECKPOINT, "a checkpoint", is_checkpoint),
    _Form(CONFIGURATION, "a configuration", holds_configs),
    _Form(RUN, "a folder of dumps", inner_dumps, is_last_resort=True),
    _Form(RUN, "a tensor, or a folder of them", open_tensor_files, is_last_resort=True),
    _Form(CONFIGURATION, "a configuration", _is_settings_file, is_last_resort=True),
)


def kind_of_inputs(paths: Sequence[Path]) -> str:
    """Of one path, or what two have in common: a folder may hold several kinds."""
    forms = [_forms_of(path) for path in paths]
    first, *others = (next(each) for each in forms)
    if all(other.kind == first.kind for other in others):
        return first.kind
    second = others[0]
    for run, other in (first, second), (second, first):
        has_configuration = run.test is _is_recorded and other.kind == CONFIGURATION
        if has_configuration or (run.kind, other.kind) == (RUN, SAVED_VALUES):
            return other.kind
    for own, rest in (second, forms[0]), (first, forms[1]):
        if any(form.kind == own.kind for form in rest):
            return own.kind
    raise TrainprobeError(
        f"{paths[0]} is {first.noun}, but {paths[1]} is {second.noun}. Give two of one kind."
    )


def _forms_of(path: Path) -> Iterator[_Form]:
    """At least one. They are looked for as they are needed, since some tests walk a folder."""
    if not os.path.exists(path):
        raise TrainprobeError(f"there is no {path}. Check the path.")
    refusals: list[TrainprobeError] = []

    def fits(form: _Form) -> bool:
        try:
            return bool(form.test(path))
        except TrainprobeError as error:
            refusals.append(error)
        except OSError as error:
            refusals.append(unreadable(error.filename or path, error))
        return False

    fitting = (form for form in _FORMS if not form.is_last_resort and fits(form))
    if first := next(fitting, None):
        return chain([first], fitting)
    if path.is_file() and not path.stat().st_size:
        raise TrainprobeError(f"{path} is empty. Write or copy it again.")
    # Not after a refusal: several dumps in one folder must not pass for loose tensors.
    rest = (form for form in _FORMS if form.is_last_resort and not refusals and fits(form))
    if first := next(rest, None):
        return iter([first])
    if refusals:
        raise refusals[0]
    raise TrainprobeError(
        f"{path} is no run, dump, monitored run, profile, checkpoint or configuration. "
        "If it is meant to be one, that kind's own command says what is wrong with it."
    )
