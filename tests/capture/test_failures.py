import errno
import gc
import os
import signal
import threading
import weakref

import pytest
import torch
from torch.optim import optimizer

import trainprobe
from support.processes import python
from support.runs import (
    calls,
    find,
    mlp,
    process_of,
    record_training,
    stats,
    steps_of,
    train,
)
from trainprobe.capture.journal import Journal
from trainprobe.schema.records import FAILED


def hooks(model):
    module = torch.nn.modules.module
    return (
        [len(value) for name, value in vars(module).items() if name.startswith("_global_forward")],
        len(optimizer._global_optimizer_pre_hooks) + len(optimizer._global_optimizer_post_hooks),
        torch._C._len_torch_dispatch_stack(),
        torch.amp.GradScaler.step,
        [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()],
        [len(p._backward_hooks or ()) for p in model.parameters()],
        threading.active_count(),
    )


def assert_training_survives(folder, break_it, cause):
    model, plain = mlp(), mlp()
    train(plain, 2), train(plain, 2)
    before = hooks(model)
    with (
        pytest.warns(trainprobe.TrainprobeWarning, match=cause) as caught,
        trainprobe.record(model, folder, tensors=True),
    ):
        train(model, 2)
        break_it()
        train(model, 2)
    assert len(caught) == 1
    assert hooks(model) == before
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    process = process_of(folder)
    assert process.problem
    assert process.step(0).end is not None
    assert trainprobe.compare(folder, folder).status == "inconclusive"


def test_full_disk(tmp_path, monkeypatch):
    write = os.write

    def torn(descriptor, data):
        write(descriptor, data[:5])
        raise OSError(errno.ENOSPC, "No space left on device")

    assert_training_survives(tmp_path, lambda: monkeypatch.setattr(os, "write", torn), "No space")


def test_disk_fills_under_saved_tensors(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        pytest.warns(trainprobe.TrainprobeWarning, match="writing failed.*too large"),
        trainprobe.record(None, tmp_path) as run,
    ):
        run.save("large", torch.ones(5_000_000))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, limits[1]))
        try:
            run.step()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "writing failed" in process_of(tmp_path).problem
    assert not process_of(tmp_path).step(0).tensors
    assert not list(tmp_path.glob("*.tensors/*"))


@pytest.mark.parametrize("method", ["add_signature", "add_call", "add_tensor", "end_step"])
def test_internal_error(tmp_path, monkeypatch, method):
    def break_it():
        monkeypatch.setattr(Journal, method, lambda *_: 1 / 0)

    assert_training_survives(tmp_path, break_it, "internal error.*ZeroDivisionError")


def test_users_exception_passes_and_the_failing_operator_is_kept(tmp_path):
    model, x = mlp(), torch.full((3, 5), 2.0)
    with pytest.raises(RuntimeError) as plain:
        model(x)
    before = hooks(model)
    with pytest.raises(RuntimeError) as recorded, trainprobe.record(model, tmp_path):
        model(x)
    assert (str(recorded.value), hooks(model)) == (str(plain.value), before)
    process = process_of(tmp_path)
    step = process.step(0)
    (index,) = find(step, "aten.addmm")
    assert (process.problem, step.end) == ("the program raised RuntimeError", None)
    assert (step.calls[index].flags, step.module_path(index)) == (FAILED, "0")
    assert stats(step, step.calls[index].inputs[1]).mean == 2
    assert [(note.topic, note.call) for note in step.notes] == [("error", index)]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_recording_goes_on_after_a_caught_exception(tmp_path, error):
    def fail(*_):
        raise error

    model = mlp()
    with trainprobe.record(model, tmp_path):
        with model[1].register_forward_pre_hook(fail), pytest.raises(error):
            model(torch.ones(4))
        train(model, 2)
    steps = steps_of(tmp_path)
    assert len(steps) == 2
    assert [steps[0].module_path(index) for index in find(steps[0], "aten.mean")] == [""]


@pytest.mark.parametrize("depth", ["operators", "modules", "structure"])
def test_nothing_is_left_behind_or_kept_alive(tmp_path, depth):
    model = mlp()
    before = hooks(model)
    with trainprobe.record(model, tmp_path, depth=depth) as run:
        run.save("weight", model[0].weight)
        gc.disable()
        try:
            output = weakref.ref(model(torch.ones(4)).untyped_storage())
            part = weakref.ref(torch.ones(3).sort().values.untyped_storage())
            assert (output(), part()) == (None, None)
        finally:
            gc.enable()
    assert hooks(model) == before


def test_unwritable_folder_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    for folder in tmp_path / "file", tmp_path / "file" / "run":
        with pytest.raises(trainprobe.TrainprobeError, match="cannot record into"):
            trainprobe.record(None, folder).__enter__()
    assert len(record_training(tmp_path / "good")) == 2


def test_existing_run_is_replaced_only_when_asked(tmp_path):
    folder = tmp_path / "my runs" / "\u8bad\u7ec3 [\xe9]"
    record_training(folder, 3, tensors=True)
    (folder / "notes.txt").touch()
    with pytest.raises(trainprobe.TrainprobeError, match="already holds a run"):
        record_training(folder, 1)
    assert len(steps_of(folder)) == 3
    assert len(record_training(folder, 1, overwrite=True)) == 1
    names = sorted(path.name for path in folder.iterdir())
    assert names == ["notes.txt", "rank0.setup.json", "rank0.trainprobe"]


def test_second_recording_is_refused(tmp_path):
    with trainprobe.record(None, tmp_path / "a"):
        with pytest.raises(trainprobe.TrainprobeError, match="recording already"):
            record_training(tmp_path / "b")
        torch.ones(1)
    assert calls(steps_of(tmp_path / "a")[0], "aten.ones")


KILLED = """
import os, sys, time, torch, trainprobe
from support.runs import find, process_of
with trainprobe.record(None, sys.argv[1], tensors=True) as run:
    torch.ones(3)
    run.step()
    torch.zeros(3)
    while process_of(sys.argv[1]).step_numbers != [0, 1]:
        time.sleep(0.05)
    os.kill(os.getpid(), 9)
"""


def test_killed_process_leaves_its_steps(tmp_path, monkeypatch, warm_executable):
    monkeypatch.setattr("sys.executable", warm_executable)
    assert python("-c", KILLED, tmp_path, check=False).returncode == -signal.SIGKILL
    process = process_of(tmp_path)
    finished, open_step = process.step(0), process.step(1)
    assert "cut short" in process.problem
    assert finished.end and finished.tensor(0).tolist() == [1, 1, 1]
    assert open_step.end is None and stats(open_step, 0).zeros == 3


def test_import_is_idle():
    python(
        "-c",
        "import sys, threading, trainprobe; trainprobe.record(None, 'unused'); "
        "assert not {'torch', 'arro3'} & set(sys.modules) and threading.active_count() == 1",
    )
