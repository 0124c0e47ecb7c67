"""Worker processes that outlive an operator's crash: only that call is lost."""

import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from trainprobe.replay.jobs import Job, Reply, Settings
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.machine import usable_cores
from trainprobe.schema.records import Check
from trainprobe.workers.pool import starting_workers

READY = b"ready\n"
CRASH = "crash"
_SIGNALS = {int(each): each.name for each in signal.Signals}


def replay_all(
    settings: Settings, jobs: Sequence[Job], count: int, timeout: float
) -> Iterator[Reply]:
    """Replies come in the order in which they are finished."""
    waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
    done: queue.SimpleQueue[Reply | Exception] = queue.SimpleQueue()
    for job in jobs:
        waiting.put(job)
    count = min(count, len(jobs))
    workers = [_Worker(settings, timeout, count) for _ in range(count)]

    def serve(worker: _Worker) -> None:
        try:
            while True:
                done.put(worker.ask(waiting.get_nowait()))
        except queue.Empty:
            return
        except Exception as error:
            done.put(error)

    threads = [threading.Thread(target=serve, args=(each,), daemon=True) for each in workers]
    try:
        for thread in threads:
            thread.start()
        for _ in jobs:
            if isinstance(reply := done.get(), Exception):
                raise reply
            yield reply
    finally:
        for worker in workers:
            worker.close()


class _Worker:
    def __init__(self, settings: Settings, timeout: float, peers: int) -> None:
        self._settings, self._timeout, self._peers = settings, timeout, peers
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._closed = threading.Lock(), False

    def ask(self, job: Job) -> Reply:
        fresh = self._process is None
        process = self._process or self._start()
        assert process.stdin and process.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(self._timeout, expire)
        timer.daemon = True
        timer.start()
        with suppress(OSError):
            process.stdin.write(msgspec.json.encode(job) + b"\n")
            process.stdin.flush()
        line = process.stdout.readline()
        timer.cancel()
        if line.endswith(b"\n"):
            return msgspec.json.decode(line, type=Reply)
        code, self._process = process.wait(), None
        if expired.is_set():
            reason = f"it did not finish in {self._timeout:g} s: raise --timeout"
            return Reply(job, Check(job.call, "unchecked", reason=reason))
        if not fresh and not self._closed:  # an earlier call may have done the damage
            return self.ask(job)
        how = _SIGNALS.get(-code, f"exit code {code}")
        return Reply(job, Check(job.call, "unchecked", CRASH, reason=f"it crashed ({how})"))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if process := self._process:
            process.kill()
            process.wait()

    def _start(self) -> "subprocess.Popen[bytes]":
        threads = str(max(usable_cores() // self._peers, 1))
        with tempfile.TemporaryFile() as log:
            with self._lock, starting_workers():
                if self._closed:
                    raise TrainprobeError("the check was stopped")
                self._process = process = subprocess.Popen(
                    [sys.executable, "-m", "trainprobe.replay.worker", str(os.getpid())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env={"OMP_NUM_THREADS": threads, **os.environ},
                )
            assert process.stdin and process.stdout
            with suppress(OSError):
                process.stdin.write(msgspec.json.encode(self._settings) + b"\n")
                process.stdin.flush()
            if (line := process.stdout.readline()) != READY:
                process.wait()
                log.seek(0)
                last = (line or log.read()).decode(errors="replace").strip().rpartition("\n")[2]
                raise TrainprobeError(last if line else f"a worker could not start: {last}")
        return process
