"""Stops a process's writing while its disk still has room for the training's checkpoints."""

import errno
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# The checkpoint that is being written, beside the latest and the best.
_CHECKPOINTS = 3
# For a checkpoint's headers, and whatever else it holds, such as generators' states.
_OVERHEAD = 1.05
# Room for further checkpoints is kept only if that leaves a tenth of the disk's room to record in.
_MOST_FOR_SPARES = 0.9
# For the logs and other small files of a job whose recording has an end of its own.
_SMALL_FILES = 1 << 30
# Asking a network file system can take milliseconds, so it gets at most 2% of the time.
_PAUSE_FACTOR = 50
# Between two looks, the job's writers use at most this share of what was left to them.
_UNSEEN_SHARE = 1 / 16


class NoRoomError(OSError):
    def __init__(self, free: int, reserve: int) -> None:
        super().__init__(
            errno.ENOSPC,
            f"the disk has {_megabytes(free)} free, and {_megabytes(reserve)} are kept for the "
            "training's checkpoints and other files",
        )

    def __repr__(self) -> str:
        return str(self.strerror)


class Checkpoint(NamedTuple):
    """What one rank holds, in bytes."""

    weights: int = 0  # with buffers
    state: int = 0  # of optimizers
    expected_state: int = 0  # while no optimizer has made its own


class Space:
    def __init__(
        self,
        folder: Path,
        world_size: int = 1,
        writers: int = 1,
        has_end: bool = False,
        reserve: int | None = None,
    ) -> None:
        """`writers` ranks write about as much as this one. A given `reserve` replaces the rule."""
        self.checkpoint = Checkpoint()
        self._folder, self._world_size, self._writers = folder, world_size, writers
        self._has_end, self._given = has_end, reserve
        self._written = self._free = self._unseen = 0
        self._due = 0.0
        self._refusal: tuple[int, int] | None = None

    def take(self, size: int) -> None:
        """Called before `size` bytes are written. Raises NoRoomError, from then on."""
        size *= self._writers
        if self._refusal is None:
            is_much = self._unseen + size > _UNSEEN_SHARE * (self._free - self._reserve())
            if is_much or time.monotonic() >= self._due:
                self._look(size)
        if self._refusal is not None:
            raise NoRoomError(*self._refusal)
        self._written += size
        self._unseen += size

    def _look(self, size: int) -> None:
        start = time.monotonic()
        with suppress(OSError, StopIteration):  # then the write itself says what is wrong
            usage = shutil.disk_usage(
                next(filter(Path.exists, (self._folder, *self._folder.parents)))
            )
            if usage.total:  # some mounted object stores report nothing
                self._free, self._unseen = usage.free, 0
                if usage.free - size < (reserve := self._reserve()):
                    self._refusal = usage.free, reserve
        self._due = start + _PAUSE_FACTOR * (time.monotonic() - start)

    def _reserve(self) -> int:
        """A checkpoint that would not fit even without our files must be meant for another disk."""
        if self._given is not None:
            return self._given
        room = self._free + self._written - self._unseen
        weights, state, expected_state = self.checkpoint
        # Whether each rank saves, or one for all, is not known.
        sizes = weights, weights + state, (weights + state) * self._world_size
        needs = [size * _OVERHEAD for size in sizes if size <= room]
        whole = (weights + max(state, expected_state)) * self._world_size * _OVERHEAD
        spares = (whole * count for count in range(1, _CHECKPOINTS + 1))
        needs += [size for size in spares if size <= _MOST_FOR_SPARES * room]
        # A job may keep every checkpoint, so a recording without an end leaves it half.
        return int(max([min(room / 2, _SMALL_FILES) if self._has_end else room / 2, *needs]))


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
