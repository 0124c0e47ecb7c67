"""Small, seeded rounds of the campaigns in benchmarks/accidents, and the faults that they found."""

import os
import shutil
import sys
from pathlib import Path
from random import Random

import msgspec
import pytest
import torch
from accidents import payloads, signals, subjects
from accidents.commands import Findings
from accidents.training import train

import trainprobe
from support.processes import python
from trainprobe import TrainprobeError
from trainprobe.formats.histories import open_history
from trainprobe.schema.records import Header, RunEnd
from trainprobe.store.frames import FrameType
from trainprobe.store.reader import open_run
from trainprobe.store.writer import ProcessWriter

V1 = Path(__file__).parent / "fixtures" / "v1"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or forks")


def problem_of(folder):
    process = open_run(folder).processes[0]
    for number in process.step_numbers:
        process.step(number)
    return process.problem


@pytest.mark.heavy
@on_linux
def test_kills_and_full_disks():
    done = python("-m", "accidents", "kills", "full-disks", "--count", 6)
    assert done.stdout.count(": 6 cases") == 2


@pytest.mark.heavy
def test_changed_payloads(tmp_path):
    findings = Findings()
    payloads.fuzz(findings, subjects.of_one_rank(tmp_path), tmp_path, Random(0), 12)
    assert findings.commands > 40 and not findings.faults, findings


def test_step_that_is_cut_amid_its_weights_raises_no_alarm(tmp_path):
    train("run", tmp_path / "whole", 1, calls_in_a_frame=1)
    cut = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    start, listed = payloads.split(cut / "rank0.trainprobe")
    for count in range(1, 20):
        payloads.join(cut / "rank0.trainprobe", start, listed[:count])
        for pair in (tmp_path / "whole", cut), (cut, tmp_path / "whole"):
            assert trainprobe.compare(*pair).status == "inconclusive"


def deep_modules(modules):
    return [[0, "m", "m", index - 1, "M", {}] for index in range(402)]


@pytest.mark.parametrize(
    ("kind", "path", "change", "cause"),
    [
        (2, ("places", 0, 0), lambda _: 0, "later entry"),
        (2, ("modules", 1, 3), lambda _: 1, "later entry"),
        (2, ("modules",), deep_modules, "nested"),
        (2, ("modules", 1, 5), lambda _: {"x": {1: b""}}, "attributes"),
        (2, ("specs", 0, 1), lambda _: [2**40, 2**40], "shape"),
        (2, ("specs", 0, 1), lambda _: [-2, -2], "shape"),
        (2, ("specs", 0, 1), lambda _: [3, 3], "does not fit"),
        (2, ("signatures", 0, 3), lambda _: {"x": payloads.nested(101)}, "arguments"),
        (2, ("signatures", 0, 3), lambda _: {"x": {"tensor": 9}}, "arguments"),
        (2, ("signatures", 0, 7), lambda _: [9], "arguments"),
        (3, ("values", 0), lambda old: [*old[:2], 0], "does not exist"),
        (3, ("values", 0, 1), lambda old: old[:8], "does not fit"),
        (3, ("values", 1), lambda old: [old[0], b"", 0], "does not fit"),
        (3, ("end",), lambda _: None, "end is missing"),
    ],
)
def test_impossible_record_is_damage(tmp_path, kind, path, change, cause):
    start, listed = payloads.split(V1 / "rank0.trainprobe")
    frame = next(each for each in listed if each[0] == kind)
    node = document = msgspec.msgpack.decode(frame[2])
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = change(node[path[-1]])
    frame[2] = msgspec.msgpack.encode(document)
    payloads.join(tmp_path / "rank0.trainprobe", start, listed)
    assert cause in problem_of(tmp_path)


@pytest.mark.parametrize(
    "header",
    [
        Header(-1, 1, "torch", {}, {}, 0.0),
        Header(0, 2**40, "torch", {}, {}, 0.0),
        Header(0, 1, "torch", {}, {"ranks": [1]}, 0.0),
    ],
)
def test_impossible_header_is_refused(tmp_path, header):
    start, listed = payloads.split(V1 / "rank0.trainprobe")
    listed[0][2] = msgspec.msgpack.encode(header)
    payloads.join(tmp_path / "rank0.trainprobe", start, listed)
    with pytest.raises(TrainprobeError, match=r"header of .* is damaged"):
        open_run(tmp_path)


def test_pipe_in_a_run_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "rank0.trainprobe")
    with pytest.raises(TrainprobeError, match="not a plain file"):
        open_run(tmp_path)


def start_rank(folder, rank, size, started=0.0):
    writer = ProcessWriter(folder, Header(rank, size, "torch", {}, {}, started), overwrite=True)
    writer.append(FrameType.END, RunEnd())
    writer.close()


def test_overwrite_removes_a_rank_that_was_killed_before_its_header(tmp_path):
    (tmp_path / "rank5.trainprobe").touch()
    for rank in 0, 1:
        start_rank(tmp_path, rank, 2)
    assert open_run(tmp_path).problems == ()


def test_run_that_is_replaced_while_it_is_read(tmp_path):
    start_rank(tmp_path, 0, 1)
    process = open_run(tmp_path).processes[0]
    start_rank(tmp_path, 0, 1, started=1.0)
    with pytest.raises(TrainprobeError, match="replaced while it was read"):
        _ = process.problem


def test_overwritten_job_leaves_the_new_run_alone(tmp_path):
    folder, model = tmp_path / "run", torch.nn.Linear(2, 2)
    with (
        pytest.warns(trainprobe.TrainprobeWarning) as caught,
        trainprobe.record(model, folder, tensors=True) as run,
    ):
        shutil.rmtree(folder)  # as another process does, with overwrite=True
        shutil.copytree(V1, folder)
        before = {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}
        model(torch.ones(2))
        run.step()
    assert any("replaced by another job" in str(each.message) for each in caught)
    assert {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()} == before


@pytest.mark.parametrize("second_port", ["1", "2"])
def test_ranks_of_two_jobs_are_no_run(tmp_path, monkeypatch, second_port):
    for rank, port in enumerate(["1", second_port]):
        for name, value in ("RANK", str(rank)), ("WORLD_SIZE", "2"), ("MASTER_PORT", port):
            monkeypatch.setenv(name, value)
        start_rank(tmp_path / "run", rank, 2)
        train("monitor", tmp_path / "history")
    for problems in (
        open_run(tmp_path / "run").problems,
        open_history(tmp_path / "history").problems,
    ):
        assert ["different jobs" in text for text in problems] == [True] * (second_port == "2")


@pytest.mark.parametrize(
    ("count", "tasks", "name", "are_told_apart"),
    [
        ("SLURM_STEP_NUM_TASKS", "2", "SLURM_JOB_ID", True),
        ("SLURM_STEP_NUM_TASKS", "2", "SLURM_STEP_ID", True),
        ("SLURM_STEP_NUM_TASKS", "1", "SLURM_STEP_ID", False),  # one job, with an srun for each
        ("OMPI_COMM_WORLD_SIZE", "2", "PMIX_NAMESPACE", True),
    ],
)
def test_a_launcher_names_the_job(tmp_path, monkeypatch, count, tasks, name, are_told_apart):
    monkeypatch.setenv("MASTER_PORT", "29500")
    monkeypatch.setenv(count, tasks)
    for rank in range(2):
        monkeypatch.setenv(name, str(100 + rank))
        start_rank(tmp_path, rank, 2)
    assert bool(open_run(tmp_path).problems) == are_told_apart


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_recording_and_a_monitor_share_no_folder(tmp_path, overwrite):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    starts = {
        "a recording": lambda path: trainprobe.record(model, path, overwrite=overwrite),
        "a monitored run": lambda path: trainprobe.monitor(
            model, optimizer, path, overwrite=overwrite
        ),
    }
    for first, second in list(starts), list(starts)[::-1]:
        with starts[first](folder := tmp_path / first):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        before = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(TrainprobeError, match=f"holds {first}"), starts[second](folder):
            pass
        assert {path: path.read_bytes() for path in folder.iterdir()} == before


WORKERS = """
import sys
from trainprobe.workers.executor import Executor, runner_for_files
try:
    with runner_for_files(Executor(2), 2, ()) as runner:
        list(runner.map(exec, [sys.argv[1]] * 2))
except KeyboardInterrupt:
    pass
"""


@on_linux
@pytest.mark.parametrize(("way", "processes"), [("Ctrl-C", 5), ("SIGKILL", 0)])
def test_no_worker_outlives_its_parent(tmp_path, way, processes):
    findings = Findings()
    signals.stop(findings, ["-c", WORKERS, signals.HANG], tmp_path, way, processes, 0.05)
    assert findings.cases == 1 and not findings.faults, findings
