"""Reading MindSpore's kernel dumps, which needs no framework."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import trainprobe
from support.paths import SHARED_SAMPLES
from trainprobe.cli.main import main
from trainprobe.formats.runs import open_run
from trainprobe.schema.records import Kind, Phase

SAMPLES = SHARED_SAMPLES / "mindspore"
TRAIN = SAMPLES / "graph_dump_train"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the samples in ../shared")
TABLE = """\
Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,Max Value,Min Value,Avg Value,L2Norm Value
Exp,Default_act-Act_Exp-op0,0,0,101,input,0,24,float32,"(2,3)",1,-1,0,2
Exp,Default_act-Act_Exp-op0,0,0,102,output,0,24,float32,"(2,3)",2.71828,0.367879,1.3,4
Sqrt,Default_root-Root_Sqrt-op0,0,0,103,input,0,24,float32,"(2,3)",2.71828,0.367879,1.3,4
Sqrt,Default_root-Root_Sqrt-op0,0,0,104,output,0,24,float32,"(2,3)",1.64872,0.606531,1.1,2.79
"""  # noqa: E501


def table(folder, text=TABLE):
    path = folder / "rank_0/Net/0/0/statistic.csv"
    path.parent.mkdir(parents=True)
    path.write_text(text)
    return folder


def answer(capsys, *words):
    capsys.readouterr()
    main([*map(str, words), "--json"])
    out = capsys.readouterr().out
    return json.loads(out)


def test_statistics_are_a_run(tmp_path, capsys):
    good = table(tmp_path / "good")
    assert trainprobe.compare(good, good / "rank_0/Net/0/0/statistic.csv").status == "rounding"
    resaved = TABLE.replace(",", ";").replace("(2;3)", "(2,3)").replace(".", ",")
    assert trainprobe.compare(good, table(tmp_path / "resaved", resaved)).status == "rounding"
    wrong = table(tmp_path / "wrong", TABLE.replace("1.64872,0.606531,1.1,2.79", "3,1,2,5"))
    assert trainprobe.compare(good, wrong).culprit.module == "root"
    # A device's maximum may pass over a NaN.
    hidden = table(tmp_path / "nan", TABLE.replace("1.1,2.79", "nan,nan"))
    assert answer(capsys, "nan", hidden)["culprit"]["module"] == "root"
    assert main(["show", str(good)]) == 0
    assert "trainprobe compare" in str(
        answer(capsys, "msprobe", "compare", "-tp", good, "-gp", good)
    )


@pytest.mark.parametrize("text", [TABLE[:-30], TABLE.replace("2.79", "many"), TABLE.split("\n")[0]])
def test_damaged_statistics_never_pass(tmp_path, capsys, text):
    good, bad = table(tmp_path / "good"), table(tmp_path / "bad", text)
    assert main(["compare", str(good), str(bad)]) != 0
    assert main(["nan", str(bad)]) != 0


@needs_samples
def test_every_kernel_with_a_line_in_the_ir_gets_it(tmp_path):
    (ir,) = TRAIN.rglob("ms_output_trace_code_graph_0.ir")
    words = [
        "-f",
        "mindspore",
        "code_mapping",
        "--ir",
        ir,
        "--dump_data",
        TRAIN,
        "--output",
        tmp_path,
    ]
    assert main(["msprobe", *map(str, words)]) == 0
    (path,) = tmp_path.glob("code_mapping_*.csv")
    ours = {Path(r["File Path"]).name: r for r in csv.DictReader(path.open())}
    kernels = {name: row for name, row in ours.items() if not name.startswith("Parameter.")}
    assert len(kernels) == 186 and all(row["Scope Name"] for row in kernels.values())
    # The IR has no line for these. Their nodes are found although they were numbered again.
    lacking = {
        row["Scope Name"].split("/")[-1] for row in kernels.values() if not row["Code Stack"]
    }
    assert lacking == {"AddExt-op1", "AddN-op2", "AddN-op3"}
    for row in csv.DictReader((SAMPLES / "msprobe_compare/code_mapping.csv").open()):
        assert ours[Path(row["File Path"]).name]["Code Stack"].strip() == row["Code Stack"].strip()
    step = open_run(TRAIN).step(0, 0)
    calls = [i for i in range(len(step.calls)) if step.signature(i).kind == Kind.OPERATOR]
    backward = [i for i in calls if step.calls[i].phase == Phase.BACKWARD]
    (tanh,) = (i for i in backward if step.signature(i).overload == "TanhGrad")
    assert "mint.tanh(h)" in step.stack(tanh)[0].text


@needs_samples
def test_a_folder_of_both_parts_is_one_run(tmp_path):
    for name in "a", "b":
        table(tmp_path / name / "graph", TABLE if name == "a" else TABLE.replace("1.1,2.79", "2,5"))
        shutil.copytree(
            SAMPLES / "msprobe_dumps/mindspore_tensor_mix", tmp_path / name / "pynative"
        )
    assert trainprobe.compare(tmp_path / "a", tmp_path / "a").status == "rounding"
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").culprit.module == "root"
    shutil.rmtree(tmp_path / "b/graph")
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").status not in (
        "identical",
        "rounding",
    )


@needs_samples
@pytest.mark.parametrize(
    "other", ["pytorch_statistics_L0", "pytorch_tensor_mix", "mindspore_tensor_mix"]
)
def test_other_dumps_of_the_same_step_raise_no_alarm(other):
    first_step = TRAIN / "dump/rank_0/Net/0/0"
    assert trainprobe.compare(SAMPLES / "msprobe_dumps" / other, first_step).culprit is None


@needs_samples
def test_dumps_of_msadapter_are_read(tmp_path):
    source = SAMPLES / "msprobe_dumps/mindspore_tensor_mix"
    (path,) = shutil.copytree(source, tmp_path / "dump").rglob("dump.json")
    path.chmod(0o600)
    text = path.read_text().replace('"mindspore"', '"mindtorch"')
    path.write_text(re.sub(r'"Cell(?=[^"]*": )', '"Module', text))
    links = path.with_name("construct.json")
    links.chmod(0o600)
    links.write_text(links.read_text().replace('"Cell.', '"Module.'))
    assert trainprobe.compare(source, tmp_path / "dump").status == "identical"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run --graph-dump tensors x.py", "-o"),
        ("run -o d --graph-dump all x.py", "tensors, statistics, exceptions"),
        ("run -o d --graph-dump tensors --check x.py", "--check"),
        ("run -o d --graph-dump statistics x.py", "Ascend"),
        ("msprobe code_mapping --ir x.py --dump_data .", "names no kernel"),
        ("msprobe code_mapping --ir absent.ir --dump_data .", "absent.ir"),
    ],
)
def test_bad_requests_are_explained(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("sys.argv", [])
    (tmp_path / "x.py").write_text("raise SystemExit(7)")
    assert main(words.split()) == 2
    assert cause in capsys.readouterr().err
