"""Telling a program's framework from its source, and adding a framework to the registry."""

import sys
from pathlib import Path

import numpy as np
import pytest

import support
import trainprobe
from support.processes import python
from trainprobe.capture.frameworks import FRAMEWORKS, MINDSPORE, TORCH, Framework
from trainprobe.launching.program_imports import first_framework
from trainprobe.store.reader import open_run

EXTRA = Path(support.__file__).parent / "extra_framework"
TINY = Framework(
    "tinyframe",
    "Tiny",
    "tinyframe.Layer",
    "tinyframe.backend:BACKEND",
    rank_variables=(("TINY_RANK", "TINY_SIZE"),),
)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("import mindspore as ms", MINDSPORE),
        ("def main():\n    from mindformers import Trainer", MINDSPORE),
        ("from nets import small", MINDSPORE),
        ("import torch\nfrom nets import small", TORCH),
        ("import mindspore, torch", MINDSPORE),
        ("import numpy  # as mindspore does", None),
        ("import (", None),
    ],
)
def test_imports_are_followed_through_the_programs_own_modules(script, expected, tmp_path):
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets" / "small.py").write_text("from mindspore import nn")
    (tmp_path / "train.py").write_text(script)
    assert first_framework(str(tmp_path / "train.py"), False, tmp_path) == expected
    assert first_framework("train", True, tmp_path) == expected


@pytest.fixture
def tinyframe(monkeypatch):
    monkeypatch.syspath_prepend(EXTRA)
    monkeypatch.setitem(FRAMEWORKS, TINY.name, TINY)
    yield __import__("tinyframe")
    for name in "tinyframe", "tinyframe.backend":
        sys.modules.pop(name, None)


def test_a_new_framework_is_recorded_and_compared(tinyframe, tmp_path):
    def recorded(name, second):
        model = tinyframe.Layer(first=tinyframe.Layer(np.sin), second=tinyframe.Layer(second))
        with trainprobe.record(model, tmp_path / name):
            model(np.linspace(1, 2, 64, dtype=np.float32))
        return tmp_path / name

    reference = recorded("reference", np.sqrt)
    assert trainprobe.compare(reference, recorded("same", np.sqrt)).passed
    assert trainprobe.compare(reference, recorded("faulty", np.exp)).culprit.module == "second"


@pytest.mark.parametrize("option", [{"widen": "*"}, {"check": True}])
def test_what_a_new_framework_does_not_offer_is_refused(tinyframe, tmp_path, option):
    refusal = pytest.raises(trainprobe.TrainprobeError, match="cannot be honoured under Tiny")
    with refusal, trainprobe.record(tinyframe.Layer(), tmp_path, **option):
        pass


def test_the_launcher_finds_seeds_and_records_a_new_framework(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys; print('numpy' in sys.modules); import tinyframe\n"
        "print(*tinyframe.Layer()(tinyframe.generator.random(1)), 'torch' in sys.modules)"
    )
    launcher = f"""
import os, sys
sys.path.append({str(EXTRA)!r})
os.environ.update(TINY_RANK="1", TINY_SIZE="2")
from trainprobe.capture.frameworks import FRAMEWORKS, Framework
from trainprobe.cli.main import main
FRAMEWORKS["tinyframe"] = {TINY!r}
sys.exit(main(["run", "-o", "run", "--seed", "3", "train.py"]))
"""
    printed = python("-c", launcher, cwd=tmp_path).stdout.split()
    assert printed == ["False", str(np.random.default_rng(3).random()), "False"]
    process = open_run(tmp_path / "run").processes[1]
    assert (process.header.framework, list(process.step_numbers)) == ("tinyframe", [0])
