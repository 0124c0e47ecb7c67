"""A command replaces its own files, others only with --overwrite, and never an input."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from accidents.training import train

from support.captures import gpu_job
from support.dumping import dump
from trainprobe.cli.main import main
from trainprobe.report import profile_files
from trainprobe.report.own_files import kind_of_own

WRITTEN = {
    "diff-config a.yaml b.yaml --html train.py": "train.py",
    "diff-config a.yaml b.yaml --csv model.pt": "model.pt",
    "diff-config a.yaml b.yaml --xlsx t.xlsx": "t.xlsx",
    "diff-config --save here a.yaml": "here/rank0.setup.json",
    "diff-weights w.pt w.pt --parquet t.parquet": "t.parquet",
    "compare run run --csv t.csv": "t.csv",
    "ranks run --csv t.csv": "t.csv",
    "view run --html t.html": "t.html",
    "show run --tensor 3 -o t.npy": "t.npy",
    "export run": "run.parquet",
    "trend history --sqlite t.db": "t.db",
    "profile captures -o out": "out/rank1/step_trace_time.csv",
    "msprobe parse -d w.npy -t pt -o out": "out/w.pt",
    "msprobe config_check -d a.yaml": "config_check_pack.zip",
    "msprobe config_check -c run run -o out": "out/result.xlsx",
    "msprobe config_check -c w.pt w.pt": "ckpt_similarity.json",
    "msprobe data2db --data dump --db out": "out/dump_data.trend.db",
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    train("tensors", root / "run", 1)
    train("monitor", root / "history")
    dump(root / "dump", "statistics", "L0")
    gpu_job(root / "captures", 2)
    torch.save({"w": torch.ones(2)}, root / "w.pt")
    np.save(root / "w.npy", np.ones(2))
    (root / "a.yaml").write_text("lr: 1")
    (root / "b.yaml").write_text("lr: 2")
    return root


@pytest.fixture(autouse=True)
def among_inputs(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))


@pytest.fixture
def assert_refused(capsys):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def run(line, words):
        before = files()
        assert main(line.split()) == 2
        assert words in capsys.readouterr().err and files() == before

    return run


def put_mine(name):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


@pytest.mark.parametrize("line", WRITTEN)
def test_a_users_file_needs_overwrite_and_our_own_does_not(line, assert_refused):
    path = put_mine(WRITTEN[line])
    assert_refused(line, "add --overwrite")
    assert main([*line.split(), "--overwrite"]) != 2 and path.read_bytes() != b"mine"
    assert main(line.split()) != 2


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("check run -o out", "out/results.jsonl"),
        ("check run -o out", "out/rank0-step0-call1.safetensors"),
        ("repro run --call 16 -o bug.py", "bug.py"),
        ("repro run --call 16 -o bug.py", "bug.safetensors"),
        ("demo -o out", "out/verdict.html"),
        ("compare run run --csv new.csv --html train.py", "train.py"),
    ],
)
def test_the_refusal_comes_before_any_work(line, name, assert_refused):
    put_mine(name)
    assert_refused(line, "add --overwrite")


@pytest.mark.parametrize(
    "line",
    [
        "diff-config a.yaml b.yaml --csv run/../b.yaml",
        "diff-config a.yaml b.yaml --csv link",
        "diff-config a.yaml b.yaml --csv hard",
        "diff-config link a.yaml --html b.yaml",
        "diff-config run run --csv run/rank0.setup.json",
        "compare run run --layout a.yaml --csv a.yaml",
        "nan run/rank0.trainprobe --html run/rank0.setup.json",
        "trend history --sqlite history/rank0.0.monitor",
        "diff-weights linked linked --csv w.pt",
        "show w.npy -o w.npy",
        "export dump --format msprobe -o dump",
        "msprobe config_check -c w.pt w.pt -o w.pt",
    ],
)
def test_an_input_is_never_replaced(line, assert_refused):
    os.symlink("b.yaml", "link")
    os.link("b.yaml", "hard")
    os.mkdir("linked")
    os.symlink("../w.pt", "linked/model.pt")
    assert_refused(f"{line} --overwrite", "input. Choose another name")


def test_our_own_file_is_kept_where_it_is_read(assert_refused):
    assert main("profile captures -o out".split()) != 2
    assert_refused("profile out --html out/step_trace_time.csv --overwrite", "a file of an input")
    for _ in range(2):
        assert main("nan run --html run/page.html".split()) == 0


def test_a_vendors_table_with_our_columns_is_not_ours(assert_refused):
    assert main("profile captures -o out".split()) != 2
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert {path.name for path in files} <= {*profile_files.FILE_NAMES, "trace.json"}
    assert all(map(kind_of_own, files))
    table = Path("out/step_trace_time.csv")
    table.write_text(table.read_text("utf-8-sig").replace('"', ""))
    assert_refused("profile captures -o out", "trainprobe did not write it")


def test_an_exported_dump_is_replaced_as_a_whole(assert_refused):
    line = "export run --format msprobe -o out"
    put_mine("out/step7/dump.json")
    put_mine("out/notes.txt")
    assert_refused(line, "--overwrite")
    assert main([*line.split(), "--overwrite"]) == 0
    assert sorted(os.listdir("out")) == ["notes.txt", "step0"]
