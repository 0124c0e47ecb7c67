"""Layers that do not learn, and the healthy trainings that look like them."""

import copy

import pytest
import torch
from long_runs import cause, monitored, network, train, trend
from torch import nn

import trainprobe
from trainprobe.analysis.trend.holes import holes


def drop(step, model):
    model[3].zero_grad()


def late(step, model):
    if step == 9:
        model[3].requires_grad_(False)


@pytest.mark.parametrize(
    ("fault", "count", "step", "words"),
    [
        (drop, 30, 0, "the optimizer gets none"),
        (drop, 8, 0, "for 8 steps"),
        (late, 20, 10, "missing or zero for 10 steps"),
    ],
)
def test_a_lost_gradient_also_in_a_short_run(fault, count, step, words, tmp_path):
    told = []
    monitored(tmp_path, count, fault, on_alert=told.append)
    data = trend(tmp_path)
    assert cause(data) == cause({"culprit": told[0]}) == ("frozen", step, "3")
    assert words in data["culprit"]["reason"]


@pytest.mark.parametrize("count", [8, 30])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda layer: layer.requires_grad_(False),
        lambda layer: layer.weight.register_hook(torch.zeros_like),
    ],
)
def test_a_layer_that_never_learns_amid_others(spoil, count, tmp_path):
    spoil((model := network())[3])
    monitored(tmp_path, count, model=model)
    assert cause(trend(tmp_path)) == ("frozen", 0, "3")


@pytest.mark.parametrize(
    ("idle", "wanted"),
    [
        ("h.1.up", ["h.1.up"]),
        ("h.0.down", ["h.0.down"]),
        ("h.2.up h.2.down", ["h.2.up", "h.2.down"]),
        ("embed h.0.up h.0.down", []),
        ("h.0.up h.1.up h.2.up h.3.up", []),
        ("h.3.up h.3.down", []),
        ("embed head", []),
    ],
)
def test_what_people_freeze_on_purpose_is_no_hole(idle, wanted):
    names = ["embed", *(f"h.{n}.{part}" for n in range(4) for part in ("up", "down")), "head"]
    found = holes(names, [name not in idle.split() for name in names])
    assert [names[place] for place in found] == wanted


def test_a_training_in_which_nothing_learns(tmp_path):
    monitored(tmp_path / "cleared", 30, lambda step, model: model.zero_grad())
    monitored(tmp_path / "no rate", 30, lr=0)
    model = network()
    optimizer = torch.optim.AdamW(copy.deepcopy(model).parameters())
    with trainprobe.monitor(model, optimizer, tmp_path / "other model"):
        train(model, optimizer, 30)
    assert {trend(path)["culprit"]["kind"] for path in tmp_path.iterdir()} == {"frozen"}


@pytest.mark.parametrize("name", ["exact fit", "margin"])
def test_a_loss_that_reaches_its_minimum_is_healthy(name, tmp_path):
    torch.manual_seed(0)
    model, data = nn.Linear(8, 4), torch.randn(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with trainprobe.monitor(model, optimizer, tmp_path) as run:
        for _ in range(200):
            optimizer.zero_grad()
            if name == "margin":
                loss = nn.functional.multi_margin_loss(model(data), data[:, :4].argmax(1))
            else:
                loss = nn.functional.mse_loss(model(data := torch.randn(16, 8)), data[:, :4] + 1)
            loss.backward()
            run.log("loss", loss)
            optimizer.step()
    assert loss < 1e-10 and trend(tmp_path)["status"] == "healthy"
