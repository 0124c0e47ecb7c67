"""Runs one piece of work for each rank: here, in local processes, or on a Dask cluster."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.machine import usable_cores
from trainprobe.schema.run import Run
from trainprobe.workers.pool import Pool

Job = TypeVar("Job")
Result = TypeVar("Result")

# Starting processes takes as long as reading this much.
_WORTH_PROCESSES = 16 << 20
_MOST_WORKERS = 16
_CONNECT_SECONDS = 10
_ADDRESS = re.compile(r"inproc://.+|(\w+://)?(\[.+\]|[^:/]+):\d+(/.*)?")
_AHEAD = 4  # jobs for each worker. Results that wait for their turn take memory.


@dataclass(frozen=True)
class Executor:
    """Where tasks are to run, as `--workers` and `--scheduler` give it."""

    workers: int | None = None  # None: one for each core, if the runs are large enough
    scheduler: str | None = None


class TaskRunner:
    """Maps a function over jobs. Results come in the order of the jobs, however they ran."""

    def __init__(self, submit: Callable[..., Any] | None = None, workers: int = 1) -> None:
        self._submit, self._workers = submit, workers
        self.is_local = submit is None

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        if self._submit is None:
            yield from map(work, jobs)
            return
        waiting: deque[Any] = deque()
        for job in jobs:
            waiting.append(self._submit(work, job))
            if len(waiting) > _AHEAD * self._workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def runner_for_runs(executor: Executor, *runs: Run) -> AbstractContextManager[TaskRunner]:
    sizes = (process.size for run in runs for process in run.processes.values())
    return runner_for_files(executor, max(len(run.processes) for run in runs), sizes)


@contextmanager
def runner_for_files(executor: Executor, ranks: int, sizes: Iterable[int]) -> Iterator[TaskRunner]:
    """`sizes` are those of the files to be read, in bytes."""
    workers = executor.workers
    if workers is None and ranks > 1:
        workers = min(usable_cores(), _MOST_WORKERS) if sum(sizes) > _WORTH_PROCESSES else 1
    if executor.scheduler is not None:
        with _cluster(executor.scheduler) as runner:
            yield runner
    elif workers is None or min(workers, ranks) <= 1:
        yield TaskRunner()
    else:
        with _processes(min(workers, ranks)) as runner:
            yield runner


@contextmanager
def _processes(workers: int) -> Iterator[TaskRunner]:
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    pool = Pool(workers, one_thread)
    try:
        yield TaskRunner(pool.submit, workers)
    except BrokenExecutor:
        raise TrainprobeError(
            "a worker process died, perhaps for lack of memory. Try fewer with --workers."
        ) from None
    finally:
        pool.kill()


@contextmanager
def _cluster(address: str) -> Iterator[TaskRunner]:
    try:
        import distributed
    except ImportError:
        raise TrainprobeError(
            "--scheduler needs Dask. Install it with `pip install 'trainprobe[dask]'`."
        ) from None
    try:
        if not _ADDRESS.fullmatch(address):  # Dask would retry until it times out
            raise ValueError("that is no host with a port")
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TrainprobeError(
            f"cannot reach a Dask scheduler at {address}: {str(error).rstrip('.')}. "
            "Give the address that the scheduler prints, such as tcp://HOST:8786."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=6 * _CONNECT_SECONDS)
            threads = sum(client.nthreads().values())
            yield TaskRunner(lambda *task: client.submit(*task, pure=False), threads)
        except (
            TimeoutError,
            distributed.KilledWorker,
            distributed.CancelledError,
            ImportError,
        ) as error:
            cause = str(error) or type(error).__name__
            raise TrainprobeError(
                f"the cluster at {address} could not do the work ({cause}). It needs workers "
                "that have this release of trainprobe and see the runs at the same paths."
            ) from None
