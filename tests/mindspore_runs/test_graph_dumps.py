"""Graph mode's kernel dump, set up and read, against the real framework."""

import csv
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trainprobe
from trainprobe.cli.main import main

pytestmark = pytest.mark.heavy
SCRIPT = Path(__file__).with_name("graph_training.py")
DUMP = ["--graph-dump", "tensors"]
SOME = ["--steps=0", "--modules=batch_norm", "--operators=Batch*m"]
JOBS = {
    "plain": [SCRIPT, ""],
    "good": ["-o", "good", *DUMP, SCRIPT, ""],
    **{name: ["-o", name, *DUMP, SCRIPT, name] for name in ("nan", "gelu")},
    "momentum": ["-o", "momentum", *DUMP, *SOME, SCRIPT, "momentum"],
    "failures": ["-o", "failures", "--graph-dump", "exceptions", "loop.py", "2"],
    **{f"loop{n}": ["-o", f"loop{n}", *DUMP, "loop.py", str(n)] for n in (2, 3)},
    "last bit": ["with_debugger.py"],
}
# A process can dump only once. Forks share the import, which takes longer than a training.
FORKS = """
import atexit, json, os, sys
import mindspore
from trainprobe.cli.main import main

mindspore._c_expression.disable_multi_thread()  # they spin, which is slow on busy cores
for name, words in json.loads(sys.argv[1]).items():
    if not os.fork():
        sys.stdout, sys.stderr = open(f"{name}.out", "w"), open(f"{name}.err", "w")
        atexit._clear()
        code = main(["run", *words])
        atexit._run_exitfuncs()
        sys.stdout.close(), sys.stderr.close()
        os._exit(code)
    assert not os.wait()[1], open(f"{name}.err").read()
"""
LOOP = """
import sys, mindspore as ms
factor = float(sys.argv[1])
@ms.jit
def grow(x):
    while x.sum() < 100:
        x = x * factor
    return x
grow(ms.Tensor([1.0, 2.0]))
"""
WITH_DEBUGGER = f"""
import runpy, sys
from msprobe.mindspore import PrecisionDebugger

PrecisionDebugger(task="tensor", level="L2", dump_path="last bit", step=["0-1"]).start()
sys.argv[1:] = ["last bit"]
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    if importlib.util.find_spec("mindspore") is None:
        pytest.skip("MindSpore is not installed")
    folder = tmp_path_factory.mktemp("graphs")
    (folder / "with_debugger.py").write_text(WITH_DEBUGGER)
    (folder / "loop.py").write_text(LOOP)
    jobs = json.dumps(JOBS, default=str)
    done = subprocess.run([sys.executable, "-c", FORKS, jobs], cwd=folder, timeout=300)
    assert not done.returncode
    return folder


def line_of(text):
    return next(n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if text in line)


def answer(capsys, *words):
    capsys.readouterr()
    main([*map(str, words), "--json"])
    return json.loads(capsys.readouterr().out)


def as_statistics(source, target):
    """The statistic.csv that Ascend would write. MindSpore refuses to on a CPU."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.npy"))
    header = "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape"
    for folder in source.glob("rank_0/Net/*/*"):
        with (target / folder.relative_to(source) / "statistic.csv").open("w", newline="") as file:
            file.write(f"{header},Max Value,Min Value,Avg Value,L2Norm Value\n")
            for path in folder.glob("*.npy"):
                array = np.load(path)
                x = array.astype(float)
                measures = [f"{y:.6g}" for y in (x.max(), x.min(), x.mean(), np.linalg.norm(x))]
                described = [array.nbytes, array.dtype, array.shape]
                csv.writer(file).writerow([*path.name.split(".")[:7], *described, *measures])
    return target


def test_dumping_changes_no_loss_and_no_weight(dumps):
    losses = {(dumps / f"{n}.out").read_text() for n in ("plain", "good")}
    assert len(losses) == 1 and len(losses.pop().split()) == 3
    assert "trainprobe" not in (dumps / "good.err").read_text()
    assert "only on Ascend" in (dumps / "failures.err").read_text()


def test_healthy_pairs_raise_no_alarm(dumps):
    assert trainprobe.compare(dumps / "good", dumps / "last bit").status == "rounding"
    first_step = dumps / "good/rank_0/Net/0/0"
    assert trainprobe.compare(dumps / "good", first_step).status == "identical"


def test_a_fault_is_placed_at_its_cell_and_line(dumps):
    culprit = trainprobe.compare(dumps / "good", dumps / "momentum").culprit
    assert (culprit.module, culprit.phase, culprit.step) == ("batch_norm", "forward", 0)
    assert culprit.line == line_of("self.batch_norm(") and "momentum" in culprit.reason
    # The IR gives these kernels the Cell of the first block.
    assert trainprobe.compare(dumps / "good", dumps / "gelu").culprit.module == "blocks.1.act"


def test_a_fault_in_backward_shows_behind_gradients_that_are_all_noise(dumps, tmp_path):
    wrong = shutil.copytree(dumps / "last bit", tmp_path / "wrong")
    for path in wrong.rglob("*BiasAddGrad-op0.*.output.0.*"):
        np.save(path, np.load(path) * np.float32(1.2))
    culprit = trainprobe.compare(dumps / "good", wrong).culprit
    assert (culprit.module, culprit.phase) == ("blocks.0.fc", "backward")


def test_the_graphs_of_a_loop_are_read_in_turn(dumps):
    assert trainprobe.compare(dumps / "loop2", dumps / "loop3").culprit.source == "x = x * factor"


def test_a_nan_is_placed_at_its_origin(dumps, capsys):
    culprit = answer(capsys, "nan", dumps / "nan")["culprit"]
    assert (culprit["module"], culprit["line"]) == ("blocks.1", line_of("ops.log("))
    assert answer(capsys, "nan", dumps / "good")["status"] == "clean"


def test_statistics_give_the_same_answers(dumps, tmp_path, capsys):
    good, near, nan = (
        as_statistics(dumps / name, tmp_path / name) for name in ("good", "last bit", "nan")
    )
    assert trainprobe.compare(good, near).status == "rounding"
    assert trainprobe.compare(good, nan).culprit.module == "blocks.1"
    assert answer(capsys, "nan", nan)["culprit"]["line"] == line_of("ops.log(")


def test_options_choose_steps_and_kernels(dumps):
    files = list(dumps.glob("momentum/rank_0/Net/*/*/*.npy"))
    assert {(path.parent.name, path.name.split(".")[0]) for path in files} == {("0", "BatchNorm")}
    assert all("batch_norm-BatchNorm1d" in path.name for path in files)


def test_a_dump_that_lacks_kernels_never_passes(dumps, tmp_path):
    shutil.copytree(dumps / "good", tmp_path / "cut", ignore=shutil.ignore_patterns("GeLUGrad.*"))
    assert trainprobe.compare(dumps / "good", tmp_path / "cut").status not in (
        "identical",
        "rounding",
    )
