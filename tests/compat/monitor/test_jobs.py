"""Unedited scripts, with one rank and with two."""

import json

import numpy as np
import pytest

from support.dumping import SAMPLES, needs_samples
from support.monitored import EVERYTHING, assert_same_rows, rows, verdict
from support.processes import python, torchrun, warm

pytestmark = warm

RUN = "-m", "trainprobe", "run"
TWO_RANKS = """
import json, os, sys, torch
from torch import distributed as dist
from msprobe.pytorch import TrainerMon

rank, folder = int(os.environ["RANK"]), sys.argv[1]
dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
os.environ["MONITOR_OUTPUT_DIR"] = folder
TrainerMon(f"{folder}/config.json").set_monitor(model, optimizer)
for _ in range(2):
    model(torch.full([2], rank + 1.0)).sum().backward()
    dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.ones(4))
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
"""


@needs_samples
def test_the_monitor_gives_the_rows_and_anomalies_of_the_sample(tmp_path):
    rule = {"rule_name": "AnomalyTurbulence", "args": {"threshold": 0.5}}
    config = EVERYTHING | {"step_count_per_record": 5, "alert": {"rules": [rule], "dump": True}}
    options = "--task", "monitor", "--steps", 5, "--plant", "spike", "--opts", json.dumps(config)
    python(*RUN, SAMPLES / "train.py", "out", *options, cwd=tmp_path)
    sides = tmp_path / "out", SAMPLES / "26.2.0" / "monitor"
    for path in sides[1].glob("*/*.csv"):
        # msprobe's spectral norm comes from three iterations and a random start.
        relative = 0.5 if path.name.startswith("linear") else 1e-5
        assert_same_rows(*(rows(side, f"*/{path.name}") for side in sides), relative)
    program = "-m", "msprobe.core.monitor.anomaly_processor"
    python(*RUN, *program, "-d", "out/anomaly_detected", cwd=tmp_path)
    ours, theirs = (json.loads(next(s.glob("*/anomaly_analyse.json")).read_text()) for s in sides)
    assert list(ours) == list(theirs)
    assert all(ours[k] | {"message": ""} == theirs[k] | {"message": ""} for k in ours)
    assert verdict(sides[0])["culprit"]["name"] == "blocks.1.fc1.weight"


@needs_samples
def test_grad_probe_gives_the_files_of_the_sample(tmp_path):
    listed = ["blocks.0.fc1.bias", "blocks.1.attn.qkv.weight", "head.weight"]
    config = {"grad_level": "L2", "param_list": listed, "bounds": [-0.01, 0, 0.01]}
    options = "--task", "grad_probe", "--steps", 2, "--opts", json.dumps(config)
    python(*RUN, SAMPLES / "train.py", "out", *options, cwd=tmp_path)
    ours, theirs = tmp_path / "out", SAMPLES / "8.2.0" / "grad_probe" / "golden"
    assert_same_rows(rows(ours, "*/*.csv"), rows(theirs, "*/*.csv"))
    for path in theirs.rglob("*.npy"):
        assert np.array_equal(np.load(ours / path.relative_to(theirs)), np.load(path))


@pytest.mark.heavy
def test_two_ranks_keep_their_own_gradients_and_a_chosen_collective(tmp_path):
    line = TWO_RANKS.splitlines().index("    dist.all_reduce(torch.ones(4))") + 1
    chosen = {"enable": True, "cc_codeline": [f"job.py[{line}]"], "cc_pre_hook": True}
    config = {"wg_distribution": True, "cc_distribution": chosen}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "job.py").write_text(TWO_RANKS)
    torchrun(2, tmp_path, *RUN, tmp_path / "job.py", tmp_path)

    def norms(kind, rank):
        return [float(row["norm"]) for row in rows(tmp_path, f"*rank{rank}*/{kind}_0-0.csv")]

    assert norms("grad_reduced", 0) == norms("grad_reduced", 1)
    assert (max(norms("grad_unreduced", 0)), max(norms("grad_unreduced", 1))) == (2, 4)
    assert norms("cc", 1) == [2, 4]
    found = verdict(tmp_path)
    assert (found["status"], found["ranks"], found["notes"]) == ("healthy", [0, 1], [])
