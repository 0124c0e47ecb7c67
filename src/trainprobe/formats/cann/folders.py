"""Finds the devices and steps of a dump, from any level of its folders.

CANN writes `<time>/<device>/`, and for a graph `<model>/<model's number>/<iteration>/` below that.
msprobe puts `step<N>/` above, and MindSpore writes `rank_<R>/<net>/<graph>/<iteration>/`.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trainprobe.formats.cann.names import UNCONVERTED, Named, by_contents, named_files
from trainprobe.formats.guards import Visits
from trainprobe.formats.mindspore.base_process import FoundDump
from trainprobe.formats.mindspore.dumped import parse_file_name
from trainprobe.formats.mindspore.folders import STATISTICS
from trainprobe.schema.errors import TrainprobeError

_DEEPEST = 10
_TIME, _NUMBER = re.compile(r"[0-9]{14}"), re.compile(r"[0-9]{1,7}")
_STEP, _RANK = re.compile(r"step([0-9]{1,12})"), re.compile(r"(?:.*_)?rank_?([0-9]{1,7})")


@dataclass
class CannDump(FoundDump[Named]):
    problems: list[str] = field(default_factory=list)


class _Number(NamedTuple):
    value: int
    depth: int  # of the folder that has it


class _Place(NamedTuple):
    home: tuple[str, ...]  # the folders that one dump of one device shares
    step: _Number | None
    rank: _Number | None
    is_device: bool = False


def find_cann_dump(path: Path) -> CannDump | None:
    start, dump = path.resolve(), CannDump()
    if start.is_file():
        files = _one_file(start)
        return CannDump({0: {0: files}}, True, True) if files else None
    found = _walk(start, dump.problems)
    if not found:
        return None
    places = {folder: _place(folder.parts, len(start.parts)) for folder in found}
    dump.is_one_rank = all(_is_chosen(each.rank, start) for each in places.values())
    dump.is_one_step = all(_is_chosen(each.step, start) for each in places.values())
    # A job on the devices 4 to 7 is compared with one on 0 to 3.
    devices = [each.rank.value for each in places.values() if each.rank and each.is_device]
    first = 0 if dump.is_one_rank else min(devices, default=0)
    homes: dict[tuple[int, int], tuple[str, ...]] = {}
    for folder, place in places.items():
        rank = place.rank.value - first * place.is_device if place.rank else 0
        step = place.step.value if place.step else 0
        if (home := homes.setdefault((rank, step), place.home)) != place.home:
            raise TrainprobeError(
                f"{path} holds several kernel dumps, such as {Path(*home)} and "
                f"{Path(*place.home)}. Give one."
            )
        dump.by_rank.setdefault(rank, {}).setdefault(step, []).extend(found[folder])
    dump.by_rank = dict(sorted(dump.by_rank.items()))
    return dump


def kernel_files(path: Path, problems: list[str] | None = None) -> list[Named]:
    """All files with kernels' tensors in CANN's own format, of however many dumps."""
    start = path.resolve()
    if start.is_file():
        found = _one_file(start)
    else:
        found = [
            x for own in _walk(start, [] if problems is None else problems).values() for x in own
        ]
    return [each for each in found if not (each.is_converted or each.is_statistics)]


def _one_file(path: Path) -> list[Named]:
    named = next(named_files(path.parent, [path.name]), None) or by_contents(path)
    return [named] if named and not named.is_converted else []


def _is_chosen(number: _Number | None, start: Path) -> bool:
    return number is None or number.depth < len(start.parts)


def _walk(start: Path, problems: list[str]) -> dict[Path, list[Named]]:
    """Nothing, if it holds what another reader makes more of."""
    found, visits, refusals = dict[Path, list[Named]](), Visits(), list[OSError]()
    too_deep: list[str] = []
    visits.is_first(start)
    for text, inner, names in os.walk(start, onerror=refusals.append, followlinks=True):
        folder = Path(text)
        named = list(named_files(folder, sorted(names)))
        others = set(names) - {each.path.name for each in named}
        if any(_is_of_another_reader(folder, name) for name in others):
            return {}
        problems += [
            f"a damaged file was not converted: see {folder / name}"
            for name in sorted(others)
            if name.endswith(UNCONVERTED)
        ][:1]
        # A dump may have been converted to both kinds of file.
        in_pt = {x.full_name.removesuffix(".pt") + ".npy" for x in named if x.is_converted}
        for each in (x for x in named if x.full_name not in in_pt):
            # msprobe's `cad` makes a folder for each kernel's name, and in it one for each time.
            is_sorted = folder != start and folder.name == str(each.time)
            home = folder.parent.parent if is_sorted else folder
            found.setdefault(home if home.is_relative_to(start) else start, []).append(each)
        shown = (name for name in sorted(inner) if not name.startswith((".", "__")))
        inner[:] = [name for name in shown if visits.is_first(folder / name)]
        if inner and len(folder.parts) - len(start.parts) >= _DEEPEST:
            too_deep = [f"the folders in {folder} lie too deep, and were not read"]
            inner.clear()
    problems += too_deep
    problems += [f"cannot read {error.filename}: {error.strerror}" for error in refusals]
    # What has been converted may lie beside its source.
    if any(not each.is_converted for files in found.values() for each in files):
        kept = {key: [x for x in files if not x.is_converted] for key, files in found.items()}
        return {folder: files for folder, files in kept.items() if files}
    return found


def _is_of_another_reader(folder: Path, name: str) -> bool:
    is_run = name.endswith(".trainprobe") or name in ("dump.json", STATISTICS)
    return is_run or bool(parse_file_name(folder / name, name))


def _place(parts: tuple[str, ...], given: int) -> _Place:
    """`given` of the parts are the path that the user named."""

    def number(pattern: re.Pattern[str], depth: int) -> _Number | None:
        match = pattern.fullmatch(parts[depth]) if 0 <= depth < len(parts) else None
        return _Number(int(match[match.lastindex or 0]), depth) if match else None

    last = len(parts) - 1
    for depth in range(last - 1, max(last - 5, 0), -1):
        if _TIME.fullmatch(parts[depth]) and (device := number(_NUMBER, depth + 1)):
            iteration = number(_NUMBER, last) if last - device.depth >= 3 else None
            rank = number(_RANK, depth - 1) or number(_RANK, depth - 2)
            step = number(_STEP, depth - 1) or iteration
            return _Place(parts[: depth + 2], step, rank or device, rank is None)
    if rank := number(_RANK, last - 3):
        return _Place(parts[: last - 2], number(_NUMBER, last), rank)
    # The folder with the time has been renamed, or its contents have been copied.
    if last - given >= 3 and (device := number(_NUMBER, last - 3)):
        return _Place(parts[: last - 2], number(_NUMBER, last), device, True)
    if last - given == 2 and (iteration := number(_NUMBER, last)):
        return _Place(parts[:given], iteration, None)
    if last >= given and (device := number(_NUMBER, given)):
        return _Place(parts[: given + 1], None, device, True)
    return _Place(parts, number(_STEP, last), None)
