"""The folder in which a user's trials and builds are kept, and a lock for work that fills it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainprobe.store.files import own_file

_POLL_SECONDS = 0.1


def user_cache() -> Path | None:
    """None for a user without a home."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trainprobe")
    return cache if cache.is_absolute() else None


@contextmanager
def exclusive(path: Path, seconds: float) -> Iterator[bool]:
    """Whether the lock was had in time. Raises OSError if its file cannot be made."""
    import fcntl

    descriptor, deadline = own_file(path, os.O_RDWR | os.O_CREAT), time.monotonic() + seconds
    try:
        is_locked = False
        with suppress(OSError):  # some network file systems have no locks
            while not is_locked and time.monotonic() < deadline:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    is_locked = True
                except BlockingIOError:
                    time.sleep(_POLL_SECONDS)
        yield is_locked
    finally:
        os.close(descriptor)
