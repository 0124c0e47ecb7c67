"""Ray kills its workers, so they are asked to close their files first. It is not imported here."""

import atexit
import os
import sys
import traceback
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

from trainprobe.capture.patching import wrap
from trainprobe.capture.script_hooks import after_import
from trainprobe.launching import endings
from trainprobe.launching.ownership import Ownership
from trainprobe.launching.process import Process

_WORKER = os.path.join("ray", "_private", "workers", "default_worker.py")
_OWN_CLUSTER = "ray"  # a file in the shared folder
_TASKS = "tasks"  # the name of a worker that is no actor
_ON_SIGTERM = "raise_sys_exit_with_custom_error_message"
_CUT_SHORT = "Ray ended the worker within a task"
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep


def is_worker() -> bool:
    return sys.argv[0].endswith(_WORKER)


def follow_driver(ownership: Ownership, undo: ExitStack) -> None:
    """For any process that may start Ray, or end its actors."""

    def around_raylet(start: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with suppress(OSError):
            (ownership.shared_folder() / _OWN_CLUSTER).touch()
        return start(*args, **kwargs)

    def around_connect(connect: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = connect(*args, **kwargs)
        if not (ownership.folder and (ownership.folder / _OWN_CLUSTER).exists()):
            ownership.refuse(
                "the script uses a Ray cluster that it has not started, whose workers are not "
                'recorded. Let it start Ray, with ray.init("local") or RAY_ADDRESS=local, or call '
                "trainprobe.record() in the workers"
            )
        return result

    def around_kill(kill: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with suppress(AttributeError, LookupError):  # the original says what is wrong
            actor = args[0] if args else kwargs["actor"]
            endings.await_programs(ownership.folder, sys.exc_info()[1], actor._actor_id.hex())
        return kill(*args, **kwargs)

    def around_shutdown(shut_down: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not is_worker():
            endings.await_programs(ownership.folder, sys.exc_info()[1], "?*")
        return shut_down(*args, **kwargs)

    def on_ray(ray: Any) -> None:
        for module, name, around in (
            ("ray._private.services", "start_raylet", around_raylet),
            ("ray._private.worker", "connect", around_connect),
            ("ray", "kill", around_kill),
            ("ray", "shutdown", around_shutdown),
        ):
            if hasattr(home := sys.modules.get(module), name):
                undo.enter_context(wrap(home, name, around))

    undo.enter_context(after_import("ray", on_ray))


def follow_worker(process: Process, undo: ExitStack) -> None:
    problem = ""

    def on_claim() -> None:
        name = sys.modules["ray"].get_runtime_context().get_actor_id() or _TASKS
        writing = endings.Writing(process.ownership.folder, name)
        writing.close_when_asked(partial(_is_idle, process), process.close_files)

    def around_sigterm(leave: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal problem
        if not _is_idle(process):
            problem = _CUT_SHORT
        return leave(*args, **kwargs)

    def on_ray(_: object) -> None:
        if hasattr(home := sys.modules.get("ray._private.worker"), _ON_SIGTERM):
            undo.enter_context(wrap(home, _ON_SIGTERM, around_sigterm))

    @atexit.register
    def end() -> None:
        if os.getpid() == pid:
            process.close_files(problem or ("" if _is_idle(process) else _CUT_SHORT))

    pid, process.on_claim = os.getpid(), cache(on_claim)
    undo.enter_context(after_import("ray", on_ray))


def _is_idle(process: Process) -> bool:
    """Whether the recorded thread has ended, or runs only Ray's code and Python's."""
    ray = os.path.dirname(str(getattr(sys.modules.get("ray"), "__file__", ""))) + os.sep
    frame = sys._current_frames().get(process.thread or 0)
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)] if frame else []
    return all(
        file.startswith((ray, _PACKAGE)) or (file.startswith(_STANDARD) and "-packages" not in file)
        for file in files
    )
