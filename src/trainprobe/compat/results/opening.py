"""Finds the dump that a command was given, or says why there is none."""

from pathlib import Path

from trainprobe.formats.cann.folders import find_cann_dump
from trainprobe.formats.mindspore.folders import find_kernel_dump
from trainprobe.formats.msprobe.folders import DumpFiles, find_dump
from trainprobe.schema.errors import TrainprobeError


def open_dump(path: Path) -> DumpFiles:
    if found := find_dump(path):
        return found
    if find_kernel_dump(path) or find_cann_dump(path):
        raise TrainprobeError(
            f"{path} is a kernel dump, which msprobe's tables do not cover here. "
            "Give it to `trainprobe compare` or `trainprobe nan`."
        )
    problem = "holds no dump of msprobe" if path.exists() else "does not exist"
    raise TrainprobeError(
        f"{path} {problem}. Give a dump.json or debug.json, or a rank, step or run folder."
    )


def one_dump(path: Path) -> Path:
    """A file, or a folder that holds only one."""
    files = [file for steps in open_dump(path).by_rank.values() for file in steps.values()]
    if len(files) > 1:
        raise TrainprobeError(f"{path} holds {len(files):,} dumps. Give one, such as {files[0]}.")
    return files[0]
