"""The monitor on a real GPU."""

import copy
import math

import numpy as np
import pytest
import torch

import trainprobe
from support.long_runs import Stored, cause, network, trend

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("error::UserWarning"),
]


def trained(device, folder=None, steps=12, fault=None, amp=False, fused=None, **options):
    model = network().to(device).eval()  # no dropout, which draws otherwise on each device
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=fused)
    scaler = torch.amp.GradScaler(device, enabled=amp)

    def train():
        for step in range(steps):
            data = torch.randn(16, 8, generator=torch.Generator().manual_seed(step)).to(device)
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16, enabled=amp):
                loss = (model(data).float() - data[:, :2].sin()).square().mean()
            scaler.scale(loss).backward()
            if fault and step == steps - 10:
                model[3].weight.grad.mul_(fault)
            scaler.step(optimizer)
            scaler.update()

    if folder is None:
        train()
    else:
        with trainprobe.monitor(model, optimizer, folder, alerts=False, **options):
            train()
    return copy.deepcopy(model).cpu()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("measures", ["default", "all"])
def test_the_training_keeps_its_bits_and_raises_no_alarm(tmp_path, measures, amp, fused):
    plain = trained("cuda", amp=amp, fused=fused)
    watched = trained("cuda", tmp_path, amp=amp, fused=fused, measures=measures)
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
    assert Stored(tmp_path).steps == list(range(12))
    assert trend(tmp_path)["status"] not in ("incidents", "error")


@pytest.mark.parametrize("measures", ["default", "all"])
def test_the_values_are_the_cpus(tmp_path, measures):
    for device in "cpu", "cuda":
        trained(device, tmp_path / device, measures=measures)
    on_cpu, on_gpu = Stored(tmp_path / "cpu"), Stored(tmp_path / "cuda")
    assert set(on_cpu.keys) == set(on_gpu.keys)
    for key in on_cpu.keys:
        np.testing.assert_allclose(on_gpu(*key), on_cpu(*key), rtol=1e-3, err_msg=str(key))
    assert trend(tmp_path / "cpu", tmp_path / "cuda")["status"] != "diverged"


@pytest.mark.parametrize("fault", [1000, math.nan])
def test_a_fault_is_placed(tmp_path, fault):
    trained("cuda", tmp_path, steps=70, fault=fault)
    assert cause(trend(tmp_path))[1:] == (60, "3")
