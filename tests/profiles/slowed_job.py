"""Profiles a data-parallel training in which one rank may load its data slowly."""

import sys
import time

import torch
from torch import distributed, nn

folder, slowed = sys.argv[1], int(sys.argv[2])
distributed.init_process_group("gloo")
rank = distributed.get_rank()
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1)))
schedule = torch.profiler.schedule(wait=1, warmup=1, active=6, repeat=1)
handler = torch.profiler.tensorboard_trace_handler(folder, use_gzip=bool(rank))
with torch.profiler.profile(schedule=schedule, on_trace_ready=handler, profile_memory=True) as run:
    for _ in range(8):
        time.sleep(0.35 if rank == slowed else 0.25)
        model(torch.ones(8, 64)).sum().backward()
        run.step()
del model  # PyTorch may deadlock if DDP is the last to hold a gloo group
distributed.destroy_process_group()
