"""Programs that a script starts under `trainprobe run`: by itself, with a launcher, or with Ray."""

import json
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

import trainprobe
from support.paths import TESTS
from support.processes import python
from support.runs import find, steps_of
from trainprobe.schema.records import Kind
from trainprobe.store.reader import open_run

JOBS = TESTS / "support" / "jobs" / "started_jobs.py"
LOOPBACK = TESTS / "support" / "loopback.py"
heavy = pytest.mark.heavy

STARTER = """
import os, subprocess, sys
before, child = dict(os.environ), [sys.executable, "child.py"]
subprocess.run(child)
subprocess.run(child, env={"PYTHONPATH": "own"})
subprocess.run(child, env={}, close_fds=False)
os.system(f"PYTHONPATH=$PYTHONPATH:own {sys.executable} child.py")
assert dict(os.environ) == before
os.execv(sys.executable, child)
"""
CHILD = """
import json, os, sys
own = getattr(sys.modules.get("sitecustomize"), "OWN", None)
variables = {name: value for name, value in os.environ.items() if name != "_"}
paths = [path for path in sys.path if not path.endswith("importable")]
print(json.dumps([own, paths, variables, "numpy" in sys.modules]))
print("trainprobe" in sys.modules, file=sys.stderr)
"""


def test_other_programs_see_their_own_variables_paths_and_sitecustomize(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text("OWN = 'ran'")
    (tmp_path / "child.py").write_text(CHILD)
    (tmp_path / "start.py").write_text("import os; os.environ.pop('PYTHONPATH')" + STARTER)
    (temporary := tmp_path / "temporary").mkdir()
    plain, followed = (
        python(*before, "start.py", cwd=tmp_path, variables={"TMPDIR": str(temporary)})
        for before in ([], ["-m", "trainprobe", "run", "-o", "run"])
    )
    seen = [json.loads(line) for line in followed.stdout.splitlines()]
    assert seen == [json.loads(line) for line in plain.stdout.splitlines()]
    assert [each[0] for each in seen] == [None, "ran", None, "ran", None]
    assert followed.stderr.split() == ["True"] * 5
    assert [*temporary.iterdir(), *(tmp_path / "run").iterdir()] == []


def test_own_programs_get_seeds_in_turn_and_a_librarys_get_none(tmp_path):
    (tmp_path / "draw.py").write_text(draw := "import random; print(random.random())")
    (tmp_path / "start.py").write_text(
        "import subprocess, sys\n"
        f"for words in ['draw.py'], ['draw.py'], ['-c', {draw!r}]:\n"
        "    subprocess.run([sys.executable, *words])"
    )
    command = "-m", "trainprobe", "run", "--seed", "5", "start.py"
    first, second = (python(*command, cwd=tmp_path).stdout.split() for _ in range(2))
    assert first[:2] == second[:2] and len({*first, *second}) == 4


@pytest.fixture
def run(tmp_path):
    if python(LOOPBACK, "true", check=False).returncode:
        pytest.skip("needs a network namespace, to keep the launchers' servers on loopback")
    temporary = tempfile.TemporaryDirectory()  # with a short path, since sockets are made in it

    def warnings_of(program, options=""):
        command = sys.executable, "-m", "trainprobe", "run", "-o", "run", *options.split()
        variables = {"TMPDIR": temporary.name}
        done = python(LOOPBACK, *command, JOBS, program, cwd=tmp_path, variables=variables)
        assert not list(Path(temporary.name).glob("trainprobe*"))
        return [line for line in done.stderr.splitlines() if "trainprobe: " in line]

    with temporary:
        yield warnings_of


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


@heavy
@pytest.mark.parametrize(
    "program",
    [
        pytest.param('lightning_trainer("ddp")', marks=needs("lightning"), id="lightning"),
        pytest.param(
            'launch("accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", '
            'program="accelerated()")',
            marks=needs("accelerate"),
            id="accelerate launch",
        ),
        pytest.param("generate_then_train(start_ray())", marks=needs("ray"), id="ray"),
    ],
)
def test_ranks_that_a_launcher_starts_are_recorded_to_their_end(run, tmp_path, program):
    assert run(program, "--layout data=2") == []
    recorded = open_run(folder := tmp_path / "run")
    assert (list(recorded.processes), recorded.problems) == ([0, 1], ())
    for rank in 0, 1:
        steps = steps_of(folder, rank)
        assert [len(find(step, kind=Kind.GRADIENT)) for step in steps] == [2, 2]
        assert all(find(step, kind=Kind.OPERATOR) for step in steps)
    assert trainprobe.find_nonfinite(folder).status == "clean"


@heavy
def test_a_program_that_fails_leaves_a_run_that_says_so(tmp_path):
    command = [sys.executable, str(JOBS), "fit(*built(), 0); sys.exit(3)"]
    script = f"import subprocess; assert subprocess.call({command}) == 3"
    (tmp_path / "start.py").write_text(script)
    assert python("-m", "trainprobe", "run", "-o", "run", "start.py", cwd=tmp_path).stderr == ""
    assert open_run(tmp_path / "run").processes[0].problem == "the program exited with 3"


def test_an_adapter_in_the_place_of_pytorch_is_named_and_the_script_goes_on(tmp_path):
    (tmp_path / "msadapter.py").touch()
    (tmp_path / "torch.py").write_text("import msadapter")
    (tmp_path / "train.py").write_text("import torch; print('trained')")
    done = python("-m", "trainprobe", "run", "-o", "run", "--seed", "0", "train.py", cwd=tmp_path)
    assert done.stdout == "trained\n"
    assert "not recorded: the script runs on msadapter" in done.stderr


def test_a_sweep_is_seeded_past_its_preparation_and_says_what_it_left_out(tmp_path):
    (tmp_path / "prepare.py").write_text("")
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(2, 2)\n"
        "model(torch.ones(2)).sum().backward()\n"
        "torch.optim.SGD(model.parameters()).step()\n"
        "print(torch.initial_seed())\n"
    )
    (tmp_path / "sweep.py").write_text(
        "import subprocess, sys\n"
        "for name in 'prepare.py', 'train.py', 'train.py':\n"
        "    subprocess.run([sys.executable, name])\n"
    )
    done = python("-m", "trainprobe", "run", "-o", "run", "--seed", "5", "sweep.py", cwd=tmp_path)
    assert done.stdout.split() == ["5", "6"]
    assert "was not recorded" in str(trainprobe.compare(tmp_path / "run", tmp_path / "run"))
