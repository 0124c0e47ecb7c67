"""Which files a run's folder holds."""

import re
from contextlib import suppress
from pathlib import Path

from trainprobe.store.files import remove

_RANK_FILE = re.compile(r"rank(\d+)\.trainprobe")
_CONFIG_FILE = re.compile(r"rank(\d+)\.setup\.json")


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.trainprobe"


def rank_files(folder: Path) -> dict[int, Path]:
    return _by_rank(folder, _RANK_FILE)


def config_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.setup.json"


def config_files(folder: Path) -> dict[int, Path]:
    return _by_rank(folder, _CONFIG_FILE)


def _by_rank(folder: Path, pattern: re.Pattern[str]) -> dict[int, Path]:
    matches = ((pattern.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def tensor_folder(process_file: Path) -> Path:
    return process_file.with_suffix(".tensors")


def tensor_file(process_file: Path, number: int) -> Path:
    return tensor_folder(process_file) / f"{number:06d}.safetensors"


def dump_copies(folder: Path, rank: int) -> Path:
    """Where a run keeps the steps that msprobe's interface dumped while it was recorded."""
    return folder / f"rank{rank}.msprobe"


def remove_rank(folder: Path, rank: int) -> None:
    # The main file goes first: without it the rest is no run, wherever a kill comes.
    rank_file(folder, rank).unlink(missing_ok=True)
    config_file(folder, rank).unlink(missing_ok=True)
    with suppress(OSError):  # a job that is being replaced may still add a file
        remove(tensor_folder(rank_file(folder, rank)))
        remove(dump_copies(folder, rank))


def warning_folder(folder: Path) -> Path:
    return folder / "warnings"


def unrecorded_mark(folder: Path) -> Path:
    """It exists if another process of the script has used a model too."""
    return warning_folder(folder) / "unrecorded"


def is_monitored(folder: Path) -> bool:
    return any(folder.glob("rank*.monitor"))


def is_recorded(folder: Path) -> bool:
    return any(folder.glob("rank*.trainprobe"))
