"""Small jobs that use every kind of collective, and ones in which a collective goes wrong."""

import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import trainprobe

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
NEXT, LAST = (RANK + 1) % WORLD, (RANK - 1) % WORLD


def mine(size=4):
    return torch.arange(float(size)) + 10 * RANK


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def every_kind():
    pair = dist.new_group([WORLD - 2, WORLD - 1])
    dist.all_reduce(mine(), dist.ReduceOp.MAX)
    late = mine(200_000)
    work = dist.all_reduce(late, async_op=True)
    dist.broadcast(mine() if RANK == 1 else torch.empty(4), 1)
    work.wait()
    dist.reduce(mine(), 1)
    dist.all_gather([torch.empty(4) for _ in range(WORLD)], mine())
    dist.all_gather_into_tensor(torch.empty(4 * WORLD), mine())
    dist.reduce_scatter_tensor(torch.empty(4), mine(4 * WORLD))
    dist.gather(mine(), [torch.empty(4) for _ in range(WORLD)] if RANK == 0 else None)
    dist.scatter(torch.empty(4), [mine() + i for i in range(WORLD)] if RANK == 0 else None)
    dist.all_to_all_single(torch.empty(WORLD), mine(WORLD))
    dist.barrier()
    dist.all_gather_object([None] * WORLD, "x" * (time.time_ns() % 50) + str(time.time()))
    if RANK >= WORLD - 2:
        dist.broadcast(mine(), WORLD - 1, pair)
    ring = [
        dist.P2POp(dist.isend, mine(), NEXT, tag=7),
        dist.P2POp(dist.irecv, torch.empty(4), LAST, tag=7),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    functional.all_reduce(mine(), "sum", dist.group.WORLD).exp()


def train(model, fault="", by_hand=False):
    wrapped = model if by_hand else DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        is_hit = (step, RANK) == (1, WORLD - 1)
        result = wrapped(mine().sin() + step)
        if fault == "nan" and is_hit:
            result = (result - 100).sqrt()
        result.square().sum().backward()
        for name, weight in model.named_parameters() if by_hand else ():
            if (fault, name) != ("unreduced", "2.bias"):
                dist.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        if fault == "flip" and is_hit:
            model[0].weight.detach().numpy()[3, 1] *= 1.0001


def relay(model, fault):
    """Rank 0 runs a stage and only sends its result, which rank 1 trains on."""
    if RANK == 0:
        hidden = model(mine().to(model[0].weight.dtype))
        for _ in range(40):
            hidden = (hidden * 1.3).sin() + hidden / 7
        dist.send((hidden - 100).log() if fault == "nan" else hidden * (1 + (fault == "scale")), 1)
    elif RANK == 1:
        dist.recv(hidden := torch.empty(4, dtype=model[0].weight.dtype), 0)
        model(hidden).sum().backward()


def other_reduction():
    dist.all_reduce(mine(), dist.ReduceOp.MAX if RANK == WORLD - 1 else dist.ReduceOp.SUM)


def spoiled():
    tensor = mine(100)
    dist.all_reduce(tensor)
    if RANK == WORLD - 1:
        tensor.numpy()[17] += 50
    tensor.sum()


def absent():
    dist.all_reduce(mine())
    if RANK != WORLD - 1:
        dist.all_reduce(mine(6))


def record(folder, name, job, model=None, **options):
    with trainprobe.record(model or [], folder / name, **options):
        job()


def main(folder):
    rendezvous = (folder / "rendezvous").as_uri()
    dist.init_process_group("gloo", rendezvous, timedelta(seconds=60), WORLD, RANK)
    for name in "every kind", "every kind again":
        record(folder, name, every_kind)
    for fault in "", "nan", "flip", "unreduced":
        for by_hand in False, True:
            model, name = mlp(), f"{'manual' if by_hand else 'ddp'} {fault}".strip()
            record(folder, name, partial(train, model, fault, by_hand), model)
    for fault in "", "nan", "scale", "bf16":
        model = mlp().to(torch.bfloat16 if fault == "bf16" else torch.float32)
        record(folder, f"relay {fault}".strip(), partial(relay, model, fault), model)
    record(folder, "other reduction", other_reduction)
    record(folder, "spoiled", spoiled)
    model = mlp()
    record(folder, "warned", partial(train, model), model, modules="0,no_such_module")
    dist.barrier()
    with suppress(RuntimeError):  # the last rank leaves, and the others lose their connection
        record(folder, "absent", absent)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
