"""`trainprobe check` and `repro` on runs without stored evidence."""

import ast
import csv
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprobe
from support.checks import command
from support.processes import warm
from support.toy import train
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.replay.generation import generate
from trainprobe.replay.scripts import literal, write_script
from trainprobe.replay.torch.internals import find_operator

pytestmark = warm

OPERATORS = """
import itertools
import torch
from torch import Tensor

calls = itertools.count()

@torch.library.custom_op("offline::varying", mutates_args=())
def varying(x: Tensor) -> Tensor:
    return x.roll(next(calls), 0).sum(0)

@torch.library.custom_op("offline::variance", mutates_args=())
def variance(x: Tensor) -> Tensor:
    assert x.dtype == torch.float32
    return x.square().mean(1) - x.mean(1).square()

@torch.library.custom_op("offline::labelled", mutates_args=())
def labelled(x: Tensor, label: str, limit: float) -> Tensor:
    return sum(x.clamp(max=limit).unbind(0))

if __name__ == "__main__":
    import sys, trainprobe
    torch.manual_seed(0)
    x = torch.rand(300, 80)
    with trainprobe.record([], sys.argv[1], tensors=True):
        varying(x), variance(x + 300), labelled(x.bfloat16(), sys.argv[2], float("inf"))
        labelled(x.bfloat16(), "mean", float("inf"))
"""
LABEL = "'''\"\"\"\n__import__('os').mkdir('ran')  # CALL: dict = {}\n\\"


@pytest.fixture(scope="module")
def custom(tmp_path_factory):
    folder = tmp_path_factory.mktemp("custom")
    (folder / "operators.py").write_text(OPERATORS)
    subprocess.run([sys.executable, folder / "operators.py", folder / "run", LABEL], check=True)
    return folder / "run", "--import", folder / "operators.py", "--workers", 1


@pytest.mark.heavy(but={"dtype": [torch.bfloat16]})
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_healthy_model_passes_every_perturbation(tmp_path, capsys, dtype):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, dropout=0.0)
    model = nn.Sequential(nn.Embedding(50, 32), layer, layer, nn.Linear(32, 50)).to(dtype)
    tokens = torch.randint(50, (6, 20))
    labels = tokens.masked_fill(tokens < 5, -100).flatten()
    optimizer = torch.optim.AdamW(model.parameters())
    with trainprobe.record(model, tmp_path / "run"):
        for _ in range(2):
            F.cross_entropy(model(tokens).flatten(0, 1), labels).backward()
            optimizer.step()
    table = tmp_path / "all.csv"
    code, found = command(capsys, "check", tmp_path / "run", "--perturb", "all", "--csv", table)
    assert (code, found["status"]) == (0, "accurate"), found
    rows = list(csv.DictReader(table.open(encoding="utf-8-sig")))
    assert sum(int(row["equal_calls"]) for row in rows) == found["coverage"]["calls"]
    assert len(rows) < 0.7 * found["coverage"]["calls"]


def test_include_and_exclude(tmp_path, capsys):
    run = train(tmp_path, check=True, steps=1)
    chosen = "--include", "blocks.1,nothing", "--exclude", "*mm,sum,*.norm"
    found = command(capsys, "check", run, *chosen, "--csv", run / "t.csv")[1]
    rows = list(csv.DictReader((run / "t.csv").open(encoding="utf-8-sig")))
    assert {row["operator"] for row in rows} == {"aten.add", "aten.gelu", "aten.gelu_backward"}
    assert found["gaps"] == ["--include 'nothing' matched nothing"]


@pytest.mark.heavy(but={"mode": ["repeat"]})
@pytest.mark.parametrize(
    ("operator", "mode", "plain", "reason"),
    [("varying", "repeat", 0, "two runs"), ("variance", "noise", 3, "16 times the change")],
)
def test_perturbation_finds_what_no_reference_does(custom, capsys, operator, mode, plain, reason):
    assert command(capsys, "check", *custom, "--include", operator)[0] == plain
    code, found = command(capsys, "check", *custom, "--include", operator, "--perturb", mode)
    assert code == 1 and reason in found["culprit"]["reason"]


def test_operator_that_is_not_imported_does_not_pass(custom, capsys):
    code, found = command(capsys, "check", custom[0], "--workers", 1)
    assert code == 3 and "--import" in found["gaps"][0]


def test_a_script_gets_an_option_and_never_hidden_text(custom, capsys, tmp_path):
    found = command(capsys, "check", *custom, "--include", "labelled")[1]
    assert "it takes text that the run hides" in found["gaps"][0]
    script = tmp_path / "repro.py"
    assert command(capsys, "repro", *custom, "--include", "labelled", "-o", script)[1]["fails"]
    assert "'label': 'mean'" in script.read_text()
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "error against float64" in done.stdout


def test_text_from_a_run_stays_text(tmp_path):
    script = tmp_path / "repro.py"
    write_script("trainprobe.replay.torch", {"arguments": {"label": literal(LABEL, ())}}, script)
    (call,) = (n.value for n in ast.parse(script.read_text()).body if isinstance(n, ast.Assign))
    assert ast.literal_eval(call)["arguments"]["label"] == LABEL
    assert find_operator("load_library.__call__", "") is find_operator("aten.name", "x") is None


def test_script_of_a_named_backward_call(tmp_path, capsys):
    run = train(tmp_path / "run", steps=1, precision="bf16")
    calls = command(capsys, "show", run, "--module", "blocks.0.norm")[1]["calls"]
    call = next(each["call"] for each in calls if "layer_norm_backward" in each["op"])
    script = tmp_path / "mine.py"
    script.write_text("print('mine')")
    assert command(capsys, "repro", run, "--call", call, "-o", script)[0] == 2
    assert command(capsys, "repro", run, "--call", 10**6, "-o", tmp_path / "a.py")[0] == 2
    code, made = command(capsys, "repro", run, "--call", call, "-o", script, "--overwrite")
    assert (code, made["fails"]) == (0, False)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("error against float64") == 3


@pytest.mark.parametrize("seed", range(20))
def test_generated_inputs_fit_their_fingerprint(seed):
    chance = np.random.default_rng(seed)
    shape, scale = (int(chance.integers(40, 90)), 60), 10 ** chance.uniform(-9, 4)
    real = [chance.normal, chance.exponential, chance.uniform][seed % 3](size=shape) * scale
    real = (np.maximum(real, 0) if seed % 2 else real).astype(np.float32)
    labels = np.where(chance.random(shape) < 0.2, -100, chance.integers(0, 7, shape))
    made, indices, few = (
        generate(decode(fingerprint_array(x)), x.shape, x.dtype, chance, ignored=-100)
        for x in (real, labels, real[0, :9])
    )
    assert (made.min(), made.max()) == (real.min(), real.max())
    assert np.linalg.norm(made) == pytest.approx(np.linalg.norm(real), rel=0.15)
    assert (made == 0).mean() == pytest.approx((real == 0).mean(), abs=0.05)
    assert set(indices.flat) <= set(labels.flat) and np.array_equal(few, real[0, :9])


def test_a_large_generated_input_fits_too_and_has_no_ties():
    chance = np.random.default_rng(0)
    real = chance.gamma(2.0, size=1 << 20)
    made = generate(decode(fingerprint_array(real)), real.shape, real.dtype, chance)
    assert (made.min(), made.max()) == pytest.approx((real.min(), real.max()))
    assert (made.mean(), made.std()) == pytest.approx((real.mean(), real.std()), rel=0.02)
    assert np.unique(made).size == made.size
