"""Hands the job on to the commands that a script starts, in variables that only they see.

Any Python among them, or among their descendants, then runs `startup/sitecustomize.py`.
"""

import base64
import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trainprobe.capture import patching, ranks
from trainprobe.launching.job import Job
from trainprobe.launching.ownership import Ownership
from trainprobe.launching.process import Process
from trainprobe.schema.errors import warn

LAUNCHERS = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate|deepspeed(\.launcher\..*)?"
    r"|msrun|mpirun|mpiexec|srun|horovodrun"
)
REMEDY = (
    "Start each rank with trainprobe instead, as in `torchrun --nproc-per-node 2 -m trainprobe run "
    "-o RUN train.py`, or call trainprobe.record() in it"
)
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = ("site-packages", "dist-packages", os.path.dirname(os.__file__), _PACKAGE)
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
_TICKET = "TRAINPROBE_PARENT"
# Modules that start only helpers of their own, such as compile workers.
_NOT_FOLLOWED = ("trainprobe.", "torch._", "torch.utils.", "triton.", "multiprocessing.", "loky.")
# Each function that starts a command, with the places of its command and its variables.
_STARTERS = (
    (subprocess.Popen, "__init__", 1, 11),
    (os, "system", 0, None),
    (os, "execv", 1, None),
    (os, "execve", 1, 2),
    (os, "posix_spawn", 1, 2),
    (os, "posix_spawnp", 1, 2),
)


@dataclass
class Ticket:
    """What a command is told."""

    job: Job
    shared: Path | None  # the folder of the Ownership
    inherited: tuple[int, int]  # the rank and world size in its parent's variables
    mark: str = ""  # for a command that may train: a file to make in `shared`
    seed_offset: int = 0

    def encode(self) -> str:
        return base64.b64encode(pickle.dumps(self)).decode()

    @staticmethod
    def decode(text: str) -> "Ticket":
        ticket: Ticket = pickle.loads(base64.b64decode(text))
        return ticket


@dataclass
class _Training:
    """A command that may train."""

    name: str
    mark: Path | None
    pid: int = 0

    def is_running(self) -> bool:
        with suppress(AttributeError, OSError):  # its exit code is left for the script
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            return bool(self.pid) and os.waitid(os.P_PID, self.pid, flags) is None
        return False


class Commands:
    def __init__(
        self, job: Job, ownership: Ownership, process: Process | None, undo: ExitStack
    ) -> None:
        self._job, self._ownership, self._process = job, ownership, process
        self.trainings: list[_Training] = []
        self._starting, self._exports = threading.local(), set[object]()
        self._has_told_of_fork = False
        for home, name, *places in _STARTERS:
            if hasattr(home, name):
                undo.enter_context(patching.wrap(home, name, partial(self._around, name, *places)))
        if process and hasattr(os, "fork"):
            undo.enter_context(patching.wrap(os, "fork", self._around_fork))

    def report_lost(self) -> None:
        """Names the commands that may have trained, and in which no Python got its ticket."""
        for each in self.trainings:
            if each.mark and not (each.mark.exists() or each.is_running()):
                self._ownership.refuse(
                    f"the script has started {each.name} in a process that is not recorded. The "
                    "command may replace PYTHONPATH, give Python -I, -E or -S, or run on another "
                    f"machine. {REMEDY}"
                )

    def _around(
        self, name: str, place: int, env_place: int | None, start: Any, args: Any, kwargs: Any
    ) -> Any:
        if ticket := getattr(self._starting, "ticket", ""):  # Popen calls posix_spawn
            return self._start_with(ticket, env_place, start, args, kwargs)
        command = args[place] if len(args) > place else kwargs.get("args", "")
        is_exec = name.startswith("exec")
        with suppress(LookupError, TypeError, ValueError):  # the original says what is wrong
            if not _caller().startswith(_NOT_FOLLOWED) and (not is_exec or _can_run(args[0])):
                ticket, training = self._ticket_for(training_in(command), is_exec)
        if not ticket:
            return start(*args, **kwargs)
        self._starting.ticket = ticket
        try:
            result = self._start_with(ticket, env_place, start, args, kwargs)
        finally:
            self._starting.ticket = ""
        if training:
            training.pid = result if "spawn" in name else getattr(args[0], "pid", 0)
            self.trainings.append(training)
        return result

    def _ticket_for(self, name: str, is_exec: bool) -> tuple[str, _Training | None]:
        if self._process and is_exec:
            self._process.before_exec()
        elif self._process:
            self._process.before_worker()
            try:
                self._ownership.shared_folder()
            except OSError as error:
                if name:
                    warn(
                        f"{name} is not recorded: cannot write a temporary file ({error.strerror})"
                    )
                return "", None
        shared, count = self._ownership.folder, len(self.trainings)
        mark = f"started.{os.getpid()}.{count}" if name else ""
        # A step of preparation that runs only now and then must not shift the training's seed.
        turn = sum(each.name == name for each in self.trainings)
        ticket = Ticket(self._job, shared, ranks.from_variables(self._job.framework), mark, turn)
        return ticket.encode(), _Training(name, shared and shared / mark) if name else None

    def _start_with(
        self, ticket: str, place: int | None, start: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        is_positional = place is not None and len(args) > place
        given = args[place] if is_positional else kwargs.get("env")
        if not hasattr(given, "items"):
            with self._exported(ticket):
                return start(*args, **kwargs)
        own = {os.fsdecode(name): value for name, value in given.items()}
        own |= _variables(ticket, os.fsdecode(own.get("PYTHONPATH", "")))
        if place is not None and is_positional:
            return start(*args[:place], own, *args[place + 1 :], **kwargs)
        return start(*args, **kwargs | {"env": own})

    @contextmanager
    def _exported(self, ticket: str) -> Iterator[None]:
        """Past os.environ, which the script reads, and which lacks what C libraries have set."""
        variables = _variables(ticket, os.environ.get("PYTHONPATH", ""))
        self._exports.add(key := object())
        for name, value in variables.items():
            os.putenv(name, value)
        try:
            yield
        finally:
            self._exports.discard(key)
            for name in () if self._exports else variables:  # other threads may be starting theirs
                os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)

    def _around_fork(self, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        caller = sys._getframe(2).f_code.co_filename
        if not (self._has_told_of_fork or any(part in caller for part in _LIBRARIES)):
            self._has_told_of_fork = True
            warn(
                "the script starts a copy of itself, with os.fork(), in a process that is not "
                f"recorded. {REMEDY}."
            )
        return original(*args, **kwargs)


def _variables(ticket: str, paths: str) -> dict[str, str]:
    """sitecustomize.py undoes this. It can tell an empty PYTHONPATH by the dot."""
    if _STARTUP not in paths:
        paths = _STARTUP + os.pathsep + paths if paths else os.path.join(_STARTUP, os.curdir)
    return {_TICKET: ticket, "PYTHONPATH": paths}


def _caller() -> str:
    """The module that starts a command, be it through subprocess or os."""
    frame: Any = sys._getframe()
    passed = __name__, patching.__name__, "subprocess", "os"
    while frame and frame.f_globals.get("__name__") in passed:
        frame = frame.f_back
    return str(frame and frame.f_globals.get("__name__"))


def _can_run(program: Any) -> bool:
    """os.execvp tries each folder of the PATH in turn."""
    return os.path.isfile(program) and os.access(program, os.X_OK)


def training_in(command: Any) -> str:
    """A launcher, or a Python program that is not a library's helper. Arguments may be secret."""
    if isinstance(command, str | bytes | os.PathLike):
        command = [command]
    elif not isinstance(command, list | tuple):  # an iterator must not be used up
        return ""
    words = [word.strip("'\"") for part in command for word in os.fsdecode(part).split()]
    names = [os.path.basename(word) for word in words]
    if "trainprobe" in names:
        return ""
    if launcher := next(filter(LAUNCHERS.fullmatch, names), ""):
        return launcher
    if not (any(map(_PYTHON.fullmatch, names)) or "".join(names[:1]).endswith(".py")):
        return ""
    for before, word in zip(["", *words], words, strict=False):
        if before == "-c":
            break
        if before == "-m":
            own = getattr(sys.modules["__main__"].__spec__, "name", "").removesuffix(".__main__")
            top = word.partition(".")[0]
            is_local = os.path.isdir(top) or os.path.isfile(f"{top}.py")
            return word if is_local or word.removesuffix(".__main__") == own else ""
        if word.endswith(".py"):
            return "" if any(part in word for part in _LIBRARIES) else os.path.basename(word)
    return ""
