"""A logged value keeps its sign wherever it is given."""

import csv
import sqlite3
from contextlib import closing

import torch

import trainprobe
from support.histories import LAYERS, gradients, write_history
from support.long_runs import network, train, trend
from trainprobe.schema.history import GRADIENT, VALUE, Key


def test_a_reward_is_negative_in_every_table(tmp_path):
    model, rows = network(), []
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"csv_log": True, "callback": rows.extend}
    with trainprobe.monitor(model, optimizer, tmp_path / "run", **options) as run:
        rewards = -5.0, torch.tensor(-3.0), torch.tensor([-2.0, 0.0])
        train(model, optimizer, 3, lambda step, model: run.log("reward", rewards[step]))
    with (tmp_path / "run/rank0.csv").open(encoding="utf-8-sig") as file:
        for table in rows, csv.DictReader(file):
            assert [float(row["value"]) for row in table if row["name"] == "reward"] == [-5, -3, -1]
    trend(tmp_path / "run", "--sqlite", tmp_path / "t.db", "--overwrite")
    with closing(sqlite3.connect(tmp_path / "t.db")) as database:
        found = database.execute("SELECT value FROM readings WHERE name = 'reward' ORDER BY step")
        assert found.fetchall() == [(-5,), (-3,), (-1,)]


def test_a_spike_of_a_negative_loss_has_its_sign(tmp_path):
    def values(step):
        return gradients(step) | {Key(VALUE, "policy_loss"): -50.0 if step == 30 else -0.5}

    reason = trend(write_history(tmp_path / "run", 40, values))["culprit"]["reason"]
    assert reason == "it is -50, 100 times its recent magnitude"


def test_a_nan_is_no_distance_of_0(tmp_path):
    def values(step):
        return gradients(step) | {Key(GRADIENT, LAYERS[0]): float("nan")} if step else gradients(0)

    runs = write_history(tmp_path / "a", 2, values), write_history(tmp_path / "b", 2)
    assert trend(*runs)["distances"] == [[0, 0], [1, "nan"]]
