"""Workers that a script starts under `trainprobe run`."""

import socket
import sys
import tempfile
from pathlib import Path

import pytest

import trainprobe
from support.processes import python, warm
from support.runs import find, steps_of
from trainprobe.launching.commands import training_in
from trainprobe.schema.records import Kind
from trainprobe.store.history import open_stored_history
from trainprobe.store.reader import open_run

pytestmark = warm

heavy = pytest.mark.heavy
SCRIPT = """
import multiprocessing, os, subprocess, sys, torch, trainprobe
import torch.distributed as dist
import torch.multiprocessing as mp
from concurrent.futures import ProcessPoolExecutor

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return torch.nn.Linear(4, 4)(torch.ones(4)).detach()  # a loader may use a model too

def infer(*_):
    with torch.no_grad():
        torch.nn.Linear(3, 3)(torch.ones(3))

def train(index, rank=None, loaders=0):
    model = torch.nn.Linear(4, 4)
    if rank is not None:
        infer() if "early" in sys.argv and not index else None
        store = f"file://{os.getcwd()}/store"
        dist.init_process_group("gloo", store, rank=rank[index], world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    workers = {"num_workers": loaders, "multiprocessing_context": "fork"} if loaders else {}
    for x in torch.utils.data.DataLoader(Rows(), **workers):
        model(x * (index + 1)).sum().backward()
        optimizer.step()
    if "fail" in sys.argv:
        raise KeyError("mine")
    if rank is not None:
        dist.barrier()
        del model  # PyTorch may deadlock if DDP is the last to hold a gloo group
        dist.destroy_process_group()

def record_by_hand(index):
    with trainprobe.record(None, "by hand"):
        train(index)

def start(target, *args, count=2, method="fork"):
    workers, context = [], multiprocessing.get_context(method)
    for index in range(count):
        workers.append(context.Process(target=target, args=(index, *args)))
        workers[-1].start()
    return workers

def join(workers):
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0

def fork(function, *args):
    mp.start_processes(function, args, 2, start_method="fork")

if __name__ == "__main__":
    if "spawn" not in sys.argv[1] and "forkserver" not in sys.argv[1]:
        import torch._dynamo  # once, for all forks
    exec(sys.argv[1])
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    (tmp_path / "train.py").write_text(SCRIPT)
    temporary = tempfile.TemporaryDirectory()  # with a short path, since sockets are made in it

    def stderr_of(*arguments, options="", folder="run", check=True, fresh=False):
        command = "-m", "trainprobe", "run", "-o", folder, *options.split(), "train.py"
        variables = {"TMPDIR": temporary.name}
        done = python(
            *command, *arguments, cwd=tmp_path, check=check, variables=variables, fresh=fresh
        )
        (tmp_path / "store").unlink(missing_ok=True)
        assert not list(Path(temporary.name).glob("trainprobe*"))
        return done.stderr

    with temporary:
        yield stderr_of


def assert_trained(folder, ranks):
    run = open_run(folder)
    assert (list(run.processes), run.problems) == (list(range(ranks)), ())
    for rank, process in run.processes.items():
        assert process.header.world_size == ranks
        assert [len(find(step, kind=Kind.GRADIENT)) for step in steps_of(folder, rank)] == [2, 2]
    assert trainprobe.find_nonfinite(folder).status == "clean"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "program",
    [
        "infer(); fork(train, (1, 0), 1)",
        *(
            pytest.param(program, marks=heavy)
            for program in (
                "mp.spawn(train, nprocs=2)",
                "join(start(train, method='spawn'))",
                "join(start(train, (0, 1), method='forkserver'))",
                "start(train)",
                "w = start(lambda _: train(1, (0, 1)), count=1); train(0, (0, 1)); join(w)",
                "with mp.get_context('fork').Pool(2) as pool: "
                "pool.starmap(train, [(0, (0, 1)), (1, (0, 1))], 1)",
            )
        ),
    ],
)
def test_workers_that_train_are_the_ranks(run, tmp_path, program):
    assert run(program, fresh=True) == ""
    assert_trained(tmp_path / "run", 2)


@heavy
@pytest.mark.parametrize("program", ["fork(train, (1, 0))", "join(start(train, (0, 1)))"])
def test_a_model_call_before_the_process_group_is_left_out(run, tmp_path, program):
    assert run(program, "early") == ""
    assert_trained(tmp_path / "run", 2)


@heavy
def test_spawned_ranks_are_seeded_and_a_rerun_is_identical(run, tmp_path):
    for folder in "ab":
        assert run("mp.spawn(train, [(0, 1)], 2)", options="--seed 3", folder=folder) == ""
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").status == "identical"
    assert "already holds a run" in run("pass", folder="a", check=False)
    assert run("train(0)", options="--overwrite", folder="a") == ""
    assert_trained(tmp_path / "a", 1)


@heavy
def test_options_reach_the_ranks(run, tmp_path):
    assert run("fork(train, (0, 1))", options="--ranks 1 --layout data=2 --widen mm") == ""
    assert list(open_run(tmp_path / "run").processes) == [1]


@heavy
def test_ranks_are_monitored(run, tmp_path):
    assert run("fork(train, (1, 0), 1)", options="--monitor") == ""
    history = open_stored_history(tmp_path / "run")
    assert (history.world_size, history.problems) == (2, [])
    assert [rank.steps.tolist() for rank in history.ranks.values()] == [[0, 1]] * 2


@heavy
@pytest.mark.parametrize(
    "program",
    [
        "join(start(print)); train(0, loaders=1)",
        "join(start(infer)); train(0)",
        "with ProcessPoolExecutor(1, mp.get_context('fork')) as p: p.submit(train, 0).result()",
        # As `with Pool()` ends it, if the signal comes before the word to stop.
        "with mp.get_context('fork').Pool(1) as pool: "
        "pool.apply(train, [0]); [(w.terminate(), w.join()) for w in mp.active_children()]",
    ],
)
def test_the_one_process_that_trains_has_the_run(run, tmp_path, program):
    assert run(program) == ""
    assert_trained(tmp_path / "run", 1)


@heavy
def test_a_second_training_is_not_mixed_in_and_the_user_is_told(run, tmp_path):
    said = run("fork(train); fork(train)")
    assert said.count("trainprobe: ") == 1 and "a worker uses a model too" in said
    assert_trained(tmp_path / "run", 2)


@heavy
def test_the_script_gives_way_silently_however_late_its_timer_writes(run, tmp_path):
    program = (
        "import time; from trainprobe.capture import journal; journal.FLUSH_SECONDS = 1000; "
        "time.sleep(0.5); infer(); fork(train, (0, 1)); "
        "[own.guarded(own.journal.flush) for own in trainprobe.capture.recording._open_recordings]"
    )
    assert run(program, fresh=True) == ""
    assert_trained(tmp_path / "run", 2)


@heavy
def test_a_run_that_missed_its_workers_does_not_pass(run, tmp_path):
    assert "a worker uses a model too" in run("infer(); join(start(train))")
    assert trainprobe.find_nonfinite(tmp_path / "run").status == "inconclusive"


@heavy
def test_a_workers_exception_is_its_own_and_is_kept(run, tmp_path):
    said = run("mp.start_processes(train, start_method='fork')", "fail", check=False)
    assert said.rstrip().endswith("KeyError: 'mine'")
    assert open_run(tmp_path / "run").processes[0].problem == "the program raised KeyError"


@heavy
def test_a_worker_may_record_by_itself(run, tmp_path):
    run("fork(record_by_hand)")
    assert_trained(tmp_path / "by hand", 2)


@heavy
def test_processes_that_cannot_be_followed_are_named(run, tmp_path):
    (tmp_path / "other.py").touch()
    command = "f'PYTHONPATH=. {sys.executable} other.py'"
    said = run(f"infer(); os.system({command}); os.fork() or os._exit(0); os.wait()")
    assert "has started other.py in a process that is not recorded" in said
    assert "with os.fork()" in said
    assert trainprobe.find_nonfinite(tmp_path / "run").status == "inconclusive"


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ([sys.executable, "-u", "/work/train.py", "--key", "secret"], "train.py"),
        ("CUDA_VISIBLE_DEVICES=1 python3 train.py &", "train.py"),
        (["./train.py"], "train.py"),
        ("torchrun --nproc-per-node 2 train.py", "torchrun"),
        ([sys.executable, "-m", "torch.distributed.run", "train.py"], "torch.distributed.run"),
        ([sys.executable, "-m", "trainprobe", "run", "-o", "run", "train.py"], ""),
        ([sys.executable, "/env/site-packages/torch/_inductor/compile_worker/__main__.py"], ""),
        ([sys.executable, "-m", "pip", "freeze"], ""),
        ([sys.executable, "-c", "print('a.py')"], ""),
        (["git", "diff", "train.py"], ""),
        (b"nvidia-smi", ""),
    ],
)
def test_only_commands_that_may_train_are_named(command, named):
    assert training_in(command) == named
