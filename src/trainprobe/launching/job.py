"""What `trainprobe run` was asked for, and the check of it before the script starts."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainprobe.capture import ranks
from trainprobe.capture.frameworks import TORCH, Framework
from trainprobe.schema.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.api.monitoring import Monitor
    from trainprobe.api.recording import Recorder
    from trainprobe.capture.profiling.request import Request

_CHECK = (
    "import sys; sys.path[:] = sys.argv[1:]; from trainprobe.launching.job import answer; answer()"
)
_REFUSAL = b"trainprobe refuses: "


class Way(Enum):
    RECORD = 0
    MONITOR = 1
    PROFILE = 2


@dataclass(frozen=True)
class Job:
    """It is pickled for workers. Its paths are absolute: the script may change its directory."""

    folder: Path | None = None  # None: nothing is stored
    way: Way = Way.RECORD
    keywords: dict[str, Any] = field(default_factory=dict)  # of record(), monitor() or a profile
    seed: int | None = None
    framework: Framework = TORCH
    may_start_ranks: bool = False  # then the world size is not known yet
    directory: Path | None = None  # in which it was started
    import_first: str = ""  # a folder that leads sys.path, also in the programs that it starts

    def build(self, **changed: Any) -> "Recorder | Monitor | Request":
        """This imports NumPy."""
        assert self.folder is not None
        if self.way is Way.PROFILE:
            from trainprobe.capture.profiling.request import parse_request

            return parse_request(self.framework, self.folder, **self.keywords | changed)
        if self.way is Way.MONITOR:
            from trainprobe.api.monitoring import monitor

            return monitor(None, None, self.folder, **self.keywords | changed)
        from trainprobe.api.recording import record

        return record(None, self.folder, **self.keywords | changed)


def prepare(job: Job) -> None:
    """Refuses bad options and an unusable folder, and removes a run that is to be overwritten.

    That takes NumPy and, for some options, the framework. So another process does it.
    """
    if "numpy" in sys.modules and job.framework.name in sys.modules:
        _prepare(job)
        return
    command = [sys.executable, "-c", _CHECK, *sys.path]
    done = subprocess.run(command, input=pickle.dumps(job), capture_output=True)
    if _REFUSAL in done.stdout:
        raise TrainprobeError(os.fsdecode(done.stdout.partition(_REFUSAL)[2]))
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TrainprobeError(
            f"the options could not be checked ({cause or f'exit code {done.returncode}'}). "
            "Check the installation with `trainprobe selftest`."
        )


def answer() -> None:
    try:
        _prepare(pickle.load(sys.stdin.buffer))
    except TrainprobeError as error:
        sys.stdout.buffer.write(_REFUSAL + os.fsencode(str(error)))
    sys.stdout.flush()
    os._exit(0)  # a framework's teardown takes a second


def _prepare(job: Job) -> None:
    from trainprobe.api import monitoring, recording

    built = job.build()
    if not job.framework.is_installed():
        job.framework.require()
    if job.framework.is_scheduler():
        return
    rank, world_size = ranks.from_variables(job.framework)
    if isinstance(built, recording.Recorder):
        recording.session_of(built).prepare(job.framework, rank, world_size, job.may_start_ranks)
    elif isinstance(built, monitoring.Monitor):
        monitoring.prepare(built, rank, world_size)
    else:
        built.prepare_folder(rank, world_size)
