"""The command that qualifies a GPU or an NPU, as far as it can be tried without one."""

import json
import subprocess
import sys

import pytest

from support.paths import BENCHMARKS
from support.processes import needs_compiler, python


@needs_compiler
@pytest.mark.heavy
def test_it_passes_on_the_cpu(tmp_path):
    report, stages = tmp_path / "report.json", ["conventions", "bits", "collectives"]
    command = [sys.executable, BENCHMARKS / "qualify.py", "--device", "cpu", "--out", report]
    result = subprocess.run([*command, *stages], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(report.read_text())["stages"]
    assert {name: stage["status"] for name, stage in found.items()} == dict.fromkeys(
        stages, "passed"
    )


ON_STAND_IN = """
import device_conventions, qualify
from support.stand_in_device import DEV, skip_trials
from support.vendors.ascend import ascend
from trainprobe.capture.device.proofs import Proofs

skip_trials()
del device_conventions.MODELS["llama"]  # tests/devices checks one
with ascend():
    assert qualify.run_inside("conventions", DEV) == 0
    Proofs.allows = lambda *_: False  # the host is faster here
    assert qualify.run_inside("models", DEV) == 0
"""


@pytest.mark.heavy
@pytest.mark.stand_in
def test_it_reports_ascends_conventions():
    pytest.importorskip("transformers")
    printed = python("-c", ON_STAND_IN).stdout
    for fact in "['npu.conv']", "batch norm saves 9", "torch.int8", "resnet: ROUNDING":
        assert fact in printed
    passed, unchecked = printed.partition("passed their checks:")[2].splitlines()
    assert "aten.native_batch_norm aten.native_batch_norm_backward" in passed
    # The layout of its mask is not public.
    assert unchecked.startswith("unchecked: aten.max_pool2d_with_indices_backward")
