"""What a worker needs of PyTorch."""

from functools import cache

import torch

from trainprobe.capture.torch.settings import reduced_precision
from trainprobe.replay.service import Backend
from trainprobe.replay.torch.internals import allow_reduced_precision
from trainprobe.replay.torch.kernel import find_kernel
from trainprobe.replay.torch.online import OnlineChecker
from trainprobe.replay.torch.reproducer import write_inputs, write_reproducer


def _works(device: str) -> bool:
    try:
        torch.zeros(1).to(device).cpu()
    except Exception:
        return False
    return True


def _allow(recorded: tuple[str, ...]) -> tuple[str, ...]:
    allow_reduced_precision(recorded)
    return (*recorded, *reduced_precision())


can_run = cache(_works)
BACKEND = Backend(
    can_run,
    _works,
    find_kernel,
    write_inputs,
    write_reproducer,
    OnlineChecker,
    allow_precision=_allow,
)
