"""A small training with seeded faults, and ways to look at what a monitor kept of it."""

import contextlib
import io
import json

import numpy as np
import pytest
import torch
from torch import nn

import trainprobe
from trainprobe.cli.main import main
from trainprobe.formats.histories import open_history
from trainprobe.schema.history import Key


def network():
    torch.manual_seed(0)
    layers = nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.1), nn.Linear(16, 16), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(16, 2))


def loss_of(model, step, rank=0):
    data = torch.randn(16, 8, generator=torch.Generator().manual_seed(1000 * rank + step))
    return (model(data).float() - data[:, :2].sin()).square().mean()


def train(model, optimizer, steps, fault=lambda step, model: None):
    """`fault` runs between backward and the update."""
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        fault(step, model)
        optimizer.step()


def monitored(folder, count=4, fault=lambda step, model: None, model=None, lr=1e-3, **options):
    model = network() if model is None else model
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    with trainprobe.monitor(model, optimizer, folder, **options):
        train(model, optimizer, count, fault)
    return model


def trend(*arguments):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        code = main(["trend", *map(str, arguments), "--json"])
    data = json.loads(printed.getvalue(), parse_constant=pytest.fail)
    codes = {"incidents": 1, "diverged": 1, "error": 2, "inconclusive": 3}
    assert code == codes.get(data["status"], 0)
    if code != 2:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            main(["trend", *map(str, arguments)])
        data["text"] = printed.getvalue()
    return data


def cause(data):
    return tuple(data["culprit"][key] for key in ("kind", "step", "module"))


class Stored:
    def __init__(self, folder, rank=0):
        own = open_history(folder).ranks[rank]
        self.keys = [series.key for series in own.series]
        self.block, self.problems = own.block(0, 2**60), own.problems
        self.steps = self.block.steps.tolist()

    def __call__(self, kind, name, micro=0, metric=""):
        """Norms, or a metric's values, at the steps at which they were measured."""
        rows = self.block.rows[:, self.keys.index(Key(kind, name, micro, metric))]
        return np.asarray(rows["mean" if metric else "norm"][rows["count"] > 0]).tolist()

    def names(self, kind):
        return {key.name for key in self.keys if key.kind == kind}
