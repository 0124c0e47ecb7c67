"""Worker processes for requests that may crash or hang. Only that request is lost."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.machine import usable_cores
from trainprobe.workers.pool import starting_workers

Request = TypeVar("Request")
Answer = TypeVar("Answer")
# Also returns whether the process can go on: after a device fault, every later call would fail.
Serve = Callable[[Request], tuple[Answer, bool]]

_SIGNALS = {int(each): each.name for each in signal.Signals}
_NO_ANSWER = object()

_TUNING = {
    # Threads that spin while they wait slow a busy machine down many times.
    "OMP_WAIT_POLICY": "PASSIVE",
    # glibc would hand each large tensor back to the kernel, and fault its pages in again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str((1 << 31) - 1),
}


@dataclass(frozen=True)
class Lost:
    """Stands for the answer of a request that crashed its process, or took too long."""

    reason: str
    is_crash: bool


class Worker(Generic[Request, Answer]):
    """One process, which is started again whenever it has ended.

    `start` is pickled and called there; a TrainprobeError that it raises is raised here. `peers` is
    the number of workers that share the cores.
    """

    def __init__(
        self, start: Callable[[], Serve[Request, Answer]], timeout: float, peers: int = 1
    ) -> None:
        self._start, self._timeout, self._peers = start, timeout, peers
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def ask(self, request: Request) -> Answer | Lost:
        is_fresh = self._process is None
        process = self._process or self._started()
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(self._timeout, expire)
        timer.daemon = True
        timer.start()
        answer: Answer = _collective(process, request)
        timer.cancel()
        if answer is not _NO_ANSWER:
            return answer
        code, self._process = process.wait(), None
        if expired.is_set():
            return Lost(f"it did not finish in {self._timeout:g} s: raise --timeout", False)
        if not is_fresh and not self._is_closed:  # an earlier request may have done the damage
            return self.ask(request)
        return Lost(f"it crashed ({_ending(code)})", True)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if process := self._process:
            process.kill()
            process.wait()

    def _started(self) -> "subprocess.Popen[bytes]":
        threads = str(max(usable_cores() // self._peers, 1))
        with tempfile.TemporaryFile() as log:
            with self._lock, starting_workers():
                if self._is_closed:
                    raise TrainprobeError("the check was stopped")
                self._process = process = subprocess.Popen(
                    [sys.executable, "-m", "trainprobe.workers.serving", str(os.getpid())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env={"OMP_NUM_THREADS": threads, **_TUNING, **os.environ},
                )
            if (refusal := _collective(process, self._start)) is _NO_ANSWER:
                ending = _ending(process.wait())
                log.seek(0)
                last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                hint = "Memory may be short: try fewer workers."
                refusal = f"a worker could not start ({ending}). {last or hint}"
        if refusal:
            raise TrainprobeError(refusal)
        return process


def ask_all(
    workers: Sequence[Worker[Request, Answer]], requests: Sequence[Request], in_order: bool
) -> Generator[tuple[Request, Answer | Lost], None, None]:
    """Yields each request with its answer, in order or as they finish, and closes the workers."""
    idle: queue.SimpleQueue[Worker[Request, Answer]] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def ask(request: Request) -> tuple[Request, Answer | Lost]:
        worker = idle.get()
        try:
            return request, worker.ask(request)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(max(len(workers), 1))
    try:
        if in_order:
            yield from threads.map(ask, requests)
        else:
            for future in as_completed([threads.submit(ask, each) for each in requests]):
                yield future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()


def _collective(process: "subprocess.Popen[bytes]", message: object) -> Any:
    assert process.stdin and process.stdout
    with suppress(OSError):
        process.stdin.write(pickle.dumps(message))
        process.stdin.flush()
    try:
        return pickle.load(process.stdout)  # from our own child, never from a file
    except (EOFError, pickle.UnpicklingError):  # it has ended
        return _NO_ANSWER


def _ending(code: int) -> str:
    return _SIGNALS.get(-code, f"exit code {code}")
