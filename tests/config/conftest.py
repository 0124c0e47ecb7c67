import json
import sys
from types import SimpleNamespace

import pytest
import torch

from trainprobe.cli.main import main


@pytest.fixture(autouse=True)
def own_process_state(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.chdir(tmp_path)
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        code = main([*map(str, arguments)])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture
def diff(command):
    """The exit code, the JSON, and each difference's level by topic and name."""

    def run(a="a", b="b"):
        done = command("diff-config", a, b, "--json")
        result = json.loads(done.out, parse_constant=pytest.fail)
        found = {(d["topic"], d["name"]): d["level"] for d in result.get("differences", ())}
        return SimpleNamespace(code=done.code, found=found, **result)

    return run
