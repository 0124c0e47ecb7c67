"""Faults that lie below the noise of bf16, or inside rewritten code, and show in the calls."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprobe
from support.toy import Toy, compare, rewrite

small = partial(Toy, 1)
pytestmark = pytest.mark.heavy


def loop(tmp_path, step, precision=torch.bfloat16, steps=3, start=lambda model, is_suspect: None):
    """`step` gets the model, its optimizer, the loss, what `start` gave, and which run it is."""
    for name in "reference", "suspect":
        torch.manual_seed(0)
        model, is_suspect = small(), name == "suspect"
        optimizer, kept = torch.optim.AdamW(model.parameters()), start(model, is_suspect)
        batches = [torch.randn(24, 8) for _ in range(steps)]
        with trainprobe.record(model, tmp_path / name) as run:
            for number, x in enumerate(batches):
                with torch.autocast("cpu", precision, enabled=is_suspect):
                    loss = model(x).float().square().mean()
                step(model, optimizer, loss, kept, is_suspect and number > 0)
                run.step()
    return trainprobe.compare(tmp_path / "reference", tmp_path / "suspect")


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def norm_by_hand(eps, summed=False):
    def forward(self, x):
        x = x.float() - x.float().mean(-1, keepdim=True)
        count = x.shape[-1] if summed else 1
        squares = x.square().sum(-1, keepdim=True) if summed else x.square().mean(-1, keepdim=True)
        return x * (squares + eps * count).rsqrt() * count**0.5 * self.weight + self.bias

    return {"change": lambda model: rewrite(model.blocks[0].norm, forward)}


@pytest.mark.parametrize("precision", ["fp32", "amp-bf16"])
def test_another_epsilon_in_a_rewritten_norm(tmp_path, precision):
    culprit = compare(tmp_path, {**norm_by_hand(1e-6), "precision": precision}, build=small).culprit
    assert (culprit.kind, culprit.module) == ("setting", "blocks.0.norm")
    assert "1e-06 here and 1e-05 in the reference" in culprit.reason


@pytest.mark.parametrize("summed", [False, True])
def test_the_same_epsilon_in_other_words_passes(tmp_path, summed):
    verdict = compare(
        tmp_path, {**norm_by_hand(1e-5, summed), "precision": "amp-bf16"}, build=small
    )
    assert verdict.passed, verdict


def test_an_old_gradient_is_found_beside_a_loss_scale(tmp_path):
    def step(model, optimizer, loss, scaler, is_faulty):
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if not is_faulty:
            optimizer.zero_grad()

    def start(model, is_suspect):
        return torch.amp.GradScaler("cpu", 1024.0, enabled=is_suspect)

    culprit = loop(tmp_path, step, torch.float16, start=start).culprit
    assert (culprit.kind, culprit.step) == ("accumulation", 2)


def test_a_skipped_update_is_named(tmp_path):
    def step(model, optimizer, loss, _, is_faulty):
        loss.backward()
        if not is_faulty:
            optimizer.step()
        optimizer.zero_grad()

    culprit = loop(tmp_path, step).culprit
    assert (culprit.step, culprit.phase) == (1, "optimizer")
    assert "no update follows" in culprit.reason


@pytest.mark.parametrize(("decay", "status"), [(0.99, "rounding"), (0.98, "diverged")])
def test_an_average_is_judged_by_its_decay(tmp_path, decay, status):
    def step(model, optimizer, loss, averages, is_rewritten):
        update(optimizer, loss)
        for average, weight in zip(averages, model.parameters(), strict=True):
            if is_rewritten:
                average.lerp_(weight.detach(), 1 - decay)
            else:
                average.mul_(0.99).add_(weight.detach(), alpha=0.01)

    verdict = loop(tmp_path, step, start=lambda m, _: [w.detach().clone() for w in m.parameters()])
    assert verdict.status == status
    assert verdict.passed or "its decay is 0.98 here and 0.99" in verdict.culprit.reason


def test_a_gradient_that_another_has_overwritten(tmp_path):
    def step(model, optimizer, loss, _, is_faulty):
        loss.backward()
        if is_faulty:
            model.embed.bias.grad.copy_(model.blocks[0].norm.weight.grad)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    culprit = loop(tmp_path, step).culprit
    assert (culprit.kind, culprit.op) == ("aliasing", "aten.copy_")


def test_a_saved_input_that_is_overwritten_in_rewritten_code(tmp_path):
    def forward(self, x):
        out = torch.einsum("bi,oi->bo", x, self.weight) + self.bias
        x.data.sigmoid_()
        return out

    change = {"change": lambda model: rewrite(model.blocks[0].down, forward)}
    culprit = compare(tmp_path, change, build=small).culprit
    assert (culprit.kind, culprit.op) == ("aliasing", "aten.sigmoid_")


@pytest.mark.parametrize(("is_renewed", "status"), [(True, "rounding"), (False, "diverged")])
def test_a_cached_weight_whose_update_is_below_the_noise(tmp_path, is_renewed, status):
    cache = []

    def forward(self, x):
        if is_renewed or not cache:
            cache[:] = [self.weight.detach().clone()]
        return F.linear(x, self.weight + (cache[0] - self.weight).detach(), self.bias)

    suspect = {"change": lambda model: rewrite(model.head, forward), "precision": "amp-bf16"}
    verdict = compare(tmp_path, suspect, build=small, optimizer=partial(torch.optim.SGD, lr=1e-3))
    assert verdict.status == status
    assert verdict.passed or (verdict.culprit.kind, verdict.culprit.module) == (
        "stale value",
        "head",
    )


def with_masters(tmp_path, fault):
    for name, dtype in ("reference", torch.float32), ("suspect", torch.bfloat16):
        torch.manual_seed(0)
        model, other = small().to(dtype), small()
        weights, is_suspect = list(model.parameters()), name == "suspect"
        source = other.parameters() if is_suspect and fault == "stale" else weights
        masters = [each.detach().float().clone() for each in source] if is_suspect else weights
        optimizer = torch.optim.AdamW(masters, 1e-4)
        pairs = list(zip(weights, masters, strict=True)) if is_suspect else []
        batches = [torch.randn(24, 8).to(dtype) for _ in range(6)]
        with trainprobe.record(model, tmp_path / name):
            for x in batches:
                model(x).float().square().mean().backward()
                for weight, master in pairs:
                    master.grad = weight.grad.float()
                optimizer.step()
                for weight, master in pairs:
                    weight.detach().copy_(master)
                    if fault == "rounded":
                        master.copy_(weight.detach())
                model.zero_grad()
    return trainprobe.compare(tmp_path / "reference", tmp_path / "suspect")


def test_master_weights_outside_the_model_stand_for_its_own(tmp_path):
    verdict = with_masters(tmp_path, "")
    assert verdict.passed, verdict


@pytest.mark.parametrize(
    ("fault", "kind"), [("stale", "stale value"), ("rounded", "lower precision")]
)
def test_a_master_weight_that_is_amiss(tmp_path, fault, kind):
    culprit = with_masters(tmp_path, fault).culprit
    assert (culprit.kind, culprit.phase, culprit.step) == (kind, "optimizer", 0)


def test_a_generator_that_is_seeded_in_every_step_is_named(tmp_path):
    def start(model, is_suspect):
        model.embed = nn.Sequential(model.embed, nn.Dropout(0.5))

    def step(model, optimizer, loss, _, is_faulty):
        update(optimizer, loss)
        if is_faulty:
            torch.manual_seed(5)

    verdict = loop(tmp_path, step, start=start)
    assert (verdict.culprit.kind, verdict.culprit.step) == ("random state", 2)
    assert "the generator of torch agreed a step before" in str(verdict)


def test_an_update_by_hand_is_judged_by_the_optimizers_rule(tmp_path):
    def by_hand(factor):
        def step(model, optimizer, loss, means, is_later):
            if not means:
                return update(optimizer, loss)
            loss.backward()
            count = means[0] = means[0] + 1
            with torch.no_grad():
                for weight, mean, square in zip(model.parameters(), *means[1:], strict=True):
                    mean.lerp_(weight.grad, 0.1)
                    square.lerp_(weight.grad.square(), 0.001)
                    root = (square / (1 - 0.999**count)).sqrt() + 1e-8
                    weight -= 1e-3 * (factor * mean / (1 - 0.9**count) / root + 0.01 * weight)
            return model.zero_grad()

        return step

    def start(model, is_suspect):
        zeros = [[torch.zeros_like(each) for each in model.parameters()] for _ in "mv"]
        return [0, *zeros] if is_suspect else None

    verdict = loop(tmp_path / "right", by_hand(1.0), start=start)
    assert verdict.passed, verdict
    assert loop(tmp_path / "wrong", by_hand(1.02), start=start).culprit.kind == "update rule"
