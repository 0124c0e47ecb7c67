"""Worker processes for dumped calls. A crash or a hang loses only that call."""

import os
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor, TimeoutError
from typing import Any

from trainprobe.compat.results.precheck.calls import ApiCall, Replayed, Way, skipped
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.machine import usable_cores
from trainprobe.workers.pool import Pool


def _in_worker(function: str, *arguments: Any) -> Any:
    """Only the workers import PyTorch."""
    os.dup2(2, 1)  # operators may print
    try:
        from trainprobe.compat.results.precheck import worker
    except ImportError as error:
        raise TrainprobeError(
            f"running a dump's calls needs PyTorch, which cannot be imported ({error}). "
            "Install it with `pip install torch`."
        ) from None
    return getattr(worker, function)(*arguments)


class Worker:
    def __init__(self, timeout: float, peers: int = 1) -> None:
        self._timeout, self._peers = timeout, peers
        self._pool: Pool | None = None
        self._lock, self._is_retired = threading.Lock(), False

    def replay(self, call: ApiCall, way: Way) -> Replayed:
        is_fresh = self._pool is None
        pool = self._pool or self._start(way)
        try:
            replayed: Replayed
            replayed, is_sound = pool.submit(_in_worker, "replay", call, way).result(self._timeout)
        except TimeoutError:
            reason = f"it did not finish in {self._timeout:g} s: raise --timeout"
            replayed, is_sound = skipped(call, reason), False
        except BrokenExecutor:
            self.close()
            # An earlier call may have done the damage.
            return skipped(call, "it crashed") if is_fresh else self.replay(call, way)
        if not is_sound:
            self.close()
        return replayed

    def _start(self, way: Way) -> Pool:
        threads = str(max(usable_cores() // self._peers, 1))
        environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", threads)}
        with self._lock:
            if self._is_retired:
                raise TrainprobeError("the check was stopped")
            self._pool = pool = Pool(1, environment)
            prepared = pool.submit(_in_worker, "prepare", way.device, way.imports)
        try:
            prepared.result()
        except BrokenExecutor:
            raise TrainprobeError(
                "a worker died while it loaded PyTorch or the modules of --import, perhaps for "
                "lack of memory. Try fewer with -n."
            ) from None
        return pool

    def close(self, for_good: bool = False) -> None:
        with self._lock:
            pool, self._pool = self._pool, None
            self._is_retired |= for_good
            if pool:
                pool.kill()


def replay_all(calls: Sequence[ApiCall], ways: Sequence[Way], timeout: float) -> Iterator[Replayed]:
    """One process for each of `ways`. The results come in the order of the calls."""
    workers = [(Worker(timeout, len(ways)), way) for way in ways]
    idle: queue.SimpleQueue[tuple[Worker, Way]] = queue.SimpleQueue()
    for each in workers:
        idle.put(each)

    def replay(call: ApiCall) -> Replayed:
        worker, way = idle.get()
        try:
            return worker.replay(call, way)
        finally:
            idle.put((worker, way))

    threads = ThreadPoolExecutor(len(ways))
    try:
        yield from threads.map(replay, calls)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker, _ in workers:
            worker.close(for_good=True)
