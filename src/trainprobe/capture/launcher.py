"""Runs an unedited script or module as `python` would, inside a recording."""

import importlib.util
import os
import runpy
import sys
import traceback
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
            else:
                runpy.run_path(os.path.abspath(target), run_name="__main__")
    except Exception as error:
        if not started:
            raise
        _print_own_traceback(error)
        return 1
    return 0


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
    if sys.excepthook is sys.__excepthook__:
        traceback.print_exception(type(error), error, frames)
    else:
        sys.excepthook(type(error), error, frames)
