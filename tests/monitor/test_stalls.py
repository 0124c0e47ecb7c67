"""Layers that do not learn, and the healthy trainings that look like them."""

import copy

import pytest
import torch
from torch import nn

import trainprobe
from support.long_runs import cause, monitored, network, train, trend
from trainprobe.analysis.trend.holes import holes, is_chosen_part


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


@pytest.mark.parametrize(
    ("left_out", "is_meant"),
    [
        ("embed h.0.up h.0.down", True),
        ("h.0.up h.1.up h.2.up h.3.up", True),
        ("embed h.0.up h.1.up h.1.down h.2.down h.3.up h.3.down head", True),
        ("h.1.up", False),
        ("head", False),
        ("h.3.up h.3.down head", False),
    ],
)
def test_what_people_leave_out_of_the_optimizer_on_purpose(left_out, is_meant):
    names = ["embed", *(f"h.{n}.{part}" for n in range(4) for part in ("up", "down")), "head"]
    learns = [name not in left_out.split() for name in names]
    assert is_chosen_part(names, learns, [1] * len(names)) == is_meant


@pytest.mark.parametrize("count", [12, 30])
def test_training_only_the_head_is_healthy(count, tmp_path):
    optimizer = torch.optim.AdamW((model := network())[5].parameters())
    with trainprobe.monitor(model, optimizer, tmp_path):
        train(model, optimizer, count)
    data = trend(tmp_path)
    assert data["status"] == "healthy"
    assert data["notes"][0].startswith("0.weight and 5 more never changed")


def test_a_first_layer_that_was_replaced_after_the_optimizer_was_made(tmp_path):
    optimizer = torch.optim.AdamW((model := network()).parameters())
    model[0] = nn.Linear(8, 16)
    with trainprobe.monitor(model, optimizer, tmp_path):
        train(model, optimizer, 30)
    assert cause(trend(tmp_path)) == ("frozen", 1, "0")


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


def replace_weights(model, optimizer):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("stop", "words"),
    [
        (replace_weights, "holds other tensors"),
        (lambda _, optimizer: optimizer.param_groups[0].update(lr=0), "every learning rate is 0"),
    ],
)
def test_a_training_that_stops_learning_altogether(stop, words, tmp_path):
    optimizer = torch.optim.Adam((model := network()).parameters())
    with trainprobe.monitor(model, optimizer, tmp_path):
        train(model, optimizer, 10)
        stop(model, optimizer)
        train(model, optimizer, range(10, 40))
    assert words in trend(tmp_path)["culprit"]["reason"]


@pytest.mark.parametrize(("period", "status"), [(5, "healthy"), (100, "incidents")])
def test_a_second_optimizer_that_steps_seldom_or_never(period, status, tmp_path):
    model = network()
    first, second = (torch.optim.Adam(part.parameters()) for part in (model[:5], model[5]))
    with trainprobe.monitor(model, [first, second], tmp_path):
        for step in range(1, 41):
            model.zero_grad()
            train(model, first, [step])
            step % period or second.step()
    assert trend(tmp_path)["status"] == status


@pytest.mark.parametrize("every", [1, 7])
def test_updates_by_an_optimizer_that_the_monitor_does_not_know(every, tmp_path):
    optimizer = torch.optim.Adam((model := network()).parameters())
    watching = trainprobe.monitor(model, optimizer, tmp_path, every=every)
    with pytest.warns(trainprobe.TrainprobeWarning, match="missed at least 9 updates"), watching:
        train(model, optimizer, 3)
        train(model, torch.optim.SGD(model.parameters()), 10)
    assert trend(tmp_path)["status"] == "inconclusive"


def test_backward_passes_after_the_training_are_no_updates(tmp_path):
    optimizer = torch.optim.Adam((model := network()).parameters())
    with trainprobe.monitor(model, optimizer, tmp_path):
        train(model, optimizer, 3)
        for _ in range(10):
            model(torch.ones(2, 8)).sum().backward()
    assert trend(tmp_path)["status"] == "healthy"
