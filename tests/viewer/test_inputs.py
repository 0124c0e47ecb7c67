"""How `view` tells what it was given."""

import gzip
import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from support import monitored as msprobe
from support.captures import gpu_job, kernel_rows
from support.long_runs import monitored
from support.pages import contents, record, written
from support.paths import SHARED_SAMPLES
from trainprobe.cli.main import main
from trainprobe.viewer.detection import kind_of_inputs


def write_settings(folder, name, lr):
    # A dump's first keys, and a start like that of MindSpore's checkpoints.
    settings = {"task": "sft", "data": {"path": "a"}, "lr": lr}
    (folder / f"{name}.json").write_text(json.dumps(settings))
    (folder / f"{name}.yaml").write_text(f"\n\n\nlr: {lr}\n")
    (folder / f"{name}.toml").write_text(f"lr = {lr}\n")
    (folder / f"{name}.sh").write_text(f"python train.py --lr {lr}\n")
    with zipfile.ZipFile(folder / f"{name}.zip", "w") as pack:
        pack.writestr("env", json.dumps({"CUDA_LAUNCH_BLOCKING": str(lr)}))


def write_tensors(folder, name, value):
    weight = np.full((2, 2), value, np.float32)
    torch.save({"w": torch.tensor(weight)}, folder / f"{name}.pt")
    torch.save(torch.tensor(weight), folder / f"{name}-bare.pt")
    for inner in "model", "tensors", "values/data/w/step0/rank0":
        (folder / name / inner).mkdir(parents=True)
    save_file({"w": weight}, folder / name / "model/model.safetensors")
    torch.save({"state": {}}, folder / name / "model/optimizer.pt")
    index = {"weight_map": {"w": "model.safetensors"}}
    (folder / name / "model/model.safetensors.index.json").write_text(json.dumps(index))
    torch.save(torch.tensor(weight), folder / name / "tensors/x.pt")
    np.save(folder / name / "tensors/y.npy", weight)
    np.save(folder / name / "values/data/w/step0/rank0/w.npy", weight)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, value in ("a", 0.1), ("b", 0.2):
        write_settings(folder, name, value)
        write_tensors(folder, name, value)
    trace = next(gpu_job(folder / "job", ranks=1).iterdir()).read_bytes()
    for name in "trace.json", "debug.json", "trace":
        (folder / name).write_bytes(trace)
    (folder / "trace.gz").write_bytes(gzip.compress(trace))
    (folder / "kernels.csv").write_text("\n".join(map(",".join, kernel_rows())))
    block = {"state": "active_allocated", "size": 512}
    segment = {"device": 0, "address": 0, "total_size": 512, "blocks": [block]}
    (folder / "memory.pickle").write_bytes(
        pickle.dumps({"segments": [segment], "device_traces": []})
    )
    monitored(folder / "long")
    msprobe.monitored(folder / "csv", wg_distribution=True, ops=["norm"], format="csv")
    shutil.copy(next(folder.glob("csv/*/grad_reduced*.csv")), folder / "grad_reduced_0-0.csv")
    shutil.copy(record(folder / "run") / "rank0.trainprobe", folder / "renamed")
    shutil.copytree(folder / "long", folder / "both")
    shutil.copy(folder / "run/rank0.trainprobe", folder / "both")
    assert (
        main(["export", str(folder / "run"), "--format=msprobe", f"--out={folder / 'dump'}"]) == 0
    )
    shutil.copy(min(folder.glob("dump/*/*/dump.json")), folder / "step.json")
    (folder / "notes.txt").write_text("hello")
    (folder / "empty.json").touch()
    (folder / "broken.yaml").write_text("lr: [1\n")
    (folder / "cut.pt").write_bytes((folder / "a.pt").read_bytes()[:200])
    (folder / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    for process in "proc1", "proc2":
        (inner := folder / "twice/step0" / process).mkdir(parents=True)
        shutil.copy(folder / "step.json", inner / "dump.json")
    return folder


@pytest.mark.parametrize(
    ("names", "view", "status"),
    [
        *((name, "profile", "COMPUTE-BOUND") for name in ("job", "trace.json", "debug.json")),
        *((name, "profile", "COMPUTE-BOUND") for name in ("trace", "trace.gz", "kernels.csv")),
        ("memory.pickle", "profile", "MEMORY ONLY"),
        ("job trace.json", "profile", "COMPARED"),
        *((f"a.{end} b.{end}", "report", "ERROR") for end in ("json", "yaml", "toml", "sh")),
        ("a.json b.sh", "report", "ERROR"),
        ("a.zip b.zip", "report", "WARNING"),
        ("run a.yaml", "report", None),
        ("a.pt b.pt", "report", "DIFFERENT"),
        ("a/model b.pt", "report", "DIFFERENT"),
        ("a/model/model.safetensors.index.json b/model/model.safetensors", "report", "DIFFERENT"),
        ("a/values b/values", "report", "DIVERGED"),
        *((name, "trends", "HEALTHY") for name in ("long", "csv", "grad_reduced_0-0.csv")),
        ("both long/rank0.0.monitor", "trends", "IDENTICAL"),
        *((name, "steps", "CLEAN") for name in ("run", "renamed", "dump", "step.json")),
        ("a-bare.pt b-bare.pt", "steps", "DIVERGED"),
        ("a/tensors b/tensors", "steps", "DIVERGED"),
    ],
)
def test_each_kind_of_input_gets_its_page(inputs, tmp_path, names, view, status):
    paths = [inputs / name for name in names.split()]
    index = contents(written(tmp_path / "p.html", "view", *paths))[0]
    assert index["view"] == view
    assert status in (None, index["summary"]["status"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("view long job", "long is a monitored run, but"),
        ("view trace.json a.json", "a.json is a configuration. Give two of one kind"),
        ("view step.json a.json", "step.json is a dump, but"),
        ("view a/model a/tensors", "model is a checkpoint, but"),
        ("view a.pt", "Give two"),
        ("view absent", "there is no"),
        ("view notes.txt", "is no run"),
        ("view broken.yaml", "broken.yaml, line 2"),
        ("view empty.json", "empty.json is empty"),
        ("view a.pt cut.pt", "cut.pt"),
        ("view a.pt pointer.safetensors", "git lfs pull"),
        ("view twice", "the dumps of several processes"),
        ("view long --mapping=m", "--mapping does not apply"),
        ("view long --port=70000", "cannot listen"),
        ("compare a.json b.json", "settings for `diff-config`"),
    ],
)
def test_a_refusal_names_its_cause(inputs, capsys, monkeypatch, arguments, words):
    monkeypatch.chdir(inputs)
    assert main(arguments.split()) == 2
    assert words in capsys.readouterr().err


@pytest.mark.skipif(not SHARED_SAMPLES.is_dir(), reason="needs the samples in ../shared")
@pytest.mark.parametrize(
    ("pattern", "kind"),
    [
        ("profiles/ascend/*level[01]/", "profile"),
        ("profiles/kineto/*/*.gz", "profile"),
        ("mindspore/checkpoints/*", "checkpoint"),
        ("mindspore/graph_dump_*/", "run"),
        ("msprobe/*/*/golden/step0/*/d*.json", "run"),
        ("msprobe/*/monitor*/*rank*/*.csv", "monitored run"),
        ("msprobe/*/config_check/*/bench", "configuration"),
    ],
)
def test_other_tools_files_are_told(pattern, kind):
    assert {kind_of_inputs([path]) for path in SHARED_SAMPLES.glob(pattern)} == {kind}
