"""msprobe's GradComparator: the share of equal signs in two outputs of grad_probe."""

import math
import os
from pathlib import Path

import numpy as np

from trainprobe.analysis.graph.completeness import spans
from trainprobe.compat.monitor.outputs import append_rows
from trainprobe.formats.msprobe.monitor_folders import PROBE, MonitorFile, find_starts
from trainprobe.formats.msprobe.monitor_tables import read_tables
from trainprobe.formats.msprobe.sign_files import read_signs, sign_file
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.schema.paths import user_path
from trainprobe.store.atomic import atomic_output
from trainprobe.store.files import output_folder

_Path = str | os.PathLike[str]
_Steps = dict[int, MonitorFile]


class GradComparator:
    @classmethod
    def compare_distributed(cls, path1: _Path, path2: _Path, output_dir: _Path) -> None:
        """Write `rank<R>/similarities.csv` for each rank that both folders have."""
        first, second = (_ranks(user_path(path)) for path in (path1, path2))
        for rank in _shared(first, second, "rank"):
            output = output_folder(user_path(output_dir), f"rank{rank}")
            _compare(first[rank], second[rank], output / "similarities.csv")


def _ranks(path: Path) -> dict[int, _Steps]:
    found = {
        start.rank: steps
        for start in find_starts(path)
        if (steps := {file.first_step: file for file in start.files if file.kind == PROBE})
    }
    if not found:
        raise TrainprobeError(f"{path} has no rank*/{PROBE}_*.csv. Give grad_probe's dump_path.")
    return found


def _shared(
    first: dict[int, _Steps] | _Steps, second: dict[int, _Steps] | _Steps, word: str
) -> list[int]:
    if not (shared := sorted(first.keys() & second.keys())):
        raise TrainprobeError(
            f"one folder has {word} {spans(first)}, and the other {spans(second)}. "
            f"Record the same {word}s in both."
        )
    if odd := first.keys() ^ second.keys():
        warn(f"only one folder has {word} {spans(odd)}, which is not compared")
    return shared


def _names(file: MonitorFile) -> list[str]:
    problems: list[str] = []
    names = [name for _, table in read_tables([file], problems) for name in table["name"]]
    for problem in problems:
        warn(f"{file.path.parent}: {problem}")
    return names


def _compare(first: _Steps, second: _Steps, output: Path) -> None:
    steps, odd = _shared(first, second, "step"), set[str]()
    shares: dict[str, dict[int, float]] = {}
    summary = []
    for step in steps:
        ours, theirs = _names(first[step]), set(_names(second[step]))
        odd |= theirs.symmetric_difference(ours)
        folders = [side[step].path.with_name(f"step{step}") for side in (first, second)]
        equal = total = 0
        for name in (name for name in ours if name in theirs):
            same, size = _equal_signs(folders, name)
            shares.setdefault(name, {})[step] = same / size if size else math.nan
            equal, total = equal + same, total + size
        summary.append(equal / total if total else math.nan)
    if odd:
        warn(f"only one folder has {min(odd)} ({len(odd):,} in all), which is not compared")
    rows = [[name, *(own.get(step, math.nan) for step in steps)] for name, own in shares.items()]
    with atomic_output(output) as scratch:
        append_rows(
            scratch, ["step", *map(str, steps)], [*rows, ["summary", *summary]], "utf-8-sig"
        )


def _equal_signs(folders: list[Path], name: str) -> tuple[int, int]:
    for folder in folders:
        if not folder.is_dir():
            raise TrainprobeError(f"there is no {folder}. Record signs with grad_level L1 or L2.")
    a, b = (read_signs(sign_file(folder, name)) for folder in folders)
    if a.shape != b.shape:
        raise TrainprobeError(
            f"{name} has the shape {list(a.shape)} in {folders[0]}, and {list(b.shape)} in "
            f"{folders[1]}. Compare runs of one model and layout."
        )
    return int(np.count_nonzero(a == b)), a.size
