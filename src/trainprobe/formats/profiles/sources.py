"""Finds the captures under a path, and the files of each."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from trainprobe.formats.guards import Visits
from trainprobe.formats.profiles.memory_records import slices_in
from trainprobe.formats.profiles.memory_snapshots import is_snapshot
from trainprobe.formats.profiles.trace_stream import TraceStream
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.names import natural_order
from trainprobe.schema.paths import user_path
from trainprobe.store.files import unreadable

Files = dict[str, list[Path]]  # by kind

_DEEPEST = 4
_EXPORTS = ("ASCEND_PROFILER_OUTPUT", "mindstudio_profiler_output")
_PARTS = ("analyze", "timeline", "summary")  # folders inside one capture
_TIME = r"(?:(?:_slice)?_\d+)*"
_KINDS = {
    "kernels": rf"(kernel_details|op_summary){_TIME}\.csv",
    "trace": rf"(trace_view|msprof){_TIME}\.json(\.gz)?",
    "partial trace": rf"(task_time|hccl|step_trace){_TIME}\.json(\.gz)?",
    "database": rf"(ascend_pytorch_profiler|ascend_mindspore_profiler|msprof){_TIME}\.db",
    "analysis": r"analysis\.db",
    "collectives": r"communication\.json",
    "matrix": r"communication_matrix\.json",
    "steps": r"step_trace_time\.csv",
    "blocks": rf"operator_memory{_TIME}\.csv",
    "usage": rf"memory_record{_TIME}\.csv",
    "information": r"profiler_info(_\d+)?\.json",
    "metadata": r"profiler_metadata\.json",
}
_EVENTS, _DESCRIPTIONS = {"kernels", "trace", "database"}, {"information", "metadata"}
_EXPORT_TIME = re.compile(r"_(\d{14,17})\.")
_SLICED = re.compile(r"_slice_(\d+)")
_OF_A_RANK = re.compile(r"(?:kernel_details|trace_view|ascend_\w+_profiler)_(\d{1,7})\.")
_RANK = re.compile(r"rank[-_]?(\d{1,7})(?!\d)", re.IGNORECASE)
_DEVICE = re.compile(r"device_(\d{1,7})")
_WORKER = re.compile(r"(.+)(?:\.\d{10,}\.pt\.trace\.json.*|_\d{14,}_ascend_(?:pt|ms))")
_CAPTURE_FOLDER = re.compile(r"PROF_\d{6}_\d+_\w+|.*_ascend_(pt|ms)")


@dataclass(frozen=True)
class Source:
    path: Path
    files: Files
    rank: int | None = None  # as far as names tell
    device: int | None = None
    problem: str = ""  # why it cannot be read

    @property
    def size(self) -> int:
        paths = (path for own in self.files.values() for path in own if path.exists())
        return sum(path.stat().st_size * (16 if path.suffix == ".gz" else 1) for path in paths)

    @property
    def worker(self) -> str:
        """What the names of one process's captures have in common."""
        match = _WORKER.fullmatch(self.path.name)
        return str(self.path.with_name(match[1]) if match else self.path.parent)


def find_sources(location: str | os.PathLike[str]) -> list[Source]:
    path = user_path(location).absolute()
    if not (sources := sources_at(path)):
        raise TrainprobeError(
            f"{path} {'holds no' if path.is_dir() else 'is not a'} capture that trainprobe knows. "
            "Give a trace of torch.profiler, a memory snapshot, a folder that msprof, torch_npu "
            "or MindSpore has exported, or a folder of those."
        )
    return sources


def sources_at(path: Path) -> list[Source]:
    """Empty where there is no capture."""
    path = path.absolute()
    try:
        if not path.is_dir():
            return list(_of_file(path))
        is_export = path.name in _EXPORTS and _files_in([path])  # its rank is told one level up
        return list(_in_folder(path.parent if is_export else path, 0, Visits()))
    except OSError as error:
        raise unreadable(error.filename or path, error) from None


def kind_of(name: str) -> str | None:
    """Of a file that has one of the vendor's names."""
    for kind, pattern in _KINDS.items():
        if re.fullmatch(pattern, name, re.IGNORECASE):
            return kind
    return None


def missing_slices(paths: list[Path]) -> bool:
    numbers = {_slice_number(path) for path in paths if _SLICED.search(path.name)}
    return bool(numbers) and max(numbers) >= len(numbers)


def _rank_of(path: Path) -> int | None:
    """A folder above it must have no other words, since `lora_rank16` may hold a whole job."""
    above = (_RANK.fullmatch(folder.name) for folder in list(path.parents)[:2])
    match = (
        _RANK.search(path.name) or _OF_A_RANK.match(path.name) or next(filter(None, above), None)
    )
    return int(match[1]) if match else None


def _of_file(path: Path) -> Iterator[Source]:
    kind = kind_of(path.name) or {".csv": "kernels", ".db": "database"}.get(path.suffix.lower())
    path.stat()
    if kind and kind not in ("trace", "partial trace", *_DESCRIPTIONS):
        yield Source(path, {kind: [path]}, _rank_of(path))
    elif path.is_file() and is_snapshot(path):
        yield Source(path, {"snapshot": [path]}, _rank_of(path))
    elif path.is_file() and (_is_named_as_trace(path) or TraceStream(path).is_trace()):
        yield Source(path, {"trace": [path]}, _rank_of(path))


def _is_named_as_trace(path: Path) -> bool:
    return kind_of(path.name) == "trace" or ".trace.json" in path.name


def _in_folder(folder: Path, depth: int, visits: Visits) -> Iterator[Source]:
    if not visits.is_first(folder):
        return
    children = sorted(
        (path for path in folder.iterdir() if not path.name.startswith((".", "__"))),
        key=lambda path: natural_order(path.name),
    )
    exported = [path for path in children if path.name in _EXPORTS]
    devices = {int(match[1]): p for p in children if (match := _DEVICE.fullmatch(p.name))}
    own = _files_in([*exported, folder, *(folder / name for name in _PARTS)])
    raw = [path for path in children if path.name.startswith("PROF_") and exported]
    for data in (path / "host" / "data" for path in (folder, *raw)):
        if slices_in(data, "task_memory_info"):
            own.setdefault("records", [data])

    # Derived files that lie about must not hide the captures beside them.
    is_whole = own.keys() & _EVENTS or (exported and own.keys() - _DESCRIPTIONS)
    found = [] if exported else list(_of_2023(devices, own) or _collected(own))
    if not found and not is_whole:
        others = [path for path in children if path.name not in (*_EXPORTS, *_PARTS)]
        found = list(_among(others, depth, visits))
        if len(found) == 1 == len(own.get("information", ())):  # it names the rank of msprof's
            described = {kind: own[kind] for kind in own.keys() & _DESCRIPTIONS}
            found = [replace(found[0], files=described | found[0].files)]
    has_data = bool(own.keys() - _DESCRIPTIONS)
    if found and not (has_data and all(source.problem for source in found)):
        yield from found
    elif has_data:
        yield Source(folder, own, _rank_of(folder), min(devices, default=None))
    elif "information" in own or _CAPTURE_FOLDER.fullmatch(folder.name):
        problem = (
            f"{folder} has not been exported. Run msprof --export=on, or the framework's "
            "analyse(), on it."
        )
        yield Source(folder, {}, problem=problem)


def _of_2023(devices: dict[int, Path], shared: Files) -> list[Source]:
    """A current export has all of its devices; one of 2023 has a folder for each."""
    found: list[Source] = []
    for number, path in devices.items():
        if files := _files_in([path / "timeline", path / "summary"]):
            found.append(Source(path, files | ({} if found else shared), _rank_of(path), number))
    return found


def _collected(files: Files) -> list[Source]:
    """Files of several ranks that were copied into one folder, as `trace_view_3.json`."""
    ranks: dict[int, Files] = defaultdict(dict)
    for kind, paths in files.items():
        for path in paths:
            if match := _OF_A_RANK.match(path.name):
                ranks[int(match[1])][kind] = [path]
    found = [Source(min(own.values())[0], own, rank) for rank, own in sorted(ranks.items())]
    return found if len(found) > 1 else []


def _among(children: list[Path], depth: int, visits: Visits) -> Iterator[Source]:
    """What cannot be read is a source too, so that no rank goes missing without a word."""
    files = [p for p in children if p.name.lower().endswith((".json", ".gz")) and not p.is_dir()]
    shapes = {path: re.sub(r"\d+|\.gz$", "", path.name) for path in files}
    of_traces = {shapes[path] for path in files if _may_be_a_trace(path)}
    for child in children:
        if shapes.get(child) in of_traces:
            if not (child.suffix == ".gz" and child.with_suffix("") in shapes):  # unpacked since
                yield Source(child, {"trace": [child]}, _rank_of(child))
        elif child.suffix in (".pickle", ".pkl") and not of_traces and _may_be_a_snapshot(child):
            yield Source(child, {"snapshot": [child]}, _rank_of(child))
        elif child.is_dir() and depth < _DEEPEST and child.name != "FRAMEWORK":
            try:
                yield from _in_folder(child, depth + 1, visits)
            except OSError as error:
                yield Source(child, {}, problem=str(unreadable(error.filename or child, error)))


def _may_be_a_trace(path: Path) -> bool:
    try:
        return _is_named_as_trace(path) or (path.is_file() and TraceStream(path).is_trace())
    except TrainprobeError:
        return True


def _may_be_a_snapshot(path: Path) -> bool:
    try:
        return path.is_file() and is_snapshot(path)
    except TrainprobeError:
        return True


def _files_in(folders: list[Path]) -> Files:
    found: Files = defaultdict(list)
    for folder in filter(Path.is_dir, folders):
        for path in sorted(folder.iterdir()):
            is_twin = path.suffix == ".gz" and path.with_suffix("").exists()
            if (kind := kind_of(path.name)) and path.is_file() and not is_twin:
                found[kind].append(path)
    if partial := found.pop("partial trace", None):
        found.setdefault("trace", partial)
    return {kind: _latest_export(paths) for kind, paths in found.items()}


def _slice_number(path: Path) -> int:
    return int(match[1]) if (match := _SLICED.search(path.name)) else 0


def _latest_export(paths: list[Path]) -> list[Path]:
    """One folder can hold several exports of one capture, each perhaps in slices."""

    def stamp(path: Path) -> str:
        return match[1] if (match := _EXPORT_TIME.search(path.name)) else ""

    if not any(map(stamp, paths)):
        return paths
    # A slice has the time at which it was written, so an export ends where numbers stop falling.
    chosen: list[Path] = []
    for path in sorted(paths, key=lambda path: (stamp(path), _slice_number(path)), reverse=True):
        if chosen and (
            _slice_number(path) >= _slice_number(chosen[-1]) or "_slice" not in path.name
        ):
            break
        chosen.append(path)
    return chosen[::-1]
