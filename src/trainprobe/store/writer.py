"""Appends one process's records to its file."""

import os
import shutil
from pathlib import Path

import msgspec

from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import Header
from trainprobe.store import frames, layout
from trainprobe.store.frames import FrameType
from trainprobe.store.job_warnings import forget_warnings
from trainprobe.store.reader import read_header


class ProcessWriter:
    """Unbuffered, so that a forked child has nothing to write a second time."""

    def __init__(self, folder: Path, header: Header, overwrite: bool) -> None:
        self.path = layout.rank_file(folder, header.rank)
        self._encode = msgspec.msgpack.Encoder().encode
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _make_room(folder, header, overwrite)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
            self._descriptor = os.open(self.path, flags, 0o664)
            try:
                preamble = frames.PREAMBLE.pack(frames.MAGIC, frames.VERSION)
                self._write(preamble + frames.pack(FrameType.HEADER, self._encode(header)))
            except OSError:
                self.close()
                self.path.unlink()
                raise
        except OSError as error:
            if isinstance(error, FileExistsError) and folder.is_dir():
                raise _occupied(folder) from None
            cause = "it is a file" if folder.is_file() else error.strerror
            raise TrainprobeError(
                f"cannot record into {folder}: {cause}. Choose a folder that you can write to."
            ) from None

    def append(self, frame_type: FrameType, record: msgspec.Struct, step: int = 0) -> None:
        self._write(frames.pack(frame_type, self._encode(record), step))

    def close(self) -> None:
        if self._descriptor >= 0:
            descriptor, self._descriptor = self._descriptor, -1
            os.close(descriptor)

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except BaseException:
            # Nothing may follow a torn frame: readers take it for the end of the file.
            self.close()
            raise


def _make_room(folder: Path, header: Header, overwrite: bool) -> None:
    """Refuse or remove the files of another run, and leave those of this job's other ranks."""
    files = layout.rank_files(folder)
    # Rank 0 looks at every file. The others look at a few, or a large job would open N^2.
    ranks = list(files) if header.rank == 0 else [header.rank, *list(files)[:2], *list(files)[-2:]]
    for rank in dict.fromkeys(ranks):
        if rank not in files or (rank != header.rank and _is_peer(files[rank], header)):
            continue
        if not overwrite:
            raise _occupied(folder)
        files[rank].unlink(missing_ok=True)
        layout.setup_file(folder, rank).unlink(missing_ok=True)
        forget_warnings(folder)
        tensors = layout.tensor_folder(files[rank])
        if tensors.is_symlink():
            tensors.unlink()
        else:
            shutil.rmtree(tensors, ignore_errors=True)


def _is_peer(path: Path, header: Header) -> bool:
    try:
        other = read_header(path)
    except TrainprobeError:
        return header.world_size > 1  # a peer may be writing its header right now
    return (other.world_size, other.options) == (header.world_size, header.options)


def _occupied(folder: Path) -> TrainprobeError:
    return TrainprobeError(
        f"{folder} already holds a run. Choose another folder, "
        "or replace the run with overwrite=True (--overwrite)."
    )
