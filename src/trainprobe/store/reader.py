"""Reads runs step by step, keeping all that precedes any damage."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from numpy.typing import NDArray

from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path
from trainprobe.schema.records import (
    Header,
    Note,
    RunEnd,
    SavedTensor,
    Spec,
    StepPart,
    Tables,
    Value,
)
from trainprobe.schema.run import Run, Status, Step, nothing_saved
from trainprobe.store import frames, layout, soundness
from trainprobe.store.assembly import assemble, extend_tables
from trainprobe.store.files import opened
from trainprobe.store.frames import DamageError, Frame, FrameType
from trainprobe.store.jobs import StoredHeader
from trainprobe.store.redaction import redact_end
from trainprobe.store.tensors import TensorReader

_decode_part = msgspec.msgpack.Decoder(StepPart).decode
_LARGE_STEP = 32 << 20  # bytes in the file. As records, such a step would take over 200 MB.


class _NoHeaderError(TrainprobeError):
    """The file ends before its header does."""


class _Index:
    """A file's tables, and where its steps lie."""

    def __init__(self, path: Path, header: Header) -> None:
        self.tables = Tables()
        self.frames: dict[int, list[Frame]] = {}
        self.end: RunEnd | None = None
        self.damage = ""
        self.tensors = TensorReader(path)
        with opened(path) as file:
            present, listing, self.version = _read_start(file, path)
            if present != header:
                raise _replaced(path)
            try:
                for frame in listing:
                    self._take(file, frame)
            except frames.DAMAGE as error:
                self.damage = f"{path.name} is damaged ({error})"
        self.limits = soundness.Limits(self.tables)

    def _take(self, file: BinaryIO, frame: Frame) -> None:
        if self.end is not None or frame.type == FrameType.HEADER:
            raise DamageError(f"a frame out of place at byte {frame.offset:,}")
        if frame.type == FrameType.STEP:
            if not 0 <= frame.step < soundness.MOST_STEPS:
                raise DamageError(f"step {frame.step:,} is impossible")
            self.frames.setdefault(frame.step, []).append(frame)
        elif frame.type == FrameType.TABLES:
            more = msgspec.msgpack.decode(frames.read(file, frame), type=Tables)
            extend_tables(self.tables, more)
        elif frame.type == FrameType.END:
            self.end = redact_end(msgspec.msgpack.decode(frames.read(file, frame), type=RunEnd))


class StoredProcess:
    def __init__(self, path: Path, header: Header | None = None) -> None:
        self.path, self.header = path, header or read_header(path)

    @cached_property
    def _index(self) -> _Index:
        return _Index(self.path, self.header)

    @property
    def status(self) -> Status:
        index = self._index
        end = index.end or RunEnd("it was cut short (killed, out of disk space, or still running)")
        problem = index.damage or end.problem
        return Status(self.header, self.step_numbers, problem, end.notes, index.end is not None)

    @property
    def problem(self) -> str:
        return self.status.problem

    @property
    def notes(self) -> Sequence[Note]:
        return self.status.notes

    @property
    def tables(self) -> Tables:
        return self._index.tables

    @property
    def step_numbers(self) -> list[int]:
        return sorted(self._index.frames)

    @property
    def size(self) -> int:
        with opened(self.path) as file:
            return os.fstat(file.fileno()).st_size

    def step(self, number: int) -> Step:
        index = self._index
        if number not in index.frames:  # it was listed when a twin looked
            raise _replaced(self.path)
        listed, specs = index.frames[number], index.tables.specs
        is_large = sum(frame.length for frame in listed) > _LARGE_STEP
        step = Step(number, self.header.rank, index.tables, nothing_saved)
        with opened(self.path) as file:
            parts = (_decode_part(frames.read(file, frame)) for frame in listed)
            try:
                damage = assemble(step, parts, index.limits, is_large)
            except DamageError as error:
                step, damage = Step(number, step.rank, step.tables, nothing_saved), str(error)
        step.load = partial(_load, index.tensors, specs, step.values)
        if step.calls and step.end is None and index.end is not None and not index.end.problem:
            damage = damage or "its end is missing"
        if damage:
            step.end = None
            index.damage = f"{self.path.name} is damaged in step {number} ({damage})"
        if index.version == 1 and step.end and number == max(index.frames):  # it has no such mark
            step.end = msgspec.structs.replace(step.end, closed=True)
        return step

    def unread(self) -> "StoredProcess":
        return StoredProcess(self.path.absolute(), self.header)


def _load(
    tensors: TensorReader, specs: list[Spec], values: list[Value], saved: SavedTensor
) -> NDArray[Any]:
    return tensors(saved, specs[values[saved.value].spec])


def _replaced(path: Path) -> TrainprobeError:
    return TrainprobeError(f"{path} was replaced while it was read. Run the command again.")


def read_header(path: Path) -> StoredHeader:
    with opened(path) as file:
        return _read_start(file, path)[0]


def open_run(location: str | os.PathLike[str]) -> Run:
    """Open a run's folder, or one rank's file."""
    path = user_path(location)
    if path.is_file():
        only = StoredProcess(path)
        return Run(path, {only.header.rank: only})
    processes: dict[int, StoredProcess] = {}
    headers, problems = [], []
    for file in _files_of(path):
        try:
            header = read_header(file)
        except _NoHeaderError:
            problems.append(f"{file.name} was cut short before anything was recorded")
            continue
        headers.append(header)
        if processes.setdefault(header.rank, StoredProcess(file, header)).path != file:
            problems.append(f"two of its files hold rank {header.rank}")
    if headers:
        problems += _missing_ranks(headers, path)
    if len({header.job for header in headers} - {""}) > 1:
        problems.append("its ranks were recorded by different jobs")
    return Run(path, processes, tuple(problems))


def _files_of(folder: Path) -> list[Path]:
    try:
        files = list(layout.rank_files(folder).values())
        inner = [] if files else sorted({p.parent for p in folder.glob("*/rank*.trainprobe")})
    except OSError as error:
        raise TrainprobeError(
            f"cannot open the run {folder}: {error.strerror}. "
            "Give the folder that was passed to record() or to `trainprobe run -o`."
        ) from None
    if not files:
        remedy = "Record one with `trainprobe run -o FOLDER script.py`."
        if layout.is_monitored(folder):
            remedy = "It holds a monitored one, which `trainprobe trend` reads."
        elif inner:
            remedy = f"Did you mean {' or '.join(map(str, inner[:3]))}?"
        raise TrainprobeError(f"{folder} holds no run (no rank*.trainprobe file). {remedy}")
    return files


def _missing_ranks(headers: Sequence[Header], folder: Path) -> list[str]:
    first = headers[0]
    if any((h.world_size, h.options) != (first.world_size, first.options) for h in headers):
        raise TrainprobeError(
            f"{folder} mixes files of different runs. Move each run into a folder of its own."
        )
    present = {header.rank for header in headers}
    spans = first.options.get("ranks") or [[0, first.world_size - 1]]
    wanted = (r for low, high in spans for r in range(max(low, 0), min(high + 1, first.world_size)))
    missing = list(islice((rank for rank in wanted if rank not in present), 9))
    listed = ", ".join(map(str, missing[:8])) + (", ..." if len(missing) > 8 else "")
    return [f"it has no file for rank {listed} of {first.world_size}"] if missing else []


def _read_start(file: BinaryIO, path: Path) -> tuple[StoredHeader, Iterator[Frame], int]:
    preamble = file.read(frames.PREAMBLE.size)
    if not frames.MAGIC.startswith(preamble[: len(frames.MAGIC)]):
        raise TrainprobeError(
            f"{path} is not a trainprobe run. Give the folder that was recorded into; "
            "if you did, copy it again in binary mode."
        )
    empty = _NoHeaderError(f"{path} was cut short before anything was recorded. Record again.")
    if len(preamble) < frames.PREAMBLE.size:
        raise empty
    version = frames.PREAMBLE.unpack(preamble)[1]
    if not 1 <= version <= frames.VERSION:
        raise TrainprobeError(
            f"{path} has format version {version}, and this release reads 1 to {frames.VERSION}. "
            "Upgrade trainprobe."
        )
    listing = frames.scan(file, len(preamble), os.fstat(file.fileno()).st_size)
    try:
        first = next(listing, None)
        if first is None:
            raise empty
        header = msgspec.msgpack.decode(frames.read(file, first), type=StoredHeader)
        soundness.check_header(header)
        return header, listing, version
    except frames.DAMAGE as error:
        raise TrainprobeError(
            f"the header of {path} is damaged ({error}). Copy or record the run again."
        ) from None
