"""A process that replays the calls it is sent. `workers.py` starts it."""

import importlib.util
import os
import runpy
import sys
from pathlib import Path

import msgspec

from trainprobe.capture import frameworks
from trainprobe.replay.jobs import Job, Reply, Settings
from trainprobe.replay.service import Service, backend_of
from trainprobe.replay.workers import READY
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.reader import open_run
from trainprobe.workers.pool import end_with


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


def _start(settings: Settings) -> Service:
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
    return Service(settings, run, backend)


def main() -> None:
    end_with(int(sys.argv.pop()))
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # operators may print
    requests = iter(sys.stdin.buffer)
    try:
        service = _start(msgspec.json.decode(next(requests), type=Settings))
    except TrainprobeError as error:
        replies.write(" ".join(str(error).split()).encode() + b"\n")
        return
    replies.write(READY)
    for line in requests:
        reply: Reply = service.answer(msgspec.json.decode(line, type=Job))
        replies.write(msgspec.json.encode(reply) + b"\n")
        if not service.is_sound():
            return  # after a device fault, every later call would fail too


if __name__ == "__main__":
    main()
