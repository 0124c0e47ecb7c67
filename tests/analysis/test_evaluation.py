"""A step that also evaluates, in another precision than it trains in."""

import pytest
import torch
from torch import nn

import trainprobe


def recorded(folder, depth, is_mixed=False, cast=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16) if n % 2 else nn.Tanh() for n in range(8)))
    model[2].register_forward_hook(lambda _, __, x: x.to(cast).to(x.dtype))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with trainprobe.record(model, folder, depth=depth):
        with torch.no_grad():
            for batch in torch.randn(5, 8, 16):
                model(batch)
        with torch.autocast("cpu", enabled=is_mixed):
            model(torch.randn(8, 16)).float().square().mean().backward()
        optimizer.step()
    return folder


@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_evaluating_outside_autocast_is_no_fault(tmp_path, depth):
    runs = recorded(tmp_path / "a", depth), recorded(tmp_path / "b", depth, is_mixed=True)
    assert (verdict := trainprobe.compare(*runs)).status == "rounding", verdict


def test_a_stray_cast_is_still_found(tmp_path):
    suspect = recorded(tmp_path / "b", "operators", cast=torch.bfloat16)
    verdict = trainprobe.compare(recorded(tmp_path / "a", "operators"), suspect)
    assert (verdict.culprit.kind, verdict.culprit.module) == ("lower precision", "2")
