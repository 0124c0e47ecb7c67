import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprobe


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4))


def sample():
    return torch.randn(32, 8, generator=torch.Generator().manual_seed(1))


def refusal(*arguments):
    with pytest.raises(AssertionError) as raised:
        trainprobe.assert_equivalent(*arguments)
    return raised.value


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_module_in_another_dtype(dtype):
    assert trainprobe.assert_equivalent(network(), network().to(dtype), sample()).passed
    suspect = network().to(dtype)
    suspect[1].eps = 1e-3
    error = refusal(network(), suspect, sample())
    assert error.verdict.culprit.module == "1" and "trainprobe show" not in str(error)


def test_functions_that_are_written_differently():
    def by_hand(x, dim):
        return (x - x.amax(dim, True)).exp() / (x - x.amax(dim, True)).exp().sum(dim, True)

    assert trainprobe.assert_equivalent(F.softmax, by_hand, (sample(),), {"dim": 1}).passed
    assert (
        refusal(lambda x: x.softmax(0), lambda x: x.softmax(1), sample()).verdict.culprit.kind
        == "setting"
    )


def test_a_wrong_backward_alone():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, gradient):
            return gradient * 2 * context.saved_tensors[0] ** 2

    assert refusal(lambda x: x**3, Cube.apply, sample()).verdict.culprit.phase == "backward"


@pytest.mark.parametrize(
    ("suspect", "text"),
    [
        (lambda x: (x * 2).flatten(), "shapes"),
        (lambda x: (x * 2, x), "shapes"),
        (lambda x: x.detach() * 2, "gets a gradient only in the reference"),
    ],
)
def test_outputs_of_another_form(suspect, text):
    assert text in str(refusal(lambda x: x * 2, suspect, sample()))


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x.mul_(1))])
def test_nothing_is_left_changed(wrap):
    models, x = (network(), network()), sample()
    models[0](x).sum().backward()
    models[1].load_state_dict(models[0].state_dict())
    pending = models[1].eval()(x).sum()
    models[1].train()
    before = copy.deepcopy([[*each.state_dict().values()] for each in models])
    gradient, states = models[0][0].weight.grad, (torch.get_rng_state(), random.getstate())
    kept = gradient.clone()
    assert trainprobe.assert_equivalent(*map(wrap, models), x).status == "identical"
    for model, tensors in zip(models, before, strict=True):
        assert all(map(torch.equal, model.state_dict().values(), tensors))
    assert models[0][0].weight.grad is gradient and torch.equal(gradient, kept)
    assert models[1][0].weight.grad is None and not x.requires_grad and torch.equal(x, sample())
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    pending.backward()


def test_what_is_no_function_is_refused():
    with pytest.raises(trainprobe.TrainprobeError, match="the suspect must be"):
        trainprobe.assert_equivalent(network(), sample(), ())
