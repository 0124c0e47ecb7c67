import copy
import random
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprobe
from support.trainings import Cube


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
    class WrongCube(Cube):
        @staticmethod
        def backward(context, gradient):
            return gradient * 2 * context.saved_tensors[0] ** 2

    assert refusal(lambda x: x**3, WrongCube.apply, sample()).verdict.culprit.phase == "backward"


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


def with_backward(change):
    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: change(gradient))

    return Identity.apply


DOUBLED = with_backward(lambda gradient: 2 * gradient)


def test_a_lazy_module_is_refused_and_stays_lazy():
    module = nn.LazyLinear(4)
    with pytest.raises(trainprobe.TrainprobeError, match="Call it once first"):
        trainprobe.assert_equivalent(module, module, sample())
    assert module(sample()).shape == (32, 4)


def test_arguments_that_are_all_ones_get_gradients_unless_they_cannot():
    arguments = sample(), torch.ones(8)
    assert refusal(torch.mul, lambda x, w: x * DOUBLED(w), arguments).verdict.culprit
    statistics = sample(), torch.zeros(8), torch.ones(8)
    assert trainprobe.assert_equivalent(F.batch_norm, F.batch_norm, statistics).passed
    masked = sample(), torch.ones(32, 8)
    assert trainprobe.assert_equivalent(torch.mul, lambda x, m: x * m.bool(), masked).passed


@pytest.mark.parametrize("is_loose", [False, True])
def test_weights_that_a_function_closes_over(is_loose):
    layer = nn.Linear(8, 4, bias=False)
    weight = layer.weight

    def read(change):
        if is_loose:
            return lambda x: F.linear(x, change(weight))
        return lambda x: F.linear(x, change(layer.weight))

    assert trainprobe.assert_equivalent(layer, read(torch.clone), sample()).passed
    assert refusal(read(torch.clone), read(DOUBLED), sample()).verdict.culprit.phase == "backward"
    assert weight.grad is None


def test_what_the_reference_writes_to_counts():
    def writes(x, total):
        total.add_(x.detach())
        return x * 2

    arguments = sample(), sample().flip(0)
    assert "the reference also runs aten.add_" in str(
        refusal(writes, lambda x, total: x * 2, arguments)
    )
    assert trainprobe.assert_equivalent(nn.ReLU(True), nn.ReLU(), sample()).passed
    verdict = trainprobe.assert_equivalent(lambda x, total: x * 2, writes, arguments)
    assert "only the suspect writes to args[1]" in str(verdict)


@pytest.mark.parametrize("reach", [lambda x: x.data, lambda x: x.detach().numpy()])
def test_a_write_that_autograd_does_not_count(reach):
    def scales(factor):
        def function(x, total):
            reach(total)[...] *= factor
            return x * 2

        return function

    arguments = sample(), sample().flip(0)
    assert trainprobe.assert_equivalent(scales(3), scales(3), arguments).passed
    assert refusal(scales(3), scales(2), arguments).verdict.status == "diverged"
    assert refusal(scales(3), lambda x, total: x * 2, arguments).verdict.status == "diverged"
    verdict = trainprobe.assert_equivalent(lambda x, total: x * 2, scales(3), arguments)
    assert "only the suspect writes to args[1]" in str(verdict)


def test_an_argument_with_nan_is_not_taken_for_written():
    arguments = sample(), torch.tensor([torch.nan]), torch.tensor(True), torch.zeros(0, 2)
    verdict = trainprobe.assert_equivalent(lambda x, *_: x * 2, lambda x, *_: x + x, arguments)
    assert "writes" not in str(verdict)


def test_tensors_in_objects_count_if_both_have_them():
    class Box:
        def __init__(self, held):
            self.held = held

    def boxed(change):
        return lambda x: (x * 2, Box(change(x)))

    assert refusal(boxed(torch.sin), boxed(torch.tanh), sample()).verdict.culprit
    assert trainprobe.assert_equivalent(boxed(torch.sin), lambda x: x * 2, sample()).passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transposed_weight_needs_a_transposed_gradient(dtype):
    class Transposed(nn.Module):
        def __init__(self, change):
            super().__init__()
            self.weight, self.change = (
                nn.Parameter(layer.weight.detach().T.to(dtype).contiguous()),
                change,
            )

        def forward(self, x):
            return x @ self.change(self.weight)

    torch.manual_seed(0)
    x, layer = torch.randn(32, 8), nn.Linear(8, 8, bias=False)
    assert trainprobe.assert_equivalent(layer, Transposed(torch.clone), x).passed
    assert "other elements" in str(refusal(layer, Transposed(with_backward(torch.t)), x))


def test_an_output_that_another_is_computed_from_under_compile():
    class WithLoss(nn.Linear):
        def forward(self, x):
            return (y := super().forward(x)).square().mean(), y

    module = WithLoss(8, 4)
    compiled = torch.compile(copy.deepcopy(module), backend="aot_eager")
    assert trainprobe.assert_equivalent(module, compiled, sample()).passed


def test_the_backward_of_a_cast_is_no_loss_of_precision():
    def by_hand(x):
        return (x.float() * x.float().square().mean(-1, True).rsqrt()).to(x.dtype)

    assert trainprobe.assert_equivalent(
        lambda x: F.rms_norm(x, (8,), eps=0), by_hand, sample().bfloat16()
    ).passed


def test_own_generators_and_nested_attributes_are_put_back():
    class Noisy(nn.BatchNorm1d):
        def forward(self, x):
            self.log["calls"].append(1)
            return super().forward(x + torch.randn(8, generator=self.generator) * x)

    module = Noisy(8)
    module.log, module.generator = {"calls": []}, torch.Generator()
    for subject in module, lambda x: module.forward(x):
        assert trainprobe.assert_equivalent(subject, subject, sample()).status == "identical"
    assert module.log == {"calls": []} and module.num_batches_tracked == 0


def test_outputs_pair_by_their_keys():
    pair = lambda x: {"a": x.sin(), "b": x.cos()}, lambda x: {"b": x.cos(), "a": x.sin()}
    assert trainprobe.assert_equivalent(*pair, sample()).passed


def test_an_empty_state_inside_an_object_gets_a_gradient():
    arguments = sample(), types.SimpleNamespace(h=torch.zeros(32, 8))
    error = refusal(lambda x, state: x + state.h, lambda x, state: x + state.h.detach(), arguments)
    assert "args[1].h gets a gradient only in the reference" in str(error)
