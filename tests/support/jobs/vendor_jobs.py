"""Two ranks on Gloo, whose collectives reach the recorder as NCCL's and HCCL's do."""

import os
import sys
import weakref
from pathlib import Path

import torch
from torch import distributed as dist

import trainprobe
from trainprobe.capture.torch import distributed
from trainprobe.capture.torch_base.private import unobserved

folder = Path(sys.argv[1])
dist.init_process_group(
    "gloo", (folder / "store").as_uri(), rank=int(os.environ["RANK"]), world_size=2
)
rank, model, batch = dist.get_rank(), torch.nn.Identity(), dist.batch_isend_irecv
library = torch.library.Library("npu_custom_dist", "FRAGMENT")
library.define("wrap_batch_isend_irecv_inner(Tensor[] tensors) -> ()")
library.impl("wrap_batch_isend_irecv_inner", lambda tensors: None, "CPU")


def past_the_dispatcher(p2p_op_list):
    """torch_npu 7.3 calls its backend directly, which returns one Work for the batch."""
    with unobserved():
        works = batch(p2p_op_list)
        for each in works[:-1]:
            each.wait()
        return works[-1:]


def through_its_own_operator(p2p_op_list):
    """torch_npu/csrc/distributed/HcclOps.cpp"""
    torch.ops.npu_custom_dist.wrap_batch_isend_irecv_inner([each.tensor for each in p2p_op_list])
    return past_the_dispatcher(p2p_op_list)


def exchange(name, function, is_corrupt=False):
    dist.batch_isend_irecv = function
    with trainprobe.record(model, folder / name):
        sent, received = model(torch.arange(8.0) + rank), torch.empty(8)
        calls = (dist.isend, sent), (dist.irecv, received)
        for work in dist.batch_isend_irecv([dist.P2POp(*x, 1 - rank) for x in calls]):
            work.wait()
        with unobserved():
            received += is_corrupt and rank
        model(received * 2)


exchange("gloo", batch)
for function in past_the_dispatcher, through_its_own_operator:
    exchange(function.__name__, function)
exchange("corrupt", past_the_dispatcher, is_corrupt=True)


def without_work(result, work_in=distributed.work_in):
    """ProcessGroupNCCL.cpp returns none for a synchronous call, which is on the current stream."""
    work_in(result).wait()


distributed.work_in = without_work
with trainprobe.record(model, folder / "nccl"):
    model(torch.ones(1))
    results = []
    for _ in range(40):
        out = torch.empty(8)
        dist.all_reduce(out.fill_(rank))
        results.append(weakref.ref(out.untyped_storage()))
    del out
    dist.barrier()
    # Gloo's threads hold the last few for a moment.
    assert sum(each() is not None for each in results) < 5
dist.destroy_process_group()
