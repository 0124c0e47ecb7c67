"""Patterns take a model's own paths, whatever wraps it."""

import pytest
import torch
from torch import nn

import trainprobe
from trainprobe.capture.selection import PatternSet
from trainprobe.cli.main import main

PATH = "_orig_mod.module.layers.0._checkpoint_wrapped_module.up"


@pytest.mark.parametrize(
    ("pattern", "path", "matches"),
    [
        ("layers.0.up", PATH, True),
        ("module.layers.*.up", PATH, True),
        (PATH, PATH, True),
        ("encoder.module.fc", "module.encoder.module.fc", True),
        ("module.fc", "fc", False),
        ("layers.0", "layers.0._fsdp_wrapped_module", False),  # or a scope would end twice
    ],
)
def test_wrappers_may_be_left_out(pattern, path, matches):
    assert PatternSet("modules", [pattern]).matches([path]) == matches


def test_options_select_under_a_wrapper(tmp_path, capsys):
    model = nn.Sequential()
    model.add_module("module", nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    with trainprobe.record(model, tmp_path, modules="1"):
        model(torch.ones(2))
    assert main(["show", str(tmp_path), "--module", "1"]) == 0
    assert "tanh" in capsys.readouterr().out
