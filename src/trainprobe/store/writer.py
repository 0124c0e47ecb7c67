"""Appends one process's records to its file."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.hidden import holds_hidden
from trainprobe.schema.records import (
    NONE,
    Header,
    Kind,
    RunEnd,
    StepPart,
    Tables,
    count_calls,
    decoded,
)
from trainprobe.store import frames, layout
from trainprobe.store.appending import AppendedFile
from trainprobe.store.claims import Claim
from trainprobe.store.files import make_folder
from trainprobe.store.frames import FrameType
from trainprobe.store.job_warnings import forget_warnings
from trainprobe.store.jobs import of_this_job
from trainprobe.store.reader import read_header
from trainprobe.store.redaction import redact_end, redact_part, redact_tables
from trainprobe.store.space import Space


class ProcessWriter:
    def __init__(
        self,
        folder: Path,
        header: Header,
        overwrite: bool,
        claim: Claim | None = None,
        space: Space | None = None,
    ) -> None:
        """With a claim, the file is made by the first `hold`, step or end."""
        self.path = layout.rank_file(folder, header.rank)
        self._encode = msgspec.msgpack.Encoder().encode
        self._redactor = _Redactor()
        self._header = of_this_job(header) if header.world_size > 1 else header
        self._overwrite, self._claim = overwrite, claim
        self.space = space or Space(folder)
        self._file: AppendedFile | None = None
        self._start = frames.PREAMBLE.pack(frames.MAGIC, frames.VERSION)
        self._start += frames.pack(FrameType.HEADER, self._encode(self._header))
        if claim is None:
            self._create()

    def hold(self, is_update: bool = False) -> None:
        """Raises NotClaimedError if the run is not this process's to write."""
        if self._claim is not None:
            self._claim.hold(self._create, is_update)

    def append(self, frame_type: FrameType, record: msgspec.Struct, step: int = 0) -> None:
        frame = frames.pack(frame_type, self._encode(self._redactor(record, step)), step)
        if self._file is not None or frame_type != FrameType.TABLES:
            self.hold()
        if frame_type == FrameType.STEP:  # the end is always written, to say why it came
            self.space.take(len(frame))
        if self._file is None:
            self._start += frame
        else:
            self._file.write(frame)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _create(self) -> None:
        with _refused_if_unusable(folder := self.path.parent):
            _make_room(make_folder(folder), self._header, self._overwrite)
            self._file = AppendedFile(self.path, self._start)


def prepare_folder(folder: Path, header: Header, overwrite: bool) -> None:
    """Refuse or clear it as a writer would, without making a file that another job could meet."""
    with _refused_if_unusable(folder):
        _make_room(make_folder(folder), header, overwrite)
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(frames.MAGIC)


@contextmanager
def _refused_if_unusable(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, FileExistsError) and folder.is_dir():
            raise _occupied(folder) from None
        cause = "it is a file" if folder.is_file() else error.strerror
        raise TrainprobeError(
            f"cannot record into {folder}: {cause}. Choose a folder that you can write to."
        ) from None


class _Redactor:
    """Hides the text in records, in the order in which they are written."""

    def __init__(self) -> None:
        self._signatures = self._calls = 0
        self._step = NONE
        self._signatures_with_text: set[int] = set()
        self._calls_with_text: set[int] = set()

    def __call__(self, record: msgspec.Struct, step: int) -> msgspec.Struct:
        if isinstance(record, Tables):
            return self._tables(record)
        if isinstance(record, StepPart):
            return self._part(record, step)
        return redact_end(record) if isinstance(record, RunEnd) else record

    def _tables(self, tables: Tables) -> Tables:
        tables = redact_tables(tables)
        for index, signature in enumerate(tables.signatures, self._signatures):
            if signature.kind == Kind.OPERATOR and holds_hidden(signature.arguments):
                self._signatures_with_text.add(index)
        self._signatures += len(tables.signatures)
        return tables

    def _part(self, part: StepPart, step: int) -> StepPart:
        if step != self._step:
            self._step, self._calls, self._calls_with_text = step, 0, set()
        if with_text := self._signatures_with_text:
            calls = enumerate(decoded(part).calls, self._calls)
            self._calls_with_text.update(n for n, call in calls if call.signature in with_text)
        self._calls += count_calls(part)
        return redact_part(part, self._calls_with_text.__contains__)


def _make_room(folder: Path, header: Header, overwrite: bool) -> None:
    """Refuse or remove the files of another run, and leave those of this job's other ranks."""
    if layout.is_monitored(folder):  # the two would share their configurations
        raise TrainprobeError(f"{folder} holds a monitored run. Record into another folder.")
    files = layout.rank_files(folder)
    # Rank 0 looks at every file. The others look at a few, or a large job would open N^2.
    ranks = list(files) if header.rank == 0 else [header.rank, *list(files)[:2], *list(files)[-2:]]
    for rank in dict.fromkeys(ranks):
        may_be_peer = rank != header.rank and rank < header.world_size
        if rank not in files or (may_be_peer and _is_peer(files[rank], header)):
            continue
        if not overwrite:
            raise _occupied(folder)
        files[rank].unlink(missing_ok=True)  # its number may be written with zeros
        layout.remove_rank(folder, rank)
        forget_warnings(folder)


def _is_peer(path: Path, header: Header) -> bool:
    try:
        other = read_header(path)
    except TrainprobeError:
        return True  # a peer may be writing its header right now
    return (other.world_size, other.options) == (header.world_size, header.options)


def _occupied(folder: Path) -> TrainprobeError:
    return TrainprobeError(
        f"{folder} already holds a run. Choose another folder, "
        "or replace the run with overwrite=True (--overwrite)."
    )
