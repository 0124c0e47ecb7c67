"""`seed_all` for MindSpore."""

import re
from contextlib import ExitStack
from typing import Any

import mindspore as ms

from trainprobe.capture.mindspore.backend import BACKEND
from trainprobe.capture.mindspore.dropout import dropout_off
from trainprobe.capture.patching import Patch
from trainprobe.compat.dumping.seeds import check_seeding

_LAYERS, _FUNCTIONS = re.compile(r"Dropout(\dd)?(Ext)?"), re.compile(r"dropout(\dd)?(_ext)?")


# Plain functions, so that graph mode compiles them as well.
def _construct(self: Any, x: Any) -> Any:
    return x


def _dropout(
    input: Any, p: Any = 0.5, training: Any = True, seed: Any = None, inplace: Any = False
) -> Any:
    return input


_undo = ExitStack()


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False) -> None:
    """Seed Python, NumPy and MindSpore.

    Args:
        mode: Also ask MindSpore and HCCL for deterministic kernels.
        rm_dropout: Turn off the dropout layers and functions of `nn`, `ops` and `mint`.
    """
    seed = check_seeding(seed, mode=mode, rm_dropout=rm_dropout)
    BACKEND.seed_everything(seed, mode)
    _undo.close()
    if rm_dropout:
        _undo.enter_context(dropout_off())  # the primitives, which only PyNative calls
        for home in ms.nn.layer.basic, ms.mint.nn:
            for name in filter(_LAYERS.fullmatch, list(vars(home))):
                _undo.enter_context(Patch(getattr(home, name), "construct", _construct))
        for home in ms.ops, ms.ops.functional, ms.mint.nn.functional:
            for name in filter(_FUNCTIONS.fullmatch, list(vars(home))):
                _undo.enter_context(Patch(home, name, _dropout))
