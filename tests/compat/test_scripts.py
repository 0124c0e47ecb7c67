"""Unedited scripts under `trainprobe run`."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import pytest

import trainprobe
from support.dumping import SAMPLES, disagreeing, document, entries, file_of, needs_samples
from support.processes import python, warm
from trainprobe.cli.main import main

pytestmark = warm

RUN = "-m", "trainprobe", "run"
IMPORTS = """
import multiprocessing, sys
import msprobe
from msprobe.core import SingleSave
from msprobe.core.monitor.csv2db import csv2db
from msprobe.pytorch.online_dispatch import PtdbgDispatch

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=int)
    worker.start()
    worker.join()
    print(worker.exitcode, "torch" in sys.modules, callable(msprobe.pytorch.compare_distributed))
    try:
        PtdbgDispatch()
    except Exception as error:
        print(str(error).split()[0])
    try:
        import msprobe.infer
    except ImportError as error:
        print(str(error).split()[0])
"""
ENDING = """
import os, sys, torch
from msprobe.pytorch import PrecisionDebugger

x, debugger = torch.ones(2), PrecisionDebugger(dump_path="dump")
debugger.start()
x.exp()
list(torch.utils.data.DataLoader([x, x], num_workers=1, multiprocessing_context="fork"))
os.kill(os.getpid(), 9) if sys.argv[1] == "kill" else 1 / 0
"""
DEEP = """
import threading, torch
from msprobe.pytorch import PrecisionDebugger

def train():
    y, debugger = torch.ones(2).requires_grad_(), PrecisionDebugger(dump_path="dump")
    debugger.start()
    for _ in range(15_000):
        y = y * 1
    del y
    debugger.stop()
    debugger.step()

threading.stack_size(1536 * 1024)  # so that a shorter chain overflows it
thread = threading.Thread(target=train)
thread.start()
thread.join()
"""
RANKS = """
import os, sys, torch
from torch import distributed as dist
from msprobe.pytorch import PrecisionDebugger

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", sys.argv[1], world_size=2, rank=rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
a, b, c = (torch.tensor([rank + 1.0, 0]) for _ in range(3))
debugger = PrecisionDebugger(dump_path="dump", level="mix")
debugger.start(model)
model(a).sum().backward()
dist.all_reduce(a, op=dist.ReduceOp.SUM, group=dist.group.WORLD)
dist.all_reduce(b, async_op=True).wait()
b.zero_()
operations = [dist.P2POp(dist.isend, c, 1 - rank), dist.P2POp(dist.irecv, b, 1 - rank)]
for work in dist.batch_isend_irecv(operations):
    work.wait()
debugger.stop()
dist.barrier()
del model  # PyTorch may deadlock if DDP is the last to hold a gloo group
dist.destroy_process_group()
"""
ON_DEVICE = """
import torch
from support.stand_in_device import TRAFFIC, Dev, skip_trials
skip_trials()
from msprobe.pytorch import PrecisionDebugger

x, debugger = Dev(torch.arange(4.0)), PrecisionDebugger(dump_path="dump")
debugger.start()
for _ in range(5):
    x = x + 1
print(TRAFFIC.host_copies + TRAFFIC.host_reads)
"""


def run(folder, text, *arguments, **options):
    (folder / "script.py").write_text(text)
    return python(*RUN, "script.py", *arguments, cwd=folder, **options)


def test_imports_resolve_in_spawned_workers_too_and_the_rest_is_refused_by_name(tmp_path):
    lines = run(tmp_path, IMPORTS, fresh=True).stdout.splitlines()
    assert lines == ["0 False True", "PtdbgDispatch", "msprobe.infer"]
    assert python("-c", "import msprobe", check=False).returncode == 1


def test_without_a_folder_nothing_is_silently_lost(tmp_path, capsys):
    assert "nothing was recorded" in run(tmp_path, "pass").stderr
    assert main(["run", "--steps", "0", "script.py"]) == 2
    assert "--steps is an option of a recording" in capsys.readouterr().err


@pytest.mark.parametrize("ending", ["kill", "raise"])
def test_a_step_that_did_not_end_keeps_its_entries_and_never_passes(tmp_path, ending):
    assert run(tmp_path, ENDING, ending, check=False).returncode == (-9 if ending == "kill" else 1)
    text = file_of(tmp_path / "dump").read_text()
    whole = json.loads(text + "}}" * (ending == "kill"))
    assert "Tensor.exp.0.forward" in whole["data"]
    assert ("ZeroDivisionError" in whole.get("incomplete", "")) == (ending == "raise")
    assert trainprobe.compare(tmp_path / "dump", tmp_path / "dump").status == "inconclusive"


@needs_samples
def test_the_sample_script_runs_unedited_and_gives_msprobes_dump(tmp_path):
    done = python(*RUN, SAMPLES / "train.py", "out", cwd=tmp_path)
    assert ("loss 3.42889" in done.stdout, done.stderr) == (True, "")
    theirs, ours = SAMPLES / "26.2.0/statistics_mix/golden", tmp_path / "out"
    assert entries(ours).keys() == entries(theirs).keys()
    assert disagreeing(entries(theirs), entries(ours)) == []
    parents = document(ours, "construct.json"), document(theirs, "construct.json")
    # msprobe closes a module's backward before its APIs' where no input needs a gradient.
    differing = [name for name in parents[0] if parents[0][name] != parents[1][name]]
    assert differing == ["Functional.embedding.0.backward"]


@needs_samples
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("case", "arguments"),
    [
        ("26.2.0/md5_L1/golden", '--level L1 --opts {"summary_mode":"md5"}'),
        ("26.2.0/xor_L1", '--level L1 --opts {"summary_mode":"xor"}'),
        ("26.2.0/statistics_mix/bf16", "--plant bf16"),
        ("26.2.0/tensor_L0/scale", "--task tensor --level L0 --plant scale"),
        ("26.2.0/debug/golden", "--task tensor --level debug"),
        ("8.2.0/statistics_mix/golden", ""),
        ("8.2.0/recompute", "--plant ckpt"),
        ("8.2.0/overflow_check", "--task overflow_check --level L1 --plant nan"),
    ],
)
def test_other_samples_have_our_names_and_values(tmp_path, case, arguments):
    variables = {"TRAINPROBE_MSPROBE_VERSION": case.partition(".")[0]}
    python(*RUN, SAMPLES / "train.py", "out", *arguments.split(), cwd=tmp_path, variables=variables)
    name = "debug.json" if "debug" in case else "dump.json"
    # Version 8 records its own hooks' calls, and those that checkpointing breaks off.
    theirs = {
        key: entry
        for key, entry in entries(SAMPLES / case, name).items()
        if "view_as" not in key
        if not (entry.get("is_recompute") and entry.get("output", [None]) == [None])
    }
    ours = entries(tmp_path / "out", name)
    if "summary_mode" in arguments:  # from GELU on, the last bits depend on the processor
        assert theirs.keys() <= ours.keys()
        theirs = {key: theirs[key] for key in takewhile(lambda key: "gelu" not in key, theirs)}
        assert len(theirs) > 10
    assert disagreeing(theirs, ours) == []


@pytest.mark.heavy
def test_collectives_show_their_buffers_before_and_after(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    (tmp_path / "script.py").write_text(RANKS)

    def rank(number):
        variables = {"RANK": str(number), "GLOO_SOCKET_IFNAME": loopback}
        store = (tmp_path / "store").as_uri()
        return python(*RUN, "script.py", store, cwd=tmp_path, variables=variables).stderr

    with ThreadPoolExecutor(2) as pool:
        assert "trainprobe" not in "".join(pool.map(rank, range(2)))
    found = json.loads((tmp_path / "dump/step0/rank0/dump.json").read_text())["data"]
    for number in 0, 1:
        entry = found[f"Distributed.all_reduce.{number}.forward"]
        assert (entry["input_args"][0]["Max"], entry["output"][0]["Max"]) == (1, 3)
    keywords = found["Distributed.all_reduce.0.forward"]["input_kwargs"]
    assert (keywords["group"]["group_ranks"], keywords["op"]["value"]) == ([0, 1], "RedOpType.SUM")
    assert found["Distributed.batch_isend_irecv.0.forward"]["output"][0]["Max"] == 2
    assert "Module.module.Linear.parameters_grad.0" in found


@pytest.mark.heavy
@pytest.mark.stand_in
def test_statistics_do_not_make_the_host_wait_for_a_device(tmp_path):
    assert run(tmp_path, ON_DEVICE).stdout == "0\n"
    assert entries(tmp_path / "dump")["Tensor.__add__.4.forward"]["output"][0]["Mean"] == 6.5


@pytest.mark.heavy
def test_a_very_deep_graph_is_freed_without_a_crash(tmp_path):
    run(tmp_path, DEEP)
    assert len(entries(tmp_path / "dump")) == 15_000
