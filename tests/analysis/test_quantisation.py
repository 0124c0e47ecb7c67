"""Quantisation that the user means passes with a note. A scale that does not fit is named."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.nn import functional as F

import trainprobe

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def largest(x, by):
    if by == "tensor":
        return x.abs().max()
    return x.abs().amax(-1, keepdim=True)


def fp8(x, by="tensor", dtype=E4M3, amax=None, back=1.0):
    if by == "block":
        return fp8(x.reshape(-1, 16), "row", dtype).view_as(x)
    most = torch.finfo(dtype).max
    scale = most / (largest(x, by).float() if amax is None else amax)
    stored = (x.float() * scale).clamp(-most, most).to(dtype)
    return (stored.float() / (scale * back)).to(x.dtype)


def int8(x, by="row", most=127, amax=None, stored=False):
    if by == "block":
        return int8(x.reshape(-1, 16), "row", most).view_as(x)
    scale = (largest(x, by).float() if amax is None else amax) / most
    codes = (x.float() / scale).round().clamp(-most, most)
    return ((codes.to(torch.int8) if stored else codes) * scale).to(x.dtype)


def int8_without_clamp(x):
    scale = largest(x, "row") / 127
    return (x / scale).round() * scale


def with_zero_point(x):
    low, high = x.float().aminmax()
    scale = (high - low) / 255
    zero = (-low / scale).round()
    codes = ((x / scale).round() + zero).clamp(0, 255).to(torch.uint8)
    return ((codes.float() - zero) * scale).to(x.dtype)


def from_the_minimum(x):
    low, high = x.aminmax()
    scale = (high - low) / 255
    return ((x - low) / scale).round().clamp(0, 255) * scale + low


def into_a_buffer(x):
    scale = 448 / x.abs().max()
    return torch.empty_like(x, dtype=E4M3).copy_(x * scale).float() * scale.reciprocal()


def stochastic(x):
    scale = largest(x, "row").float() / 127
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(1))
    return ((x / scale + noise).floor().clamp(-128, 127) * scale).to(x.dtype)


def builtin(x, share=1.0):
    scale = share * float(x.detach().abs().max()) / 127
    return torch.fake_quantize_per_tensor_affine(x.float(), scale, 0, -128, 127).to(x.dtype)


def quantised_tensor(x):
    scale = float(x.abs().max()) / 127
    return torch.quantize_per_tensor(x.float(), scale, 0, torch.qint8).dequantize().to(x.dtype)


class Delayed:
    """Takes its scale from the maxima of earlier steps."""

    def __init__(self, quantise, first=None):
        self.quantise, self.history = quantise, None if first is None else torch.full((4,), first)

    def __call__(self, x):
        if self.history is None:
            self.history = x.abs().max().float().repeat(4)
        result = self.quantise(x, amax=self.history.max())
        self.history = self.history.roll(1)
        self.history[0] = x.abs().max()
        return result


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward = backward
        return forward(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.backward(grad), None, None


class ScaledProduct(torch.autograd.Function):
    @staticmethod
    def product(a, b, dtype=E4M3):
        scales = [t.abs().max().float() / torch.finfo(d).max for t, d in ((a, dtype), (b, E4M3))]
        left, right = (a / scales[0]).to(dtype), (b / scales[1]).to(E4M3)
        right = right.t().contiguous().t()
        return torch._scaled_mm(left.contiguous(), right, *scales, out_dtype=torch.float32)

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return ScaledProduct.product(x, weight.t())

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return ScaledProduct.product(grad, weight, E5M2), ScaledProduct.product(grad.t(), x, E5M2)


class IntegerProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        scales = [largest(each.float(), "row") / 127 for each in (x, weight)]
        a, b = ((t / s).round().to(torch.int8) for t, s in zip((x, weight), scales, strict=True))
        return torch._int_mm(a, b.t()) * scales[0] * scales[1].t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x.float()


def straight_through(quantise):
    return lambda x: x + (quantise(x.detach()) - x).detach()


def weights(quantise):
    return lambda x, weight: F.linear(x, straight_through(quantise)(weight))


def activations(quantise):
    return lambda x, weight: F.linear(Through.apply(x, quantise, torch.clone), weight)


def gradients(quantise):
    return lambda x, weight: Through.apply(F.linear(x, weight), torch.clone, quantise)


def everything(quantise):
    return lambda x, w: gradients(quantise)(*map(straight_through(quantise), (x, w)))


class Observed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.input = kind(observer=ao.MovingAverageMinMaxObserver, quant_min=0, quant_max=255)
        self.weight = ao.default_per_channel_weight_fake_quant()

    def forward(self, x, weight):
        return F.linear(self.input(x.float()), self.weight(weight))


class Layer(nn.Linear):
    def __init__(self, product):
        super().__init__(32, 48, bias=False)
        nn.init.normal_(self.weight, std=0.15)
        self.product = product

    def forward(self, x):
        return self.product(x, self.weight)


def record(folder, product=F.linear, autocast=False, eps=1e-5, after=None):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 32), nn.GELU(), Layer(product), nn.LayerNorm(48, eps), nn.Linear(48, 8)
    )
    if after:
        model[3].register_forward_hook(lambda module, inputs, output: after(output))
    batches = [(torch.randn(32, 16), torch.randint(8, (32,))) for _ in range(3)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with trainprobe.record(model, folder):
        for x, labels in batches:
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=autocast):
                loss = F.cross_entropy(model(x).float(), labels)
            loss.backward()
            optimizer.step()
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return record(tmp_path_factory.mktemp("plain") / "run")


HEALTHY = {
    "fp8 weights": (lambda: weights(fp8), "2.weight to float8_e4m3fn"),
    "fp8 by row": (lambda: everything(partial(fp8, by="row")), "float8_e4m3fn"),
    "fp8 by block": (lambda: everything(partial(fp8, by="block")), "float8_e4m3fn"),
    "fp8 gradients": (lambda: gradients(partial(fp8, dtype=E5M2)), "a gradient to float8_e5m2"),
    "fp8 delayed weights": (lambda: weights(Delayed(fp8)), "float8_e4m3fn"),
    "fp8 delayed activations": (lambda: activations(Delayed(fp8)), "an activation to float8"),
    "fp8 delayed gradients": (lambda: gradients(Delayed(fp8)), "a gradient to float8"),
    "scaled_mm": (lambda: ScaledProduct.apply, "float8_e5m2"),
    "int8 weights": (lambda: weights(int8_without_clamp), "2.weight to int8 in module 2"),
    "int8 by tensor": (lambda: everything(partial(int8, by="tensor")), "int8"),
    "int8 by block": (lambda: everything(partial(int8, by="block")), "int8"),
    "int8 stored": (lambda: everything(partial(int8, stored=True)), "int8"),
    "int8 delayed": (lambda: activations(Delayed(int8)), "int8"),
    "int4": (lambda: weights(partial(int8, by="block", most=7)), "int4"),
    "zero point": (lambda: activations(with_zero_point), "int8"),
    "from the minimum": (lambda: weights(from_the_minimum), "int8"),
    "into a buffer": (lambda: weights(into_a_buffer), "float8_e4m3fn"),
    "stochastic": (lambda: gradients(stochastic), "int8"),
    "int_mm": (lambda: IntegerProduct.apply, "int8"),
    "fake_quantize": (lambda: lambda x, w: F.linear(builtin(x), builtin(w, 0.9)), "int8"),
    "quantize_per_tensor": (lambda: weights(quantised_tensor), "int8"),
    "observers": (lambda: Observed(ao.FakeQuantize), "int8"),
    "fused observers": (lambda: Observed(ao.FusedMovingAvgObsFakeQuantize), "int8"),
}


def assert_noted(verdict, words):
    assert verdict.passed, verdict
    assert any("quantise" in note and words in note for note in verdict.to_dict()["notes"]), verdict


@pytest.mark.heavy(but={"name": ["int8 weights"]})
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_quantisation_passes_with_a_note(tmp_path, plain, name):
    make, words = HEALTHY[name]
    exact, rounded = record(tmp_path / "a", make()), record(tmp_path / "b", make(), autocast=True)
    for runs in (plain, exact), (plain, rounded), (exact, rounded), (rounded, plain):
        assert_noted(trainprobe.compare(*runs), words)


@pytest.mark.heavy
@pytest.mark.parametrize("quantise", [fp8, int8])
def test_delayed_against_current_scaling(tmp_path, quantise):
    current = record(tmp_path / "a", activations(partial(quantise, by="tensor")))
    delayed = record(tmp_path / "b", activations(Delayed(quantise)))
    assert_noted(trainprobe.compare(current, delayed), "an activation")


def kept(amax):
    return partial(fp8, amax=torch.tensor(amax))


FAULTY = {
    "stale fp8 weights": (lambda: weights(Delayed(fp8, 0.2)), "2.weight saturates", "stale"),
    "stale int8 weights": (lambda: weights(Delayed(int8, 0.2)), "2.weight saturates", "stale"),
    "stale activations": (lambda: activations(kept(0.5)), "an activation saturates", "stale"),
    "stale gradients": (lambda: gradients(kept(1e-3)), "a gradient saturates", "stale"),
    "fp8 underflow": (lambda: weights(kept(3e4)), "2.weight underflows", "stale"),
    "int8 underflow": (lambda: weights(Delayed(int8, 20.0)), "2.weight underflows", "stale"),
    "fake_quantize": (lambda: lambda x, w: F.linear(x, builtin(w, 0.3)), "saturates", "int8"),
    "other scale back": (lambda: weights(partial(fp8, back=1.1)), "another scale", "2.weight"),
}


@pytest.mark.heavy(but={"name": ["stale fp8 weights"]})
@pytest.mark.parametrize("name", FAULTY)
def test_a_scale_that_does_not_fit_is_named(tmp_path, plain, name):
    make, *words = FAULTY[name]
    suspect = record(tmp_path / "b", make(), autocast=True)
    healthy = record(tmp_path / "a", everything(fp8 if "int8" not in name else int8))
    for runs in (plain, suspect), (healthy, suspect), (suspect, plain):
        verdict = trainprobe.compare(*runs)
        assert verdict.culprit, verdict
        assert verdict.culprit.module == "2", verdict
        assert all(word in verdict.culprit.reason for word in words), verdict
        assert verdict.culprit.kind == ("constant factor" if "back" in name else "saturation")
        assert not verdict.further, verdict


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [E4M3, torch.bfloat16])
def test_a_bare_cast_stays_a_fault(tmp_path, plain, dtype):
    suspect = record(tmp_path / "b", activations(lambda x: (x * 1.0).to(dtype).float()))
    assert trainprobe.compare(plain, suspect).culprit.kind == "lower precision"


@pytest.mark.heavy
def test_a_bare_cast_behind_a_quantiser_stays_a_fault(tmp_path):
    def product(x, weight):
        y = weights(int8)(x, weight)
        return Through.apply(y * y.sigmoid(), lambda z: z.to(E4M3).float(), torch.clone)

    reference = record(tmp_path / "a", lambda x, weight: F.silu(F.linear(x, weight)))
    verdict = trainprobe.compare(reference, record(tmp_path / "b", product))
    assert verdict.culprit.kind == "lower precision", str(verdict)


@pytest.mark.heavy
def test_fewer_bits_than_the_reference(tmp_path):
    quantisers = {str(most): partial(int8, most=most, amax=0.6) for most in (127, 7)}
    runs = (record(tmp_path / name, weights(each)) for name, each in quantisers.items())
    assert "to int4 here and to int8" in trainprobe.compare(*runs).culprit.reason


@pytest.mark.heavy
@pytest.mark.parametrize("quantise", [fp8, partial(int8, stored=True)])
@pytest.mark.parametrize(
    "fault",
    [{"eps": 1e-3}, {"after": lambda x: x * 1.05}, {"after": lambda x: x.roll(1, 0)}],
)
def test_a_fault_elsewhere_is_still_found(tmp_path, plain, quantise, fault):
    suspect = record(tmp_path / "b", everything(quantise), autocast=True, **fault)
    for reference in plain, record(tmp_path / "a", everything(quantise)):
        verdict = trainprobe.compare(reference, suspect)
        assert verdict.culprit, verdict
        assert verdict.culprit.module == "3", verdict


@pytest.mark.heavy
def test_a_row_of_zeros_gets_a_scale_of_zero(tmp_path):
    def masked(output):
        return output * (torch.arange(32) > 0)[:, None]

    runs = (
        record(tmp_path / "a", after=masked),
        record(tmp_path / "b", gradients(int8), after=masked),
    )
    verdict = trainprobe.compare(*runs)
    assert (verdict.culprit.kind, verdict.culprit.op) == ("nan", "aten.div"), str(verdict)


@pytest.mark.heavy
def test_rounding_without_a_straight_through_estimator_cuts_the_gradient(tmp_path, plain):
    suspect = record(tmp_path / "b", lambda x, weight: F.linear(x, int8(weight)))
    verdict = trainprobe.compare(plain, suspect)
    assert (verdict.culprit.module, verdict.culprit.phase) == ("2", "backward"), verdict
