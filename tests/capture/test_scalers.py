"""A skipped update ends a step, whichever class the scaler has."""

import pytest
import torch
from torch import nn
from torch.amp import GradScaler

import trainprobe

STEP = GradScaler.step


def with_own_step():
    """torch_npu/npu/amp/grad_scaler.py never calls PyTorch's `step`."""
    return type("Scaler", (GradScaler,), {"step": STEP})


def calling_super():
    class Scaler(GradScaler):
        def step(self, optimizer):
            return super().step(optimizer)

    return Scaler


def train(folder, make_class):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with trainprobe.record(model, folder):
        scaler = make_class()("cpu", init_scale=2.0**19)
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                y = model(torch.randn(4, 8))
            scaler.scale(y.float().square().sum() / 8).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 2.0**16  # three were skipped
    return folder


@pytest.mark.parametrize("make_class", [with_own_step, calling_super])
@pytest.mark.parametrize("is_imported_late", [False, True])
def test_a_subclass_skips_steps_as_pytorchs_scaler_does(tmp_path, make_class, is_imported_late):
    early = make_class()
    step = early.step
    suspect = train(tmp_path / "b", make_class if is_imported_late else lambda: early)
    verdict = trainprobe.compare(train(tmp_path / "a", lambda: GradScaler), suspect)
    assert verdict.status == "identical" and "in 6 steps" in str(verdict)
    assert (early.step, GradScaler.step) == (step, STEP)
    assert "__init_subclass__" not in vars(GradScaler)
