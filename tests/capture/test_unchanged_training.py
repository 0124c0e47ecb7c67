import pytest
import torch

import trainprobe
from support.runs import find, mlp, steps_of
from support.trainings import TRAININGS, Counting, outcome
from trainprobe.schema.records import Kind

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.heavy(but={"depth": ["operators"]})
@pytest.mark.filterwarnings("ignore:.*(another thread|nested tensors|multi-threaded)")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize("name", TRAININGS)
def test_training_is_bit_identical_and_so_is_its_rerun(tmp_path, name, depth, device):
    training = TRAININGS[name]
    plain = outcome(None, depth, device, **training)
    for folder in "a", "b":
        assert outcome(tmp_path / folder, depth, device, **training) == plain
    steps = steps_of(tmp_path / "a")
    assert name == "LBFGS" or len(steps) == 3
    assert all(find(step, kind=Kind.GRADIENT) for step in steps)
    assert not [n.text for step in steps for n in step.notes if "thread" not in n.text]
    verdict = trainprobe.compare(tmp_path / "a", tmp_path / "b")
    assert verdict.status == "identical" or (name == "thread" and not verdict.culprit), verdict


@pytest.mark.heavy(
    but={
        "name": [
            "dropout, in-place ReLU, BatchNorm",
            "autocast",
            "fused",
            "thread",
            "scaler",
            "user mode",
        ]
    }
)
@pytest.mark.filterwarnings("ignore:.*(another thread|nested tensors|multi-threaded)")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("name", TRAININGS)
def test_checking_changes_no_bit_and_fails_no_operator(tmp_path, name, device):
    plain = outcome(None, "operators", device, **TRAININGS[name])
    assert outcome(tmp_path, "operators", device, check=True, **TRAININGS[name]) == plain
    checks = [(s.signature(i).name, c) for s in steps_of(tmp_path) for i, c in s.checks.items()]
    assert any(check.result == "passed" for _, check in checks)
    assert not [each for each in checks if each[1].result == "failed"]


def test_skipped_update_ends_its_step(tmp_path):
    outcome(tmp_path, "operators", **TRAININGS["scaler"])
    steps = steps_of(tmp_path)
    assert [step.end.scaled for step in steps] == [True] * 3
    assert [bool(find(step, "aten.addcdiv_")) for step in steps] == [True, False, True]


@pytest.mark.parametrize("chosen", ["0", "1", "0,2", "1-"])
def test_steps_switch_inside_inference_mode(tmp_path, chosen):
    model, x = mlp(), torch.ones(4)
    with trainprobe.record(model, tmp_path, steps=chosen) as run:
        for _ in range(3):
            with torch.inference_mode():
                result = model(x)
                run.step()
            assert torch.equal(model(x), result)
    steps = steps_of(tmp_path)
    expected = {"0": [0], "1": [1], "0,2": [0, 2], "1-": [1, 2, 3]}[chosen]
    assert [step.number for step in steps] == expected
    assert all(len(find(s, "aten.tanh")) == len(find(s, "Tanh", Kind.ENTER)) for s in steps)
    assert torch.equal(model(x), result)


def test_user_mode_spans_the_switch_of_steps(tmp_path):
    with Counting() as outer, trainprobe.record(None, tmp_path, steps=1) as run:
        for _ in range(3):
            with Counting() as inner:
                torch.ones(2)
                run.step()
                torch.zeros(2)
            assert inner.count == 2
    assert outer.count == 6
    (step,) = steps_of(tmp_path)
    assert [step.signature(i).name for i in find(step)] == ["aten.zeros", "aten.ones"]


def test_compiled_model_stays_compiled(tmp_path):
    graphs = []

    def backend(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    model, x = mlp(), torch.ones(4)
    compiled = torch.compile(lambda x: model(x) * 2, backend=backend, fullgraph=True)
    with trainprobe.record(model, tmp_path):
        result = compiled(x)
    assert torch.equal(result, model(x) * 2)
    assert len(graphs) == 1
    assert [note.topic for note in steps_of(tmp_path)[0].notes] == ["compiled"]


@pytest.mark.parametrize(
    "operator", [torch.prod, lambda x: x.cumprod(0), lambda x: x.masked_fill(x > 0, x[0])]
)
def test_the_twin_announces_a_changed_gradient(tmp_path, operator, monkeypatch):
    monkeypatch.setenv("TRAINPROBE_RECORDER", "python")
    with (
        pytest.warns(trainprobe.TrainprobeWarning, match="gradient of aten"),
        trainprobe.record(None, tmp_path),
    ):
        operator(torch.rand(5, requires_grad=True))
    assert [note.topic for note in steps_of(tmp_path)[0].notes] == ["changed"]
