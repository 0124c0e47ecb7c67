"""Finds the CSV files of TrainerMon, TrainerMonitorV2 and grad_probe, from any level."""

import os
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import unreadable

PROBE = "grad_summary"
_MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()
_STAMP = re.compile(rf"({'|'.join(_MONTHS)})(\d\d)_(\d\d)-(\d\d)-(\d\d)")
_FOLDER = re.compile(r"(?:(.*)-)?rank_?(\d{1,9})(?:-\w+)?")
_FILE = re.compile(
    rf"({PROBE})_(\d{{1,15}})\.csv|(\w+?)_(?:step)?(\d{{1,15}})-\d{{1,15}}\.csv", re.IGNORECASE
)
_YEAR, _DAY = 12 * 31, 86_400


class MonitorFile(NamedTuple):
    first_step: int
    kind: str
    path: Path


@dataclass
class Start:
    """What one rank wrote in one job."""

    rank: int
    folder: Path
    stamp: str
    files: list[MonitorFile]  # by step


def stamp_seconds(stamp: str) -> int | None:
    """Orders stamps within a year. They have no year, and English months in any locale."""
    if not (match := _STAMP.fullmatch(stamp)):
        return None
    day, hour, minute, second = map(int, match.groups()[1:])
    return (_MONTHS.index(match[1]) * 31 + day) * _DAY + hour * 3600 + minute * 60 + second


def stamp_of(time: datetime) -> str:
    return f"{_MONTHS[time.month - 1]}{time:%d_%H-%M-%S}"


def find_starts(path: Path, with_empty: bool = False) -> list[Start]:
    """The oldest first. `with_empty` includes the folders of ranks that wrote nothing."""
    try:
        if path.is_file():
            found = [_start(path.absolute().parent, [path.name])]
        elif (own := _start(path, os.listdir(path))).files:
            found = [own]
        else:
            folders = (p for p in sorted(path.iterdir()) if _FOLDER.fullmatch(p.name))
            found = [_start(p, os.listdir(p)) for p in folders if p.is_dir()]
    except OSError as error:
        raise unreadable(error.filename or path, error) from None
    return _by_age([start for start in found if start.files or with_empty])


def between(starts: list[Start], first: str | None, last: str | None) -> list[Start]:
    """Those with a stamp from `first` to `last`. Either may be left out."""
    ends = []
    for stamp, default in (first, 0), (last, 2 * _YEAR * _DAY):
        ends.append(stamp_seconds(str(stamp).strip()) if stamp else default)
        if ends[-1] is None:
            raise TrainprobeError(f"{stamp!r} is no time stamp. Write it like Dec03_21-34-40.")
    low, high = (end or 0 for end in ends)

    def is_inside(time: int | None) -> bool:
        if time is None:
            return not (first or last)
        return low <= time <= high if low <= high else not high < time < low  # over New Year

    return [start for start in starts if is_inside(stamp_seconds(start.stamp))]


def _start(folder: Path, names: list[str]) -> Start:
    place = _FOLDER.fullmatch(folder.resolve().name)
    files = sorted(
        MonitorFile(int(m[2] or m[4]), (m[1] or m[3]).lower(), folder / m[0])
        for m in map(_FILE.fullmatch, names)
        if m
    )
    return Start(int(place[2]) if place else 0, folder, (place and place[1]) or "", files)


def _by_age(starts: list[Start]) -> list[Start]:
    """The year is taken to begin after the longest pause, so January can follow December."""
    starts = sorted(starts, key=lambda start: stamp_seconds(start.stamp) or 0)
    times = [stamp_seconds(start.stamp) or 0 for start in starts]
    pauses = [(time - times[n - 1]) % (_YEAR * _DAY) for n, time in enumerate(times)]
    first = pauses.index(max(pauses)) if pauses else 0
    return starts[first:] + starts[:first]
