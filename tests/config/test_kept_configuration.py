"""Configurations that recordings and snapshots keep."""

import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import trainprobe
from support.processes import python, warm
from support.runs import steps_of
from trainprobe.api.recording import save_setup
from trainprobe.capture.config import host
from trainprobe.capture.torch import config as config

pytestmark = warm

SCRIPT = """
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--seed", type=int, default=0)
options, _ = parser.parse_known_args()
torch.manual_seed(options.seed)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(2, 4)).sum().backward()
optimizer.step()
"""
BOTH_RUNS = """
import os
from trainprobe.cli.main import main
for seed, name in enumerate("ab"):
    os.environ["NVIDIA_TF32_OVERRIDE"] = str(seed)
    main(f"run -o {name} {name}.py {name} --seed {seed} --hub_token from-an-argument".split())
"""


def build(seed=0, lr=0.1, dropout=0.1):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 2))
    return model, torch.optim.AdamW(model.parameters(), lr=lr)


def train(folder, shift=0.0, options=None, **settings):
    model, optimizer = build(**settings)
    with trainprobe.record(model, folder, **options or {}):
        for step in range(3):
            model(torch.arange(12.0).view(3, 4) + shift * (step == 1)).sum().backward()
            optimizer.step()


def test_reruns_into_other_folders_pass(diff, monkeypatch):
    for name, port in ("a", "1"), ("b", "2"):
        flags = f"{name} --output_dir out/{name} --run-name {name} --master_port={port} --lr 0.1"
        monkeypatch.setattr(sys, "argv", ["train.py", *flags.split()])
        random.seed()
        np.random.seed()
        train(name)
    result = diff()
    assert (result.code, result.status, result.found, result.gaps) == (0, "pass", {}, [])
    assert {t for t, level in result.topics.items() if level != "pass"} <= {"scripts"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"seed": 1}, {("seeds", "torch"): "error", ("weights", "0.weight"): "error"}),
        ({"lr": 0.2}, {("optimizers", "group 0: lr"): "error"}),
        ({"shift": 1.0}, {("batches", "args[0] of call 1"): "error"}),
        ({"shift": 1e-6}, {("batches", "args[0] of call 1"): "warning"}),
        ({"dropout": 0.0}, {("random calls", "aten.bernoulli_"): "warning"}),
    ],
)
def test_planted_difference_is_all_that_is_found(diff, change, expected):
    train("a")
    train("b", **change)
    result = diff()
    assert (result.found, result.code) == (expected, int("error" in expected.values()))


def test_an_unedited_script_shows_seed_tf32_precision_and_code(diff):
    changed = SCRIPT.replace("model =", "torch.set_float32_matmul_precision('high')\nmodel =")
    Path("a.py").write_text(SCRIPT)
    Path("b.py").write_text(changed)
    python("-c", BOTH_RUNS, variables={"HF_TOKEN": "from-the-environment"})
    assert diff().found.items() >= {
        ("seeds", "torch"): "error",
        ("hyperparameters", "seed"): "error",
        ("switches", "TF32 in cuda.matmul"): "error",
        ("switches", "float32 matmul precision"): "error",
        ("environment", "NVIDIA_TF32_OVERRIDE"): "error",
        ("scripts", "a.py:8"): "warning",
    }.items()  # fmt: skip
    assert "from-" not in Path("b/rank0.setup.json").read_text()


def test_compare_mentions_only_what_could_explain_its_finding(monkeypatch):
    train("a")
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    train("same")
    train("b", seed=1)
    train("c", lr=0.2)
    assert "configurations" not in str(trainprobe.compare("a", "same"))
    text = str(trainprobe.compare("a", "b"))
    assert "torch: 0 in the reference, 1 in the suspect" in text and "NCCL_ALGO" not in text
    assert "group 0: lr: 0.1 in the reference, 0.2" in str(trainprobe.compare("a", "c"))
    Path("b/rank0.setup.json").write_text("{")
    assert trainprobe.compare("a", "b").status == "diverged"


def test_what_a_run_lacks_is_not_checked(diff):
    train("a")
    train("b", options={"steps": 2})
    train("c", options={"depth": "structure"})
    for other in "b", "c":
        result = diff("a", other)
        assert (result.topics["weights"], result.topics["batches"]) == ("unchecked", "unchecked")
        assert not result.found
    train("old")
    Path("old/rank0.setup.json").unlink()
    result = diff("a", "old")
    assert (result.topics["weights"], result.topics["seeds"]) == ("pass", "unchecked")
    assert result.gaps == ["B: it was recorded without its configuration"]
    Path("lr.yaml").write_text("lr: 1")
    assert (diff("old", "lr.yaml").code, diff("old", "lr.yaml").status) == (3, "inconclusive")


def test_overwriting_removes_the_set_up_of_a_rank_that_is_gone(monkeypatch):
    with monkeypatch.context() as job:
        job.setenv("RANK", "1")
        job.setenv("WORLD_SIZE", "2")
        train("a")
    train("a", options={"overwrite": True})
    assert [path.name for path in Path("a").glob("*.json")] == ["rank0.setup.json"]


def test_keeping_draws_nothing_and_never_raises(monkeypatch, diff):
    def keep(folder):
        keeper = config.Keeper(Path(folder), 0)
        keeper.take("first update", [model])
        keeper.add_optimizer(optimizer)

    model, optimizer = build()
    before = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()
    keep("a")
    assert before[0] == random.getstate() and torch.equal(before[2], torch.get_rng_state())
    np.testing.assert_equal(before[1], np.random.get_state()[1:3])
    monkeypatch.setattr(host, "packages", lambda: 1 / 0)
    keep("b")
    assert diff().topics["packages"] == "unchecked"
    with pytest.warns(trainprobe.TrainprobeWarning, match="configuration was not kept"):
        keep("a/rank0.setup.json")


def test_a_tensor_as_learning_rate_adds_no_operator(monkeypatch):
    train("a", lr=torch.tensor(0.5))
    monkeypatch.setattr(config.Keeper, "take", lambda *arguments: None)
    train("b", lr=torch.tensor(0.5))
    assert '"group 0: lr": "0.5"' in Path("a/rank0.setup.json").read_text()
    assert len(steps_of("a")[0].calls) == len(steps_of("b")[0].calls)


def test_snapshots(diff):
    for name, seed in ("a", 5), ("same", 5), ("b", 6):
        np.random.seed(seed)
        model, optimizer = build()
        save_setup(name, model, optimizer, batch={"x": torch.ones(2), "y": np.arange(seed)})
    assert diff("a", "same").status == "pass"
    assert diff().found == {("seeds", "NumPy"): "error", ("batches", "batch.y of call 0"): "error"}
    train("run")
    assert diff("a", "run").topics["weights"] == "pass"
    with pytest.raises(trainprobe.TrainprobeError, match="holds a run"):
        save_setup("run")


def test_configurations_are_kept_and_data_and_results_are_not(diff, monkeypatch):
    for name, rate in ("a", "1e-4"), ("b", "2e-4"):
        Path(f"{name}.yaml").write_text(f"optim:\n  lr: {rate}\n")
        Path("data.json").write_text(f'{{"private": "{name}"}}')
        flags = f"--config {name}.yaml --data data.json --output data.json"
        monkeypatch.setattr(sys, "argv", ["train.py", *flags.split()])
        save_setup(name)
    assert diff().found == {("hyperparameters", "optim.lr"): "error"}


def test_ranks_are_reported_together(diff, command, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        save_setup("a", *build())
        if rank:
            save_setup("b", *build(lr=0.2))
    text = command("diff-config", "a", "b").out
    assert "0.1 in A, 0.2 in B (rank 1-2)" in text and "only A has rank 0" in text


@pytest.mark.parametrize(("name", "code"), [("c.toml", 1), ("c.ini", 3)])
def test_configuration_that_changes_under_one_name(diff, monkeypatch, name, code):
    monkeypatch.setattr(sys, "argv", ["train.py", "--config", name])
    for folder, rate in ("a", 0.1), ("same", 0.1), ("b", 0.5):
        text = (
            f'[model]\ndropout = {rate}\npw = "made-up-{folder}"\nproxy = "bob:made-up@host:80"\n'
        )
        Path(name).write_text(text)
        save_setup(folder)
    assert (diff("a", "same").code, diff().code) == (0, code)
    assert "made-up" not in Path("a/rank0.setup.json").read_text()
    Path(f"other-{name}").write_text(text.replace("0.5", "0.2"))
    assert (diff(name, name).code, diff(name, f"other-{name}").code) == (0, code)
