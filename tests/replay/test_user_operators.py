"""Custom operators that are random, racy, narrow inside or misshapen; and mistakes in commands."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import trainprobe
from support.checks import command, stored
from support.processes import warm
from trainprobe.cli.main import main
from trainprobe.replay.checking import against_baseline
from trainprobe.replay.jobs import Job, Reply
from trainprobe.schema.records import Check

pytestmark = warm

OPERATORS = Path(__file__).with_name("user_operators.py")
IMPORTED = "--import", OPERATORS, "--workers", 1
WITHOUT_TRAINPROBE = """
import importlib.util, runpy, sys
find = importlib.util.find_spec
importlib.util.find_spec = lambda name, *rest: None if name == "trainprobe" else find(name, *rest)
sys.argv.pop(0)
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    assert "trainprobe.replay" not in sys.modules
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    draws = subprocess.check_output([sys.executable, OPERATORS, folder], text=True)
    (folder / "draws.txt").write_text(draws)
    return folder


def results(capsys, table, *arguments):
    found = command(capsys, "check", *arguments, "--csv", table)[1]
    rows = csv.DictReader(table.open(encoding="utf-8-sig"))
    return found, {row["operator"].removeprefix("user."): row for row in rows}


def test_python_and_numpy_generators_are_left_alone(runs):
    online, saved, plain = (runs / "draws.txt").read_text().splitlines()
    assert online == saved == plain


@pytest.mark.parametrize("way", ["online", "saved", "plain"])
def test_each_way_gives_the_same_results(runs, capsys, tmp_path, way):
    rows = results(capsys, tmp_path / "t.csv", runs / way, *IMPORTED)[1]
    assert {name: row["result"] for name, row in rows.items()} == {
        **dict.fromkeys(["dropped", "dropped_too", "jittered"], "exempt"),
        **dict.fromkeys(["racing", "reshaped", "variance", "counted"], "failed"),
        **dict.fromkeys(["half_inside", "half_checkable", "in_numpy"], "unchecked"),
        **dict.fromkeys(["exact", "upcast"], "passed"),
    }
    assert rows["in_numpy"]["reason"] == "its reference returns no tensor"


def test_replay_that_was_asked_for_and_not_done_is_named(runs, capsys):
    asked = "--include", "upcast", "--perturb", "all", "--workers", 1
    (note,) = command(capsys, "check", runs / "online", *asked)[1]["notes"]
    assert "could not be checked again" in note and "--import" in note


def test_every_failing_operator_is_named(runs, capsys, monkeypatch):
    monkeypatch.setattr("trainprobe.replay.tally.MOST_CULPRITS", 1)
    found = command(capsys, "check", runs / "online", "--include", "racing,reshaped,variance")[1]
    assert found["notes"][0].startswith("user.reshaped, user.variance failed too")


@pytest.mark.heavy(but={"operator": ["variance"]})
@pytest.mark.parametrize(
    ("operator", "text"),
    [("reshaped", "its shape is"), ("variance", "error against"), ("racing", "another result")],
)
def test_script_shows_the_same_fault_without_trainprobe(runs, capsys, tmp_path, operator, text):
    script = tmp_path / "repro.py"
    made = command(capsys, "repro", runs / "online", *IMPORTED, "--include", operator, "-o", script)
    assert made[1]["fails"] and "nan" not in made[1]["reason"]
    run = [sys.executable, "-c", WITHOUT_TRAINPROBE, script]
    done = subprocess.run(run, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "") and text in done.stdout
    if operator == "variance":
        script.with_suffix(".safetensors").unlink()
        done = subprocess.run(run, capture_output=True, text=True)
        assert done.returncode == 2 and done.stderr.startswith("cannot run")


@pytest.mark.parametrize("name", ["select.py", "my.kernels.py"])
def test_file_is_imported_whatever_its_name(runs, capsys, tmp_path, name):
    file = shutil.copy(OPERATORS, tmp_path / name)
    assert command(capsys, "check", runs / "plain", "--import", file, "--include", "exact")[0] == 0


def test_mistakes_are_explained(runs, capsys, tmp_path):
    (tmp_path / "exits.py").write_text("raise SystemExit")
    for arguments, text in [
        (("check", "--import", tmp_path / "missing.py"), "there is no file"),
        (("check", "--import", tmp_path / "exits.py", "--workers", 1), "exits when"),
        (("repro", "--step", 9), "--call"),
    ]:
        assert main([*map(str, arguments), str(runs / "plain")]) == 2
        assert text in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_expanded_and_unfolded_inputs_are_no_alarm(tmp_path, capsys, dtype):
    torch.manual_seed(0)
    layer, x = nn.Linear(8, 40).to(dtype), torch.randn(30, 8).to(dtype)
    with trainprobe.record(layer, tmp_path):
        y = layer(x)
        (y.mean(1).square().sum() + y.unfold(1, 5, 2).sin().sum()).backward()
    code, found = command(capsys, "check", tmp_path, "--perturb", "all", "--workers", 1)
    assert code == 0, found


def test_baseline_that_errs_on_average_excuses_no_wrong_element():
    job = Job(0, 0, 0)
    ours = Reply(job, Check(0, "failed", "general", 0.0, 0.0, "one element is wrong"))
    theirs = Reply(job, Check(0, "failed", "general", 1e-4, 1e-5))
    assert against_baseline(ours, theirs, "float32") == ours


@torch.library.custom_op("user_here::through_fp32", mutates_args=())
def through_fp32(x: torch.Tensor, takes_fp64: bool) -> torch.Tensor:
    assert takes_fp64 or x.dtype != torch.float64
    return x.float().relu().to(x.dtype)


def test_fp32_inside_is_wide_enough_for_16_bits(tmp_path):
    x = torch.randn(30, 20).bfloat16()
    with trainprobe.record([], tmp_path, check=True):
        through_fp32(x, True), through_fp32(x, False)
    assert [check.result for _, check in stored(tmp_path)] == ["passed", "passed"]
