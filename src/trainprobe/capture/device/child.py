"""Runs the trials of a device path in a child process, where a crash or a hang harms nobody."""

import gc
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch

from trainprobe.capture.device import fused_launch, trials
from trainprobe.capture.device.identity import Backend, backend_of

# For one dtype. Triton compiles a kernel in a few seconds, and a fork compiles nothing.
TRIAL_SECONDS, FORKED_TRIAL_SECONDS = 60.0, 15.0
# Importing PyTorch from a busy network file system can take a minute.
START_SECONDS = 120.0
# Other ranks may be waiting in a collective, which NCCL gives up after ten minutes.
TOTAL_SECONDS = 180.0
_POLL_SECONDS = 0.01

_MARK, _OPENED = b"trainprobe trial: ", "opened"
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from trainprobe.capture.device.child import main; main(sys.argv[1])"
)
# Causes that lie in the machine's present state, and say nothing of the device's kernels.
_TEMPORARY = re.compile(
    r"out ?of ?memory|MemoryError|bad_alloc|(cannot|can't|failed to|unable to) allocate|busy"
    r"|temporarily unavailable|\[Errno \d+\]|no space left|quota exceeded",
    re.IGNORECASE,
)
_SENT_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class Status(Enum):
    PASSED = "passed"
    WRONG = "wrong"
    RAISED = "raised"
    CRASHED = "crashed"
    HUNG = "hung"
    INTERRUPTED = "interrupted"  # by a temporary cause
    UNOPENED = "unopened"  # the child did not get as far as the device


class Result(msgspec.Struct, frozen=True):
    status: Status
    cause: str = ""


class Request(msgspec.Struct, frozen=True):
    path: str
    device: str
    dtypes: tuple[str, ...]
    large: int  # elements of the largest tensor
    backend: Backend


def run_trials(request: Request) -> dict[str, Result]:
    """The results up to the first failure, after which a device is not to be trusted.

    The first dtype always has one.
    """
    try:
        with tempfile.TemporaryDirectory(prefix="trainprobe", ignore_cleanup_errors=True) as folder:
            log = Path(folder, "output")
            start = _forked if request.backend.is_in_python else _started
            with log.open("ab") as output, start(request, output) as poll:
                code = _watch(request, log, poll)
            return _results(request, log.read_bytes(), code)
    except OSError as error:
        cause = f"no process could be started: {error.strerror or error}"
        return {request.dtypes[0]: Result(Status.UNOPENED, cause)}


@contextmanager
def _started(request: Request, output: BinaryIO) -> Iterator[Callable[[], int | None]]:
    if getattr(sys, "frozen", False) or not sys.executable:
        raise OSError("this program has no Python interpreter of its own")
    command = [sys.executable, "-c", _START, msgspec.json.encode(request).decode()]
    child = subprocess.Popen(
        [*command, *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,  # Ctrl-C is the training's
    )
    try:
        yield child.poll
    finally:
        child.kill()
        _await_end(child.poll)


@contextmanager
def _forked(request: Request, output: BinaryIO) -> Iterator[Callable[[], int | None]]:
    """Only a copy of this process has a backend that the script has registered from Python."""
    if not hasattr(os, "fork"):
        raise OSError("this system cannot fork")
    with warnings.catch_warnings():
        # Python warns that the child of a process with threads may hang, which is allowed for.
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        try:
            _detach(output.fileno())
            _serve(request)
        finally:
            os._exit(1)
    codes: list[int] = []

    def poll() -> int | None:
        try:
            if not codes and (ended := os.waitpid(child, os.WNOHANG))[0]:
                codes.append(os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:  # the script ignores SIGCHLD, or has waited for it
            codes.append(0)
        return codes[0] if codes else None

    try:
        yield poll
    finally:
        if poll() is None:
            os.kill(child, signal.SIGKILL)
            _await_end(poll)


def _detach(output: int) -> None:
    """Keeps a fork from the training's files, sockets, signal handlers and finalizers."""
    gc.disable()
    os.setsid()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/dev/fd")), 1, 2} - {output}:
        os.dup2(output if descriptor in (1, 2) else nothing, descriptor)
    torch.set_num_threads(1)  # OpenMP's threads are not forked along


def _await_end(poll: Callable[[], int | None]) -> None:
    """Its device memory is free only then. One that is stuck in a driver may never end."""
    deadline = time.monotonic() + FORKED_TRIAL_SECONDS
    while poll() is None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _watch(request: Request, log: Path, poll: Callable[[], int | None]) -> int | None:
    """The child's exit code. None if it has stopped making progress."""
    is_fork = request.backend.is_in_python
    start = progress = time.monotonic()
    reports = 0
    while (code := poll()) is None:
        now = time.monotonic()
        if (count := log.read_bytes().count(_MARK)) > reports:
            reports, progress = count, now
        limit = FORKED_TRIAL_SECONDS if is_fork else TRIAL_SECONDS if reports else START_SECONDS
        if now - progress > limit or now - start > TOTAL_SECONDS:
            break
        time.sleep(_POLL_SECONDS)
    return code


def _results(request: Request, output: bytes, code: int | None) -> dict[str, Result]:
    reports = re.findall(re.escape(_MARK) + rb"(.*)\n", output)
    results = dict(msgspec.json.decode(each, type=tuple[str, Result]) for each in reports)
    last_words = output.rpartition(_MARK)[2].decode(errors="replace")
    opened = results.pop(_OPENED, None)
    if opened is None or opened.status is not Status.PASSED:
        cause = opened.cause if opened else _ending(code, last_words).cause
        return {request.dtypes[0]: Result(Status.UNOPENED, cause)}
    left = [dtype for dtype in request.dtypes if dtype not in results]
    if left and all(result.status is Status.PASSED for result in results.values()):
        results[left[0]] = _ending(code, last_words)
    return results


def _ending(code: int | None, last_words: str) -> Result:
    if code is None:
        return Result(Status.HUNG, "the process hung")
    name = next((each.name for each in signal.Signals if each == -code), f"exit code {code}")
    if name in _SENT_FROM_OUTSIDE or _TEMPORARY.search(last_words):
        return Result(Status.INTERRUPTED, f"the process was ended with {name}")
    return Result(Status.CRASHED, f"the process crashed with {name}")


def failure(error: BaseException) -> Result:
    cause = fused_launch.describe(error)
    if isinstance(error, fused_launch.WrongResultError):
        return Result(Status.WRONG, cause)
    return Result(Status.INTERRUPTED if _TEMPORARY.search(cause) else Status.RAISED, cause)


def main(request: str) -> None:
    _serve(msgspec.json.decode(request, type=Request))


def _serve(request: Request) -> None:
    if os.name == "posix":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would fill the job's disk
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(TOTAL_SECONDS) + 1)  # in case the parent is killed
    step = _OPENED
    try:
        device = _open(request)
        _report(step, Result(Status.PASSED))
        for step in request.dtypes:
            trials.check(request.path, device, step, request.large)
            _report(step, Result(Status.PASSED))
    except BaseException as error:
        _report(step, failure(error))
    os._exit(0)  # a driver's own teardown may hang


def _open(request: Request) -> torch.device:
    wanted = request.backend
    import_module(wanted.package)
    device = torch.device(request.device)
    module = getattr(torch, device.type, None)
    if device.index is not None and hasattr(module, "set_device"):
        getattr(torch, device.type).set_device(device.index)
    if wanted.jit_compile is not None:
        getattr(torch, device.type).set_compile_mode(jit_compile=wanted.jit_compile)
    if missing := set(wanted.overrides) - set(backend_of(device, request.path).overrides):
        raise fused_launch.KernelError(f"the script has its own kernel for {min(missing)}")
    torch.empty(1, device=device).cpu()
    return device


def _report(step: str, result: Result) -> None:
    os.write(1, _MARK + msgspec.json.encode((step, result)) + b"\n")
