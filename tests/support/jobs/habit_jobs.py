"""What training scripts do around a layout: evaluate, weight losses, fuse, tie and start late."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import trainprobe
from support.jobs.parallel_models import HEAD, VOCABULARY, WIDTH, Block, ParallelLinear


class FusedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (-1, HEAD)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Language(nn.Module):
    """It returns its loss, and its head is its embedding."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(), Block())
        nn.init.normal_(self.body[0].weight, std=0.1)
        for block in self.body[1:]:
            block.attn = FusedAttention()

    def forward(self, tokens, labels):
        logits = F.linear(self.body(tokens), self.body[0].weight)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


class Widening(nn.Module):
    """Like Llama's norm. In fp32 the cast does nothing, so `pow` reads what it was handed."""

    def forward(self, x):
        return x.float().pow(2).to(x.dtype)


def language(habits, rank, world, recording):
    model = whole = Language()
    if "tensor" in habits:
        order = torch.arange(3 * WIDTH).view(3, world, -1).transpose(0, 1).flatten()
        for block in whole.body[1:]:
            for weight in block.attn.qkv.parameters():
                weight.data = weight.data[order]
            for name, dim in {"attn.qkv": 0, "attn.out": 1, "mlp.up": 0, "mlp.down": 1}.items():
                block.set_submodule(
                    name, ParallelLinear(block.get_submodule(name), dim, None, marked=False)
                )
        whole.body[2].attn.out.reduces = "unreduced" not in habits
        if "doubled" in habits and rank:
            whole.body[2].mlp.up.register_forward_hook(lambda module, args, result: 2 * result)
        rank, world = 0, 1
    elif world > 1 and "ring" not in habits:
        model = DistributedDataParallel(whole)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with recording(whole):
        for batch in torch.randint(VOCABULARY, (3, 2, 8, 6)):
            if "evaluates" in habits and rank == 0:
                with torch.no_grad():
                    whole(*batch.flip(0))
            rows = batch.split([5, 3] if "uneven" in habits else 8 // world, 1)[rank]
            share = 1 if "unweighted" in habits else world * rows.shape[1] / 8
            (model(*rows)["loss"] * share * (1 + ("factor" in habits))).backward()
            for weight in model.parameters() if "ring" in habits else ():
                other = torch.empty_like(weight.grad)
                sending = dist.isend(weight.grad, 1 - rank)
                dist.recv(other, 1 - rank)
                sending.wait()
                weight.grad = (weight.grad + other) / 2
            optimizer.step()
            optimizer.zero_grad()


def layers(habits, rank, world, recording):
    middle = nn.BatchNorm1d(8) if "batch norm" in habits else nn.Tanh()
    model = nn.Sequential(nn.Linear(8, 8, False), middle, nn.Linear(8, 8, False))
    x = torch.randn(8, 8)
    if "widening" in habits:
        model[1] = Widening()
        model.to(torch.bfloat16 if "bf16" in habits else torch.float32)
        x = x.to(model[0].weight.dtype)
    if "dtensor" in habits:
        plan = {"0": RowwiseParallel(input_layouts=Replicate())}
        plan["2"] = ColwiseParallel(output_layouts=Replicate())
        parallelize_module(model, init_device_mesh("cpu", (world,)), plan)
    elif "stages" in habits:
        model = model[2 - ("twice" in habits) :] if rank else model[: 2 - ("skipped" in habits)]
    elif world > 1:
        mesh, x = init_device_mesh("cpu", (world,)), x.chunk(world)[rank]
        model = (
            fully_shard(model, mesh=mesh) if "fsdp" in habits else DistributedDataParallel(model)
        )
    with recording(model):
        if "stages" not in habits:
            model(x).square().mean().backward()
        elif rank:
            dist.recv(x, 0)
            model(x.requires_grad_()).square().mean().backward()
            dist.send(x.grad, 0)
        else:
            result = model(x)
            dist.send(result.detach(), 1)
            dist.recv(x := torch.empty_like(x), 1)
            result.backward(x)


def record(folder, name, rank=0, world=1):
    """`name` is a job, and then its habits."""
    job, *habits = name.split(", ")
    options = {"steps": "1-2"} if "late" in habits else {}
    options |= {"modules": "*.mlp*"} if "chosen" in habits else {}
    torch.manual_seed(0)
    {"language": language, "layers": layers}[job](
        habits, rank, world, lambda model: trainprobe.record(model, folder / name, **options)
    )
    return folder / name


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    for name in json.loads(sys.argv[2]):
        record(folder, name, rank, 2)
    dist.destroy_process_group()
