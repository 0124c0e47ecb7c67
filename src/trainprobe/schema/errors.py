"""The errors and the warning that users see."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_job: list[tuple[int, Callable[[str], bool]]] = []


class TrainprobeError(Exception):
    """Bad input or usage. The message names the file, the cause and the remedy."""


class DivergenceError(Exception):
    """Ends a training that was recorded with `against` and `stop=True`. Has the `verdict`."""

    def __init__(self, verdict: Any) -> None:
        super().__init__(verdict)
        self.verdict = verdict


class TrainprobeWarning(UserWarning):
    """Something was not recorded as asked. The training is not affected."""


@contextmanager
def warning_once_per_job(rank: int, is_first: Callable[[str], bool]) -> Iterator[None]:
    _job.append((rank, is_first))
    try:
        yield
    finally:
        _job.clear()


def say(message: str) -> None:
    """Print a line on stderr from inside a training, without ever raising."""
    with suppress(OSError, ValueError):  # stderr may be closed, or lead to a full disk
        print(f"trainprobe: {message}", file=sys.stderr, flush=True)


def say_stored(folder: object) -> None:
    """An unedited script may go on for days, and its user need not wait for that."""
    say(f"the chosen steps are in {folder}. The script goes on, and may be stopped.")


def warn(message: str, topic: str = "") -> None:
    """Warn without ever raising, even where warnings are turned into errors.

    A job's ranks give one warning for each `topic`, or else for each text.
    """
    for rank, is_first in _job:
        if not is_first(topic or message):
            return
        message = f"on rank {rank}, and perhaps others: {message}"
    with suppress(OSError, ValueError):  # stderr may be closed, or lead to a full disk
        try:
            warnings.warn(f"trainprobe: {message}", TrainprobeWarning, stacklevel=2)
        except TrainprobeWarning:
            say(message)
