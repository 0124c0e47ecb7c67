"""Finds the iterations of a kernel dump, from any level of its folders."""

import json
import re
from pathlib import Path

from trainprobe.formats.guards import MAX_NAME, Visits
from trainprobe.formats.mindspore.base_process import FoundDump
from trainprobe.formats.mindspore.dumped import Dumped, parse_file_name
from trainprobe.formats.mindspore.statistics import read_statistics
from trainprobe.formats.text import read_text
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import read_bounded

STATISTICS = "statistic.csv"
_RANK, _NUMBER = re.compile(r"rank_(\d{1,7})"), re.compile(r"[0-9]{1,12}")
_IR = re.compile(r"ms_output_trace_code_graph_([0-9]{1,12})\.ir")
_MAX_BYTES = 1 << 30
_DEEPEST = 5  # a job's folder, the dump, a rank, a net, a graph, an iteration


class KernelDump(FoundDump[Path]):
    """An iteration has a folder for each graph that ran in it."""


def find_kernel_dump(path: Path) -> KernelDump | None:
    if path.is_file():
        if path.name.lower() != STATISTICS:
            return None
        path = path.parent
    start = path.resolve()
    try:
        iterations = _iterations(start, 0, Visits())
    except OSError:
        return None
    found, homes = KernelDump(is_one_step=iterations == [start]), dict[int, Path]()
    for folder in iterations:
        home = _rank_folder(folder)
        rank = int(home.name[5:]) if home else 0
        found.is_one_rank = home is None or start.is_relative_to(home)
        if homes.setdefault(rank, home or start) != (home or start):
            raise TrainprobeError(
                f"{path} holds several kernel dumps, such as {homes[rank]} and {home}. Give one."
            )
        number = int(folder.name) if _NUMBER.fullmatch(folder.name) else 0
        found.by_rank.setdefault(rank, {}).setdefault(number, []).append(folder)
    found.by_rank = dict(sorted(found.by_rank.items()))
    return found if iterations else None


def ir_file(iteration: Path) -> Path | None:
    home = _rank_folder(iteration)
    path = home and home / "graphs" / f"ms_output_trace_code_graph_{iteration.parent.name}.ir"
    return path if path and path.is_file() else None


def earlier_ir_files(path: Path) -> list[Path]:
    """Of the graphs that were compiled before this one."""
    found = ((_IR.fullmatch(other.name), other) for other in sorted(path.parent.iterdir()))
    own = _IR.fullmatch(path.name)
    return [other for match, other in found if own and match and int(match[1]) < int(own[1])]


def is_selective(iteration: Path) -> bool:
    """Whether the dump may hold only some kernels, or only their inputs."""
    home = _rank_folder(iteration) or iteration
    try:
        given = json.loads(read_bounded(home / ".dump_metadata" / "data_dump.json", _MAX_BYTES))
        common = given["common_dump_settings"]
        return bool(
            common["dump_mode"] or common["input_output"] == 1 or common.get("op_debug_mode")
        )
    except (TrainprobeError, ValueError, LookupError, TypeError, RecursionError):
        return False


def read_iteration(folder: Path) -> tuple[list[Dumped], str]:
    """Its tensors, and why some are left out. Files are better evidence than statistics."""
    tensors = tensor_files(folder)
    table = next((p for p in folder.iterdir() if p.name.lower() == STATISTICS), None)
    return (tensors, "") if tensors or table is None else read_statistics(table)


def tensor_files(folder: Path) -> list[Dumped]:
    """A name that is too long for a file is replaced by a number, and kept in mapping.csv."""
    names: dict[str, str] = {}
    if (mapping := folder / "mapping.csv").is_file():
        lines = read_text(mapping, _MAX_BYTES, "replace").splitlines()
        pairs = (line[:MAX_NAME].partition(",") for line in lines)
        names = {number: name.strip() for number, _, name in pairs}
    parsed = (parse_file_name(p, names.get(p.name, p.name)) for p in sorted(folder.iterdir()))
    return [tensor for tensor in parsed if tensor]


def _iterations(folder: Path, depth: int, visits: Visits) -> list[Path]:
    inner = []
    for path in folder.iterdir() if visits.is_first(folder) else ():
        if path.name.lower() in (STATISTICS, "mapping.csv") or parse_file_name(path, path.name):
            if path.name != "mapping.csv" or _rank_folder(folder):
                return [folder]
        elif path.name.endswith(".trainprobe") or path.name == "dump.json":
            return []
        elif depth < _DEEPEST and not path.name.startswith(".") and path.is_dir():
            inner.append(path)
    # Above a rank's folder, only the folders right beneath the given one are searched.
    is_above = depth >= 1 and not any(_RANK.fullmatch(part) for part in folder.parts)
    inner = [path for path in sorted(inner) if not is_above or _RANK.fullmatch(path.name)]
    return [found for path in inner for found in _iterations(path, depth + 1, visits)]


def _rank_folder(iteration: Path) -> Path | None:
    return next((p for p in list(iteration.parents)[:3] if _RANK.fullmatch(p.name)), None)
