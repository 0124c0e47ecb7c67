"""Data-parallel trainings that reduce their gradients in right and wrong ways."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import trainprobe

WAYS = {}


def way(function):
    WAYS[function.__name__] = function
    return function


@way
def in_place(weights):
    for weight in weights:
        dist.all_reduce(weight.grad)
        weight.grad /= 2


@way
def cast_by_hand(weights):
    for weight in weights:
        narrow = weight.grad.bfloat16()
        dist.all_reduce(narrow)
        weight.grad.copy_(narrow).div_(2)


@way
def one_left_out(weights):
    for weight in weights:
        if weight is not weights[2]:
            dist.all_reduce(weight.grad)
        weight.grad /= 2


@way
def none_at_all(weights):
    pass


@way
def on_a_copy(weights):
    for weight in weights:
        dist.all_reduce(weight.grad.double())  # on_a_copy
        weight.grad /= 2


@way
def on_a_transposed_copy(weights):
    for weight in weights:
        dist.all_reduce(weight.grad.t().contiguous())  # on_a_transposed_copy
        weight.grad /= 2


@way
def assigned(weights):
    for weight in weights:
        weight.grad = functional.all_reduce(weight.grad, "sum", dist.group.WORLD).wait() / 2


@way
def discarded(weights):
    for weight in weights:
        functional.all_reduce(weight.grad, "sum", dist.group.WORLD).wait()  # discarded
        weight.grad = weight.grad / 2


@way
def never_copied_back(weights):
    bucket = torch.cat([weight.grad.flatten() for weight in weights])
    dist.all_reduce(bucket)  # never_copied_back
    return bucket.div_(2)


@way
def copied_back(weights):
    parts = never_copied_back(weights).split([weight.numel() for weight in weights])
    for weight, part in zip(weights, parts, strict=True):
        weight.grad.copy_(part.view_as(weight))


@way
def not_waited_for(weights):
    time.sleep(0.3 * dist.get_rank())
    works = [dist.all_reduce(weight.grad, async_op=True) for weight in weights]  # not_waited_for
    for weight in weights:
        weight.grad = weight.grad / 2
    for work in works:
        work.wait()


def wrapped(model, name):
    if name.startswith("ddp"):
        model = DistributedDataParallel(model)
        if "fp16" in name:  # PyTorch takes the hook for bf16 only on an accelerator
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif name.startswith("fsdp"):
        policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16 if "bf16" in name else None)
        fully_shard(model, mp_policy=policy)
    return model


def record(folder, name):
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 4))
    model, batches = wrapped(model, name), torch.randn(2, 2, 12, 8)[rank * (name != "one_batch")]
    torch.manual_seed(1 if name == "one_seed" else 1 + rank)
    weights = list(model.parameters())
    optimizer = torch.optim.SGD(weights, lr=0.1)
    with trainprobe.record(model, folder / name):
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            WAYS.get(name, in_place if name.startswith("one_") else none_at_all)(weights)
            optimizer.step()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        record(Path(sys.argv[1]), name)
    dist.barrier()
    dist.destroy_process_group()
