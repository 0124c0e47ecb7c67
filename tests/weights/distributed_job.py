"""Saves a model from two ranks, with some weights cut by rows and one by columns."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
whole = torch.load(sys.argv[1])
cuts = {"rows": Shard(0), "columns": Shard(1), "one_row": Shard(0)}
model = {
    name: distribute_tensor(x, mesh, [cuts.get(name, Replicate())]) for name, x in whole.items()
}
optimizer = {"state": {"rows": {"exp_avg": model["rows"] * 2}}, "param_groups": [{"lr": 0.1}]}
dcp.save({"app": {"model": model, "opt": optimizer}, "step": 3}, checkpoint_id=sys.argv[2])
dist.barrier()
os._exit(0)  # under PyTorch 2.6, this job sometimes hangs instead of ending
