"""Analyses that run during the training, and the remedies that give two runs an equal start."""

import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprobe
from support.processes import warm
from support.toy import Toy, assert_blames, assert_healthy, train
from trainprobe.store.reader import open_run

pytestmark = warm

at_both_depths = pytest.mark.parametrize("depth", ["operators", "modules"])


def from_step(first, change):
    def install(model):
        steps = iter(range(10**6))
        model.blocks[1].up.register_forward_hook(
            lambda m, i, out: change(out) if next(steps) >= first else out
        )

    return install


def stored(folder):
    """Each stored step's number, and the modules of the calls whose tensors it has."""
    process = open_run(folder).processes[0]
    return {
        step.number: {
            step.module_path(index)
            for index, call in enumerate(step.calls)
            if any(step.saved(value) for value in call.outputs or call.inputs)
        }
        for step in map(process.step, process.step_numbers)
    }


@at_both_depths
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_against_saves_tensors_at_the_first_divergence(tmp_path, precision, depth, capsys):
    reference = train(tmp_path / "a", steps=5, depth=depth)
    options = {"steps": 5, "precision": precision, "against": reference, "depth": depth}
    saved = stored(train(tmp_path / "b", from_step(2, lambda x: x * 2), **options))
    assert "DIVERGED  step 2" in capsys.readouterr().err
    assert [number for number in range(5) if saved[number]] == [2]
    assert "blocks.1.up" in saved[2] and "head" not in saved[2]
    assert_blames(trainprobe.compare(reference, tmp_path / "b"), "blocks.1.up", "forward", step=2)


@pytest.mark.parametrize("first", [1, 4])
def test_against_can_stop(tmp_path, first):
    reference = train(tmp_path / "a", steps=5)
    with pytest.raises(trainprobe.DivergenceError) as raised:
        train(
            tmp_path / "b", from_step(first, lambda x: x * 2), steps=5, against=reference, stop=True
        )
    assert_blames(raised.value.verdict, "blocks.1.up", "forward", step=first)
    assert list(stored(tmp_path / "b")) == list(range(first + 1))
    train(tmp_path / "c")  # and the recorder has let go


def test_against_is_silent_on_a_healthy_run(tmp_path, capsys):
    reference = train(tmp_path / "a", steps=4)
    train(tmp_path / "b", steps=4, precision="bf16", against=reference, stop=True)
    assert not any(stored(tmp_path / "b").values()) and not capsys.readouterr().err


@at_both_depths
def test_watch_keeps_a_window_and_the_first_events(tmp_path, depth):
    train(tmp_path, from_step(20, lambda x: x.log()), steps=30, watch=1, window=2, depth=depth)
    saved = stored(tmp_path)
    assert list(saved) == [18, 19, 20] and "blocks.1.up" in saved[20] and not saved[19]
    assert_blames(trainprobe.find_nonfinite(tmp_path), "blocks.1.up", "forward", step=20)


def test_watch_on_a_healthy_run_stores_only_the_window(tmp_path):
    verdict = trainprobe.find_nonfinite(train(tmp_path, steps=12, watch=True, window=3))
    assert list(stored(tmp_path)) == [9, 10, 11]
    assert verdict.status == "clean" and "12 steps were watched" in str(verdict)


def seeded(seed, folder, **options):
    torch.manual_seed(seed)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)
    model = nn.Sequential(layer, nn.Dropout(0.2), nn.Linear(8, 8), Toy())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with trainprobe.record(model, folder, **options) as run:
        for _ in range(3):
            x, labels = torch.randn(2, 6, 8), torch.randint(5, (12,))
            run.batch(labels)
            F.cross_entropy(model(x).flatten(0, 1), labels).backward()
            optimizer.step()
    return folder


def test_other_initialisation_is_recognised(tmp_path):
    culprit = trainprobe.compare(seeded(0, tmp_path / "a"), seeded(1, tmp_path / "b")).culprit
    assert (culprit.phase, culprit.kind) == ("parameter", "random state")
    assert "--start-from" in culprit.advice


@at_both_depths
def test_starting_from_the_reference(tmp_path, depth):
    reference = seeded(0, tmp_path / "a", save_start=True, depth=depth)
    suspect = seeded(1, tmp_path / "b", start_from=reference, depth=depth)
    assert trainprobe.compare(reference, suspect).culprit.phase == "forward"  # dropout

    reference = seeded(0, tmp_path / "c", save_start=True, dropout=False, depth=depth)
    suspect = seeded(1, tmp_path / "d", start_from=reference, dropout=False, depth=depth)
    assert trainprobe.compare(reference, suspect).status == "identical"
    assert F.dropout(torch.ones(100), 0.5).min() == 0  # it is on again


def test_starting_from_a_run_without_weights_is_refused(tmp_path):
    with pytest.raises(trainprobe.TrainprobeError, match="save_start=True"):
        train(tmp_path / "b", start_from=train(tmp_path / "a"))
    assert not (tmp_path / "b").exists()


def test_dropout_off_reaches_recurrent_layers(tmp_path):
    model, x = nn.LSTM(4, 4, num_layers=2, dropout=0.5), torch.ones(3, 4)
    with trainprobe.record(model, tmp_path, dropout=False):
        out = model(x)[0]
    assert torch.equal(out, model.eval()(x)[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_random_on_cpu_gives_a_gpu_the_same_run(tmp_path):
    for name, device, on_cpu in (
        ("cpu", "cpu", True),
        ("own", "cuda", False),
        ("same", "cuda", True),
    ):
        torch.manual_seed(0)
        with trainprobe.record(None, tmp_path / name, random_on_cpu=on_cpu), torch.device(device):
            model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), Toy())
            model(torch.randn(24, 8)).square().mean().backward()
    assert trainprobe.compare(tmp_path / "cpu", tmp_path / "own").culprit.kind == "random state"
    assert_healthy(trainprobe.compare(tmp_path / "cpu", tmp_path / "same"))


def run_python(program, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.stand_in
def test_random_on_cpu_on_the_stand_in_device(tmp_path):
    program = """
        import sys, torch, trainprobe
        from support.stand_in_device import DEV

        def draw(device, dtype):
            torch.manual_seed(0)
            x = torch.ones(50, dtype=dtype).to(device)
            with trainprobe.record(None, f"{sys.argv[1]}/{device}{dtype}", random_on_cpu=True):
                drawn = [torch.nn.functional.dropout(x), torch.randn_like(x), x.clone().uniform_()]
            assert all((t.device, t.dtype) == (x.device, dtype) for t in drawn)
            return torch.stack([t.cpu() for t in drawn])

        expected = draw("cpu", torch.float32).bfloat16()
        assert torch.equal(draw(DEV, torch.bfloat16), expected)
    """
    run_python(program, tmp_path)


@pytest.mark.heavy
def test_very_deep_graph_is_freed_without_a_crash(tmp_path):
    program = """
        import sys, threading, torch, trainprobe

        def train():
            x = y = torch.ones(1, requires_grad=True)
            with trainprobe.record(None, sys.argv[1], depth="structure"):
                for _ in range(40_000):
                    y = -y
                y.backward()
            del y
            freed.append(x.grad.item())

        freed = []
        threading.stack_size(2 << 20)  # a quarter of the usual, to keep the test short
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        assert freed == [1.0]
    """
    run_python(program, tmp_path)
