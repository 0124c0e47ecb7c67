"""An unedited script that fine-tunes distilgpt2, under `trainprobe run`."""

import subprocess
import sys
from collections import Counter

import pytest
import torch

import trainprobe
from support.checks import stored

pytestmark = pytest.mark.heavy

SCRIPT = """
import sys
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

variant, name = sys.argv[1], "distilbert/distilgpt2"
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(name)
dtype = torch.bfloat16 if variant == "bf16" else torch.float32
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).train()
if variant == "eps":
    model.transformer.h[3].ln_2.eps = 1e-6
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
for text in [
    "Rain fell on the harbour all morning, and the boats stayed in.",
    "def add(a, b): return a + b",
]:
    batch = tokenizer(text, return_tensors="pt")
    model(**batch, labels=batch["input_ids"]).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_fine_tuning(tmp_path):
    (tmp_path / "tune.py").write_text(SCRIPT)
    for variant in "reference", "rerun", "eps", "bf16":
        command = [sys.executable, "-m", "trainprobe", "run", "-o", variant, "tune.py", variant]
        subprocess.run(command, cwd=tmp_path, check=True)

    def against_reference(variant):
        return trainprobe.compare(tmp_path / "reference", tmp_path / variant)

    assert against_reference("rerun").status == "identical"
    assert against_reference("bf16").status == "rounding"
    culprit = against_reference("eps").culprit
    assert culprit.module == "transformer.h.3.ln_2"
    assert culprit.reason == "eps is 1e-06 here and 1e-05 in the reference"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_operator_fails_its_check(tmp_path, dtype):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=dtype).train()
    tokens = torch.randint(5000, (1, 24))
    with trainprobe.record(model, tmp_path, check=True):
        model(tokens, labels=tokens).loss.backward()
    results = Counter(check.result for _, check in stored(tmp_path))
    assert results.keys() == {"passed", "exempt"}  # dropout, and exact work on integers
    assert results["passed"] > max(400, 10 * results["exempt"])
