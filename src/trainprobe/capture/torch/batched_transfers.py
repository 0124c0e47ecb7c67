"""Records the sends and receives of a `batch_isend_irecv` that the dispatcher does not show.

torch_npu hands the whole batch to its backend: directly in 7.3, and later through an operator that
does not name its group. They are recorded as the c10d operators that any other backend runs.
"""

import sys
from types import FrameType
from typing import Any

import torch
from torch import distributed as dist

from trainprobe.capture.patching import Patches, wrap
from trainprobe.capture.torch.context import Context
from trainprobe.capture.torch.operators import OperatorRecorder


def watch_batches(context: Context, operators: OperatorRecorder, patches: Patches) -> None:
    transfers = operators.transfers

    def around(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_watched = context.recording.live and not operators.paused and context.on_own_thread()
        if not is_watched:
            return original(*args, **kwargs)
        seen, was_in_batch, transfers.in_batch = transfers.seen, transfers.in_batch, True
        try:
            works = original(*args, **kwargs)
        finally:
            transfers.in_batch = was_in_batch
        if transfers.seen == seen and works:
            batch = args[0] if args else kwargs["p2p_op_list"]
            context.guarded(record, batch, works, sys._getframe())
        return works

    def record(batch: list[Any], works: list[Any], frame: FrameType) -> None:
        for index, each in enumerate(batch):
            group: Any = each.group or dist.group.WORLD
            name = "send" if "send" in each.op.__name__ else "recv_"
            args = [each.tensor], group.boxed(), dist.get_group_rank(group, each.peer), each.tag
            if begun := operators.begin(getattr(torch.ops.c10d, name).default, args, {}, frame):
                operators.finish(begun, works[index if len(works) == len(batch) else -1])

    for module in (dist, dist.distributed_c10d) if dist.is_available() else ():
        patches.add(wrap(module, "batch_isend_irecv", around))
