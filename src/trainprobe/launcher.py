"""Runs an unedited script or module as `python` would, inside a recording or without one."""

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from trainprobe.capture import frameworks
from trainprobe.recording import Recorder, seed_everything, session_of
from trainprobe.schema.errors import DivergenceError, TrainprobeError


def launch(
    recorder: AbstractContextManager[Any] | None,
    target: str,
    is_module: bool,
    arguments: Sequence[str],
    seed: int | None,
    framework: str | None = None,
) -> int:
    """Returns the program's exit code."""
    sys.argv = [target, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target)))
    _check_exists(target, is_module)
    if seed is not None or recorder is not None:
        if framework or frameworks.imports_mindspore(target, is_module, Path(sys.path[0])):
            framework = framework or frameworks.MINDSPORE
    if isinstance(recorder, Recorder):
        # Building and loading a model is not training, and its result is recorded as the weights.
        session_of(recorder).attachments.wait_for_model = True
    started = False
    try:
        with frameworks.chosen(framework), recorder or nullcontext():
            if seed is not None:  # only now: a graph dump is set up before MindSpore is imported
                seed_everything(seed)
            started = True
            if is_module:
                _replace_main()
                runpy._run_module_as_main(target)  # type: ignore[attr-defined]  # as python -m does
            elif pkgutil.get_importer(target) or target.endswith(".pyc"):  # a folder or archive
                runpy.run_path(os.path.abspath(target), run_name="__main__")
            else:
                _run_script(os.path.abspath(target))
    except DivergenceError as error:
        print(f"trainprobe: {error.verdict}", file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if not started:
            raise
        _print_own_traceback(error)  # after Ctrl-C, it is how people find a hang
        if isinstance(error, KeyboardInterrupt):
            raise
        return 1
    return 0


def _replace_main() -> dict[str, Any]:
    """For good, unlike runpy: exit handlers and threads may still pickle the program's classes."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    return vars(main)


def _run_script(path: str) -> None:
    names, loader = _replace_main(), importlib.machinery.SourceFileLoader("__main__", path)
    names.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), names)


def _check_exists(target: str, is_module: bool) -> None:
    if not is_module and not os.path.exists(target):
        raise TrainprobeError(f"there is no script {target}. For a module, use -m {target}.")
    # Only the top package: looking for a submodule would run the package's code.
    top = target.partition(".")[0]
    if is_module and not (top and importlib.util.find_spec(top)):
        raise TrainprobeError(f"there is no module {target}. For a script, leave out -m.")


def _print_own_traceback(error: BaseException) -> None:
    """Print the traceback that the program would have printed alone."""
    frames = error.__traceback__
    ours = (__file__, runpy.__file__, "<frozen runpy>")
    while frames is not None and frames.tb_frame.f_code.co_filename in ours:
        frames = frames.tb_next
    sys.last_value = error  # as Python leaves it for exit handlers
    sys.excepthook(type(error), error.with_traceback(frames), frames)
