"""What outlives a step is looked at, and a pass claims no more than was looked at."""

import math

import pytest
import torch
from torch import nn

import trainprobe
from support.long_runs import Stored, cause, loss_of, monitored, network, train, trend
from trainprobe import TrainprobeWarning


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


@pytest.mark.parametrize("bad_batch", [0, 3])
def test_a_skipped_batch_that_spoils_the_running_statistics(bad_batch, tmp_path):
    model, told = normalised(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with trainprobe.monitor(model, optimizer, tmp_path, on_alert=told.append):
        for step in range(30):
            if step == bad_batch:
                model(torch.full((4, 8), math.nan))
            train(model, optimizer, [step])
    data = trend(tmp_path)
    assert (cause(data), data["culprit"]["op"]) == (("nonfinite", bad_batch, "1"), "buffer")
    assert (data["incident_count"], len(told)) == (1, 1)


def test_buffers_that_hold_infinities_on_purpose_are_healthy(tmp_path):
    def keep_least(step, model):
        model.least[step % 4] = step

    model = network()
    model.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))
    model.register_buffer("least", torch.full((8,), math.inf))
    monitored(tmp_path, 12, keep_least, model)
    assert trend(tmp_path)["status"] == "healthy"


@pytest.mark.parametrize("options", [{"every": 10}, {"steps": "0-3"}, {"modules": "0"}])
def test_weights_that_turn_nan_unobserved_are_found_at_the_close(options, tmp_path):
    def spoil(step, model):
        if step == 14:
            model[5].bias.grad.fill_(math.nan)

    monitored(tmp_path, 15, spoil, **options)
    data = trend(tmp_path)
    assert cause(data) == ("nonfinite", 14, "5")
    assert "when the monitor closes" in data["culprit"]["reason"]


@pytest.mark.parametrize(("planted", "seen"), [(3, 10), (22, 24)])
def test_an_infinity_in_adams_state(planted, seen, tmp_path):
    optimizer = torch.optim.Adam((model := network()).parameters())

    def spoil(step, model):
        if step == planted:
            optimizer.state[model[3].weight]["exp_avg_sq"][0, 0] = math.inf

    with trainprobe.monitor(model, optimizer, tmp_path):
        train(model, optimizer, 25, spoil)
    data = trend(tmp_path)
    assert (cause(data), data["incident_count"]) == (("nonfinite", seen, "3"), 1)
    assert data["culprit"]["name"] == "3.weight:exp_avg_sq"
    assert f"last seen finite at step {planted // 10 * 10}" in data["culprit"]["reason"]


def test_a_gradient_whose_square_overflows_has_the_state_read_at_once(tmp_path):
    monitored(tmp_path, 4, lambda step, model: step == 1 and model[3].weight.grad.mul_(1e25))
    assert cause(trend(tmp_path)) == ("nonfinite", 1, "3")
    assert len(Stored(tmp_path)("optimizer_state", "3.weight:exp_avg_sq")) > 1


def test_a_moving_average_among_the_models(tmp_path):
    model, average = network(), network().requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters())
    with trainprobe.monitor([model, average], optimizer, tmp_path):
        train(model, optimizer, 3)
        average[0].weight.div_(0)
    assert cause(trend(tmp_path)) == ("nonfinite", 2, "1.0")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"modules": "typo"}, "modules='typo' matched nothing"),
        ({"modules": "3,typo"}, "modules='typo' matched nothing"),
        ({"steps": "100-"}, "no step was measured"),
        ({"steps": "1-3", "every": 5}, "no step was measured"),
        ({"ranks": "1"}, "no step was measured"),
    ],
)
def test_a_selection_that_leaves_nothing_is_no_pass(options, words, tmp_path):
    with pytest.warns(TrainprobeWarning):
        monitored(tmp_path, **options)
    for data in trend(tmp_path), trend(tmp_path, tmp_path):
        assert data["status"] == "inconclusive"
        assert any(words in gap for gap in data["gaps"])


@pytest.mark.parametrize("measures", ["none", "attention", "histogram", "spectrum"])
def test_measures_that_no_rule_reads_are_no_pass(measures, tmp_path, recwarn):
    optimizer = torch.optim.SGD((model := network()).parameters())
    with trainprobe.monitor(model, optimizer, tmp_path, measures=measures) as run:
        run.log("loss", loss_of(model, 0))
        train(model, optimizer, 2)
    assert trend(tmp_path)["status"] == "inconclusive"


@pytest.mark.parametrize(("ranks", "status"), [(None, "inconclusive"), ("0", "healthy")])
def test_a_rank_without_a_file_passes_only_if_it_was_left_out(ranks, status, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monitored(tmp_path, ranks=ranks)
    assert trend(tmp_path)["status"] == status


def test_healthy_says_what_was_looked_at(tmp_path):
    monitored(tmp_path / "all", 3, model=normalised())
    monitored(tmp_path / "some", 12, measures="gradients", modules="3", every=5)
    whole, part = (trend(tmp_path / name)["text"].splitlines() for name in ("all", "some"))
    assert whole[0] == "HEALTHY  no incident in buffers, gradients, optimizer state and weights"
    assert part[0] == "HEALTHY  no incident in gradients of modules='3'"
    assert part[1].startswith("  Looked at 3 of the steps 0 to 10, and at all weights")


@pytest.mark.parametrize("value", [math.inf, -math.inf])
def test_a_running_mean_is_no_mask(value, tmp_path):
    def spoil(step, model):
        model[1].running_mean.fill_(value)

    monitored(tmp_path, 3, spoil, normalised(), measures="gradients")
    assert cause(trend(tmp_path)) == ("nonfinite", 2, "1")
