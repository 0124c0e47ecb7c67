"""The task grad_probe, and GradComparator."""

import zlib

import numpy as np
import pytest
import torch
from torch import nn

from support.dumping import SAMPLES, debugging, needs_samples
from support.monitored import rows, trainer
from trainprobe.compat import GradComparator
from trainprobe.schema.errors import TrainprobeError, TrainprobeWarning


def probe(folder, steps=2, top=None, model=None, **options):
    model, _, train = trainer(model)
    seen = []
    with debugging(folder, "grad_probe", top=top, **options) as debugger:
        debugger.monitor(model)
        train(steps, before_update=lambda: seen.extend(p.grad.clone() for p in model.parameters()))
    return seen


@needs_samples
def test_similarities_equal_the_sample(tmp_path):
    sample = SAMPLES / "8.2.0" / "grad_probe"
    GradComparator.compare_distributed(sample / "golden", sample / "scale", tmp_path)
    expected = (sample / "expected" / "similarities.csv").read_text("utf-8")
    assert (tmp_path / "rank0" / "similarities.csv").read_text("utf-8") == expected


def test_level_0_has_checksums_of_the_chosen_steps_and_no_signs(tmp_path):
    seen = probe(tmp_path, top={"step": [1]}, grad_level="L0", param_list=["last.bias"])
    (row,) = rows(tmp_path, "rank0/*")
    assert row["MD5"] == f"{zlib.crc32(seen[-1].numpy().tobytes()):08x}"
    with pytest.raises(TrainprobeError, match="grad_level L1 or L2"):
        GradComparator.compare_distributed(tmp_path, tmp_path, tmp_path)


def test_what_only_one_side_has_is_named(tmp_path):
    probe(tmp_path / "a", 1)
    probe(tmp_path / "b", 2, param_list=["last"])
    with pytest.warns(TrainprobeWarning) as caught:
        GradComparator.compare_distributed(tmp_path / "a", tmp_path / "b", tmp_path)
    assert ["step 1" in str(caught[0].message), "block.fc" in str(caught[1].message)] == [True] * 2


def test_names_stay_text_and_inside_the_folder(tmp_path):
    model = nn.Sequential()
    model.add_module("=a/b;c", nn.Linear(4, 1, dtype=torch.float32))
    probe(tmp_path, 1, model=model)
    assert len(list(tmp_path.glob("rank0/step0/*.npy"))) == 2
    GradComparator.compare_distributed(tmp_path, tmp_path, tmp_path / "out")
    assert rows(tmp_path, "out/rank0/*")[0] == {"step": "'=a/b;c.weight", "0": "1.0"}


def test_bounds_must_rise(tmp_path):
    with pytest.raises(TrainprobeError, match="bounds: give numbers that rise"):
        probe(tmp_path, bounds=[1, 0])


def test_empty_signs_have_no_share(tmp_path):
    probe(tmp_path, 1, param_list=["last.bias"])
    np.save(tmp_path / "rank0/step0/last.bias.npy", np.zeros(0, bool))
    GradComparator.compare_distributed(tmp_path, tmp_path, tmp_path / "out")
    assert [row["0"] for row in rows(tmp_path, "out/rank0/*")] == ["nan", "nan"]
