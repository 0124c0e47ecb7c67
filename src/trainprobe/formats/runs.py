"""Opens whatever can stand for a run. The kind of input is detected, never declared."""

import os
from pathlib import Path

from trainprobe.formats.msprobe.folders import find_dump
from trainprobe.formats.msprobe.process import open_dump
from trainprobe.formats.tensor_folders import open_tensor_files
from trainprobe.schema.run import Run
from trainprobe.store import reader


def open_run(location: str | os.PathLike[str]) -> Run:
    """A recorded run, a dump of msprobe, or tensor files."""
    path = Path(location).expanduser()
    if os.path.exists(path) and not (path.is_dir() and any(path.glob("rank*.trainprobe"))):
        if found := find_dump(path):
            return open_dump(path, found)
        if run := open_tensor_files(path):
            return run
    return reader.open_run(path)
