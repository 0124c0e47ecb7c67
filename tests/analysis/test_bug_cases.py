"""The labelled pairs of benchmarks/bug_cases, scored as the benchmark scores them."""

import re
import subprocess
import sys

import pytest

from support.paths import BENCHMARKS
from support.processes import warm

pytestmark = warm

SCORE = BENCHMARKS / "bug_cases" / "score.py"


@pytest.mark.heavy
def test_one_process_cases():
    command = [sys.executable, SCORE, "--ranks", "1", "--min-found", "16"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    missed = {line.split()[1] for line in done.stdout.splitlines() if line.startswith("missed")}
    assert missed <= {"single_element:", "narrow_accumulator:"}  # below the noise of bf16


@pytest.mark.heavy
@pytest.mark.parametrize("options", [("--ranks", "1", "--deep"), ("--ranks", "2")])
def test_every_case_is_found(options):
    done = subprocess.run([sys.executable, SCORE, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.heavy
@pytest.mark.parametrize("suite", ["more", "blind_1", "blind_2"])
def test_the_further_suites(suite):
    command = [sys.executable, SCORE, "--suite", SCORE.parent / suite]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.search(r"^found (\d+)/\1 ", done.stdout, re.M), done.stdout + done.stderr
    assert not re.findall(r"^false alarm +(\w+)", done.stdout, re.M)
