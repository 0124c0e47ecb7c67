"""DeepSpeed's ZeRO stages on the CPU, with two parameter groups and gradient accumulation."""

import os
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import torch
from torch import distributed

import trainprobe
from support.long_runs import network

os.environ["DS_ACCELERATOR"] = "cpu"
distributed.init_process_group("gloo")
deepspeed = import_module("deepspeed")
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile for minutes


def job(stage, name):
    model, dtype = network(), torch.bfloat16 if name == "spike" else torch.float32
    groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
    sizes = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 10_000)
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **sizes},
        "bf16": {"enabled": dtype == torch.bfloat16},
    }
    engine, optimizer, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config=config, dist_init_required=False
    )
    given = (None, None) if name == "found" else (engine, optimizer)
    watching = trainprobe.monitor(*given, Path(sys.argv[1], f"{stage}-{name}"))
    torch.manual_seed(distributed.get_rank())
    with nullcontext() if name == "off" else watching:
        for micro_step in range(12):
            if (name, micro_step) == ("spike", 8):
                model[3].weight.register_hook(lambda gradient: gradient * 1000)
            data = torch.randn(16, 8)
            engine.backward(loss := (engine(data.to(dtype)).float() - data[:, :2]).square().mean())
            engine.step()
    return loss.item()


for stage in 1, 2, 3:
    assert job(stage, "off") == job(stage, "given") == job(stage, "found")
    job(stage, "spike")
distributed.destroy_process_group()
