"""What a worker needs of MindSpore."""

import contextlib
from functools import cache

import mindspore as ms

from trainprobe.capture.mindspore.private import absorb_numpy_fault
from trainprobe.replay.mindspore.kernel import MindSporeKernel, is_own_device, target_of
from trainprobe.replay.mindspore.online import OnlineChecker
from trainprobe.replay.mindspore.recorded import rebuild
from trainprobe.replay.mindspore.reproducer import write_inputs, write_reproducer
from trainprobe.replay.service import Backend


@cache
def _can_run(device: str) -> bool:
    """A process has one device: the first that is asked for and exists."""
    with contextlib.suppress(Exception):
        ms.set_device(target_of(device), int(device.partition(":")[2] or 0))
    return is_own_device(device) and _works(device)


def _works(device: str) -> bool:
    try:
        absorb_numpy_fault()
        (ms.Tensor([0.0]) + 1).asnumpy()
    except Exception:
        return False
    return True


BACKEND = Backend(
    _can_run, _works, MindSporeKernel, write_inputs, write_reproducer, OnlineChecker, rebuild
)
