import csv
import os
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

import trainprobe
from support.long_runs import Stored, cause, monitored, network, train, trend
from support.processes import python, warm
from trainprobe import TrainprobeError, TrainprobeWarning
from trainprobe.api import monitor_session

pytestmark = warm


def test_targets_steps_and_interval(tmp_path):
    with pytest.warns(TrainprobeWarning, match="'nowhere' matched nothing"):
        monitored(tmp_path, 9, modules="3,nowhere", steps="2-", every=3, measures="all")
    stored = Stored(tmp_path)
    assert stored.steps == [3, 6]
    assert stored.names("gradient") == {"3.weight", "3.bias"}
    assert stored.names("activation") == {"3.input", "3.output"}


def test_it_is_switched_while_running(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor_session, "_CONTROL_SECONDS", 0)
    model, control = network(), tmp_path / "monitor.yaml"
    optimizer = torch.optim.SGD(model.parameters())
    texts = {2: "\ufeffMeasures: [Activations]\r\n", 3: "evry: 2", 4: "measures:\nevery: '2'"}

    def switch(step, model):
        if step == 0:
            run.configure(measures="none")
        elif step in texts:
            control.write_text(texts[step])
            os.utime(control, ns=(step, step))

    watching = trainprobe.monitor(model, optimizer, tmp_path)
    with pytest.warns(TrainprobeWarning, match="monitor.yaml is ignored.*evry"), watching as run:
        train(model, optimizer, 9, switch)
    stored = Stored(tmp_path)
    assert stored.steps == [0, 3, 4, 6, 8]
    assert (len(stored("activation", "output")), len(stored("gradient", "0.bias"))) == (2, 3)


def test_a_restart_from_a_checkpoint_replaces_the_lost_steps(tmp_path):
    monitored(tmp_path / "whole", 8)
    monitored(
        tmp_path / "resumed", 6, lambda step, model: step == 5 and model[0].bias.grad.mul_(1e4)
    )
    with pytest.raises(TrainprobeError, match="already holds"):
        monitored(tmp_path / "resumed")
    model = network()
    train(model, optimizer := torch.optim.AdamW(model.parameters(), 1e-3), 4)
    with trainprobe.monitor(model, optimizer, tmp_path / "resumed", resume=True):
        train(model, optimizer, range(4, 8))
    assert trend(tmp_path / "whole", tmp_path / "resumed")["status"] == "identical"
    monitored(tmp_path / "resumed", 2, overwrite=True)
    assert Stored(tmp_path / "resumed").steps == [0, 1]


def test_outputs(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows, model = [], network()
    model.add_module("=cmd", torch.nn.Linear(2, 2))
    options = {"csv_log": True, "tensorboard": True, "callback": rows.extend}
    monitored(tmp_path, 3, model=model, metrics={"sum": torch.sum}, **options)
    norms = Stored(tmp_path)("gradient", "=cmd.weight")
    wanted = "gradient", "=cmd.weight", ""
    assert [r["value"] for r in rows if (r["kind"], r["name"], r["metric"]) == wanted] == norms
    with (tmp_path / "rank0.csv").open(encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert len(table) == len(rows) and "'=cmd.weight" in {row["name"] for row in table}
    events = EventAccumulator(str(tmp_path / "tensorboard" / "rank0")).Reload()
    assert [e.value for e in events.Scalars("gradient.norm/=cmd.weight")] == pytest.approx(norms)
    assert trend(tmp_path, "--sqlite", tmp_path / "t.db")["rows"] == len(rows)
    with closing(sqlite3.connect(tmp_path / "t.db")) as database:
        query = "SELECT value FROM readings WHERE (kind, name, metric) = (?, ?, ?) ORDER BY step"
        assert [value for (value,) in database.execute(query, wanted)] == norms


def test_tensorboard_has_a_logged_value_with_its_sign(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    optimizer = torch.optim.AdamW((model := network()).parameters(), 1e-3)
    with trainprobe.monitor(model, optimizer, tmp_path, tensorboard=True) as run:
        train(model, optimizer, 3, lambda step, model: run.log("reward", step - 2.0))
    events = EventAccumulator(str(tmp_path / "tensorboard" / "rank0")).Reload()
    found = [(each.step, each.value) for each in events.Scalars("value.mean/reward")]
    assert found == [(0, -2), (1, -1), (2, 0)]


def test_no_failure_reaches_the_training(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("no room")

    with pytest.warns(TrainprobeWarning, match="no room") as told:
        monitored(tmp_path / "a", metrics={"bad": fail}, callback=fail)
    assert (len(told), trend(tmp_path / "a")["status"]) == (2, "healthy")

    def fill_the_disk(step, model):
        if step == 2:
            monkeypatch.setattr(monitor_session.HistoryWriter, "append", fail)

    with pytest.warns(TrainprobeWarning, match="stopped at step 2.*goes on"):
        monitored(tmp_path / "b", 5, fill_the_disk)
    data = trend(tmp_path / "b")
    assert (data["status"], data["steps"]) == ("inconclusive", 2)


def test_wrong_arguments_are_refused_before_the_training(tmp_path):
    optimizer = torch.optim.SGD((model := network()).parameters())
    with pytest.raises(TrainprobeError, match="the model comes first"):
        trainprobe.monitor(optimizer, model, tmp_path)
    with pytest.raises(TrainprobeError, match="on_alert: give a function"):
        trainprobe.monitor(model, optimizer, tmp_path, on_alert="mail")


def test_no_step_is_no_pass(tmp_path):
    with pytest.warns(TrainprobeWarning, match="saw no optimizer step"):
        monitored(tmp_path, 0)
    assert trend(tmp_path)["status"] == "inconclusive"
    assert "nothing that a monitor wrote" in trend(Path(__file__).parent)["error"]


def test_a_training_that_fails_does_not_pass(tmp_path):
    with pytest.raises(ZeroDivisionError):
        monitored(tmp_path, 6, lambda step, model: 1 / (step - 3))
    data = trend(tmp_path)
    assert data["status"] == "inconclusive" and "ZeroDivisionError" in data["gaps"][0]
    monitored(tmp_path, 3, resume=3)
    assert trend(tmp_path)["status"] == "healthy"


def test_a_training_that_stops_itself_at_a_nan(tmp_path):
    def fault(step, model):
        if step == 2:
            model[3].weight.register_hook(lambda gradient: gradient * torch.nan)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)

    with pytest.raises(RuntimeError, match="non-finite"):
        monitored(tmp_path, 6, fault)
    assert cause(trend(tmp_path)) == ("nonfinite", 3, "3")


def test_a_logged_value_that_is_no_number_is_left_out(tmp_path):
    optimizer = torch.optim.SGD((model := network()).parameters())
    with trainprobe.monitor(model, optimizer, tmp_path) as run:
        with pytest.warns(TrainprobeWarning, match="leaves out norm: a NoneType"):
            run.log("norm", None)
        train(model, optimizer, 2)
    assert trend(tmp_path)["status"] == "healthy"


def test_cut_and_damaged_files(tmp_path):
    monitored(tmp_path)
    path, draw, counts = tmp_path / "rank0.0.monitor", random.Random(0), []
    whole = path.read_bytes()
    for end in range(0, len(whole), 397):
        path.write_bytes(whole[:end])
        counts.append(trend(tmp_path)["steps"])
    assert counts == sorted(counts) and set(counts) >= {0, 1, 2, 3}
    for _ in range(40):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] ^= 1 << draw.randrange(8)
        path.write_bytes(damaged)
        assert trend(tmp_path)["status"] in ("inconclusive", "error")


SCRIPT = """
import os, signal, torch
from support.long_runs import network, train
model = network()
def fault(step, model):
    if step == 20:
        model[3].weight.grad.mul_(100)
    if step == 26:
        os.kill(os.getpid(), signal.SIGKILL)
train(model, torch.optim.AdamW(model.parameters()), 30, fault)
"""


def test_an_unedited_script_that_is_killed(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    options = "-o", "long", "--monitor", "--record-on-alert", 2, "--measures", "default,activations"
    done = python(
        "-m",
        "trainprobe",
        "run",
        *options,
        "train.py",
        cwd=tmp_path,
        check=False,
    )
    assert done.stderr.count("trainprobe:") == 1 and "spike at step 20" in done.stderr
    data = trend(tmp_path / "long")
    assert (data["steps"], data["culprit"]["name"]) == (26, "3.weight")
    verdict = trainprobe.find_nonfinite(tmp_path / "long" / "after-step-20")
    assert (verdict.status, verdict.to_dict()["coverage"]["steps"]) == ("clean", 2)
