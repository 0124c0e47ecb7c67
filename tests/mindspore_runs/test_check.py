"""Operator checks and reproducers under MindSpore, against the real framework."""

import contextlib
import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import trainprobe
from trainprobe.cli.main import main
from trainprobe.store.reader import open_run

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def ms():
    ms = pytest.importorskip("mindspore", reason="MindSpore is not installed")
    with contextlib.suppress(SystemError):  # under NumPy 2, MindSpore 2.10 fails its first reshape
        ms.ops.Reshape()(ms.Tensor([1.0]), (-1,))
    return ms


@pytest.fixture(autouse=True)
def without_pytorch(tmp_path, monkeypatch):
    """For the processes that a test starts."""
    (tmp_path / "torch.py").write_text("raise ImportError('it is not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def values(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def stored_checks(folder):
    process = open_run(folder).processes[0]
    steps = map(process.step, process.step_numbers)
    return [(s.signature(i).overload, check) for s in steps for i, check in s.checks.items()]


def check(capsys, folder, *options):
    capsys.readouterr()
    main(["check", str(folder), "--json", "--workers", "1", "--csv", "rows.csv", *options])
    with open("rows.csv") as file:
        return json.loads(capsys.readouterr().out), list(csv.DictReader(file))


def run_script():
    done = subprocess.run([sys.executable, "repro.py"], capture_output=True, text=True)
    return done.returncode, done.stdout


def train_convnet(ms, recording):
    """In fp16, but for the batch norm."""
    nn = ms.nn
    ms.set_seed(1)
    model = nn.SequentialCell(
        *(nn.Conv2d(3, 4, 3, has_bias=True), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2, 2)),
        *(nn.Flatten(), nn.Dropout(p=0.1), nn.Dense(64, 5)),
    ).set_train()
    for number, weight in enumerate(model.trainable_params()):
        weight.set_data(ms.Tensor(values(number, *weight.shape) / 4))
    model = ms.amp.auto_mixed_precision(model, "O2")
    optimizer = nn.SGD(model.trainable_params(), 0.1)
    gradients = ms.grad(
        lambda x: nn.MSELoss()(model(x), x[:, 0, 0, :5]), None, optimizer.parameters
    )
    with recording(model):
        for step in range(2):
            optimizer(gradients(ms.Tensor(values(step, 4, 3, 8, 8))))
    return [each.asnumpy().tobytes() for each in (*model.get_parameters(), ms.get_rng_state())]


@pytest.fixture(scope="module")
def healthy(ms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    return folder, train_convnet(ms, lambda model: trainprobe.record(model, folder, check=True))


@pytest.fixture(scope="module")
def faulty(ms, tmp_path_factory):
    from support.mindspore_runs import faulty_kernels

    folder, x = tmp_path_factory.mktemp("faulty"), ms.Tensor(values(0, 16, 64))
    with faulty_kernels.FaultyDevice(), trainprobe.record(ms.nn.Cell(), folder, check=True):
        ms.grad(lambda x: ms.mint.tanh(ms.mint.matmul(x, x.T * 0.01)))(x)
        ms.mint.neg(ms.Tensor(values(1, 8) * 1e-40)), ms.mint.sin(x)
        for custom in faulty_kernels.CUSTOM.values():
            custom(ms.Tensor(np.abs(values(2, 64)) * (1e-4 if "log" in custom.func_name else 1)))
        ms.grad(lambda x: ms.nn.LayerNorm((64,))(x).exp())(x)
        # Two faults of MindSpore's own: a NaN is dropped, and fp16 computes exp(x) - 1.
        ms.mint.max(ms.Tensor([1, np.nan, 2], ms.float32))
        ms.ops.expm1(ms.Tensor(values(3, 64) / 100, ms.float16))
    return folder, faulty_kernels.__file__


def test_healthy_kernels_agree_with_their_references(ms, tmp_path):
    from support.mindspore_runs.kernel_samples import samples

    functions, x = samples(ms.float32)
    with trainprobe.record(ms.nn.Cell(), tmp_path / "run", check=True):
        ms.grad(lambda x: tuple(f(x).square() for f in functions.values()))(x)
    checks = stored_checks(tmp_path / "run")
    assert [each for each in checks if each[1].result not in ("passed", "exempt")] == []
    assert len({kernel for kernel, _ in checks}) > 120


def test_a_healthy_training_passes_and_is_unchanged(ms, healthy, capsys):
    folder, weights = healthy
    assert weights == train_convnet(ms, lambda model: contextlib.nullcontext())
    verdict, _ = check(capsys, folder)
    assert verdict["status"] == "accurate"
    assert any("optimizers' updates" in note for note in verdict["notes"])


def test_a_healthy_training_passes_every_perturbation(healthy, capsys):
    verdict, _ = check(capsys, healthy[0], "--perturb", "all")
    assert verdict["status"] == "accurate"
    assert not any("could not be checked again" in note for note in verdict["notes"])


def test_faults_are_found_while_the_training_runs(faulty):
    failed = {kernel for kernel, found in stored_checks(faulty[0]) if found.result == "failed"}
    assert failed == {"MatMulExt", "TanhGrad", "Neg", "Custom", "Max", "Expm1", "LayerNormBackward"}


def test_faults_are_found_in_a_replay(ms, faulty, tmp_path, capsys):
    from support.mindspore_runs import faulty_kernels

    x = ms.Tensor(values(0, 16, 64))
    with trainprobe.record(ms.nn.Cell(), tmp_path / "run"):
        ms.grad(lambda x: ms.mint.tanh(ms.mint.matmul(x, x.T * 0.01)))(x)
        ms.mint.sin(x), ms.ops.atan2(x, x + 1)
        for custom in faulty_kernels.CUSTOM.values():
            custom(ms.Tensor(np.abs(values(2, 64)) * (1e-4 if "log" in custom.func_name else 1)))
    _, rows = check(capsys, tmp_path / "run", "--import", faulty[1], "--perturb", "repeat")
    failed = {row["operator"] for row in rows if row["result"] == "failed"}
    assert failed == {
        *(f"aten.{n}" for n in "matmul tanh_backward sin".split()),
        "mindspore.Custom",
    }
    rest = [(row["operator"], row["result"]) for row in rows if row["operator"][0] == "m"]
    assert [result for _, result in sorted(rest)] == ["passed", "failed", "failed", "passed"], rest


def test_the_script_shows_the_fault_on_a_smaller_call(faulty, tmp_path, capsys):
    folder, module = faulty
    assert main(["repro", str(folder), "--import", module, "--json", "--include", "matmul"]) == 0
    made = json.loads(capsys.readouterr().out)
    assert made["fails"] and np.prod(made["shapes"][0]) < 16 * 64
    (tmp_path / "trainprobe.py").write_text("register_reference = lambda name: lambda f: f")
    code, output = run_script()
    assert code == 1 and "FAILED" in output


def test_the_script_of_a_hidden_backward_kernel_passes_on_a_healthy_device(faulty):
    folder = faulty[0]
    step = open_run(folder).processes[0].step(0)
    call = next(i for i in step.checks if step.signature(i).overload == "LayerNormBackward")
    assert main(["repro", str(folder), "--call", str(call)]) == 0
    code, output = run_script()
    assert code == 0 and "error against float64" in output
