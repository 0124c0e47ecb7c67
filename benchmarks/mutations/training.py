"""Records a few steps of one architecture in one configuration."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import trainprobe
from mutations import architectures, faults

PRECISIONS = ("fp32", "bf16", "fp16", "autocast-bf16", "autocast-fp16")
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Configuration:
    architecture: str
    seed: int
    optimizer: str
    dropout: float
    clip: bool
    steps: int
    device: str = "cpu"
    precision: str = "fp32"
    attention: str = "sdpa"
    checkpointing: bool = False
    implementation: str = ""  # of the optimizer: "foreach" or "fused"
    fault: str = ""
    broken: bool = True  # False: only the part of the fault that both runs share


def record(config: Configuration, folder: Path, **options) -> list[str]:
    """Returns the modules that may be blamed."""
    torch.manual_seed(config.seed)
    model = architectures.build(config.architecture, config.attention, config.dropout)
    generator = torch.Generator().manual_seed(config.seed)
    batches = [architectures.batch(config.architecture, generator) for _ in range(config.steps)]
    called = _called_modules(model, batches[0]) if config.fault else set()
    plant = faults.Plant(model, random.Random(config.seed), config.precision != "fp32", called)
    extra = () if config.broken else (False,)
    blamed = faults.FAULTS[config.fault](plant, *extra) if config.fault else []

    autocast = config.precision.startswith("autocast")
    dtype = _TYPES[config.precision.removeprefix("autocast-")]
    model.to(config.device)
    batches = [{k: v.to(config.device) for k, v in batch.items()} for batch in batches]
    if not autocast:
        _cast_weights(model, dtype)
    if config.checkpointing and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": config.seed % 2 == 0})
    optimizer = _optimizer(config, model, plant.optimizer_settings)
    scaler = torch.amp.GradScaler(
        config.device, 1024.0, enabled=config.precision == "autocast-fp16"
    )
    for batch in batches:
        first = next(iter(batch))
        if plant.shift_inputs:
            batch[first] = batch[first].roll(1, -1)
        if batch[first].is_floating_point() and not autocast:
            batch[first] = batch[first].to(dtype)

    torch.manual_seed(config.seed)
    with trainprobe.record(model, folder, **options):
        for step, batch in enumerate(batches):
            plant.step = step
            with torch.autocast(config.device, dtype, enabled=autocast):
                loss = model(**batch).loss
            if loss.requires_grad:
                scaler.scale(loss).backward()
                if config.clip:
                    scaler.unscale_(optimizer)
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()
    return blamed


def has_effect(config: Configuration, folder: Path) -> bool:
    """Whether the fault moves any gradient in fp32. A shift or scale before a norm does not."""
    gradients = []
    plain = replace(config, precision="fp32", device="cpu", optimizer="sgd", dropout=0.0)
    for variant in plain, replace(plain, fault=""):
        seen: list[torch.Tensor] = []

        def keep(optimizer, *_, seen=seen):
            weights = optimizer.param_groups[0]["params"]
            seen.extend(torch.zeros_like(w) if w.grad is None else w.grad.clone() for w in weights)

        with register_optimizer_step_pre_hook(keep):
            record(variant, folder, depth="structure", overwrite=True)
        gradients.append(torch.cat([each.flatten() for each in seen] or [torch.zeros(1)]))
    faulty, healthy = gradients
    return faulty.shape != healthy.shape or (faulty - healthy).norm() > 1e-5 * healthy.norm()


def _cast_weights(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """As from_pretrained(dtype=...) does, which leaves rotary frequencies in fp32."""
    kept = [(m, m.inv_freq) for m in model.modules() if hasattr(m, "inv_freq")]
    model.to(dtype)
    for module, frequencies in kept:
        module.inv_freq = frequencies


def _optimizer(
    config: Configuration, model: torch.nn.Module, changes: dict
) -> torch.optim.Optimizer:
    settings = {"lr": 1e-3, "weight_decay": 0.01, **changes}
    if config.implementation:
        settings[config.implementation] = True
    if config.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), momentum=0.9, **settings)
    return torch.optim.AdamW(model.parameters(), **settings)


def _called_modules(model: torch.nn.Module, batch: dict) -> set[str]:
    called: set[str] = set()
    handles = [
        module.register_forward_pre_hook(lambda *_, name=name: called.add(name))
        for name, module in model.named_modules()
    ]
    with torch.no_grad():
        model.eval()(**batch)
    model.train()
    for handle in handles:
        handle.remove()
    return called
