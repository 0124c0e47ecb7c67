"""Warns when a script starts a process that may train, in a way that cannot be followed."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from trainprobe.capture.patching import wrap
from trainprobe.schema.errors import warn

_LAUNCHERS = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate|deepspeed(\.launcher\..*)?"
    r"|msrun|mpirun|mpiexec|srun|horovodrun|raylet"
)
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = ("site-packages", "dist-packages", os.path.dirname(os.__file__), _PACKAGE)
_REMEDY = (
    "Start each rank with trainprobe instead, as in `torchrun --nproc-per-node 2 -m trainprobe run "
    "-o RUN train.py`, or call trainprobe.record() in it."
)


def warn_of_unrecorded(undo: ExitStack) -> None:
    told: set[str] = set()

    def tell(what: str) -> None:
        if what and what not in told:
            told.add(what)
            warn(f"the script starts {what} in a process that is not recorded. {_REMEDY}")

    def around_command(place: int, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with suppress(TypeError):  # the original says what is wrong
            tell(_training_in(args[place] if len(args) > place else kwargs.get("args", "")))
        return original(*args, **kwargs)

    def around_fork(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        caller = sys._getframe(2).f_code.co_filename
        if not any(part in caller for part in _LIBRARIES):
            tell("a copy of itself, with os.fork(),")
        return original(*args, **kwargs)

    for home, name, place in (
        (subprocess.Popen, "__init__", 1),
        (os, "system", 0),
        (os, "execv", 1),
        (os, "execve", 1),
        (os, "posix_spawn", 1),
        (os, "posix_spawnp", 1),
    ):
        if hasattr(home, name):
            undo.enter_context(wrap(home, name, partial(around_command, place)))
    if hasattr(os, "fork"):
        undo.enter_context(wrap(os, "fork", around_fork))


def _training_in(command: Any) -> str:
    """A launcher, or a Python program that is not a library's helper. Arguments may be secret."""
    if isinstance(command, str | bytes | os.PathLike):
        command = [command]
    elif not isinstance(command, list | tuple):  # an iterator must not be used up
        return ""
    words = [word.strip("'\"") for part in command for word in os.fsdecode(part).split()]
    names = [os.path.basename(word) for word in words]
    if "trainprobe" in names:
        return ""
    if launcher := next(filter(_LAUNCHERS.fullmatch, names), ""):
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
