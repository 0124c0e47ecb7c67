"""Two ranks under DDP, one of them with a fault, recorded and monitored. torchrun starts this."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import trainprobe


def train(folder, is_faulty=False, is_monitored=False):
    rank, size = (dist.get_rank(), 2) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 2))
    batches = torch.randn(2, 4, 3)
    if is_faulty and rank:
        model[1].register_forward_hook(lambda module, inputs, result: result * 1.5)
    model = nn.parallel.DistributedDataParallel(model) if size > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = trainprobe.monitor(model, optimizer, folder)
    with monitor if is_monitored else trainprobe.record(model, folder):
        for batch in batches:
            optimizer.zero_grad()
            loss = model(batch.chunk(size)[rank]).square().mean()
            loss.backward()
            if size > 1:
                dist.recv(loss.detach().clone(), 0) if rank else dist.send(loss.detach(), 1)
            optimizer.step()


if __name__ == "__main__":
    root = Path(sys.argv[1])
    own = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{root}/rendezvous", world_size=2, rank=own)
    train(root / "job")
    train(root / "faulty-job", is_faulty=True)
    train(root / "watched-job", is_monitored=True)
    dist.destroy_process_group()
