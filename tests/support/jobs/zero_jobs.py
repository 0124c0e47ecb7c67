"""Trains one small language model alone, under DeepSpeed's ZeRO and under FSDP1."""

import json
import os
import sys
import warnings
import zlib
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn import functional

import trainprobe

WORDS, WIDTH, BATCH, MICRO_BATCHES = 37, 15, 8, 2  # odd, so that shards need padding
DEFAULTS = {
    **{"stack": "plain", "dtype": "float32", "fault": "", "steps": 2, "scale": 10, "clip": 0.5},
    **{"watch": "record", "options": {}, "given": "wrapper", "zero": {}, "save": False},
    "config": {},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.LayerNorm(WIDTH), nn.GELU()
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(WORDS, WIDTH), nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.full((1,), 0.2))  # some ranks have nothing of it
        self.blocks[0].norm.requires_grad_(False)

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids))) * self.gain


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        return weight.view_as(weight)

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


def new_model(case):
    torch.manual_seed(0)
    model = Model()
    up = model.blocks[1].up
    if case.fault == "weight":
        up.weight.data *= 1.2
    elif case.fault == "gradient":
        up.forward = lambda x: functional.linear(x, Doubling.apply(up.weight), up.bias)
    elif case.fault == "activation":
        model.blocks[1].act.forward = functional.silu
    return model


def set_rate_of_matrices(rate, optimizer, *ignored):
    for group in optimizer.param_groups:
        group["lr"] = rate if group["weight_decay"] else group["lr"]


def new_optimizer(case, model):
    """Matrices decay, and the others do not."""
    trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    trained = [
        each for each in trained if (case.fault, each[0]) != ("omitted", "blocks.1.up.weight")
    ]
    decays = [name.endswith("weight") and "norm" not in name for name, _ in trained]
    groups = [
        {"params": [w for (_, w), own in zip(trained, decays, strict=True) if own == kind]}
        for kind in (True, False)
    ]
    groups[1]["weight_decay"] = 0.01 if case.fault == "decay" else 0.0
    is_one = case.stack == "fsdp" or case.zero.get("one_group")
    rate = 0.013 if case.fault == "rate" and distributed.get_rank() else 0.01
    optimizer = torch.optim.AdamW([w for _, w in trained] if is_one else groups, lr=rate)
    if case.fault == "kernel":  # it moves the matrices further than its settings say
        optimizer.register_step_pre_hook(partial(set_rate_of_matrices, 0.013))
        optimizer.register_step_post_hook(partial(set_rate_of_matrices, rate))
    return optimizer


def under_deepspeed(case, model):
    os.environ["DS_ACCELERATOR"] = "cpu"
    deepspeed = import_module("deepspeed")
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile for minutes
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for AVX-512
    zero = {"stage": int(case.stack[-1]), "stage3_param_persistence_threshold": 20}
    zero |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 1000)
    config = {
        "train_batch_size": BATCH,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": case.clip,
        "zero_optimization": zero | case.zero,
        "bf16": {"enabled": case.dtype == "bfloat16"},
        "fp16": {"enabled": case.dtype == "float16", "initial_scale_power": case.scale},
    }
    config["fp16"]["hysteresis"] = 1
    config |= case.config
    optimizer = new_optimizer(case, model)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def learn(loss, is_last):
        engine.backward(loss)
        engine.step()

    return engine, engine.optimizer, learn


def under_pytorch(case, model):
    if case.stack.startswith("fsdp"):
        half = getattr(torch, case.dtype)
        model = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Block, nn.LayerNorm]),
            device_id=torch.device("cpu"),
            use_orig_params=case.stack == "fsdp originals",
            mixed_precision=fsdp.MixedPrecision(half, torch.float32),
        )
    optimizer = new_optimizer(case, model)

    def learn(loss, is_last):
        (loss / MICRO_BATCHES).backward()
        if is_last:
            if case.stack.startswith("fsdp"):
                model.clip_grad_norm_(case.clip)
            else:
                nn.utils.clip_grad_norm_(model.parameters(), case.clip)
            optimizer.step()
            optimizer.zero_grad()

    return model, optimizer, learn


def run(folder, given):
    case, rank, size = SimpleNamespace(**DEFAULTS | given), 0, 1
    if distributed.is_initialized():
        rank, size = distributed.get_rank(), distributed.get_world_size()
    inner = new_model(case)
    wrap = under_deepspeed if case.stack.startswith("zero") else under_pytorch
    model, optimizer, learn = wrap(case, inner)
    watched, losses = {"wrapper": model, "inner": inner, "none": None}[case.given], []
    with ExitStack() as undo:
        if case.watch == "record":
            undo.enter_context(trainprobe.record(watched, folder, **case.options))
        elif case.watch == "monitor":
            stepped = None if watched is None else optimizer
            undo.enter_context(trainprobe.monitor(watched, stepped, folder, **case.options))
        for step in range(case.steps):
            tokens = torch.randint(WORDS, (BATCH, 9), generator=torch.manual_seed(step))
            if case.fault == "edit" and step and rank:
                inner.blocks[1].up.weight.data *= 1.01
            for number, rows in enumerate(tokens.chunk(MICRO_BATCHES * size)[rank::size], 1):
                logits = model(rows[:, :-1]).float()
                losses.append(functional.cross_entropy(logits.mT, rows[:, 1:]))
                learn(losses[-1], number == MICRO_BATCHES)
    if case.save and case.stack == "plain":
        torch.save(model.state_dict(), folder.with_suffix(".pt"))
    elif case.save:
        model.save_checkpoint(folder.with_suffix(".checkpoint"))
    result = {"losses": zlib.crc32(torch.stack(losses).detach().numpy().tobytes())}
    result["skipped"] = getattr(model, "skipped_steps", 0)
    folder.with_name(f"{folder.name}.{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    root = Path(sys.argv[1])
    distributed.init_process_group("gloo")
    for name, given in json.loads((root / sys.argv[2]).read_text()).items():
        run(root / name, given)
    distributed.barrier()
    distributed.destroy_process_group()
