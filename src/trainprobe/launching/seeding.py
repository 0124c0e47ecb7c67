"""`--seed`: each generator is seeded when the script imports its library."""

import os
import random
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import Any

from trainprobe.capture import frameworks
from trainprobe.capture.patching import wrap
from trainprobe.capture.script_hooks import after_import


def seed_on_import(seed: int, undo: ExitStack) -> None:
    """As `seed_everything` would, were it the script's first line. The script's own seeds win."""
    os.environ["PYTHONHASHSEED"] = str(seed % 2**32)
    random.seed(seed)
    undo.enter_context(after_import("numpy.random", lambda module: module.seed(seed % 2**32)))
    undo.enter_context(after_import(frameworks.TORCH, partial(_seed_torch, seed, undo)))
    undo.enter_context(after_import(frameworks.MINDSPORE, partial(_seed_mindspore, seed, undo)))


def _seed_torch(seed: int, undo: ExitStack, torch: Any) -> None:
    from trainprobe.capture.torch import settings
    from trainprobe.capture.torch_base import private

    def tell_compiler(_: object) -> None:
        torch.use_deterministic_algorithms(
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )

    import_module("numpy.random")  # so that the set-up shows its seed
    settings.seed_framework(seed, True, private.use_deterministic_kernels)
    undo.enter_context(after_import(private.COMPILER_SETTINGS, tell_compiler))


def _seed_mindspore(seed: int, undo: ExitStack, mindspore: Any) -> None:
    from trainprobe.capture.mindspore import settings

    def once_more(original: Any, args: Any, kwargs: dict[str, Any]) -> None:
        with suppress(RuntimeError):  # MindSpore refuses a second call, and ours was the first
            original(*args, **kwargs)

    import_module("numpy.random")
    settings.seed_framework(seed, True)
    for home in mindspore, mindspore.device_manager:
        undo.enter_context(wrap(home, "set_deterministic", once_more))
