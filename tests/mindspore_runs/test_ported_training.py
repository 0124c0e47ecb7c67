"""Losses, optimizers and layers that the two frameworks spell differently."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import trainprobe
from trainprobe.analysis.graph.arguments import changed_groups
from trainprobe.cli.main import main

X, Y = np.random.default_rng(0).normal(size=(2, 6, 4)).astype(np.float32)


@pytest.fixture
def ms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MindSpore leaves files where it runs
    ms = pytest.importorskip("mindspore", reason="needs MindSpore: install the mindspore extra")
    ms._c_expression.disable_multi_thread()
    with contextlib.suppress(SystemError):  # under NumPy 2, MindSpore 2.10 fails its first reshape
        ms.ops.Reshape()(ms.Tensor(X), (-1,))
    return ms


def compare(ms, original, port, loss=None, updates=(None, None)):
    """One step of each, with an L1 loss unless the port is given another."""
    trainprobe.copy_weights(original, port.set_train())
    weights, loss = port.trainable_params(), loss or ms.nn.L1Loss()
    with trainprobe.record(original, "a"):
        functional.l1_loss(original(torch.tensor(X)), torch.tensor(Y)).backward()
        if updates[0]:
            updates[0](original.parameters()).step()
    optimizer = updates[1] and updates[1](weights)
    with trainprobe.record(port, "b", against="a", stop=False) as run:
        gradients = ms.grad(lambda x: loss(port(x), ms.Tensor(Y)), None, weights)(ms.Tensor(X))
        if optimizer:
            optimizer(gradients)
    verdict = trainprobe.compare("a", "b")
    assert trainprobe.compare("b", "a").status == verdict.status == run.verdict.status
    return verdict


def perceptrons(ms):
    """MindSpore's first layer holds the activation, so its output has no counterpart."""
    torch.manual_seed(0)
    return (
        nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)),
        ms.nn.SequentialCell(ms.nn.Dense(4, 8, activation="relu"), ms.nn.Dense(8, 4)),
    )


@pytest.mark.heavy
def test_layers_in_other_spellings_are_copied_and_agree(ms):
    torch.manual_seed(0)
    original = nn.Sequential(
        nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False), nn.PReLU(), nn.ReLU6()
    )
    port = ms.nn.SequentialCell(
        ms.nn.Dense(4, 4), ms.nn.BatchNorm1d(4, affine=False), ms.nn.PReLU(), ms.nn.ReLU6()
    )
    verdict = compare(ms, original, port)
    assert verdict.status == "rounding", verdict


@pytest.mark.heavy
def test_another_loss_is_placed_in_the_loss(ms):
    culprit = compare(ms, *perceptrons(ms), ms.nn.MSELoss()).culprit
    assert (culprit.module, culprit.phase) == ("", "forward")


@pytest.mark.heavy
def test_a_wrong_gradient_behind_an_unpaired_kink_does_not_pass(ms):
    def loss(out, target):
        out.register_hook(lambda gradient: gradient * 0.9)
        return ms.nn.L1Loss()(out, target)

    assert compare(ms, *perceptrons(ms), loss).culprit.phase == "backward"


@pytest.mark.heavy
def test_equal_settings_with_another_formula(ms):
    updates = (
        lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-6, weight_decay=0.0),
        lambda weights: ms.nn.AdamWeightDecay(weights, 0.01),  # it corrects no bias
    )
    verdict = compare(ms, *perceptrons(ms), updates=updates)
    assert verdict.culprit.op == "AdamWeightDecay step" and not verdict.further, verdict
    assert "corrects no bias" in verdict.culprit.reason


@pytest.mark.heavy
def test_an_optimizer_that_takes_the_loss_scale_out(ms):
    updates = (
        lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
        lambda weights: ms.nn.Momentum(weights, 0.01, 0.9, loss_scale=128.0),
    )
    verdict = compare(ms, *perceptrons(ms), lambda *xy: ms.nn.L1Loss()(*xy) * 128, updates)
    assert verdict.status == "rounding", verdict


@pytest.mark.heavy
@pytest.mark.parametrize("fault", ["swapped", "scalar"])
def test_faults_between_layers_are_placed_in_their_parent(ms, fault):
    class Original(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return (self.gate(x).relu() + 0.5) * self.up(x)

    class Port(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.gate, self.up = ms.nn.Dense(4, 4), ms.nn.Dense(4, 4)

        def construct(self, x):
            gate, up = self.gate(x), self.up(x)
            if fault == "swapped":
                return (ms.ops.relu(up) + 0.5) * gate
            return (ms.ops.relu(gate) + 0.25) * up

    torch.manual_seed(0)
    culprit = compare(ms, Original(), Port()).culprit
    assert culprit.module == ""
    assert fault == "swapped" or "0.25 here and 0.5 in the reference" in culprit.reason


@pytest.mark.heavy
@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_steps_that_end_elsewhere_are_no_divergence(ms, depth):
    original, port = perceptrons(ms)
    trainprobe.copy_weights(original, port)
    weights, optimizer = port.trainable_params(), torch.optim.SGD(original.parameters(), 0.5)
    gradients = ms.grad(lambda x: port(x).square().mean(), None, weights)
    with trainprobe.record(original, "a", depth=depth):
        for x in X, Y:
            optimizer.zero_grad()
            original(torch.tensor(x)).square().mean().backward()
            optimizer.step()
    with trainprobe.record(port, "b", depth=depth):
        for x in X, Y:
            for weight, gradient in zip(weights, gradients(ms.Tensor(x)), strict=True):
                ms.ops.assign_sub(weight, gradient * 0.5)
    verdict = trainprobe.compare("a", "b")
    assert verdict.status == "inconclusive" and "run.step()" in str(verdict), verdict


@pytest.mark.heavy
def test_trend_pairs_a_norms_weights(ms):
    original, port = nn.LayerNorm(4), ms.nn.LayerNorm((4,), epsilon=1e-5)
    optimizer = torch.optim.SGD(original.parameters(), 0.1)
    with trainprobe.monitor(original, optimizer, "a"):
        functional.mse_loss(original(torch.tensor(X)), torch.tensor(Y)).backward()
        optimizer.step()
    optimizer = ms.nn.SGD(port.trainable_params(), 0.1)
    gradients = ms.grad(
        lambda x: ms.ops.mse_loss(port(x), ms.Tensor(Y)), None, optimizer.parameters
    )
    with trainprobe.monitor(port, optimizer, "b"):
        optimizer(gradients(ms.Tensor(X)))
    assert main(["trend", "a", "b"]) == 0


def test_groups_are_compared_by_the_values_in_use():
    def groups(*decays):
        return {f"param_groups[{i}].weight_decay": decay for i, decay in enumerate(decays)}

    assert changed_groups(groups(0.1, 0.0, 0.1), groups(0.0, 0.1)) == []
    (change,) = changed_groups(groups(0.1), groups(0.1, 0.0))
    assert change.describe() == "weight_decay is [0.1, 0] here and 0.1 in the reference"
