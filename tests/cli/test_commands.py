import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import trainprobe
from support.toy import Toy, train
from trainprobe.cli.main import main


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs with spaces")
    train(folder / "reference", tensors="blocks.0.up")
    train(folder / "rerun")
    train(folder / "short", steps=1)
    train(folder / "faulty", lambda model: setattr(model.blocks[1].norm, "eps", 0.1))
    return folder


@pytest.fixture
def command(capsys):
    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("name", "code", "status"),
    [("rerun", 0, "identical"), ("faulty", 1, "diverged"), ("short", 3, "inconclusive")],
)
def test_compare(runs, command, name, code, status):
    paths = runs / "reference", runs / name
    assert command("compare", *paths)[:2] == (code, f"{trainprobe.compare(*paths)}\n")
    exit_code, out, _ = command("compare", *paths, "--json")
    data = strict_json(out)
    assert (exit_code, data["status"]) == (code, status)
    assert (data["culprit"] or {}).get("module") == ("blocks.1.norm" if code == 1 else None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["compare", "{}/nowhere", "{}/rerun"], "nowhere: No such file"),
        (["compare", "{}", "{}/rerun"], "Did you mean"),
        (["compare", __file__, "{}/rerun"], "is not a trainprobe run"),
        (["compare", "{}/rerun"], "Give a second run"),
        (["show", "{}/rerun", "--step", "7"], "It has step 0-1"),
        (["show", "{}/rerun", "--rank", "7"], "has no rank 7"),
        (["show", "{}/rerun", "--call", "99999"], "not 99999"),
        (["show", "{}/rerun", "--module", "nothing"], "like 'nothing'"),
        (["show", "{}/rerun", "--tensor", "head.weight", "-o", "{}/x.npy"], "was not saved"),
    ],
)
def test_bad_input(runs, command, arguments, words):
    code, out, err = command(*(argument.replace("{}", str(runs)) for argument in arguments))
    assert (code, out) == (2, "") and words in err


def test_show_tree_call_and_tensor(runs, command, tmp_path):
    run = runs / "reference"
    assert "blocks.2.down" in command("show", run)[1]
    calls = strict_json(command("show", run, "--module", "blocks.1.norm", "--json")[1])["calls"]
    number = next(call["call"] for call in calls if call["op"] == "aten.native_layer_norm")
    text = command("show", run, "--call", number)[1]
    assert "eps = 1e-05" in text and "self.norm(x)" in text and "strides [32, 1]" in text

    command("show", run, "--tensor", "blocks.0.up.weight", "-o", tmp_path / "weight.npy")
    torch.manual_seed(0)
    assert np.array_equal(np.load(tmp_path / "weight.npy"), Toy().blocks[0].up.weight.detach())


def test_show_keeps_json_strict_and_names_harmless(command, tmp_path):
    with trainprobe.record(None, tmp_path) as run:
        run.save("\x1b[2Jname", {"x": torch.tensor([torch.nan]), "y": float("inf")})
    data = strict_json(command("show", tmp_path, "--call", 1, "--json")[1])
    assert data["inputs"][0]["nan"] == 1 and list(data["arguments"].values()) == ["inf"]
    assert "\x1b" not in command("show", tmp_path)[1]


def test_demo(command, tmp_path):
    code, out, _ = command("demo", "-o", tmp_path, "--json")
    culprit = strict_json(out)["culprit"]
    assert code == 0 and culprit["module"] == "blocks.1.attn"
    assert culprit["source"] == "scores = q @ k.mT * self.scale"


def test_help_loads_nothing_heavy():
    program = (
        "import sys; from trainprobe.cli.main import main; main([]);"
        "slow = {'numpy', 'torch', 'msgspec', 'inspect', 'shtab'};"
        "sys.exit(sorted(slow & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "compare" in done.stdout, done.stderr


def test_a_reports_advice_can_be_pasted_into_a_shell(runs, command, tmp_path):
    suspect = shutil.copytree(runs / "faulty", tmp_path / "my run's")
    advice = re.search("To see the call: (.*)", command("compare", runs / "reference", suspect)[1])
    code, shown = command(*shlex.split(advice[1])[1:])[:2]
    assert code == 0 and "aten.native_layer_norm in blocks.1.norm" in shown
