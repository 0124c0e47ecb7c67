"""Trains slowly, while its last rank asks for a recording with a signal."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from support.runs import mlp

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(mlp())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(75):
    time.sleep(0.06)  # so the ranks agree on a step that is at most 52 ahead
    if (step, rank) == (3, 1):
        os.kill(os.getpid(), signal.SIGUSR2)
    optimizer.zero_grad()
    model(torch.full((4,), float(rank))).square().sum().backward()
    optimizer.step()
del model  # PyTorch may deadlock if DDP is the last to hold a gloo group
dist.destroy_process_group()
