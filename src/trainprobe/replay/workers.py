"""Replays a run's calls in worker processes."""

import importlib.util
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from trainprobe.capture import frameworks
from trainprobe.replay.jobs import Job, Reply, Settings
from trainprobe.replay.service import Service, backend_of
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import Check
from trainprobe.store.reader import open_run
from trainprobe.workers.isolated import Lost, Serve, Worker, ask_all

_CRASH = "crash"


def replay_all(
    settings: Settings, jobs: Sequence[Job], count: int, timeout: float
) -> Iterator[Reply]:
    """Yields the replies as they are finished."""
    count = min(count, len(jobs))
    workers = [Worker(partial(_start, settings), timeout, count) for _ in range(count)]
    with closing(ask_all(workers, jobs, in_order=False)) as replies:
        for job, reply in replies:
            if isinstance(reply, Lost):
                standard = _CRASH * reply.is_crash
                reply = Reply(job, Check(job.call, "unchecked", standard, reason=reply.reason))
            yield reply


def import_module_or_file(name: str) -> None:
    """A file is imported by its name if that finds it, so that it runs once whoever imports it."""
    if not name.endswith(".py"):
        importlib.import_module(name)
        return
    path = Path(name).resolve()
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if spec and spec.origin == str(path):
        importlib.import_module(path.stem)
    else:
        runpy.run_path(str(path))


def _start(settings: Settings) -> Serve[Job, Reply]:
    run = open_run(settings.run)
    backend = backend_of(frameworks.named(next(iter(run.processes.values())).header.framework))
    for name in settings.imports:
        try:
            import_module_or_file(name)
        except SystemExit:
            raise TrainprobeError(
                f"--import {name} exits when it is imported. "
                'Put what it runs under `if __name__ == "__main__":`.'
            ) from None
        except Exception as error:
            raise TrainprobeError(
                f"--import {name} raised {type(error).__name__}: {error}. "
                "Name a module or a .py file that defines the operators."
            ) from None
    service = Service(settings, run, backend)
    return lambda job: (service.answer(job), service.is_sound())
