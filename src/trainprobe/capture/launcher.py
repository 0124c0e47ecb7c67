"""Runs an unedited script or module as `python` would, inside a recording."""

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence

from trainprobe.capture.session import Recorder, seed_everything
from trainprobe.schema.errors import TrainprobeError


def launch(
    recorder: Recorder, target: str, is_module: bool, arguments: Sequence[str], seed: int | None
) -> int:
    """Returns the program's exit code."""
    sys.argv = [target, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target)))
    _check_exists(target, is_module)
    if seed is not None:
        seed_everything(seed)
    # Building and loading a model is not training, and its result is recorded as the weights.
    recorder._wait_for_model = True
    started = False
    try:
        with recorder:
            started = True
            if is_module:
                runpy.run_module(target, run_name="__main__", alter_sys=True)
            elif pkgutil.get_importer(target) or target.endswith(".pyc"):  # a folder or archive
                runpy.run_path(os.path.abspath(target), run_name="__main__")
            else:
                _run_script(os.path.abspath(target))
    except Exception as error:
        if not started:
            raise
        _print_own_traceback(error)
        return 1
    return 0


def _run_script(path: str) -> None:
    """Unlike runpy, this leaves sys.argv alone, and `__main__` in place for exit handlers."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _check_exists(target: str, is_module: bool) -> None:
    if not is_module and not os.path.exists(target):
        raise TrainprobeError(f"there is no script {target}. For a module, use -m {target}.")
    # Only the top package: looking for a submodule would run the package's code.
    top = target.partition(".")[0]
    if is_module and not (top and importlib.util.find_spec(top)):
        raise TrainprobeError(f"there is no module {target}. For a script, leave out -m.")


def _print_own_traceback(error: Exception) -> None:
    """Print the traceback that the program would have printed alone."""
    frames = error.__traceback__
    ours = (__file__, runpy.__file__, "<frozen runpy>")
    while frames is not None and frames.tb_frame.f_code.co_filename in ours:
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
