import pytest
import torch
from torch import nn

import trainprobe
from support.runs import calls, find, mlp, record_training, stats, steps_of
from support.trainings import TRAININGS, outcome
from trainprobe.schema.records import NONE, RECOMPUTED, Kind, Origin, Phase

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def writers(step, value):
    """Names of the operators that computed a value's elements."""
    producer = step.producers()[value]
    if producer != NONE:
        return {step.signature(producer).name}
    return {name for source in step.values[value].sources for name in writers(step, source)}


def summed(folder):
    (step,) = steps_of(folder)
    return step, [call.inputs[0] for call in calls(step, "aten.sum")]


def test_writes_reach_every_view(tmp_path):
    with trainprobe.record(None, tmp_path):
        x = torch.ones(2, 3)
        flat, top = x.view(6), x[0]
        x[1].mul_(3)
        flat.sum(), top.sum()
        x.data.add_(1)
        top.sum()
    step, (whole, untouched, through_data) = summed(tmp_path)
    assert writers(step, whole) == {"aten.ones", "aten.mul_"}
    assert writers(step, through_data) == {"aten.add_"}
    assert [stats(step, v).mean for v in (whole, untouched, through_data)] == [2, 1, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.complex64])
def test_write_through_numpy_is_noticed(tmp_path, dtype):
    with trainprobe.record(None, tmp_path):
        x = torch.ones(3, dtype=dtype)
        x.sum()
        x.numpy()[0] = 7
        x.sum()
    step, (before, after) = summed(tmp_path)
    assert (stats(step, before).maximum, stats(step, after).maximum) == (1, 7)
    assert (step.values[after].origin, step.values[after].sources) == (Origin.REFRESHED, (before,))


def test_changes_of_geometry_in_place_are_followed(tmp_path):
    with trainprobe.record(None, tmp_path, tensors=True):
        x = torch.arange(6.0).view(2, 3)
        x.t_().sum()
        x.data = torch.ones(2)
        x.sum()
        torch.arange(4.0, out=x.resize_(0)).sum()
    step, values = summed(tmp_path)
    expected = [[[0, 3], [1, 4], [2, 5]], [1, 1], [0, 1, 2, 3]]
    assert [step.tensor(value).tolist() for value in values] == expected


@pytest.mark.parametrize("rows", [4, 1500])
def test_memory_is_uninitialised_until_all_of_it_is_written(tmp_path, rows):
    with trainprobe.record(None, tmp_path):
        x = torch.empty(rows, 2)
        for row in range(rows):
            if row == rows - 1:
                x.sum()
            x[row] = 1
        x.sum()
    step, (early, late) = summed(tmp_path)
    assert step.values[early].origin == Origin.UNINITIALISED
    assert step.values[late].origin != Origin.UNINITIALISED
    assert stats(step, late).mean == 1


@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_running_statistics_are_recorded_before_and_after(tmp_path, depth):
    model = nn.BatchNorm1d(1, momentum=0.5)
    with trainprobe.record(model, tmp_path, depth=depth):
        model(torch.tensor([[2.0], [6.0]]))
    (step,) = steps_of(tmp_path)
    before, after = (call.inputs[0] for call in calls(step, "running_mean", Kind.BUFFER))
    assert (stats(step, before).mean, stats(step, after).mean) == (0, 2)
    assert depth == "modules" or writers(step, after) == {"aten.native_batch_norm"}


def test_weights_are_carried_between_steps(tmp_path):
    first, second = record_training(tmp_path)
    updated = calls(first, "weight", Kind.PARAMETER, Phase.OPTIMIZER)[0].inputs[0]
    carried = second.values[calls(second, "weight", Kind.PARAMETER)[0].inputs[0]]
    assert writers(first, updated) == {"aten.add_"}
    assert (carried.origin, carried.prior) == (Origin.CARRIED, updated)
    assert carried.fingerprint == first.values[updated].fingerprint


def test_calls_have_their_phase_module_and_line(tmp_path):
    step = record_training(tmp_path)[0]
    (forward,), (backward,) = find(step, "aten.tanh"), find(step, "aten.tanh_backward")
    assert [step.calls[i].phase for i in (forward, backward)] == [Phase.FORWARD, Phase.BACKWARD]
    assert step.calls[backward].forward == forward
    for index in forward, backward:
        assert step.module_path(index) == "1"
        assert step.stack(index)[0].text == "model(x).square().mean().backward()"
    updates = find(step, "aten.add_", phase=Phase.OPTIMIZER)
    assert [step.stack(index)[0].text for index in updates] == ["optimizer.step()"] * 4
    assert [step.module_path(i) for i in find(step, kind=Kind.GRADIENT)] == ["0", "0", "2", "2"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("name", ["checkpoint", "reentrant checkpoint"])
def test_recomputed_calls_keep_their_module(tmp_path, name, device):
    outcome(tmp_path, "operators", device, **TRAININGS[name])
    for step in steps_of(tmp_path):
        relus = [(c.phase, c.flags) for c in calls(step, "aten.relu_")]
        assert relus == [(Phase.FORWARD, 0), (Phase.BACKWARD, RECOMPUTED)]
        both = find(step, "aten.relu_") + find(step, "aten.threshold_backward")
        assert [step.module_path(index) for index in both] == ["block.1"] * 3
        assert step.signature(step.calls[both[2]].forward).name == "aten.relu_"
        assert len({step.stack(index)[0].line for index in both}) == 1
        products = [step.module_path(index) for index in find(step, "aten.mm")]
        assert products == ["last", "last", "block.0", "block.0", "first"]


def test_result_of_a_modules_own_hook_is_its_output(tmp_path):
    model = nn.Identity()
    model.register_forward_hook(lambda _, args, out: out * 3)
    with trainprobe.record(model, tmp_path):
        model(input=torch.ones(2))
    (step,) = steps_of(tmp_path)
    assert step.signature(find(step, kind=Kind.ENTER)[0]).inputs == ("input",)
    assert stats(step, calls(step, kind=Kind.EXIT)[0].inputs[0]).mean == 3
    assert len(model._forward_hooks) == 1


def test_module_depth_records_gradients_at_the_edges(tmp_path):
    model = mlp()
    with trainprobe.record(model, tmp_path, depth="modules"):
        model(torch.ones(4)).sum().backward()
    (step,) = steps_of(tmp_path)
    edges = find(step, kind=Kind.BOUNDARY_GRADIENT)
    assert [step.module_path(index) for index in edges] == ["", "2", "1"]
    expected = model[2].weight.sum(0).norm().item()
    assert stats(step, step.calls[edges[1]].inputs[0]).norm == pytest.approx(expected)
    assert not find(step)
