"""Data-parallel trainings under a monitor, each into a folder of its own."""

import shutil
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import trainprobe
from support.long_runs import loss_of, network

distributed.init_process_group("gloo")
rank, odd = distributed.get_rank(), distributed.get_world_size() - 1
mesh = init_device_mesh("cpu", (odd + 1,))


def build(wrapper):
    model = inner = network()
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model[3], mesh=mesh), fully_shard(model, mesh=mesh)
    return model, inner, torch.optim.AdamW(model.parameters())


def job(wrapper, fault, steps, built=None, **options):
    model, inner, optimizer = built or build(wrapper)
    folder = Path(sys.argv[1], f"{wrapper}-{fault}")
    with trainprobe.monitor(None if fault == "off" else model, optimizer, folder, **options):
        for step in steps:
            optimizer.zero_grad()
            factor = 1.4 ** min(step - steps[0], 4) if (fault, rank) == ("drift", odd) else 1
            loss = loss_of(inner if fault == "bypass" else model, step, rank) * factor
            loss.backward()
            if fault == "all":
                distributed.all_reduce(loss.detach())
            if fault in ("replica", "tail") and (rank, step) == (odd, 2):
                inner[3].bias.data[0] += 0.05
            optimizer.step()
    return [getattr(p, "to_local", p.detach)() for p in model.parameters()]


for wrapper in "ddp", "fsdp":
    job(wrapper, "none", range(32), built := build(wrapper))
    # The drift goes on from the healthy steps, which saves running them twice.
    (drift := Path(sys.argv[1], f"{wrapper}-drift")).mkdir(exist_ok=True)
    shutil.copy(drift.with_name(f"{wrapper}-none") / f"rank{rank}.0.monitor", drift)
    job(wrapper, "drift", range(32, 52), built, resume=True)
    watched = job(wrapper, "all", range(3), measures="all")
    assert all(map(torch.equal, watched, job(wrapper, "off", range(3), measures="none")))
job("ddp", "replica", range(4))
job("ddp", "tail", range(4), every=10)
job("ddp", "bypass", range(2))
distributed.destroy_process_group()
