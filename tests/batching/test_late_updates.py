"""One run goes on to another batch, where the other updates its weights."""

import pytest
import torch
from torch import nn

import trainprobe


def train(folder, skips=False, probes=False, rate=0.01, scale=1.0, **options):
    """All that differs begins in step 1."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
    optimizer, data = torch.optim.AdamW(model.parameters(), 0.01), torch.randn(5, 8, 8)
    with trainprobe.record(model, folder, **options):
        for step in range(4):
            if step == 1:
                optimizer.param_groups[0]["lr"] = rate
                model[0].register_forward_hook(lambda module, args, output: output * scale)
            model(data[step]).square().mean().backward()
            if step == 1 and probes:
                torch.autograd.grad(model(data[4]).sum(), list(model.parameters()))
            if not (step == 1 and skips):
                optimizer.step()
            optimizer.zero_grad()
    return folder


@pytest.mark.parametrize("options", [{}, {"depth": "modules"}, {"per_token": True}])
@pytest.mark.parametrize(("order", "late"), [(1, "suspect"), (-1, "reference")])
def test_a_skipped_update_is_named(tmp_path, options, order, late):
    runs = train(tmp_path / "all", **options), train(tmp_path / "fewer", skips=True, **options)
    culprit = trainprobe.compare(*runs[::order]).culprit
    assert (culprit.step, culprit.phase, culprit.kind) == (1, "optimizer", "accumulation")
    assert f"the {late} goes on to another batch" in culprit.reason


def test_a_fault_in_the_shared_pass_comes_first(tmp_path):
    runs = train(tmp_path / "reference"), train(tmp_path / "suspect", skips=True, scale=2.0)
    assert trainprobe.compare(*runs).culprit.phase == "forward"


def test_a_pass_that_leaves_the_update_alone_is_not_blamed(tmp_path):
    reference = train(tmp_path / "reference")
    assert trainprobe.compare(reference, train(tmp_path / "probed", probes=True)).culprit is None
    faulty = train(tmp_path / "faulty", probes=True, rate=0.02)
    assert trainprobe.compare(reference, faulty).culprit.kind == "setting"
