"""Which files a run's folder holds."""

import re
from pathlib import Path

_RANK_FILE = re.compile(r"rank(\d+)\.trainprobe")


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.trainprobe"


def rank_files(folder: Path) -> dict[int, Path]:
    matches = ((_RANK_FILE.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def tensor_folder(process_file: Path) -> Path:
    return process_file.with_suffix(".tensors")


def tensor_file(process_file: Path, number: int) -> Path:
    return tensor_folder(process_file) / f"{number:06d}.safetensors"


def warning_folder(folder: Path) -> Path:
    return folder / "warnings"
