"""Runs that differ by rounding or by refactoring raise no alarm."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainprobe
from support.optimizers import HandAdam
from support.toy import WIDTH, Toy, assert_healthy, compare, rewrite

PRECISIONS = ["fp32", "bf16", "amp-bf16"]


def in_every_block(forward):
    return lambda model: [rewrite(block, forward) for block in model.blocks]


def spelled_out_norm(self, x):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    unit = centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + self.norm.eps)
    normed = (unit * self.norm.weight + self.norm.bias).to(x.dtype)
    return x + self.down(F.gelu(self.up(normed)))


def spelled_out_gelu(self, x):
    h = self.up(self.norm(x))
    return x + self.down(0.5 * h * (1 + torch.erf(h / 2**0.5)))


def commuted(self, x):
    return self.down(F.gelu(self.up(self.norm(x)))) + x


def scale_and_undo(self, x):
    return x + self.down(F.gelu(self.up(self.norm(x))) * 3.0 / 3.0)


def with_logging(self, x):
    self.peak = x.detach().abs().max()
    return x + self.down(F.gelu(self.up(self.norm(x))))


def recomputed(reentrant):
    def forward(self, x):
        return checkpoint(type(self).forward, self, x, use_reentrant=reentrant)

    return in_every_block(forward)


def insert_identity(model):
    model.blocks.insert(1, nn.Identity())


class Renamed(nn.Module):
    def __init__(self, toy):
        super().__init__()
        self.stem, self.classifier = toy.embed, toy.head
        self.trunk = nn.ModuleDict({"layers": nn.ModuleList(toy.blocks)})

    def forward(self, x):
        x = self.stem(x)
        for layer in self.trunk["layers"]:
            x = layer(x)
        return self.classifier(x)


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


REFACTORINGS = {
    "none": None,
    "spelled_out_norm": in_every_block(spelled_out_norm),
    "spelled_out_gelu": in_every_block(spelled_out_gelu),
    "commuted": in_every_block(commuted),
    "scale_and_undo": in_every_block(scale_and_undo),
    "with_logging": in_every_block(with_logging),
    "checkpoint": recomputed(False),
    "reentrant_checkpoint": recomputed(True),
    "renumbered": insert_identity,
    "renamed": Renamed,
    "wrapped": Wrapper,
}


@pytest.mark.heavy(but={"precision": ["bf16"], "depth": ["operators"]})
@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", REFACTORINGS)
def test_refactoring(tmp_path, name, precision, depth):
    suspect = {"change": REFACTORINGS[name], "precision": precision}
    assert_healthy(compare(tmp_path, suspect, depth=depth))


def test_rerun_is_identical_and_counts_every_call(tmp_path):
    verdict = compare(tmp_path, {}, steps=3)
    coverage = verdict.to_dict()["coverage"]
    assert verdict.status == "identical"
    assert coverage["steps"] == 3 and coverage["compared"] == coverage["calls"] > 300


def test_other_type_is_never_identical(tmp_path):
    assert compare(tmp_path, {"precision": "fp64"}).status == "rounding"


@pytest.mark.heavy(but={"precision": ["bf16"]})
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("implementation", ["foreach", "fused"])
def test_optimizer_implementations(tmp_path, implementation, precision):
    def optimizer(parameters):
        return torch.optim.AdamW(parameters, lr=1e-3, **{implementation: True})

    assert_healthy(compare(tmp_path, {"optimizer": optimizer, "precision": precision}, steps=3))


@pytest.mark.heavy(but={"precision": ["amp-fp16"], "depth": ["modules"]})
@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize("precision", ["bf16", "amp-fp16"])
def test_drift_over_many_steps(tmp_path, precision, depth):
    # Without master weights, the norms' updates round away in bf16, and that is a fault.
    masters = {"optimizer": partial(HandAdam, master=True)} if precision == "bf16" else {}
    assert_healthy(compare(tmp_path, {"precision": precision, **masters}, steps=30, depth=depth))


@pytest.mark.heavy(but={"scale": [2.0**22]})
@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize("scale", [1024.0, 2.0**22])  # the second overflows, and skips updates
def test_gradient_scaler(tmp_path, scale, depth):
    scaler = torch.amp.GradScaler("cpu", scale)

    def backward(loss, optimizer):
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    suspect = {"precision": "amp-fp16", "backward": backward}
    assert_healthy(compare(tmp_path, suspect, steps=7, depth=depth))


def test_loss_scaled_by_hand(tmp_path):
    def backward(loss, optimizer):
        (loss * 256).backward()
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad /= 256
        optimizer.step()

    assert_healthy(compare(tmp_path, {"precision": "amp-fp16", "backward": backward}))


def test_scalar_computed_from_a_tensor(tmp_path):
    def backward(loss, optimizer):
        loss.backward()
        gradients = [p.grad for p in optimizer.param_groups[0]["params"]]
        norm = torch.stack([g.float().norm() for g in gradients]).norm().item()
        for gradient in gradients:
            gradient.mul_(0.1 / (norm + 1e-6))
        optimizer.step()

    assert_healthy(compare(tmp_path, {"precision": "bf16"}, backward=backward, steps=4))


class Attend(nn.Module):
    style = "scale_scores"

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        future = torch.ones(24, 24, dtype=torch.bool).triu(1)
        if self.style == "fused":
            return F.scaled_dot_product_attention(
                *(t[None, None] for t in (q, k, v)), is_causal=True
            )[0, 0]
        scores = (q * 0.17677669) @ k.T if self.style == "scale_queries" else q @ k.T * 0.17677669
        scores = scores.masked_fill(future, -1e4 if self.style == "mild_fill" else -torch.inf)
        if self.style == "subtract_maximum":
            scores = scores - scores.amax(-1, keepdim=True).detach()
        return scores.softmax(-1) @ v


def with_attention():
    model = Toy()
    model.blocks[1] = Attend()
    return model


@pytest.mark.heavy(but={"precision": ["bf16"]})
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("style", ["fused", "scale_queries", "mild_fill", "subtract_maximum"])
def test_ways_to_write_attention(tmp_path, style, precision):
    def change(model):
        model.blocks[1].style = style

    assert_healthy(
        compare(tmp_path, {"change": change, "precision": precision}, build=with_attention)
    )


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 12)
        self.router.weight.data *= 0.02  # near ties, which rounding changes
        self.router.bias.data.fill_(1.0)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(12))

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number in choice.unique().tolist():
            (rows,) = torch.where(choice == number)
            out.index_add_(
                0, rows, (self.experts[number](x[rows]) * weight[rows, None]).to(x.dtype)
            )
        return x + out


@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_most_choices_changed_by_rounding_are_no_fault_and_no_pass(tmp_path, depth):
    def build():
        model = Toy()
        model.blocks[1] = Experts()
        return model

    verdict = compare(tmp_path, {"precision": "bf16"}, build=build, steps=4, depth=depth)
    assert verdict.status == "inconclusive" and "the gradient of blocks.1" in str(verdict)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(8, 16, 3, padding=1), nn.BatchNorm1d(16)
        self.lstm, self.head = nn.LSTM(16, 16), nn.Linear(16, 5)

    def forward(self, x):
        x = F.max_pool1d(F.relu(self.norm(self.conv(x.T[None]))), 3, 1, 1)
        return self.head(self.lstm(x[0].T)[0])


@pytest.mark.heavy(but={"precision": ["bf16"]})
@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize("precision", ["fp32", "fp64", "bf16"])
def test_kinks_and_recurrences(tmp_path, precision, depth):
    assert_healthy(
        compare(tmp_path, {"precision": precision}, build=Recurrent, steps=4, depth=depth)
    )


@pytest.mark.heavy(but={"precision": ["bf16"]})
@pytest.mark.parametrize(
    "options",
    [
        {"modules": "blocks.1"},
        {"operators": "addmm,mm"},
        {"phases": "forward"},
        {"phases": "backward"},
        {"values": "inputs"},
        {"values": "outputs"},
        {"steps_recorded": "2-3"},
        {"scope": ["blocks.0", "blocks.1"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_partial_recordings(tmp_path, options, precision):
    assert_healthy(compare(tmp_path, {"precision": precision}, steps=4, **options))


@pytest.mark.parametrize("phases", ["optimizer", "parameter,optimizer", "forward,optimizer"])
@pytest.mark.parametrize("precision", ["bf16", "amp-bf16"])
def test_rounding_from_a_pass_that_was_not_recorded_is_no_fault(tmp_path, phases, precision):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.5, momentum=0.9)

    verdict = compare(tmp_path, {"precision": precision}, steps=3, optimizer=sgd, phases=phases)
    assert verdict.culprit is None, str(verdict)


def test_runs_of_different_depths(tmp_path):
    assert_healthy(compare(tmp_path, {"depth": "modules", "precision": "bf16"}))


def test_complex_products_do_not_hide_that_autocast_was_chosen(tmp_path):
    for name in "fp32", "bf16":
        torch.manual_seed(0)
        model = nn.Linear(8, 8)
        with trainprobe.record(model, tmp_path / name):
            with torch.autocast("cpu", enabled=name == "bf16"):
                hidden = model(torch.randn(4, 8))
            spectrum = torch.fft.rfft(hidden.float())
            (spectrum.conj() @ spectrum.T).abs().mean().backward()
    assert trainprobe.compare(tmp_path / "fp32", tmp_path / "bf16").status == "rounding"
