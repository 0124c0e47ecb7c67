"""The one file that a process appends its frames to."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from trainprobe.store.files import FILE_MODE

_open_files: dict[Path, "AppendedFile"] = {}


class AppendedFile:
    """Unbuffered, so that a kill loses nothing and a forked child writes nothing a second time."""

    def __init__(self, path: Path, start: bytes) -> None:
        self.path, self.process = path, os.getpid()
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        self._descriptor = os.open(path, flags, FILE_MODE)
        _open_files[path] = self
        try:
            self.write(start)
        except OSError:
            with suppress(OSError):
                path.unlink()
            raise

    @property
    def is_open(self) -> bool:
        return self._descriptor >= 0

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            self.require_in_place()
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except BaseException:
            self.close()  # nothing may follow a torn frame: readers take it for the end
            raise

    def require_in_place(self) -> None:
        """A job whose file was overwritten must leave the new run's other files alone."""
        own = os.fstat(self._descriptor)
        if own.st_nlink:  # some file systems count no links, so 0 alone proves nothing
            return
        with suppress(FileNotFoundError):
            if os.path.samestat(own, self.path.stat()):
                return
        raise OSError(errno.ESTALE, f"{self.path.name} was removed, or replaced by another job")

    def close(self) -> None:
        if self.is_open:
            descriptor, self._descriptor = self._descriptor, -1
            if _open_files.get(self.path) is self:
                del _open_files[self.path]
            os.close(descriptor)


def require_in_place(folder: Path) -> None:
    """Raises OSError if a file that this process appends to in `folder` is no longer there."""
    for path, file in list(_open_files.items()):
        if path.parent == folder and file.process == os.getpid():  # not one inherited by a fork
            file.require_in_place()
