import random

import numpy as np
import pytest
import torch

import trainprobe
from support.runs import calls, find, mlp, process_of, record_training, stats, steps_of, train
from trainprobe.schema.records import Kind, Origin, Phase

pytestmark = pytest.mark.filterwarnings("error::trainprobe.TrainprobeWarning")


def names(step, **kwargs):
    return [step.signature(index).name for index in find(step, **kwargs)]


@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [(3, [3]), ("1-2,4", [1, 2, 4]), ([0, "3-"], [0, 3, 4]), (range(0, 5, 2), [0, 2, 4])],
)
def test_chosen_steps_are_those_of_a_full_recording(tmp_path, depth, steps, expected):
    full = record_training(tmp_path / "full", 5, depth=depth)
    chosen = record_training(tmp_path / "chosen", 5, depth=depth, steps=steps)
    assert [step.number for step in chosen] == expected

    def gradients(step):
        return [stats(step, call.inputs[0]).hash for call in calls(step, kind=Kind.GRADIENT)]

    for step in chosen:
        assert gradients(step) == gradients(full[step.number])
        assert names(step) == names(full[step.number])


def test_explicit_steps_override_optimizers(tmp_path):
    model = mlp()
    with trainprobe.record(model, tmp_path) as run:
        train(model, 1)
        run.step()
        train(model, 3)
        run.step()
    assert [len(find(step, kind=Kind.OPTIMIZER)) for step in steps_of(tmp_path)] == [1, 3]


def test_modules(tmp_path):
    step = record_training(tmp_path, modules="[12]")[0]
    assert {step.module_path(index) for index in range(len(step.calls))} == {"1", "2"}
    assert step.values[calls(step, "aten.tanh")[0].inputs[0]].origin == Origin.UNRECORDED
    assert find(step, "aten.tanh_backward")


def test_operators(tmp_path):
    step = record_training(tmp_path, operators=["tanh*", "aten.addmm"])[0]
    assert names(step) == ["aten.addmm", "aten.tanh", "aten.addmm", "aten.tanh_backward"]


@pytest.mark.parametrize("scope", [("1", "2"), ("tanh", "addmm")])
def test_scope(tmp_path, scope):
    for step in record_training(tmp_path, scope=scope):
        forward = [name for name in names(step, phase=Phase.FORWARD) if name != "aten.detach"]
        assert forward == ["aten.tanh", "aten.t", "aten.addmm"]
        assert {step.module_path(i) for i in find(step, phase=Phase.BACKWARD)} == {"1", "2"}


@pytest.mark.parametrize("phase", list(Phase))
def test_phases(tmp_path, phase):
    step = record_training(tmp_path, phases=phase.label)[0]
    assert {call.phase for call in step.calls if call.inputs} == {phase}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"values": "inputs"}, [True, False]),
        ({"values": "outputs"}, [False, True]),
        ({"depth": "structure"}, [False, False]),
    ],
)
def test_sides(tmp_path, options, expected):
    x = torch.ones(2)
    with trainprobe.record(None, tmp_path, **options):
        x.neg()
    (step,) = steps_of(tmp_path)
    assert [bool(value.fingerprint) for value in step.values] == expected


def test_tokens(tmp_path):
    model = mlp()
    with trainprobe.record(model, tmp_path, tokens="1-2"), torch.no_grad():
        for token in range(4):
            model(torch.full((4,), float(token)))
    (step,) = steps_of(tmp_path)
    assert [stats(step, c.inputs[0]).mean for c in calls(step, "Sequential", Kind.ENTER)] == [1, 2]


def test_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        with trainprobe.record(None, tmp_path, ranks="1-2") as run:
            run.save("rank", rank)
            run.step()
    assert {p.name for p in tmp_path.iterdir()} == {
        f"rank{rank}.{ending}" for rank in (1, 2) for ending in ("trainprobe", "setup.json")
    }
    assert steps_of(tmp_path, 2)[0].signature(0).arguments == {"rank": 2}


@pytest.mark.parametrize(("pattern", "size"), [("tanh", 24), ("2.bias", 2)])
def test_tensors_by_pattern(tmp_path, pattern, size):
    step = record_training(tmp_path, tensors=pattern)[0]
    assert {step.tensor(value).size for value in step.tensors} == {size}


def test_tensor_budget(tmp_path):
    with pytest.warns(trainprobe.TrainprobeWarning, match="budget") as caught:
        steps = record_training(tmp_path, tensors=True, tensor_budget="2kB")
    assert len(caught) == 1
    assert 0 < sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors")) <= 2000
    assert all(step.tensor(value) is not None for step in steps for value in step.tensors)
    assert stats(steps[1], calls(steps[1], "aten.tanh")[0].outputs[0]).norm > 0


@pytest.mark.parametrize(
    "options",
    [
        {"modules": "1,nope"},
        {"modules": "nope"},
        {"operators": "nope"},
        {"tensors": "nope"},
        {"scope": ("1", "nope")},
        {"scope": ("nope", "1")},
        {"steps": 9},
        {"tokens": 9},
    ],
    ids=str,
)
def test_choice_that_matches_nothing_is_reported(tmp_path, options):
    with pytest.warns(trainprobe.TrainprobeWarning) as caught:
        record_training(tmp_path, **options)
    (note,) = process_of(tmp_path).notes
    assert note.text.startswith(f"{next(iter(options))}=") and "matched nothing" in note.text
    assert [str(warning.message) for warning in caught] == [f"trainprobe: {note.text}"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("steps", bad) for bad in (-1, "6-4", "x", [], range(0), True, 1.5)),
        *(("depth", "all"), ("phases", "sideways"), ("scope", "one"), ("modules", [3])),
        *(("values", "both"), ("tensor_budget", "lots")),
    ],
)
def test_bad_option_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(trainprobe.TrainprobeError, match=name):
        trainprobe.record(None, tmp_path, **{name: value})


def test_seed_everything_repeats_every_generator(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")

    def draw(seed):
        trainprobe.seed_everything(seed, deterministic=False)
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draw(1) == draw(1)
    assert not set(draw(1)) & set(draw(2))
