"""Trains the transformer in each layout, healthy and with planted faults. One job runs many."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import trainprobe
from support.jobs.parallel_models import VOCABULARY, ParallelLinear, Transformer

ROWS, STEPS = 8, 2
DIMS = {"attn.q": 0, "attn.k": 0, "attn.v": 0, "attn.out": 1, "mlp.up": 0, "mlp.down": 1}


def loss_of(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def corrupt(module, args, result):
    result = result.clone()
    result[1, 2, 3] += 0.05
    return result


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


class Job:
    def __init__(self, layout, fault="", dtype="float32"):
        self.layout, self.fault, self.parts = layout, fault, layout.split("+")
        self.rank, self.world = (
            (dist.get_rank(), dist.get_world_size()) if layout != "one" else (0, 1)
        )
        self.is_last = self.rank == self.world - 1
        torch.manual_seed(0)
        self.whole = Transformer().to(getattr(torch, dtype))
        self.batches = torch.randint(VOCABULARY, (STEPS, 2, ROWS, 6))
        self.models, self.schedule, self.data = [self.whole], None, (0, 1)
        self.meshes = dict.fromkeys(self.parts)
        if len(self.parts) > 1:
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=tuple(self.parts[::-1]))
            self.meshes = {name: mesh[name] for name in self.parts}
        elif layout != "one":
            self.meshes = {layout: init_device_mesh("cpu", (self.world,))}
        if fault == "element" and self.is_last:
            self.whole.blocks[3].mlp.act.register_forward_hook(corrupt)
        for part in self.parts:
            getattr(self, part)(self.meshes[part])

    def one(self, mesh):
        pass

    def manual(self, mesh):
        self.data = mesh.get_local_rank(), mesh.size()

    def ddp(self, mesh):
        self.manual(mesh)
        if self.fault == "all-reduce":
            self.whole._ddp_params_and_buffers_to_ignore = ["blocks.2.mlp.up.weight"]
        self.models = [DistributedDataParallel(self.models[0], process_group=mesh.get_group())]

    def fsdp(self, mesh):
        self.manual(mesh)
        for block in self.whole.blocks:
            fully_shard(block, mesh=mesh)
        fully_shard(self.whole, mesh=mesh)
        if self.fault == "order":
            shard = local(self.whole.blocks[1].mlp.up.weight)
            shards = [torch.empty_like(shard) for _ in range(self.world)]
            dist.all_gather(shards, shard)
            shard.copy_(shards[-1 - self.rank])
        if self.fault == "unit factor":
            self.whole.blocks[2].set_force_sum_reduction_for_comms(True)
            self.whole.blocks[2].set_gradient_divide_factor(1.0)

    def dtensor(self, mesh):
        for number, block in enumerate(self.whole.blocks):
            plan = {
                name: (RowwiseParallel if dim else ColwiseParallel)() for name, dim in DIMS.items()
            }
            if self.fault == "all-reduce" and number == 2:
                plan["mlp.down"] = RowwiseParallel(
                    output_layouts=torch.distributed.tensor.Partial()
                )
            parallelize_module(block, mesh, plan)

    def megatron(self, mesh, marked=True):
        for number, block in enumerate(self.whole.blocks):
            for name, dim in DIMS.items():
                swapped = self.fault == "order" and (number, name) == (1, "mlp.up")
                index = mesh.size() - 1 - mesh.get_local_rank() if swapped else None
                full = block.get_submodule(name)
                block.set_submodule(
                    name, ParallelLinear(full, dim, mesh.get_group(), index, marked)
                )
        self.whole.blocks[2].mlp.down.reduces = self.fault != "all-reduce"
        self.whole.blocks[2].mlp.up.reduces = self.fault != "backward all-reduce"

    def unmarked(self, mesh):
        self.megatron(mesh, marked=False)

    def pipeline(self, mesh, stages=2):
        mine, size, self.models = range(mesh.get_local_rank(), stages, 2), 4 // stages, []
        for stage in mine:
            first = stage * size + {"skipped": 1, "twice": -1}.get(self.fault, 0) * (stage == 1)
            self.models.append(
                self.whole.stage(first, (stage + 1) * size, stage == 0, stage == stages - 1)
            )
        cpu, group = torch.device("cpu"), mesh.get_group()
        built = [
            PipelineStage(m, i, stages, cpu, group=group)
            for m, i in zip(self.models, mine, strict=True)
        ]
        kind, given = (Schedule1F1B, built[0]) if stages == 2 else (ScheduleInterleaved1F1B, built)
        self.schedule = kind(given, 4, loss_fn=loss_of, scale_grads=self.fault != "factor")
        self.is_first, self.is_final = 0 in mine, stages - 1 in mine

    def virtual(self, mesh):
        self.pipeline(mesh, stages=4)

    def train(self):
        weights = [weight for model in self.models for weight in model.parameters()]
        optimizer = torch.optim.AdamW(weights, lr=1e-3, foreach=False)
        index, size = self.data
        for batch in self.batches:
            rows = (
                batch[:, index::size] if self.fault == "shuffled" else batch.chunk(size, 1)[index]
            )
            self.gradients(*rows)
            if self.layout == "manual":
                for weight in weights:
                    dist.all_reduce(weight.grad)
                    weight.grad /= 1 if self.fault == "factor" else size
            optimizer.step()
            optimizer.zero_grad()
        return [local(weight) for weight in weights]

    def gradients(self, tokens, labels):
        if self.schedule is not None:
            self.schedule.step(*[tokens] * self.is_first, target=labels if self.is_final else None)
            return
        factor = self.world if self.fault == "factor" and self.layout != "manual" else 1
        (loss_of(self.models[0](tokens), labels) * factor).backward()


def record(folder, layout, fault="", dtype="float32", unchanged=False, options=None):
    job = Job(layout, fault, dtype)
    with trainprobe.record(job.models, folder, **options or {}):
        weights = job.train()
    if unchanged:
        assert all(map(torch.equal, weights, Job(layout, fault, dtype).train()))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group(
        "gloo",
        (folder / "rendezvous").as_uri(),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        record(folder / name, **case)
    dist.destroy_process_group()
