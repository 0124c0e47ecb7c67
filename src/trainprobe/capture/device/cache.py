"""Keeps the results of a device's trials on disk, and lets one process at a time run them."""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from trainprobe.capture.device.child import TOTAL_SECONDS, Result, Status
from trainprobe.capture.user_cache import exclusive, user_cache
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.atomic import write_text
from trainprobe.store.files import read_bounded

# An accident can look like a fault, so even a crash is tried again on the next day.
FAILURE_SECONDS = 24 * 3600.0
_LASTING = (Status.WRONG, Status.RAISED, Status.CRASHED)
_MOST_BYTES = 1 << 16  # twenty dtypes, each with one line of text


class _Entry(msgspec.Struct):
    result: Result
    time: float
    is_lasting: bool


class ResultCache:
    """Of one path on one model of device. Without a folder to write to, it keeps nothing."""

    def __init__(self, identity: str) -> None:
        self._files = [folder / f"{identity}.json" for folder in _folders()]
        self._own = next((file for file in self._files if os.access(file.parent, os.W_OK)), None)

    def read(self, job_start: float) -> dict[str, Result]:
        """A temporary failure counts only if another rank has met it since `job_start`."""
        expired = time.time() - FAILURE_SECONDS
        return {
            dtype: entry.result
            for dtype, entry in self._entries().items()
            if entry.result.status is Status.PASSED
            or entry.time > (expired if entry.is_lasting else job_start)
        }

    def add(self, results: Mapping[str, Result]) -> None:
        entries = self._entries()
        for dtype, result in results.items():
            before = entries[dtype].result.status if dtype in entries else None
            if before is Status.PASSED and result.status in (Status.INTERRUPTED, Status.UNOPENED):
                continue
            # Once may be an overloaded machine.
            hung_twice = before is result.status is Status.HUNG
            entries[dtype] = _Entry(result, time.time(), hung_twice or result.status in _LASTING)
        if self._own is not None:
            with suppress(TrainprobeError):
                write_text(self._own, msgspec.json.encode(entries).decode())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Where the lock cannot be had, each process goes on by itself."""
        with ExitStack() as held:
            if self._own is not None and os.name == "posix":
                with suppress(OSError):
                    held.enter_context(exclusive(self._own.with_suffix(".lock"), TOTAL_SECONDS))
            yield

    def _entries(self) -> dict[str, _Entry]:
        found: list[tuple[str, _Entry]] = []
        for file in self._files:
            with suppress(TrainprobeError, ValueError, RecursionError):  # absent or damaged
                text = read_bounded(file, _MOST_BYTES)
                found += msgspec.json.decode(text, type=dict[str, _Entry]).items()
        return dict(sorted(found, key=lambda item: item[1].time))


def _folders() -> Iterator[Path]:
    """The user's cache. If that is read-only, also a private folder among the temporary files."""
    if cache := user_cache():
        with suppress(OSError):
            cache.mkdir(0o700, parents=True, exist_ok=True)
        yield cache
        if os.access(cache, os.W_OK):
            return
    with suppress(OSError, AttributeError):  # Windows has no user ids
        spare = Path(tempfile.gettempdir(), f"trainprobe-{os.getuid()}")
        spare.mkdir(0o700, exist_ok=True)
        if spare.lstat().st_uid == os.getuid():  # anybody could have made it
            yield spare
