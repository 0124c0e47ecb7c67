"""msprobe's ConfigChecker, packs and workbook."""

import csv
import json
import pickle
import random
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest
import torch

import trainprobe
from support.paths import SHARED_SAMPLES
from support.processes import torchrun, warm
from trainprobe.compat.config_check.checker import ConfigChecker
from trainprobe.formats.msprobe import config_packs

pytestmark = warm

SAMPLES = SHARED_SAMPLES / "msprobe/26.2.0/config_check"
JOB = """
import sys, torch
from trainprobe.compat.config_check.checker import ConfigChecker
model = torch.nn.Linear(2, 2)
ConfigChecker(model, output_zip_path=sys.argv[1])
for _ in range(3):
    model(torch.ones(2))
"""


def pack(name, seed=0, rate=0.1):
    Path("launch.sh").write_text(f"python train.py --lr {rate} --hub-token hidden-value")
    ConfigChecker.apply_patches("pytorch")
    random.seed(seed)
    torch.manual_seed(seed)
    model = torch.nn.Linear(4, 4)
    ConfigChecker(model, ["launch.sh"], name)
    pickle.dumps(model)
    return [model(input=torch.randn(2, 4)) for _ in range(4)][-1]


def sheets(path):
    return {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(path)}


def test_a_script_is_parsed_for_msprobe_outside_the_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tree_sitter", None)
    (script := tmp_path / "run.sh").write_text("LR=0.25\npython train.py --lr $LR")
    ConfigChecker(shell_path=script, output_zip_path=tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        settings = json.loads(archive.read("hyperparameters/hyperparameters_static.json"))
    assert settings["lr"] == "0.25"


def test_checker_changes_nothing_and_leaves_nothing_behind(diff, monkeypatch):
    monkeypatch.setenv("UNLISTED", "hidden-value")
    randn = torch.randn
    result = pack("a.zip")
    pack("b.zip")
    assert torch.randn is randn and not torch.nn.modules.module._global_forward_pre_hooks
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    assert torch.equal(result, [model(torch.randn(2, 4)) for _ in range(4)][-1])
    assert diff("a.zip", "b.zip").status == "pass"
    with zipfile.ZipFile("a.zip") as archive:
        assert not any(b"hidden-value" in archive.read(name) for name in archive.namelist())
        weights = json.loads(archive.read("weights/step0/rank0/weight.json"))
        archive.extractall("plain", [n for n in archive.namelist() if "trainprobe" not in n])
    assert weights["bias"]["norm"] == pytest.approx(model.bias.norm().item())
    topics = diff("plain", "b.zip").topics
    assert {topics[name] for name in ("weights", "batches", "random calls", "packages")} == {"pass"}


def test_packs_show_what_msprobe_misses(command, diff):
    pack("a.zip")
    torch.set_float32_matmul_precision("high")
    pack("b.zip", seed=1, rate="=1+1")
    assert {key for key, level in diff("a.zip", "b.zip").found.items() if level == "error"} >= {
        *(("seeds", "torch"), ("seeds", "Python"), ("hyperparameters", "lr")),
        *(("switches", "TF32 in cuda.matmul"), ("switches", "float32 matmul precision")),
    }
    assert command("msprobe", "config_check", "-c", "a.zip", "b.zip", "-o", "out").code == 0
    book = openpyxl.load_workbook("out/result.xlsx")
    assert (book["hyperparameters"]["E2"].value, book["hyperparameters"]["E2"].data_type) == (
        "=1+1",
        "s",
    )
    assert ("trainprobe", "error") in book["summary"].values


def test_static_pack_from_the_command(command, diff, monkeypatch):
    Path("a.yaml").write_text("lr: 1")
    monkeypatch.delenv("HCCL_DETERMINISTIC", raising=False)
    assert command("msprobe", "config_check", "-d", "a.yaml").code == 0
    monkeypatch.setenv("HCCL_DETERMINISTIC", "false")
    assert (
        command("msprobe", "-f", "pytorch", "config_check", "-d", "a.yaml", "-o", "b.zip").code == 0
    )
    result = diff("config_check_pack.zip", "b.zip")
    assert (result.status, result.topics["switches"]) == ("pass", "unchecked")
    assert command("msprobe", "config_check", "-d", "-o", "a.yaml").code == 2
    assert Path("a.yaml").read_text() == "lr: 1"
    with pytest.raises(trainprobe.TrainprobeError, match="mindspore"):
        ConfigChecker(fmk="mindspore")


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs ../shared/samples/msprobe")
@pytest.mark.parametrize("case", ["static", "dynamic"])
def test_workbook_against_msprobe_s_own(command, case):
    folder = SAMPLES / case
    command("msprobe", "config_check", "-c", folder / "bench", folder / "cmp", "-o", "out")
    ours = sheets("out/result.xlsx")
    assert ("NVIDIA_TF32_OVERRIDE", "NVIDIA_TF32_OVERRIDE", "0", "1", "error") in ours["env"]
    for name in ["hyperparameters"] if case == "static" else ["weights", "dataset"]:
        with (folder / f"expected/result.{name}.csv").open() as file:
            header, *rows = filter(None, csv.reader(file))
        assert list(ours[name][0]) == header
        for row, expected in zip(sorted(ours[name][1:]), sorted(rows), strict=True):
            for cell, text in zip(row, expected, strict=True):
                is_float = isinstance(cell, float)
                assert (
                    cell == pytest.approx(float(text))
                    if is_float
                    else f"{cell}" == (text or "None")
                )


def test_archives_are_bounded_and_never_unpacked(command, tmp_path, monkeypatch):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("pack/env", json.dumps({"NCCL_ALGO": "Ring", "TOKEN": "x" * 1000}))
        archive.writestr("../escaped", "x")
    assert command("msprobe", "config_check", "-c", "a.zip", "a.zip", "-o", "out").code == 0
    assert {path.name for path in tmp_path.rglob("*")} == {"a.zip", "out", "result.xlsx"}
    monkeypatch.setattr(config_packs, "MAX_PACK_BYTES", 1000)
    assert "past the limits" in command("diff-config", "a.zip", "a.zip").err
    with zipfile.ZipFile("b.zip", "w") as archive:
        archive.writestr("env", "[1]")
    assert "env in b.zip" in command("diff-config", "b.zip", "b.zip").err


@pytest.mark.heavy
def test_ranks_share_one_pack(tmp_path):
    Path("job.py").write_text(JOB)
    torchrun(2, tmp_path, tmp_path / "job.py", tmp_path / "a.zip")
    configs = config_packs.read_pack(tmp_path / "a.zip")
    assert {rank: len(config.batches) for rank, config in configs.items()} == {0: 3, 1: 3}
