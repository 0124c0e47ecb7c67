"""Faulty kernels on the stand-in device, each found from one run and shown by its script."""

import re
import subprocess
import sys

import pytest
from safetensors.numpy import load_file

from support.checks import command
from support.processes import python, warm

pytestmark = [warm, pytest.mark.stand_in]
DEVICE = "--import", "support.faulty_kernels", "--workers", "1"
FAULTS = {
    "narrow accumulator": ("0", "aten.mm", "times what rounding explains"),
    "one wrong element": ("0", "aten.mm", "one element is wrong: [19, 23]"),
    "ignored strides": ("1", "aten.tanh", "elements are wrong"),
    "flushed subnormals": ("1", "aten.mul", "flushed to zero"),
    "changing order": ("0", "aten.mm", "two runs on the same inputs"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    python("-m", "support.faulty_kernels", folder)
    return folder


@pytest.mark.heavy(but={"fault": ["ignored strides", "narrow accumulator"]})
@pytest.mark.parametrize("fault", FAULTS)
def test_found_and_reproduced(runs, fault, capsys, tmp_path, monkeypatch):
    code, healthy = command(capsys, "check", runs / fault / "healthy")
    assert (code, healthy["status"]) == (0, "accurate")
    code, found = command(capsys, "check", runs / fault / "online")
    module, operator, reason = FAULTS[fault]
    assert (code, found["culprit"]["module"], found["culprit"]["op"]) == (1, module, operator)
    assert reason in found["culprit"]["reason"] and not found["further"]

    monkeypatch.setenv("FAULT", fault)
    script = tmp_path / "show it.py"
    code, made = command(capsys, "repro", runs / fault / "online", "-o", script, *DEVICE)
    assert code == 0 and made["fails"] and max(max(shape) for shape in made["shapes"]) <= 8
    assert not re.search(r"(import|from) trainprobe", script.read_text())
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[-1]) == (1, "FAILED"), done.stderr
    if fault == "ignored strides":
        assert subprocess.run([sys.executable, script, "--device", "cpu"]).returncode == 0


def test_saved_results_are_judged_without_their_device(runs, capsys):
    code, found = command(capsys, "check", runs / "narrow accumulator" / "saved", "--workers", 1)
    assert (code, found["culprit"]["op"]) == (1, "aten.mm") and not found["gaps"]


def test_generated_inputs_keep_their_strides(runs, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT", "ignored strides")
    code, found = command(capsys, "check", runs / "crash" / "plain", "-o", tmp_path, *DEVICE)
    assert (code, found["culprit"]["op"]) == (1, "aten.tanh")
    (kept,) = tmp_path.glob("*.safetensors")
    assert load_file(kept)["self"].shape == (24, 20)


def test_missing_device_is_inconclusive(runs, capsys, tmp_path):
    run = runs / "crash" / "plain"
    code, found = command(capsys, "check", run, "-o", tmp_path, "--workers", 1)
    assert code == 3 and "there is no npu:0 here" in found["gaps"][0]
    code, found = command(capsys, "check", run, "-o", tmp_path, "--device", "npu")
    assert code == 2 and "no device 'npu'" in found["error"]


def test_crash_loses_one_call_and_resume_repeats_none(runs, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT", "crash")
    monkeypatch.setenv("CRASH", "1")
    arguments = "check", runs / "crash" / "plain", "-o", tmp_path, *DEVICE
    code, found = command(capsys, *arguments)
    assert (code, found["gaps"]) == (3, ["1 call of aten.tanh: it crashed (SIGABRT)"])
    assert found["coverage"]["compared"] == found["coverage"]["calls"] - 1

    monkeypatch.setenv("PYTHONPATH", "")  # no worker could start now
    with (tmp_path / "results.jsonl").open("a") as results:
        results.write('{"job": {"st')
    assert command(capsys, *arguments, "--resume") == (code, found)
    code, found = command(capsys, *arguments, "--resume", "--perturb", "bit")
    assert code == 2 and "other options" in found["error"]


def test_call_that_hangs(runs, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT", "crash")
    monkeypatch.setenv("CRASH", "hang")
    chosen = "--include", "tanh", "--timeout", 0.5, *DEVICE
    code, found = command(capsys, "check", runs / "crash" / "plain", "-o", tmp_path, *chosen)
    assert code == 3 and "did not finish in 0.5 s" in found["gaps"][0]


def test_error_relative_to_a_second_device(runs, capsys, monkeypatch, tmp_path):
    run = runs / "narrow accumulator" / "plain"
    good, bad, again = (tmp_path / name for name in ("good", "bad", "again"))
    assert command(capsys, "check", run, "--device", "cpu", "-o", good, "--workers", 1)[0] == 0
    monkeypatch.setenv("FAULT", "narrow accumulator")
    code, found = command(capsys, "check", run, "--baseline", good, "-o", bad, *DEVICE)
    assert code == 1 and found["culprit"]["reason"].endswith("on cpu")
    other = runs / "crash" / "plain"
    code, found = command(capsys, "check", other, "--baseline", good, "-o", again)
    assert code == 2 and "another run" in found["error"]
