"""Lets a file or a signal ask a running job to record some steps.

The ranks do not communicate. The first to see the request takes it by renaming it, chooses steps
that the others have not reached, and adds those to a list that all of them read.
"""

import os
import signal
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType

from trainprobe.capture.options import Spans, parse_numbers
from trainprobe.schema.errors import TrainprobeError, say, warn
from trainprobe.store.files import own_file, read_bounded

REQUEST, USUAL_STEPS = "record", 3
_TAKEN, _LIST = "record.taken", "record.steps"
_POLL_SECONDS = 0.5
_LEAD_SECONDS = 3.0  # for the other ranks to see the list
_MOST_BYTES = 1 << 20


class Requests:
    def __init__(self, folder: Path, count: int, world_size: int) -> None:
        """`count` is the number of steps for a request that names none."""
        self.spans: list[tuple[int, int]] = []
        self._folder, self._count, self._is_job = folder, count or USUAL_STEPS, world_size > 1
        self._polled = time.monotonic(), 0
        self._read = len(self._listed())  # an earlier job's

    def __contains__(self, step: int) -> bool:
        return any(low <= step <= high for low, high in self.spans)

    def reach(self, step: int) -> bool:
        """Whether this step or a later one is asked for."""
        return any(step <= high for _, high in self.spans)

    def poll(self, step: int) -> None:
        """`step` is about to begin."""
        now, (then, step_then) = time.monotonic(), self._polled
        if now - then < _POLL_SECONDS:
            return
        self._polled = now, step
        self._read_list()
        try:
            os.replace(self._folder / REQUEST, self._folder / _TAKEN)
        except OSError:  # there is none, or another rank has taken it
            return
        lead = 2 + int(_LEAD_SECONDS * (step - step_then) / (now - then))
        try:
            self._grant(step, step + lead * self._is_job)
        except (OSError, TrainprobeError) as error:
            warn(f"{self._folder / REQUEST} is ignored: {getattr(error, 'strerror', error)}")

    def _grant(self, step: int, first: int) -> None:
        from trainprobe.formats.text import read_text

        path = self._folder / _TAKEN
        words = read_text(path, _MOST_BYTES).replace(" -", "-").replace("- ", "-")
        path.unlink()
        if text := ",".join(words.replace(",", " ").split()):
            spans = parse_numbers("its steps", text).spans
            spans = tuple((max(low, first), high) for low, high in spans if high >= first)
            if not spans:
                raise TrainprobeError(f"its steps are past. Name steps from {first} on, or none.")
        elif self.reach(step):
            return  # a signal has reached several of the job's processes
        else:
            spans = ((first, first + self._count - 1),)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with open(own_file(self._folder / _LIST, flags), "wb") as listed:
            listed.write(f"{Spans(spans)}\n".encode())
        self._read_list()
        say(f"recording step {Spans(spans)}, as requested")

    def _read_list(self) -> None:
        lines = self._listed()
        for line in lines[self._read :]:
            with suppress(TrainprobeError):
                self.spans += parse_numbers(_LIST, line.decode(errors="replace")).spans
        self._read = len(lines)

    def _listed(self) -> list[bytes]:
        try:
            return read_bounded(self._folder / _LIST, _MOST_BYTES).split(b"\n")[:-1]
        except TrainprobeError:
            return []


def request_on_signal(folder: Path, undo: ExitStack) -> None:
    """SIGUSR2 makes the file. A handler that the script has set before is still called."""
    if not hasattr(signal, "SIGUSR2") or threading.current_thread() is not threading.main_thread():
        return
    earlier = signal.getsignal(signal.SIGUSR2)

    def on_signal(number: int, frame: FrameType | None) -> None:
        with suppress(OSError):
            os.close(own_file(folder / REQUEST, os.O_WRONLY | os.O_CREAT))
        if callable(earlier):
            earlier(number, frame)

    def restore() -> None:
        if signal.getsignal(signal.SIGUSR2) is on_signal:
            with suppress(ValueError):  # on another thread
                # A late signal must not end a job that is saving its last checkpoint.
                signal.signal(signal.SIGUSR2, earlier if callable(earlier) else signal.SIG_IGN)

    signal.signal(signal.SIGUSR2, on_signal)
    undo.callback(restore)
