import math

import numpy as np
import pytest
import torch

import trainprobe
from support.long_runs import cause, loss_of, monitored, network, train, trend
from trainprobe.analysis.trend.levels import quantiles, streaks
from trainprobe.analysis.trend.peers import _onset
from trainprobe.analysis.trend.watcher import Watcher
from trainprobe.formats.histories import open_history


def spike(step, model):
    if step == 40:
        model[3].weight.grad.mul_(100)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 3.0)


def freeze(step, model):
    if step == 39:
        model[3].requires_grad_(False)


def vanish(step, model):
    if step == 39:
        model[3].register_full_backward_hook(lambda module, given, _: (given[0] * 1e-7,))


def overflow(step, model):
    if step == 39:
        model[3].forward = lambda x: torch.nn.Linear.forward(model[3], x) * math.inf


def spike_then_nan(step, model):
    if step in (40, 42):
        model[1 if step == 40 else 0].weight.grad.mul_(1e3 if step == 40 else math.nan)
    if step == 10:
        model[5].weight.grad.mul_(1e6)


@pytest.mark.heavy(but={"fault": [spike, overflow]})
@pytest.mark.parametrize(
    ("fault", "wanted", "count"),
    [
        (spike, ("spike", 40, "3"), 1),
        (freeze, ("frozen", 40, "3"), 1),
        (vanish, ("vanishing", 40, "1"), 1),
        (overflow, ("nonfinite", 40, "3"), 1),
        (spike_then_nan, ("spike", 40, "1"), 2),
    ],
)
def test_planted_faults_are_ranked_first(fault, wanted, count, tmp_path):
    told = []
    monitored(tmp_path, 80, fault, measures="default,activations", on_alert=told.append)
    data = trend(tmp_path)
    assert (cause(data), data["incident_count"]) == (wanted, count)
    assert data["text"].startswith(f"{wanted[0].upper()}  step 40, rank 0")
    if count == 1:
        assert [cause({"culprit": each}) for each in told] == [wanted]


def test_a_layer_that_the_optimizer_lacks(tmp_path):
    model = network()
    optimizer = torch.optim.AdamW([p for n, p in model.named_parameters() if n[0] != "3"])
    with trainprobe.monitor(model, optimizer, tmp_path):
        train(model, optimizer, 30)
    assert cause(trend(tmp_path)) == ("frozen", 1, "3")


def test_frozen_on_purpose_unused_or_rounded_away_is_no_alert(tmp_path):
    model = network().bfloat16()
    model[0].requires_grad_(False)
    model[4].unused = torch.nn.Parameter(torch.ones(3))
    with torch.autocast("cpu", cache_enabled=False):
        monitored(tmp_path, 60, model=model, lr=1e-4)
    data = trend(tmp_path)
    assert data["status"] == "healthy"
    assert data["notes"] == [
        "4.unused never had a gradient",
        "0.weight and 1 more never required a gradient",
    ]


def test_alerts_do_not_depend_on_how_steps_are_grouped(tmp_path):
    monitored(tmp_path, 100, lambda *given: [f(*given) for f in (freeze, spike_then_nan)])
    own = open_history(tmp_path).ranks[0]

    def alerts(length):
        watcher = Watcher(own.series, 0)
        return {
            a for at in range(0, 100, length) for a in watcher.feed(own.block(at, at + length - 1))
        }

    assert len(alerts(1)) > 3
    assert alerts(1) == alerts(7) == alerts(100)


@pytest.mark.parametrize("seed", range(5))
def test_table_arithmetic_against_plain_loops(seed):
    random = np.random.default_rng(seed)
    flags, carried = random.random((30, 6)) < 0.7, np.zeros(6, np.int64)
    found, running = np.concatenate([streaks(part, carried) for part in np.split(flags, [1, 9])]), 0
    for row, lengths in zip(flags, found, strict=True):
        running = (running + 1) * row
        assert (lengths == running).all()
    values = np.where(flags, random.random(flags.shape), np.nan)
    assert (quantiles(values, 0.9)[0] == np.nanquantile(values, 0.9, 0, method="higher")).all()


def test_one_batch_that_hides_a_drift_does_not_move_its_onset():
    shares = np.repeat([0.1, 1.0], [20, 44])
    shares[[5, 35, 40]] = 3.0, -2.0, np.nan
    assert _onset(shares) == 20


def test_two_runs(tmp_path):
    def turn(step, model):
        if step == 7:
            model[3].weight.grad[:4].neg_()

    every = {"measures": "default,signs,histogram"}
    monitored(tmp_path / "reference", 12, **every)
    monitored(tmp_path / "rerun", 12)
    monitored(tmp_path / "short", 5)
    monitored(tmp_path / "turned", 12, turn, **every)
    monitored(tmp_path / "nudged", 12, lambda n, model: n == 7 and model[3].weight.grad.mul_(1.01))
    monitored(tmp_path / "faster", 12, lr=1.1e-3)
    model = network()
    with trainprobe.monitor(
        model, optimizer := torch.optim.AdamW(model.parameters()), tmp_path / "bf16"
    ):
        for step in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                loss = loss_of(model, step)
            loss.backward()
            optimizer.step()
    found = {path.name: trend(tmp_path / "reference", path) for path in tmp_path.iterdir()}
    statuses = [found[name]["status"] for name in ("rerun", "bf16", "short")]
    assert statuses == ["identical", "rounding", "inconclusive"]
    assert cause(found["turned"]) == ("parting", 7, "3")
    assert cause(found["nudged"]) == ("parting", 7, "3")
    turned, faster = found["turned"]["culprit"], found["faster"]["culprit"]
    assert turned["sign_agreement"] == 0.75 and 0 < turned["similarity"] < 0.9
    assert (faster["phase"], faster["step"]) == ("optimizer", 0) and "1.1 times" in faster["reason"]


def test_a_nan_in_one_of_two_runs_is_called_that(tmp_path):
    def spoil(step, model):
        model[3].weight.grad *= float("nan") if step == 2 else 1

    monitored(tmp_path / "a")
    monitored(tmp_path / "b", fault=spoil)
    assert "NaN or Inf only here" in trend(tmp_path / "a", tmp_path / "b")["text"]
