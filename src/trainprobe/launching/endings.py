"""Lets the script wait for the programs that write its run, and ask those that never end to close.

A program locks a file in the shared folder while it writes, so its death releases it too.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_PATIENCE_SECONDS = 10.0  # for a program that has more to do than to exit
_BUSY_SECONDS = 2.0  # a task's result reaches its caller a moment before the worker is idle
_POLL_SECONDS = 0.02
_PREFIX = "writing."


class Writing:
    """The lock of one program."""

    def __init__(self, folder: Path | None, name: str = "") -> None:
        self._descriptor: int | None = None
        if folder is not None and os.name == "posix":
            with suppress(OSError):  # the script has ended
                file = folder / f"{_PREFIX}{os.getpid()}.{name}"
                self._descriptor = os.open(file, os.O_RDWR | os.O_CREAT)
                os.lockf(self._descriptor, os.F_LOCK, 0)

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def close_when_asked(self, is_idle: Callable[[], bool], close: Callable[[str], None]) -> None:
        """A worker that stays busy is left as it is: its run is cut short."""

        def watch(descriptor: int) -> None:
            while not (request := os.pread(descriptor, 1000, 0)):
                time.sleep(5 * _POLL_SECONDS)
            try:
                if _comes_true(is_idle, _BUSY_SECONDS):
                    close(request.decode().strip())
            finally:
                self.release()

        if self._descriptor is not None:
            arguments = [self._descriptor]
            threading.Thread(target=watch, args=arguments, name="trainprobe", daemon=True).start()


def await_programs(folder: Path | None, error: BaseException | None, name: str = "*") -> None:
    """Asks those called `name` to close, as the script's `error` would end its own recording."""
    others = [
        file
        for file in (folder.glob(f"{_PREFIX}*.{name}") if folder else ())
        # After an error, ranks may hang in a collective until the script has gone.
        if not file.name.startswith(f"{_PREFIX}{os.getpid()}.")
        and not (file.name.endswith(".") and _problem(error))
    ]
    for file in others:
        with suppress(OSError), file.open("r+") as request:
            request.write(f"{_problem(error)}\n")
    # Closing a step reads all weights again, and a worker that was asked releases its lock anyway.
    patience = _PATIENCE_SECONDS * (1 if all(file.name.endswith(".") for file in others) else 30)
    _comes_true(lambda: not any(map(_is_locked, others)), patience)


def _problem(error: BaseException | None) -> str:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return ""
    return f"the script that started it raised {type(error).__name__}"


def _is_locked(file: Path) -> bool:
    with suppress(FileNotFoundError), file.open("r+b") as opened:
        try:
            os.lockf(opened.fileno(), os.F_TEST, 0)
        except OSError:
            return True
    return False


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_true := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return is_true
