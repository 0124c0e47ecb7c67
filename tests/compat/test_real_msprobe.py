"""Against mindstudio-probe itself, in an environment of its own."""

import csv
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.dumping import SAMPLES, disagreeing, entries, file_of, needs_samples
from support.processes import python

pytestmark = pytest.mark.heavy
RUN = "-m", "trainprobe", "run"
# Its declared dependencies bring ONNX and scikit-learn too, which none of this imports.
NEEDED = "einops", "matplotlib", "openpyxl", "pandas", "psutil", "pytz", "tensorboard", "tqdm"
STOCK_MODELS = """
import json, sys, torch, transformers as hf
from msprobe.pytorch import PrecisionDebugger

torch.manual_seed(0)
sizes = dict(vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
resnet = dict(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
ids = torch.randint(0, 50, (2, 5))
trainings = [
    (hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, intermediate_size=32)), ids, ids),
    (hf.GPT2LMHeadModel(hf.GPT2Config(**sizes)), ids, ids),
    (hf.BertForMaskedLM(hf.BertConfig(**sizes, intermediate_size=32)), ids, ids),
    (hf.ResNetForImageClassification(hf.ResNetConfig(**resnet)), torch.randn(2, 3, 16, 16), ids[0, :2] % 2),
]
with open("config.json", "w") as file:
    json.dump({"task": "statistics", "dump_path": sys.argv[1], "level": "mix", "statistics": {}}, file)
debugger = PrecisionDebugger("config.json")
for model, x, labels in trainings:
    optimizer = torch.optim.AdamW(model.parameters())
    debugger.start(model)
    model(x, labels=labels).loss.backward()
    optimizer.step()
    debugger.stop()
    debugger.step()
"""  # noqa: E501


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Runs a program of that environment, which borrows this one's PyTorch."""
    home = tmp_path_factory.mktemp("msprobe")
    venv.create(home)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home, "platbase": home}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    install = [sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install", "-q"]
    for wanted in NEEDED, ("--no-deps", "mindstudio-probe==26.2.0"):
        subprocess.run([*install, "--no-compile", *wanted], check=True, capture_output=True)

    def run(program, *arguments, cwd):
        command = [home / "bin" / program, *map(str, arguments)]
        variables = {**os.environ, "MPLCONFIGDIR": str(home)}
        done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def compared(real, ours, theirs, step=0):
    """The rows of msprobe's own table."""
    out = ours.with_name(f"{ours.name}-{step}.table")
    paths = "-tp", file_of(ours, step=step), "-gp", file_of(theirs, step=step)
    real("msprobe", "compare", *paths, "-o", out, cwd=ours.parent)
    (table,) = out.glob("compare_result*.csv")
    return list(csv.DictReader(table.read_text("utf-8-sig").splitlines(keepends=True)))


@needs_samples
@pytest.mark.parametrize(
    "options", [(), ("--opts", '{"summary_mode": "md5"}'), ("--task", "tensor")], ids=" ".join
)
def test_it_reads_our_dump_of_the_sample_and_pairs_every_row(real, tmp_path, options):
    real("python", SAMPLES / "train.py", "theirs", *options, cwd=tmp_path)
    python(*RUN, SAMPLES / "train.py", "ours", *options, cwd=tmp_path)
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    assert disagreeing(entries(theirs), entries(ours)) == []
    rows = compared(real, ours, theirs)
    assert len(rows) > 300
    assert all(row["NPU Name"] == row["Bench Name"] for row in rows)
    assert {row["Result"] for row in rows} == {"pass"}


@needs_samples
def test_it_reads_an_exported_run(real, tmp_path):
    real("python", SAMPLES / "train.py", "theirs", "--level", "L0", cwd=tmp_path)
    python(*RUN, "-o", "run", SAMPLES / "train.py", "unused", "--task", "none", cwd=tmp_path)
    python("-m", "trainprobe", "export", "run", "--format", "msprobe", "-o", "ours", cwd=tmp_path)
    assert entries(tmp_path / "ours").keys() == entries(tmp_path / "theirs").keys()
    rows = compared(real, tmp_path / "ours", tmp_path / "theirs")
    paired = [row for row in rows if row["NPU Name"] == row["Bench Name"] and row["NPU Dtype"]]
    assert len(paired) > 130
    assert {row["Result"] for row in paired if row["NPU Dtype"].startswith("torch")} == {"pass"}


def test_its_entries_of_stock_models_have_our_names_and_values(real, tmp_path):
    (tmp_path / "stock.py").write_text(STOCK_MODELS)
    real("python", "stock.py", "theirs", cwd=tmp_path)
    python(*RUN, "stock.py", "ours", cwd=tmp_path)
    for step in range(4):
        theirs, ours = (entries(tmp_path / name, step=step) for name in ("theirs", "ours"))
        differing = disagreeing(theirs, ours)
        print(f"model {step}: {len(theirs) - len(differing)} of {len(theirs)} agree", differing)
        assert theirs.keys() <= ours.keys()
        assert len(differing) <= 0.02 * len(theirs)
    assert len(compared(real, tmp_path / "ours", tmp_path / "theirs")) > 500
