"""Data-parallel trainings under a monitor, each into a folder of its own."""

import sys
from pathlib import Path

import torch
from long_runs import loss_of, network
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import trainprobe

distributed.init_process_group("gloo")
rank, odd = distributed.get_rank(), distributed.get_world_size() - 1
mesh = init_device_mesh("cpu", (odd + 1,))


def job(wrapper, fault, **options):
    model = inner = network()
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model[3], mesh=mesh), fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    folder = Path(sys.argv[1], f"{wrapper}-{fault}")
    with trainprobe.monitor(None if fault == "off" else model, optimizer, folder, **options):
        for step in range(64 if fault in ("none", "drift") else 8):
            optimizer.zero_grad()
            factor = 1.15 ** max(min(step - 20, 10), 0) if (fault, rank) == ("drift", odd) else 1
            (loss := loss_of(model, step, rank) * factor).backward()
            distributed.all_reduce(loss.detach())
            if (fault, rank, step) == ("replica", odd, 5):
                inner[3].bias.data[0] += 0.05
            optimizer.step()
    return [getattr(p, "to_local", p.detach)() for p in model.parameters()]


for wrapper in "ddp", "fsdp":
    job(wrapper, "none")
    job(wrapper, "drift")
    watched, plain = job(wrapper, "all", measures="all"), job(wrapper, "off", measures="none")
    assert all(map(torch.equal, watched, plain))
job("ddp", "replica")
distributed.destroy_process_group()
