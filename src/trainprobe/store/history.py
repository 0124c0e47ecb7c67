"""A monitor's files: one for each rank and start, in the frames of a run."""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.history import ROW, VECTOR, Block, Closing, History, Key, RankHistory, Series
from trainprobe.store import frames, soundness
from trainprobe.store.appending import AppendedFile
from trainprobe.store.files import make_folder, opened
from trainprobe.store.frames import DamageError, Frame, FrameType
from trainprobe.store.jobs import this_job
from trainprobe.store.redaction import redact_message
from trainprobe.store.space import Space

_VERSION = 1
_PREAMBLE = frames.PREAMBLE.pack(b"\x89trainwatch\n", _VERSION)
_FILE = re.compile(r"rank(\d{1,9})\.(\d{1,9})\.monitor")
_STEP = struct.Struct("<II?")  # rows, vectors, and whether a scaler skipped the update
_INDEX = np.dtype([(name, "i8") for name in ("part", *Frame._fields)])


class _Header(msgspec.Struct):
    rank: int
    world_size: int
    job: str = ""
    selected: list[tuple[int, int]] | None = None  # ranges of ranks; none means all


class _Closing(msgspec.Struct):
    step: int
    series: list[Series]
    rows: bytes  # as in a STEP frame


class _End(msgspec.Struct):
    problem: str = ""
    failure: str = ""  # of the training; a later start makes up for it
    closing: _Closing | None = None
    modules: dict[str, bool] = {}  # each pattern, and whether it matched


def history_files(folder: Path) -> dict[int, list[Path]]:
    """Each rank's files, oldest first."""
    found = defaultdict(list)
    matches = ((_FILE.fullmatch(path.name), path) for path in folder.glob("*.monitor"))
    for rank, _, path in sorted((int(m[1]), int(m[2]), path) for m, path in matches if m):
        found[rank].append(path)
    return dict(found)


class HistoryWriter:
    def __init__(
        self,
        folder: Path,
        rank: int,
        world_size: int,
        selected: Sequence[tuple[int, int]] = (),
        space: Space | None = None,
    ) -> None:
        self._space = space or Space(folder)
        earlier = history_files(make_folder(folder)).get(rank)
        number = int(earlier[-1].suffixes[0][1:]) + 1 if earlier else 0
        own = msgspec.msgpack.encode(
            _Header(rank, world_size, this_job(world_size), list(selected))
        )
        header = frames.pack(FrameType.HEADER, own)
        self._file = AppendedFile(folder / f"rank{rank}.{number}.monitor", _PREAMBLE + header)
        self._written = 0

    def append(self, series: Sequence[Series], block: Block) -> None:
        """`block` has one step, with its vectors."""
        data = b""
        if new := series[self._written :]:
            data = frames.pack(FrameType.TABLES, msgspec.msgpack.encode(new))
        self._written = len(series)
        data += frames.pack(FrameType.STEP, _packed(block), int(block.steps[0]))
        self._space.take(len(data))
        self._file.write(data)

    def close(
        self,
        problem: str,
        failure: str = "",
        closing: Closing | None = None,
        modules: Mapping[str, bool] | None = None,
    ) -> None:
        try:
            if self._file.is_open:
                last = None
                if closing is not None:
                    last = _Closing(closing.step, closing.series, _packed(closing.block))
                texts = redact_message(problem), redact_message(failure)
                end = msgspec.msgpack.encode(_End(*texts, last, dict(modules or {})))
                self._file.write(frames.pack(FrameType.END, end))
        finally:
            self._file.close()


def _packed(block: Block) -> bytes:
    assert block.vectors is not None
    rows, vectors = block.rows[0], block.vectors[0]
    measured = np.flatnonzero(rows["count"]).astype("<u4")
    with_vector = np.flatnonzero(vectors != np.zeros((), VECTOR)).astype("<u4")
    parts = measured, rows[measured], with_vector, vectors[with_vector]
    head = _STEP.pack(len(measured), len(with_vector), bool(block.skipped[0]))
    return b"".join((head, *(part.tobytes() for part in parts)))


class StoredRank:
    """A later start replaces the steps of earlier ones from its own first step on."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths, self._columns = paths, list[NDArray[np.int64]]()
        self._numbers: dict[Key, int] = {}
        self.series: list[Series] = []
        self.problems: list[str] = []
        self.world_size, self._index = 1, np.zeros(0, _INDEX)
        self.jobs: set[tuple[int, str]] = set()  # that have written it, by size and mark
        self.selected: list[tuple[int, int]] | None = None
        self.closing: Closing | None = None
        self.modules: dict[str, bool] = {}
        self._failure = ""
        for part, path in enumerate(paths):
            self._failure, self.closing = "the job is still running, or was killed", None
            own = self._scan(part, path)
            if len(own):
                self._index = np.append(self._index[self._index["step"] < own["step"][0]], own)
        self.steps: NDArray[np.int64] = self._index["step"].copy()
        if self._failure and len(self.steps) and not self.problems:
            self.problems.append(f"{self._failure} after step {self.steps[-1]:,}")

    def _scan(self, part: int, path: Path) -> NDArray[np.void]:
        index: list[tuple[int, ...]] = []
        columns = []
        with opened(path) as file:
            start = file.read(frames.PREAMBLE.size)
            if len(start) == frames.PREAMBLE.size and start != _PREAMBLE:
                raise TrainprobeError(
                    f"{path} is not a monitor's file of format {_VERSION}. "
                    "If a later trainprobe wrote it, upgrade."
                )
            try:
                for frame in frames.scan(file, len(start), os.fstat(file.fileno()).st_size):
                    if frame.type == FrameType.STEP:
                        if not (index[-1][2] if index else -1) < frame.step < soundness.MOST_STEPS:
                            raise DamageError(f"step {frame.step} is out of order")
                        index.append((part, *frame))
                    else:
                        columns += self._take(frame.type, frames.read(file, frame))
            except frames.DAMAGE as error:
                self.problems.append(f"{path.name} is damaged ({error}); the rest is left out")
        self._columns.append(np.array(columns, np.int64))
        return np.array(index, _INDEX)

    def _take(self, frame_type: int, payload: bytes) -> list[int]:
        """Returns the columns of the series that the frame adds."""
        decode, columns = msgspec.msgpack.decode, []
        if frame_type == FrameType.HEADER:
            header = decode(payload, type=_Header)
            soundness.check_rank(header.rank, header.world_size)
            self.world_size, self.selected = header.world_size, header.selected
            self.jobs.add((header.world_size, header.job))
        elif frame_type == FrameType.END:
            end = decode(payload, type=_End)
            self._failure, self.modules = redact_message(end.failure), end.modules
            self.closing = _unpacked(end.closing) if end.closing else None
            self.problems += [redact_message(end.problem)] * bool(end.problem)
        elif frame_type == FrameType.TABLES:
            for series in decode(payload, type=list[Series]):
                if not soundness.is_shape(series.shape):
                    raise DamageError("a tensor has an impossible shape")
                if self._numbers.setdefault(series.key, len(self.series)) == len(self.series):
                    self.series.append(series)
                columns.append(self._numbers[series.key])
        return columns

    def block(self, first: int, last: int, with_vectors: bool = False) -> Block:
        index = self._index[slice(*np.searchsorted(self.steps, [first, last + 1]))]
        shape = len(index), len(self.series)
        vectors = np.zeros(shape, VECTOR) if with_vectors else None
        block = Block(index["step"], np.zeros(shape, ROW), np.zeros(len(index), bool), vectors)
        for part in np.unique(index["part"]).tolist():
            path, is_damaged = self._paths[part], False
            with opened(path) as file:
                for at in np.flatnonzero(index["part"] == part).tolist():
                    try:
                        payload = frames.read(file, Frame(*index[at].item()[1:]))
                        _fill(block, at, payload, self._columns[part])
                    except (DamageError, ValueError, IndexError, struct.error):
                        is_damaged = True
            text = f"some steps of {path.name} are damaged"
            self.problems += [text] * (is_damaged and text not in self.problems)
        return block


def _unpacked(stored: _Closing) -> Closing:
    if not 0 <= stored.step < soundness.MOST_STEPS:
        raise DamageError(f"it closes at step {stored.step}")
    if not all(soundness.is_shape(series.shape) for series in stored.series):
        raise DamageError("a tensor has an impossible shape")
    shape = 1, len(stored.series)
    steps, rows, vectors = np.array([stored.step]), np.zeros(shape, ROW), np.zeros(shape, VECTOR)
    block = Block(steps, rows, np.zeros(1, bool), vectors)
    try:
        _fill(block, 0, stored.rows, np.arange(shape[1]))
    except (ValueError, IndexError, struct.error):
        raise DamageError("its last rows do not fit their series") from None
    return Closing(stored.series, block)


def _fill(block: Block, at: int, payload: bytes, columns: NDArray[np.int64]) -> None:
    rows, vectors, block.skipped[at] = _STEP.unpack_from(payload)
    offset = _STEP.size
    for table, count in (block.rows, rows), (block.vectors, vectors):
        if table is not None:
            # As plain bytes, which NumPy copies many times faster than fields.
            item = np.dtype(f"V{table.itemsize}")
            places = columns[np.frombuffer(payload, "<u4", count, offset)]
            table[at].view(item)[places] = np.frombuffer(payload, item, count, offset + 4 * count)
            offset += (4 + item.itemsize) * count


def open_stored_history(folder: Path) -> History | None:
    stored = {rank: StoredRank(paths) for rank, paths in history_files(folder).items()}
    if not stored:
        return None
    ranks: dict[int, RankHistory] = dict(stored)
    history = History(folder, ranks, max(each.world_size for each in stored.values()))
    first = next(iter(stored.values()))
    matched = {text for each in stored.values() for text, found in each.modules.items() if found}
    history.modules = list(first.modules)
    history.unmatched = [text for text in first.modules if text not in matched]
    if first.selected is not None:
        every = range(first.world_size)
        wanted = [every[low : high + 1] for low, high in first.selected] or [every]
        history.missing_ranks = sorted(set().union(*wanted) - stored.keys())
    # A job that resumes shares a rank with the one before it, or else begins at a later step.
    begun = [each for each in stored.values() if len(each.steps)]
    if any(o.steps[0] == begun[0].steps[0] and not o.jobs & begun[0].jobs for o in begun[1:]):
        history.problems.append("its ranks were monitored by different jobs")
    return history


def is_of_another_size(files: dict[int, list[Path]], world_size: int) -> bool:
    """Whether the first rank's files are those of a job with another number of ranks."""
    with suppress(TrainprobeError):
        first = StoredRank(next(iter(files.values()), [])[-1:])
        return any(size != world_size for size, _ in first.jobs)
    return False
