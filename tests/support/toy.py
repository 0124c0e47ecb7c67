"""A small model with switches, and a way to record and compare two versions of it."""

import contextlib
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import trainprobe

WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Toy(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.embed = nn.Linear(8, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)))


def rewrite(module, forward):
    module.forward = forward.__get__(module)


def train(
    folder: Path,
    change=None,
    *,
    build=Toy,
    precision="fp32",
    steps=2,
    optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-3),
    data=lambda step, x: x,
    loss=lambda logits, labels: F.cross_entropy(logits.float(), labels),
    backward=lambda loss, optimizer: (loss.backward(), optimizer.step()),
    steps_recorded=None,
    **options,
) -> Path:
    """`change` edits the model, or returns another."""
    torch.manual_seed(0)
    model = build()
    batches = [(torch.randn(24, 8), torch.randint(5, (24,))) for _ in range(steps)]
    changed = change(model) if change else None
    model = changed if isinstance(changed, nn.Module) else model
    types = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
    dtype = types.get(precision, torch.float32)
    model.to(dtype)
    updates = optimizer(model.parameters())
    autocast = types.get(precision.removeprefix("amp-")) if "amp" in precision else None
    torch.manual_seed(1)
    with trainprobe.record(model, folder, steps=steps_recorded, **options):
        for step, (x, labels) in enumerate(batches):
            with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
                logits = model(data(step, x).to(dtype))
            backward(loss(logits, labels), updates)
            updates.zero_grad()
    return folder


def compare(tmp_path, suspect, reference=None, **both):
    """`suspect` and `reference` hold keywords of train()."""
    left = train(tmp_path / "reference", **{**both, **(reference or {})})
    return trainprobe.compare(left, train(tmp_path / "suspect", **{**both, **suspect}))


def assert_healthy(verdict):
    assert verdict.status in ("identical", "rounding"), str(verdict)
    assert verdict.culprit is None


def assert_inconclusive(verdict, words):
    assert verdict.status == "inconclusive" and verdict.culprit is None, str(verdict)
    assert words in str(verdict)


def assert_blames(verdict, module, phase, kind=None, step=0):
    assert verdict.culprit is not None, str(verdict)
    found = verdict.culprit
    assert (found.module, found.phase, found.step) == (module, phase, step), str(verdict)
    assert kind in (None, found.kind), str(verdict)
