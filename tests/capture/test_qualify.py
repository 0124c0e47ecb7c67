"""The command that qualifies a GPU, as far as it can be tried without one."""

import json
import subprocess
import sys

import pytest

from support.paths import BENCHMARKS
from support.processes import needs_compiler


@needs_compiler
@pytest.mark.heavy
def test_it_passes_on_the_cpu(tmp_path):
    report, stages = tmp_path / "report.json", ["bits", "collectives"]
    command = [sys.executable, BENCHMARKS / "qualify.py", "--device", "cpu", "--out", report]
    result = subprocess.run([*command, *stages], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(report.read_text())["stages"]
    assert {name: stage["status"] for name, stage in found.items()} == dict.fromkeys(
        stages, "passed"
    )
