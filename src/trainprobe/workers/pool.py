"""Worker processes that leave Ctrl-C to their parent, and end when it does."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_SET_PARENT_DEATH_SIGNAL = 1


class Pool:
    """Unlike multiprocessing, loky neither forks a training's threads nor runs its script again."""

    def __init__(self, workers: int, environment: dict[str, str]) -> None:
        from multiprocessing import resource_tracker

        import loky

        with starting_workers():
            if os.name == "posix":  # starting it later would lift the mask of the first workers
                resource_tracker.ensure_running()
            self._pool = loky.ProcessPoolExecutor(
                workers, env=environment, initializer=end_with, initargs=(os.getpid(),)
            )
        self._has_started = False

    def submit(self, work: Callable[..., Any], *arguments: Any) -> Any:
        if self._has_started:
            return self._pool.submit(work, *arguments)
        self._has_started = True
        with starting_workers():
            return self._pool.submit(work, *arguments)

    def kill(self) -> None:
        with starting_workers():  # a second Ctrl-C must not cut this short
            self._pool.shutdown(wait=True, kill_workers=True)


@contextmanager
def starting_workers() -> Iterator[None]:
    """A process that starts inside never gets SIGINT. Our own signals wait until the block ends."""
    caught: list[int] = []

    def hand_on() -> None:
        if caught:
            signal.raise_signal(caught[0])

    with ExitStack() as undo:
        undo.callback(hand_on)
        for number in signal.SIGINT, signal.SIGTERM:
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and callable(signal.getsignal(number)):
                before = signal.signal(number, lambda got, _: caught.append(got))
                undo.callback(signal.signal, number, before)
        if hasattr(signal, "pthread_sigmask"):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def end_with(parent: int) -> None:
    """Called in a worker. On Linux it ends with the thread that started it, whatever it does."""
    if os.name != "posix":
        return
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
