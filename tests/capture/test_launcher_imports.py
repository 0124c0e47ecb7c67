"""Under `trainprobe run`, the script is the first to import NumPy and its framework."""

import importlib.util
import json
import sys
import threading
from contextlib import ExitStack

import pytest

import trainprobe
from support.processes import python
from support.runs import steps_of
from trainprobe.capture import script_hooks
from trainprobe.cli.main import main

RUN = "-m", "trainprobe", "run"
heavy = pytest.mark.heavy
SETS_VARIABLES = """
import os, sys
print([name for name in ("numpy", "torch", "mindspore", "ml_dtypes") if name in sys.modules])
os.environ.update(OMP_NUM_THREADS="3", PYTORCH_JIT="0", NUMPY_MADVISE_HUGEPAGE="0")
os.chdir("..")
import random, numpy
random.seed(5), numpy.random.seed(5)
print(random.random(), numpy.random.rand())
import torch
print("torch._dynamo" in sys.modules, type(torch.__loader__).__name__, random.random())
print(os.environ["OMP_NUM_THREADS"], torch.get_num_threads(), bool(torch.jit._state._enabled))
torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
model(torch.randn(4096, 8)).square().sum().backward()
if "--step" in sys.argv:
    torch.optim.SGD(model.parameters(), 0.1).step()
print(numpy.random.rand(), model.weight.grad.tolist())
"""


@pytest.mark.parametrize(
    ("options", "program"),
    [
        ("--seed 1 --steps 0-9 --phases forward,backward --tensor-budget 1MB", "train.py"),
        pytest.param("", "-m train", marks=heavy),
        pytest.param("--monitor --measures all --seed 1", "train.py --step", marks=heavy),
        pytest.param("--check --no-dropout --layout data=1", "train.py", marks=heavy),
    ],
)
def test_variables_and_seeds_at_the_top_of_a_script_hold(tmp_path, options, program):
    (cwd := tmp_path / "code").mkdir()
    (cwd / "train.py").write_text(SETS_VARIABLES)
    alone = python(*program.split(), cwd=cwd)
    recorded = python(*RUN, "-o", "run", *options.split(), *program.split(), cwd=cwd)
    assert (recorded.stdout, recorded.stderr) == (alone.stdout, alone.stderr)
    assert alone.stdout.startswith("[]\n")
    if "--monitor" in options:
        assert (cwd / "run" / "rank0.0.monitor").exists()
    else:
        assert len(steps_of(cwd / "run")) == 1


DRAWS = """
import os, random, sys
if "by hand" in sys.argv:
    import torch, trainprobe
    trainprobe.seed_everything(7)
print(random.random())
import numpy
print(numpy.random.rand())
import torch
print(random.random(), numpy.random.rand(), torch.rand(1), os.environ["CUBLAS_WORKSPACE_CONFIG"])
import torch._inductor.config as config
print(torch.are_deterministic_algorithms_enabled(), getattr(config, "deterministic", None))
"""


@heavy
def test_the_seed_is_that_of_seed_everything(tmp_path):
    (tmp_path / "draws.py").write_text(DRAWS)
    seeded = python(*RUN, "--seed", 7, "draws.py", cwd=tmp_path)
    assert seeded.stdout == python("draws.py", "by hand", cwd=tmp_path).stdout


UNDER_MINDSPORE = """
import os, sys
print([name for name in ("numpy", "torch", "mindspore") if name in sys.modules])
os.environ["GLOG_v"] = "3"
import mindspore as ms, numpy as np
ms.set_deterministic(True)
print(ms.log.get_level(), "torch" in sys.modules)
net = ms.nn.Dense(4, 2, weight_init="ones", bias_init="zeros")
print(net(ms.Tensor(np.ones((3, 4), "float32"))))
"""


@heavy
@pytest.mark.skipif(not importlib.util.find_spec("mindspore"), reason="needs MindSpore")
def test_a_mindspore_script_sets_its_variables_and_its_own_determinism(tmp_path):
    (tmp_path / "train.py").write_text(UNDER_MINDSPORE)
    recorded = python(*RUN, "-o", "run", "--seed", 0, "train.py", cwd=tmp_path)
    assert recorded.stdout == python("train.py", cwd=tmp_path).stdout
    assert recorded.stdout.startswith("[]\n3 False\n")
    assert trainprobe.find_nonfinite(tmp_path / "run").status == "clean"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-o taken", "already holds a run"),
        ("-o taken --monitor", "holds a recording"),
        ("-o train.py/run", "cannot record into"),
        ("-o train.py/run --monitor", "cannot write into"),
        ("-o run --stop", "stop needs a reference"),
        ("-o run --against absent", "cannot open the run"),
        ("-o run --start-from taken", "has no steps of rank 0"),
        ("-o run --inputs-from taken --inputs-of x", "has no steps of rank 0"),
        ("-o run --layout tensor=2", "tensor"),
        ("-o run --framework mindspore --widen x", "MindSpore"),
    ],
)
def test_what_is_refused_is_refused_before_the_script(
    tmp_path, monkeypatch, capsys, options, words
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "train.py").write_text("print('started')")
    with pytest.warns(trainprobe.TrainprobeWarning), trainprobe.record(None, "taken"):
        pass
    assert main(["run", *options.split(), "train.py"]) == 2
    said = capsys.readouterr()
    assert (said.out, words in said.err) == ("", True)
    assert not (tmp_path / "run").exists()


def test_a_fresh_process_refuses_the_same_way_and_overwrites_before_the_script(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os\nprint(os.listdir('run'), flush=True)\nos._exit(0)"
    )
    with pytest.warns(trainprobe.TrainprobeWarning), trainprobe.record(None, tmp_path / "run"):
        pass
    done = python(*RUN, "-o", "run", "train.py", cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "already holds a run" in done.stderr
    assert python(*RUN, "-o", "run", "--overwrite", "train.py", cwd=tmp_path).stdout == "[]\n"


@heavy
def test_the_set_up_has_the_files_of_the_directory_that_the_script_left(tmp_path):
    (cwd := tmp_path / "code").mkdir()
    (cwd / "train.py").write_text(SETS_VARIABLES)
    (cwd / "settings.yaml").write_text("warmup_steps: 41")
    python(*RUN, "-o", "run", "train.py", "settings.yaml", cwd=cwd)
    assert "warmup_steps" in json.dumps(json.loads((cwd / "run/rank0.setup.json").read_text()))


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "some_library.py").write_text("READY = True")
    monkeypatch.syspath_prepend(tmp_path)
    yield "some_library"
    sys.modules.pop("some_library", None)


def test_looking_for_a_module_is_not_importing_it(library):
    seen, finders = [], list(sys.meta_path)
    with script_hooks.after_import(library, lambda module: seen.append(module.READY)):
        assert importlib.util.find_spec(library) and not seen
        importlib.reload(importlib.import_module(library))
        assert (seen, sys.meta_path) == ([True], finders)


def test_an_import_on_another_thread_is_acted_on_by_the_main_one(library):
    threads = []
    with ExitStack() as undo:

        def on_import(_):
            note = script_hooks.on_main_thread(
                library, lambda: threads.append(threading.current_thread())
            )
            undo.enter_context(note)

        undo.enter_context(script_hooks.after_import(library, on_import))
        loader = threading.Thread(target=__import__, args=[library])
        loader.start()
        loader.join()
        assert threads == []
        __import__(library), __import__(library)
    assert threads == [threading.main_thread()]
