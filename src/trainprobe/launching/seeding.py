"""`--seed`: each generator is seeded when the script imports its library."""

import os
import random
from contextlib import ExitStack
from functools import partial
from importlib import import_module

from trainprobe.capture.frameworks import FRAMEWORKS, Framework
from trainprobe.capture.script_hooks import after_import
from trainprobe.schema.errors import TrainprobeError, warn


def seed_on_import(seed: int, undo: ExitStack) -> None:
    """As `seed_everything` would, were it the script's first line. The script's own seeds win."""
    os.environ["PYTHONHASHSEED"] = str(seed % 2**32)
    random.seed(seed)
    undo.enter_context(after_import("numpy.random", lambda module: module.seed(seed % 2**32)))
    for framework in FRAMEWORKS.values():
        undo.enter_context(after_import(framework.name, partial(_seed, framework, seed, undo)))


def _seed(framework: Framework, seed: int, undo: ExitStack, _module: object) -> None:
    import_module("numpy.random")  # so that the configuration shows its seed
    try:
        framework.backend().seed_on_import(seed, undo)
    except TrainprobeError as error:  # it must not fail the script's import
        warn(f"{framework.title} is not seeded: {error}")
