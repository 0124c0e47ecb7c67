"""Finds the files of a dump, from any level of its folders."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from trainprobe.formats.text import open_text
from trainprobe.schema.errors import TrainprobeError

_FILES = ("dump.json", "debug.json")
_STEP, _PROCESS = re.compile(r"step(\d{1,12})"), re.compile(r"rank(\d{1,7})?|proc\d+")
# msprobe's own config.json has a task and a level too, and a training's settings may have "data".
_CONTENTS = re.compile(
    r'"(dump_data_dir|input_args|input_kwargs)"\s*:'
    r'|"level"\s*:\s*"(L[012]|mix|debug)"[^{}]*"data"\s*:\s*\{'
)


@dataclass(frozen=True)
class DumpFiles:
    by_rank: dict[int, dict[int, Path]]  # each rank's dump.json or debug.json, by step
    is_one_step: bool  # the path chose one step
    is_one_rank: bool


def find_dump(path: Path) -> DumpFiles | None:
    """None if there is no dump at `path`. A process outside any group counts as rank 0."""
    try:
        if path.is_file():
            return _one(path) if path.suffix.lower() == ".json" and _is_dump(path) else None
        if file := _file_in(path):
            return _one(file)
        if ranks := _ranks_in(path):
            step = _number(_STEP, path.resolve().name)
            return DumpFiles({rank: {step: file} for rank, file in ranks.items()}, True, False)
        by_rank: dict[int, dict[int, Path]] = {}
        steps = {_number(_STEP, p.name): p for p in path.iterdir() if _STEP.fullmatch(p.name)}
        for step in sorted(steps):
            for rank, file in _ranks_in(steps[step]).items():
                by_rank.setdefault(rank, {})[step] = file
    except OSError:
        return None
    return DumpFiles(dict(sorted(by_rank.items())), False, False) if by_rank else None


def inner_dumps(path: Path) -> list[Path]:
    """An RL trainer writes one for each stage, or for each stage of each step."""
    for above in "*", "*/*", "*/*/*":
        with suppress(OSError):
            if files := list(islice(path.glob(f"{above}/step[0-9]*/*/dump.json"), 1000)):
                return sorted({file.parents[2] for file in files})
    return []


def tensor_file(dump_file: Path, data_name: object) -> Path | None:
    """The folder that a dump names goes stale, and no name inside it may lead elsewhere."""
    is_plain = isinstance(data_name, str) and not re.search(r"[/\\\0]|^[A-Za-z]:|^\.*$", data_name)
    if not is_plain:
        return None
    path = dump_file.parent / "dump_tensor_data" / str(data_name)
    try:
        return path if path.is_file() and not path.is_symlink() else None
    except (OSError, ValueError):
        return None


def _is_dump(file: Path) -> bool:
    """By its start. A damaged one may lack that, so little is asked of one with the usual name."""
    with open_text(file) as text:
        start = text.read(1 << 16)
    is_placed = bool(_PROCESS.fullmatch(file.absolute().parent.name))
    is_named = file.name in _FILES and (is_placed or ":" not in start or '"data"' in start)
    return is_named or bool(_CONTENTS.search(start))


def _one(file: Path) -> DumpFiles:
    folder = file.absolute().parent.resolve()
    rank, step = _number(_PROCESS, folder.name), _number(_STEP, folder.parent.name)
    return DumpFiles({rank: {step: file}}, True, True)


def _number(pattern: re.Pattern[str], name: str) -> int:
    match = pattern.fullmatch(name)
    return int(match[1] or 0) if match else 0


def _file_in(folder: Path) -> Path | None:
    return next((folder / name for name in _FILES if (folder / name).is_file()), None)


def _ranks_in(step: Path) -> dict[int, Path]:
    folders = sorted(step.iterdir()) if step.is_dir() else []
    files = {p.name: file for p in folders if _PROCESS.fullmatch(p.name) and (file := _file_in(p))}
    ranks = {
        int(name[4:]): file for name, file in files.items() if name.startswith("rank") and name[4:]
    }
    if not ranks and len(files) > 1:
        raise TrainprobeError(
            f"{step} holds the dumps of several processes ({', '.join(list(files)[:4])}), as it "
            "does after a second run into the same path. Give one of those folders."
        )
    return dict(sorted(ranks.items())) or dict(enumerate(files.values()))
