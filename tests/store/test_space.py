"""Writing stops while the disk has room for checkpoints. The small disks here are simulated."""

import io
import json
import shutil
import warnings
from collections import namedtuple

import pytest
import torch

import trainprobe
from support.dumping import debugging
from support.long_runs import trend
from support.runs import process_of, steps_of
from trainprobe import TrainprobeError, TrainprobeWarning
from trainprobe.capture.disk import RESERVE, JobDisk
from trainprobe.capture.frameworks import TORCH
from trainprobe.capture.options import Spans
from trainprobe.compat import TrainerMon
from trainprobe.schema.errors import warn, warning_once_per_job
from trainprobe.store import space
from trainprobe.store.job_warnings import is_first_to_warn
from trainprobe.store.space import Checkpoint, NoRoomError, Space

Usage = namedtuple("Usage", "total used free")
MB, GB = 10**6, 10**9


class Disk:
    """Holds the files below `folder`, and `others` bytes more."""

    def __init__(self, folder):
        self.folder, self.size, self.others, self.looks = folder, 0, 0, 0

    @property
    def free(self):
        files = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        return self.size - self.others - files

    def usage(self, _):
        self.looks += 1
        return Usage(self.size, self.size - self.free, self.free)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    disk = Disk(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", disk.usage)
    monkeypatch.delenv(RESERVE, raising=False)
    return disk


def fill(disk, writers, piece):
    """The free space that is left when all have been stopped."""
    while writers:
        allowed = []
        for writer in writers:  # all look before any writes
            try:
                writer.take(piece)
            except NoRoomError:
                continue
            allowed.append(writer)
        disk.others += piece * len(allowed)
        writers = allowed
    return disk.free


@pytest.mark.parametrize(
    ("room", "checkpoint", "ranks", "has_end", "left"),
    [
        (100, Checkpoint(), 1, False, 50),
        (100, Checkpoint(), 1, True, 1.07),
        (1, Checkpoint(), 1, True, 0.5),
        (100, Checkpoint(8 * GB, 16 * GB), 1, False, 75.6),  # three
        (60, Checkpoint(8 * GB, 16 * GB), 1, False, 50.4),  # two
        (30, Checkpoint(8 * GB, 16 * GB), 1, False, 25.2),  # one
        (10, Checkpoint(8 * GB, 16 * GB), 1, False, 8.4),  # only the weights could be saved here
        (4, Checkpoint(8 * GB, 16 * GB), 1, False, 2),  # and here nothing
        (100, Checkpoint(8 * GB, 0, 16 * GB), 1, True, 75.6),
        (100, Checkpoint(8 * GB, 0), 1, True, 25.2),
        (100, Checkpoint(2 * GB, 4 * GB), 4, False, 75.6),
        (30, Checkpoint(2 * GB, 4 * GB), 4, False, 25.2),
    ],
)
def test_what_is_left(disk, tmp_path, room, checkpoint, ranks, has_end, left):
    disk.size = room * GB
    writers = [Space(tmp_path, ranks, ranks, has_end) for _ in range(ranks)]
    for writer in writers:
        writer.checkpoint = checkpoint
    piece = room * GB // 500
    assert 0 <= fill(disk, writers, piece) - left * GB <= (ranks + 1) * piece


def test_a_slow_file_system_is_seldom_asked_and_a_refusal_is_final(disk, tmp_path, monkeypatch):
    monkeypatch.setattr(space, "_PAUSE_FACTOR", 1e12)
    disk.size, writer = 10 * GB, Space(tmp_path / "not" / "made")
    assert fill(disk, [writer], 2 * MB) == 5 * GB
    assert disk.looks < 2500 / 10
    disk.size *= 10
    with pytest.raises(NoRoomError):
        writer.take(1)


def test_a_file_system_that_reports_nothing_is_written_to(disk, tmp_path):
    Space(tmp_path).take(GB)
    assert disk.looks == 1


class Training:
    def __init__(self, width=64, optimizer=torch.optim.Adam):
        torch.manual_seed(0)
        self.model, self.width = torch.nn.Linear(width, width), width
        self.optimizer = optimizer(self.model.parameters())

    def run(self, steps, after_step=lambda step: None):
        for step in range(steps):
            self.model(torch.randn(4, self.width)).square().mean().backward()
            self.optimizer.step()
            after_step(step)
        return self.model.weight.tolist()

    def checkpoint_size(self):
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file := io.BytesIO())
        return file.tell()


@pytest.mark.parametrize(("optimizer", "copies"), [(torch.optim.Adam, 2), (torch.optim.SGD, 0)])
def test_the_size_of_a_checkpoint_is_expected_and_then_measured(tmp_path, optimizer, copies):
    training, weights = Training(64, optimizer), 4 * 64 * 65
    job = JobDisk(tmp_path, TORCH, 1, Spans(), Spans())
    job.measure(lambda: [training.model, training.model])
    assert job.checkpoint == (weights, 0, 2 * weights)
    training.run(2, lambda _: job.measure(lambda: [training.model], [training.optimizer]))
    assert job.checkpoint == (weights, pytest.approx(copies * weights, abs=16), 0)


@pytest.mark.parametrize(("width", "options"), [(64, {}), (256, {"tensors": True})])
def test_a_recording_stops_with_one_warning_and_does_not_pass(disk, tmp_path, width, options):
    alone = Training(width)
    weights, size = alone.run(30), alone.checkpoint_size()
    disk.size, training = 4 * size if not options else 10 * size, Training(width)
    with (
        pytest.warns(TrainprobeWarning, match="kept for the training's checkpoints") as caught,
        trainprobe.record(training.model, tmp_path / "run", **options),
    ):
        assert training.run(30) == weights
    assert len(caught) == 1 and RESERVE in str(caught[0].message)
    assert disk.free > 2.5 * size
    process = process_of(tmp_path / "run")
    assert "kept for the training's checkpoints" in process.problem
    assert 1 <= len(process.step_numbers) < 30
    assert trainprobe.compare(tmp_path / "run", tmp_path / "run").status == "inconclusive"
    assert trainprobe.find_nonfinite(tmp_path / "run").status == "inconclusive"


def test_it_follows_the_free_space_as_others_use_it(disk, tmp_path, monkeypatch):
    monkeypatch.setattr(space, "_PAUSE_FACTOR", 0)
    disk.size, training = 1000 * GB, Training()

    def use_up(step):
        disk.others += (disk.free - 30_000) * (step == 9)

    with (
        pytest.warns(TrainprobeWarning, match="stopped in step 9"),
        trainprobe.record(training.model, tmp_path),
    ):
        training.run(20, use_up)


@pytest.mark.parametrize("free", [200_000, 5 * MB])
def test_a_short_recording_works_on_a_nearly_full_disk(disk, tmp_path, free):
    disk.size, disk.others, training = 1000 * GB, 1000 * GB - free, Training(256)
    with warnings.catch_warnings():
        warnings.simplefilter("error", TrainprobeWarning)
        with trainprobe.record(training.model, tmp_path):
            training.run(2)
    assert len(steps_of(tmp_path)) == 2


@pytest.mark.parametrize("csv_log", [False, True])
def test_a_monitor_stops_and_does_not_pass(disk, tmp_path, csv_log):
    disk.size, training = 70_000, Training()
    with (
        pytest.warns(TrainprobeWarning, match="monitoring stopped.*checkpoints") as caught,
        trainprobe.monitor(training.model, training.optimizer, tmp_path, csv_log=csv_log),
    ):
        training.run(100)
    assert len(caught) == 1 and disk.free > 3 * 4 * 64 * 65
    assert trend(tmp_path)["status"] == "inconclusive"


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_a_dump_stops_and_does_not_pass(disk, tmp_path, task):
    disk.size, training = 200_000, Training()
    with (
        pytest.warns(TrainprobeWarning, match="dumping stopped.*checkpoints") as caught,
        debugging(tmp_path, task=task) as debugger,
    ):
        for _ in range(30):
            debugger.start(training.model)
            training.run(1)
            debugger.stop()
            debugger.step()
    assert len(caught) == 1 and disk.free > 90_000
    dump = next(tmp_path.rglob("step0")).parent
    assert trainprobe.compare(dump, dump).status == "inconclusive"


def test_msprobes_monitor_stops(disk, tmp_path, monkeypatch):
    disk.size, training = 60_000, Training()
    monkeypatch.setenv("MONITOR_OUTPUT_DIR", str(tmp_path))
    config = {"format": "csv", "wg_distribution": True, "ops": ["norm"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monitor = TrainerMon(str(tmp_path / "config.json"))
    with pytest.warns(TrainprobeWarning, match="monitoring stopped.*checkpoints") as caught:
        monitor.set_monitor(training.model, training.optimizer)
        training.run(100)
    assert len(caught) == 1 and disk.free > 3 * 4 * 64 * 65


def test_a_given_reserve_replaces_the_rule(disk, tmp_path, monkeypatch):
    disk.size = 100 * GB
    monkeypatch.setenv(RESERVE, "10GB")
    assert fill(disk, [JobDisk(tmp_path, TORCH, 1, Spans(), Spans())], GB) == 10 * GB
    monkeypatch.setenv(RESERVE, "plenty")
    with pytest.raises(TrainprobeError, match=RESERVE), trainprobe.record(None, tmp_path):
        pass


def test_ranks_that_stop_in_different_steps_give_one_warning(tmp_path):
    with pytest.warns(TrainprobeWarning) as caught:
        for rank in range(2):
            with warning_once_per_job(rank, lambda text: is_first_to_warn(tmp_path, text)):
                warn(f"recording stopped in step {rank}", topic="the disk")
    assert len(caught) == 1
