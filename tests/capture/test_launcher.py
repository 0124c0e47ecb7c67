import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import trainprobe
from support.processes import python
from support.runs import find, process_of, steps_of
from trainprobe.cli.main import main
from trainprobe.schema.records import COLLECTIVE, Kind

RUN = "-m", "trainprobe", "run", "-o"
SCRIPT = """
import atexit, os, pickle, sys, torch
from sibling import WIDTH

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return torch.full((WIDTH,), float(index))

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(WIDTH, 1)
    def forward(self, x):
        return self.layer(x)

if __name__ == "__main__":
    print(sys.argv, __file__, __spec__ and __spec__.name)
    os.chdir("..")
    torch.manual_seed(0)
    model = Net()
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(model)))))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"} if "-w" in sys.argv else {}
    for x in torch.utils.data.DataLoader(Rows(), **workers):
        model.forward(x).sum().backward()
        optimizer.step()
    print(model.layer.weight.tolist())
"""
DISTRIBUTED = """
import os, sys, torch
from support.runs import mlp, train

rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", sys.argv[1], world_size=2, rank=rank)
train(torch.nn.parallel.DistributedDataParallel(mlp()), 3)
torch.distributed.all_reduce(torch.ones(2))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.heavy
@pytest.mark.parametrize("program", [["my code/train.py", "-w"], ["-m", "train"]])
def test_program_runs_as_it_does_alone(tmp_path, program):
    code = tmp_path / "my code"
    code.mkdir()
    (code / "train.py").write_text(SCRIPT)
    (code / "sibling.py").write_text("WIDTH = 3")
    cwd = code if program[0] == "-m" else tmp_path
    own = ["--steps", "7", "-o", "x y", "--", "-m", "--help"]
    alone = python(*(word for word in program if word != "-w"), *own, cwd=cwd)
    recorded = python(*RUN, "run", *program, *own, cwd=cwd)
    assert (recorded.stdout.replace("'-w', ", ""), recorded.stderr) == (alone.stdout, alone.stderr)
    steps = steps_of(cwd / "run")
    assert len(steps) == 2
    (index,) = find(steps[1], "aten.addmm")
    assert steps[1].module_path(index) == "layer"
    assert [place.function for place in steps[1].stack(index)] == ["forward", "<module>"]


@pytest.mark.heavy(but={"problem": ["the program raised KeyError"]})
@pytest.mark.parametrize(
    ("ending", "problem"),
    [
        ("raise SystemExit(7)", "the program exited with 7"),
        ("def f():\n    raise KeyError('mine')\nf()", "the program raised KeyError"),
        ("def f(:", "the program raised SyntaxError"),
    ],
)
def test_exit_code_and_traceback_are_the_programs(tmp_path, ending, problem):
    (tmp_path / "end.py").write_text(ending + "\n")
    alone = python("end.py", cwd=tmp_path, check=False)
    recorded = python(*RUN, "run", "end.py", cwd=tmp_path, check=False)
    assert (recorded.returncode, recorded.stderr) == (alone.returncode, alone.stderr)
    assert process_of(tmp_path / "run").problem == problem


@pytest.mark.heavy
def test_ctrl_c_shows_where_the_program_was(tmp_path):
    (tmp_path / "hang.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    alone = python("hang.py", cwd=tmp_path, check=False)
    recorded = python(*RUN, "run", "hang.py", cwd=tmp_path, check=False)
    assert "line 2" in alone.stderr
    assert (recorded.returncode, recorded.stderr) == (130, alone.stderr)


@pytest.mark.parametrize("program", [["absent.py"], ["-m", "absent"], [], ["--steps", "x", "a.py"]])
def test_bad_usage_is_one_line_and_leaves_no_run(tmp_path, program):
    done = python(*RUN, "run", *program, cwd=tmp_path, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert not (tmp_path / "run").exists()


def test_two_ranks_rerun_identically(tmp_path, monkeypatch, warm_executable):
    monkeypatch.setattr("sys.executable", warm_executable)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    (tmp_path / "ddp.py").write_text(DISTRIBUTED)

    # torchrun's store listens on every interface, so set its variables here and meet in a file.
    def rank(folder, number):
        store = (tmp_path / f"{folder}.store").as_uri()
        variables = {"RANK": str(number), "LOCAL_RANK": str(number), "WORLD_SIZE": "2"}
        python(*RUN, folder, "ddp.py", store, cwd=tmp_path, variables=variables)

    with ThreadPoolExecutor(2) as pool:
        for folder in "a", "b":
            list(pool.map(rank, [folder] * 2, range(2)))
    for step in steps_of(tmp_path / "a", 0) + steps_of(tmp_path / "a", 1):
        (reduce, *_) = find(step, "c10d.allreduce_")
        assert step.signature(reduce).traits & COLLECTIVE
        assert len(find(step, kind=Kind.GRADIENT)) == 4
    verdict = trainprobe.compare(tmp_path / "a", tmp_path / "b")
    assert verdict.status == "identical", verdict


ENDLESS = """
import os, signal, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    model(torch.ones(2)).backward()
    optimizer.step()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("options", "said"), [((), "may be stopped"), (("--profile",), "profiled steps 1-2")]
)
def test_a_long_training_is_told_when_its_steps_are_stored(tmp_path, options, said):
    (tmp_path / "train.py").write_text(ENDLESS)
    arguments = tmp_path / "run", "--steps", "1-2", *options, tmp_path / "train.py"
    assert python(*RUN, *arguments, check=False).stderr.count(said) == 1
    assert main(["profile" if options else "nan", str(tmp_path / "run")]) == 0


def test_an_interrupted_watch_says_how_to_pass_and_a_nan_needs_no_second_run(tmp_path, capsys):
    model = torch.nn.Linear(2, 1)
    with pytest.raises(KeyboardInterrupt), trainprobe.record(model, tmp_path / "stopped", watch=1):
        model(torch.ones(2)).backward()
        raise KeyboardInterrupt
    assert "Choose steps that end before" in str(trainprobe.find_nonfinite(tmp_path / "stopped"))
    with trainprobe.record(model, tmp_path / "nan", watch=1):
        (model(torch.ones(2)) * torch.nan).backward()
    said = capsys.readouterr().err
    assert f"trainprobe show {tmp_path / 'nan'}" in said and "again" not in said


def test_a_script_for_msprobe_is_told_when_its_steps_are_stored(tmp_path):
    config = {"task": "statistics", "level": "L0", "step": [1], "dump_path": str(tmp_path / "dump")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    script = ENDLESS.replace(
        "for step in range(5):",
        "from msprobe.pytorch import PrecisionDebugger\n"
        "debugger = PrecisionDebugger('config.json')\n"
        "for step in range(5):\n    debugger.start(model)",
    ).replace("optimizer.step()", "debugger.stop(), debugger.step()")
    (tmp_path / "train.py").write_text(script)
    said = python(*RUN[:-1], "train.py", cwd=tmp_path, check=False).stderr
    assert said.count(f"the chosen steps are in {tmp_path / 'dump'}") == 1
