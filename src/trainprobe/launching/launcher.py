"""Runs an unedited script or module as `python` would, inside a recording or without one."""

import atexit
import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainprobe.capture import frameworks
from trainprobe.launching import program_imports
from trainprobe.launching.job import Job, prepare
from trainprobe.launching.ownership import Ownership
from trainprobe.launching.workers import Following
from trainprobe.schema.errors import DivergenceError, TrainprobeError, say, warn


def launch(
    job: Job,
    target: str,
    is_module: bool,
    arguments: Sequence[str],
    framework: str | None = None,
    around: AbstractContextManager[Any] | None = None,
) -> int:
    """Returns the program's exit code. NumPy and the framework are left for it to import."""
    sys.argv = [target, *arguments]
    root = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    if problem := _absence(target, is_module, root):
        if job.folder is not None:
            job.build()  # a bad option is named first: it may have taken the script for its value
        raise TrainprobeError(problem)
    if job.folder is not None:
        program = target, is_module, Path(root)
        chosen = frameworks.FRAMEWORKS[framework] if framework else _framework_of(*program)
        may_start_ranks = "layout" in job.keywords and program_imports.may_start_ranks(*program)
        job = replace(job, framework=chosen, may_start_ranks=may_start_ranks)
        prepare(job)
    started = False
    try:
        with around or nullcontext(), _followed(job):
            sys.path.insert(0, root)
            started = True
            if is_module:
                _replace_main()
                runpy._run_module_as_main(target)  # type: ignore[attr-defined]  # as python -m does
            elif pkgutil.get_importer(target) or target.endswith(".pyc"):  # a folder or archive
                runpy.run_path(os.path.abspath(target), run_name="__main__")
            else:
                _run_script(os.path.abspath(target))
    except DivergenceError as error:
        say(str(error.verdict))
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if not started:
            raise
        _print_own_traceback(error)  # after Ctrl-C, it is how people find a hang
        if isinstance(error, KeyboardInterrupt):
            raise
        return 1
    return 0


def _framework_of(target: str, is_module: bool, root: Path) -> frameworks.Framework:
    found = program_imports.first_framework(target, is_module, root)
    # Scripts for other frameworks try to import PyTorch too, where it may not be installed.
    if found is None or (found is frameworks.TORCH and not found.is_installed()):
        return frameworks.in_use()[0]
    return found


@contextmanager
def _followed(job: Job) -> Iterator[None]:
    ownership, pid = Ownership(), os.getpid()

    @atexit.register  # before multiprocessing's own handler, so it runs after that has waited
    def clean_up() -> None:
        if os.getpid() == pid:
            with ownership.state() as state:
                if has_live_workers and not state.group:
                    warn("nothing was recorded: no process of the script used a model")
            ownership.remove()

    has_live_workers, error = False, None
    with ExitStack() as undo:
        following = Following(job, ownership, undo, job.seed)
        if following.process:
            following.process.begin()
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            has_live_workers = bool(following.process) and following.has_live_workers()
            following.end(error)


def _replace_main() -> dict[str, Any]:
    """For good, unlike runpy: exit handlers and threads may still pickle the program's classes."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    return vars(main)


def _run_script(path: str) -> None:
    names, loader = _replace_main(), importlib.machinery.SourceFileLoader("__main__", path)
    names.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), names)


def _absence(target: str, is_module: bool, root: str) -> str:
    if not is_module and not os.path.exists(target):
        return f"there is no script {target}. For a module, use -m {target}."
    # Only the top package: looking for a submodule would run the package's code.
    top = target.partition(".")[0]
    is_local = is_module and importlib.machinery.PathFinder.find_spec(top, [root])
    if is_module and not (top and (is_local or importlib.util.find_spec(top))):
        return f"there is no module {target}. For a script, leave out -m."
    return ""


def _print_own_traceback(error: BaseException) -> None:
    """Print the traceback that the program would have printed alone."""
    frames = error.__traceback__
    ours = (__file__, runpy.__file__, "<frozen runpy>")
    while frames is not None and frames.tb_frame.f_code.co_filename in ours:
        frames = frames.tb_next
    sys.last_value = error  # as Python leaves it for exit handlers
    sys.excepthook(type(error), error.with_traceback(frames), frames)
