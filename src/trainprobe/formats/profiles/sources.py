"""Finds the captures under a path, and the files of each."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainprobe.formats.profiles.memory_records import slices_in
from trainprobe.formats.profiles.trace_stream import TraceStream
from trainprobe.schema.errors import TrainprobeError

_DEEPEST = 4
_OUTPUT, _EXPORTS = "ASCEND_PROFILER_OUTPUT", "mindstudio_profiler_output"
_TIME = r"(?:_slice_\d+)?(?:_\d+)*"
_KINDS = {
    "kernels": rf"(kernel_details|op_summary){_TIME}\.csv",
    "trace": rf"(trace_view|msprof){_TIME}\.json(\.gz)?",
    "partial trace": rf"(task_time|hccl|step_trace){_TIME}\.json(\.gz)?",
    "database": rf"(ascend_pytorch_profiler|ascend_mindspore_profiler|msprof){_TIME}\.db",
    "analysis": r"analysis\.db",
    "exchanges": r"communication\.json",
    "matrix": r"communication_matrix\.json",
    "steps": r"step_trace_time\.csv",
    "blocks": rf"operator_memory{_TIME}\.csv",
    "usage": rf"memory_record{_TIME}\.csv",
    "information": r"profiler_info(_\d+)?\.json",
    "metadata": r"profiler_metadata\.json",
}
_EXPORT_TIME = re.compile(r"_(\d{14,17})\.")
_SLICED = re.compile(r"_slice_\d+")


@dataclass(frozen=True)
class Source:
    path: Path
    files: dict[str, list[Path]]
    rank: int | None = None  # as far as names tell

    @property
    def size(self) -> int:
        return sum(
            path.stat().st_size * (1 + 15 * (path.suffix == ".gz"))
            for paths in self.files.values()
            for path in paths
        )


def find_sources(location: str | os.PathLike[str]) -> list[Source]:
    path = Path(location).expanduser().absolute()
    try:
        sources = list(_of_file(path) if not path.is_dir() else _in_folder(path, 0))
    except OSError as error:
        raise TrainprobeError(
            f"cannot read {error.filename or path}: {error.strerror}. Check the path."
        ) from None
    if not sources:
        raise TrainprobeError(
            f"{path} {'holds no' if path.is_dir() else 'is not a'} capture that trainprobe knows. "
            "Give a trace of torch.profiler, a folder that msprof, torch_npu or MindSpore has "
            "exported, or a folder of those."
        )
    return sources


def _kind(name: str) -> str | None:
    return next(
        (kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name, re.IGNORECASE)),
        None,
    )


def _rank_in(name: str) -> int | None:
    match = re.search(r"(?:rank|device)[-_]?(\d{1,7})(?!\d)", name, re.IGNORECASE)
    return int(match[1]) if match else None


def _of_file(path: Path) -> Iterator[Source]:
    kind = _kind(path.name) or {".csv": "kernels", ".db": "database"}.get(path.suffix.lower())
    path.stat()
    if kind not in (None, "trace", "partial trace", "information", "metadata"):
        yield Source(path, {str(kind): [path]}, _rank_in(path.name))
    elif path.is_file() and TraceStream(path).is_trace():
        yield Source(path, {"trace": [path]}, _rank_in(path.name))


def _in_folder(folder: Path, depth: int) -> Iterator[Source]:
    children = sorted(
        (p for p in folder.iterdir() if not p.name.startswith((".", "__"))),
        key=lambda p: re.sub(r"\d+", lambda m: m[0].zfill(20), p.name),
    )
    devices = [p for p in children if re.fullmatch(r"device_\d+", p.name) and p.is_dir()]
    exported = [p for p in children if p.name in (_OUTPUT, _EXPORTS)]
    if folder.name in (_OUTPUT, _EXPORTS):
        exported = [folder.parent]
    host = [
        folder / "host" / "data",
        *(p / "host" / "data" for p in children if p.name.startswith("PROF_") and exported),
    ]
    records = [data for data in host if slices_in(data, "task_memory_info")][:1]
    own = _files_in(
        [*exported, folder, folder / "analyze", folder / "timeline", folder / "summary"]
    ) | ({"records": records} if records else {})
    # A current export has all of its devices; one of 2023 has a folder for each.
    old = (
        []
        if exported
        else [(d, files) for d in devices if (files := _files_in([d / "timeline", d / "summary"]))]
    )
    for number, (device, files) in enumerate(old):
        yield Source(device, files | (own if number == 0 else {}), _rank_in(device.name))
    if old:
        return
    if own.keys() - {"information", "metadata"}:
        names = [
            folder.name,
            folder.parent.name * (folder.name == _OUTPUT),
            *(d.name for d in devices[:1]),
        ]
        yield Source(folder, own, next((r for r in map(_rank_in, names) if r is not None), None))
        return
    for child in children:
        if child.is_dir() and depth < _DEEPEST and child.name != "FRAMEWORK":
            yield from _in_folder(child, depth + 1)
        elif child.name.lower().endswith((".json", ".gz")) and child.is_file():
            yield from _of_file(child)


def _files_in(folders: list[Path]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = defaultdict(list)
    for path in (
        path for folder in folders if folder.is_dir() for path in sorted(folder.iterdir())
    ):
        is_twin = path.suffix == ".gz" and path.with_suffix("").exists()
        if (kind := _kind(path.name)) and path.is_file() and not is_twin:
            found[kind].append(path)
    if partial := found.pop("partial trace", None):
        found.setdefault("trace", partial)
    return {kind: _latest_export(paths) for kind, paths in found.items()}


def _latest_export(paths: list[Path]) -> list[Path]:
    """One folder can hold several exports of one capture, each perhaps in slices."""

    def stamp(path: Path) -> str:
        return match[1] if (match := _EXPORT_TIME.search(path.name)) else ""

    if not any(map(stamp, paths)):
        return paths
    latest = max(paths, key=stamp)
    if not _SLICED.search(latest.name):
        return [latest]
    slices = {
        match[0]: path for path in sorted(paths, key=stamp) if (match := _SLICED.search(path.name))
    }
    return [slices[name] for name in sorted(slices, key=lambda name: int(name[7:]))]
