"""Writes a recorded run as an msprobe dump."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainprobe.compat.config import chosen_version
from trainprobe.compat.dump_writer import copy_dump
from trainprobe.compat.module_entries import write_step
from trainprobe.formats.msprobe.entries import JsonEntries
from trainprobe.formats.msprobe.folders import find_dump
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.run import Run
from trainprobe.store.files import make_folder, remove
from trainprobe.store.layout import dump_copies

_AT_MODULE_LEVEL = (
    "the run was not recorded through msprobe's interface, so the dump is at module level (L0) "
    "and has no API entries"
)


@dataclass
class Exported:
    level: str = "L0"
    steps: int = 0  # over all ranks
    notes: list[str] = field(default_factory=list)


def export_dump(run: Run, source: Path, folder: Path, overwrite: bool = False) -> Exported:
    """`source` is the path that `run` was opened from."""
    if folder.exists() and not (folder.is_dir() and (overwrite or not any(folder.iterdir()))):
        remedy = ", or replace its steps with --overwrite" * folder.is_dir()
        raise TrainprobeError(f"{folder} is not an empty folder. Choose another with -o{remedy}.")
    dumped = list(_dumped_steps(run, source))
    with _all_steps_or_none(folder) as scratch:
        return _copy(dumped, scratch) if dumped else _write_modules(run, scratch, folder)


def dumped_steps_in(folder: Path) -> list[Path]:
    """An export removes them all, or those of a longer dump would count as its own."""
    return [path for path in folder.glob("step*") if re.fullmatch(r"step\d+", path.name)]


@contextmanager
def _all_steps_or_none(folder: Path) -> Iterator[Path]:
    """A dump that lacked its last steps would look whole."""
    scratch = folder / f".{os.urandom(6).hex()}.partial"
    try:
        yield make_folder(folder, scratch.name)
        for earlier in dumped_steps_in(folder):
            remove(earlier)
        for step in list(scratch.iterdir()):
            step.rename(folder / step.name)
    except OSError as error:
        raise TrainprobeError(
            f"cannot write {folder}: {error.strerror or error}. "
            "Choose a writable place with enough room."
        ) from None
    finally:
        with suppress(OSError):
            remove(scratch)


def _dumped_steps(run: Run, source: Path) -> Iterator[tuple[int, Path]]:
    """Each step's number, with a file that the interface, or msprobe itself, has written."""
    home = source.parent if source.is_file() else source
    copies = [dump_copies(home, rank) for rank in run.processes]
    is_recorded = any(process.path.suffix == ".trainprobe" for process in run.processes.values())
    for place in copies if is_recorded else [source]:
        if dump := find_dump(place):
            for steps in dump.by_rank.values():
                yield from steps.items()


def _copy(dumped: list[tuple[int, Path]], folder: Path) -> Exported:
    for step, file in dumped:
        name = file.parent.name
        process = name if re.fullmatch(r"rank\d*|proc\d+", name) else "rank0"
        copy_dump(file.parent, make_folder(folder, f"step{step}", process))
    entries = JsonEntries(dumped[0][1], "data")
    next(iter(entries), None)  # the header comes before the first entry
    return Exported(str(entries.header.get("level", "")), len(dumped))


def _write_modules(run: Run, scratch: Path, folder: Path) -> Exported:
    exported, written = Exported(notes=[_AT_MODULE_LEVEL]), Counter[str]()
    version = chosen_version(26)
    for rank, process in run.processes.items():
        for number in process.step_numbers:
            own = Path(f"step{number}", f"rank{rank}")
            written += write_step(process.step(number), scratch / own, folder / own, version)
            exported.steps += 1
    if not exported.steps:
        raise TrainprobeError(
            f"{run.path} holds no step. Record a run in which the model is called."
        )
    if not written["forward"]:
        exported.notes.append("it is empty: only a model's inner modules have entries")
    if written["backward"]:
        exported.notes.append(
            "a backward entry has null for a gradient that the run does not hold, such as one "
            "module's share where several read a tensor"
        )
    return exported
