"""Runs and records a few steps of one architecture in one configuration."""

import copy
import random
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional as F

import trainprobe
from mutations import architectures, kernels
from mutations.configuration import Configuration
from mutations.faults import FAULTS, Blame
from mutations.job import Job, wide
from mutations.results import Keeper, Results
from mutations.rewrites import rewrite
from mutations.stages import LOSS_SCALE, STAGES
from mutations.survey import survey

RATE = 1e-3
_TYPES = {"fp64": torch.float64, "fp32": torch.float32}
_TYPES |= {"bf16": torch.bfloat16, "fp16": torch.float16}


def prepare(config: Configuration, rank: int = 0) -> Job:
    """The training with its kernel and rewrites, but no fault. Raises NoPlace."""
    found = survey(config.architecture, config.attention, config.dropout)
    torch.manual_seed(config.seed)
    model = architectures.build(config.architecture, config.attention, config.dropout)
    generator = torch.Generator().manual_seed(config.seed + 1_000_000 * rank)
    batches = [architectures.batch(config.architecture, generator) for _ in range(config.steps)]
    job = Job(config, model, found, batches, rank, dict(STAGES), seed_offset=rank)
    kernels.defects.clear()
    if config.kernel:
        job.chance = random.Random(f"{config.seed} kernel")
        kernels.install(job)
    for name in config.rewrites:
        rewrite(job, name)
    return job


def record(
    config: Configuration, folder: Path | None, rank: int = 0, **options
) -> tuple[Results, Blame | None]:
    """Without a folder, only trains. Raises NoPlace."""
    job = prepare(config, rank)
    job.chance = random.Random(f"{config.seed} {config.fault}")
    blame = FAULTS[config.fault].plant(job) if config.fault else None
    _place_on_device(job)
    _build_optimizer(job)
    if config.first_step == 0:
        job.start()
    models = [job.model, *_build_average(job)]
    keeper = Keeper(job)
    keeper.state(-1)

    torch.manual_seed(config.seed)
    with ExitStack() as stack:
        for name, function in job.functions.items():
            stack.enter_context(mock.patch.object(F, name, function))
        # Without operators, a moving average is seen only as a model.
        recorded = job.model if options.get("depth", "operators") == "operators" else models
        run = folder and stack.enter_context(trainprobe.record(recorded, folder, **options))
        for job.step in range(config.steps):
            _step(job, keeper)
            if run:
                run.step()  # so that a fault's step is certain, also where no optimizer runs
    return keeper.results, blame


def _step(job: Job, keeper: Keeper) -> None:
    config, step = job.config, job.step
    if step == config.first_step > 0:
        job.start()
    if config.ranks > 1:
        torch.manual_seed((config.seed * config.steps + step) * config.ranks + job.seed_offset)
    if config.schedule:
        job.optimizer.param_groups[0]["lr"] = RATE * (step + job.schedule_offset + 1) / config.steps
    autocast = config.precision.startswith("autocast")
    with torch.autocast(config.device, _type(config) if autocast else None, enabled=autocast):
        output = job.model(**job.batches[step])
    keeper.keep(step, "output", {"loss": output.loss, "logits": output.logits})
    if output.loss.requires_grad:
        job.scaler.scale(output.loss).backward()
        with torch.no_grad():
            for name, stage in job.stages.items():
                if name == "update":
                    keeper.gradients(step)
                stage(job)
    keeper.state(step)


def _type(config: Configuration) -> torch.dtype:
    return _TYPES[config.precision.removeprefix("autocast-")]


def _place_on_device(job: Job) -> None:
    config, model = job.config, job.model
    dtype = torch.float32 if config.precision.startswith("autocast") else _type(config)
    model.to(config.device)
    # As from_pretrained(dtype=...) does, which leaves rotary frequencies in fp32.
    kept = [(m, m.inv_freq) for m in model.modules() if hasattr(m, "inv_freq")]
    model.to(dtype)
    for module, frequencies in kept:
        module.inv_freq = frequencies
    job.batches = [
        {k: v.to(config.device, dtype if v.is_floating_point() else None) for k, v in batch.items()}
        for batch in job.batches
    ]
    if config.checkpointing and getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable({"use_reentrant": config.seed % 2 == 0})


def _build_optimizer(job: Job) -> None:
    config = job.config
    job.weights = dict(job.model.named_parameters())
    if config.masters:
        job.weights = {n: wide(w.detach()).clone().requires_grad_() for n, w in job.weights.items()}
    settings = {"lr": RATE, "weight_decay": 0.01}
    settings |= {"momentum": 0.9} if config.optimizer == "sgd" else {}
    if config.implementation and not job.own_optimizer:
        settings[config.implementation] = True
    stock = torch.optim.SGD if config.optimizer == "sgd" else torch.optim.AdamW
    job.optimizer = (job.own_optimizer or stock)(list(job.weights.values()), **settings)
    scaled = config.precision == "autocast-fp16"
    job.scaler = torch.amp.GradScaler(config.device, LOSS_SCALE, enabled=scaled)


def _build_average(job: Job) -> list[torch.nn.Module]:
    job.averages = []
    if not job.config.average:
        return []
    average = copy.deepcopy(job.model).requires_grad_(False)
    job.averages = list(average.parameters())
    for mean in job.averages:
        mean.data = wide(mean.data)
    return [average]
