"""A small training under a PrecisionDebugger, and ways to look into its dump."""

import json
import math
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from support.paths import SHARED_SAMPLES
from trainprobe.compat import PrecisionDebugger
from trainprobe.compat.dumping import debugger as debugger_module

SAMPLES = SHARED_SAMPLES / "msprobe"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="msprobe's samples are absent")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc, self.act = nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU(inplace=True)

    def forward(self, x):
        return x + self.act(self.fc(self.norm(x))) * 0.5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.block, self.last = nn.Linear(4, 8), Block(), nn.Linear(8, 2)

    def forward(self, x):
        return self.last(self.block(self.first(x)).reshape(-1, 8))


def batch():
    return torch.linspace(-1, 2, 24).view(2, 3, 4)


@contextmanager
def debugging(folder, task="statistics", level="mix", top=None, **options):
    """The debugger is closed at the end, as it is when a process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"task": task, "level": level, "dump_path": str(folder), task: options, **(top or {})}
    (folder / "config.json").write_text(json.dumps(config))
    try:
        yield PrecisionDebugger(folder / "config.json")
    finally:
        debugger_module.close("pytorch")


def dump(folder, *args, model=None, x=None, steps=1, **options):
    model, x = model or Net(), batch() if x is None else x
    with debugging(folder, *args, **options) as debugger:
        for _ in range(steps):
            debugger.start(model)
            model(x).square().sum().backward()
            debugger.stop()
            debugger.step()
    return entries(folder) if list(folder.glob("step0/*/dump.json")) else None


def file_of(folder, name="dump.json", step=0):
    (path,) = folder.glob(f"step{step}/*/{name}")
    return path


def document(folder, name="dump.json", step=0):
    return json.loads(file_of(folder, name, step).read_text())


def entries(folder, name="dump.json", step=0):
    return document(folder, name, step)["data"]


def saved(folder, described, step=0):
    return torch.load(file_of(folder, "dump_tensor_data", step) / described["data_name"])


def agrees(theirs, ours):
    """Whether ours has all that msprobe's value has. Its sums are narrower than ours."""
    if isinstance(theirs, list):
        same_length = isinstance(ours, list) and len(ours) == len(theirs)
        return same_length and all(map(agrees, theirs, ours))
    if not isinstance(theirs, dict) or not isinstance(ours, dict):
        return theirs == ours
    statistics = {key: theirs[key] for key in ("Max", "Min", "Mean", "Norm") if key in theirs}
    scale = max((abs(x) for x in statistics.values() if x and math.isfinite(x)), default=0)
    return all(
        value is None or ours.get(key) == pytest.approx(value, abs=1e-6 * scale, nan_ok=True)
        if key in statistics
        else key in ours and agrees(value, ours[key])
        for key, value in theirs.items()
    )


def disagreeing(theirs, ours):
    return [name for name, entry in theirs.items() if not agrees(entry, ours.get(name))]
