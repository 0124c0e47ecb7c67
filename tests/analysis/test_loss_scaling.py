"""Loss scaling and clipping in the wrong order are named, whatever the scale is."""

from functools import partial

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from support.toy import Toy, compare


def clip_by_hand(weights):
    norm = sum(each.grad.square().sum() for each in weights).sqrt().item()
    for each in weights if norm > 0.5 else ():
        each.grad.mul_(0.5 / (norm + 1e-6))


def loop(acts, scale=1.0, has_scaler=False):
    scaler = torch.amp.GradScaler("cpu", scale, enabled=has_scaler)

    def backward(loss, optimizer):
        weights = optimizer.param_groups[0]["params"]

        def divide():
            for each in weights:
                each.grad.div_(scale)

        (scaler.scale(loss) if has_scaler or scale == 1 else loss * scale).backward()
        known = {
            "unscale": partial(scaler.unscale_, optimizer) if has_scaler else divide,
            "divide": divide,
            "clip": partial(clip_grad_norm_, weights, 0.5),
            "clip_by_hand": partial(clip_by_hand, weights),
            "clip_each": lambda: [clip_grad_norm_([each], 0.5) for each in weights],
            "clamp": partial(clip_grad_value_, weights, 0.01),
            "step": lambda: (scaler.step(optimizer), scaler.update()),
        }
        for act in acts.split():
            known[act]()

    return backward


SCALES = [
    (1024.0, True, False),
    (1024.0, True, True),
    (1000.0, True, False),
    (2.0, True, False),
    (1.25, False, False),
]
scales = pytest.mark.parametrize(("scale", "has_scaler", "fused"), SCALES)


def pair(tmp_path, reference, suspect, scale, has_scaler, fused):
    return compare(
        tmp_path,
        {"backward": loop(suspect, scale, has_scaler), "precision": "amp-fp16"},
        {"backward": loop(reference)},
        build=partial(Toy, 1),
        optimizer=partial(torch.optim.AdamW, lr=1e-3, fused=fused),
    )


@pytest.mark.heavy(but={"scale": [2.0], "suspect": ["clip unscale step"]})
@scales
@pytest.mark.parametrize(
    ("reference", "suspect", "kind", "words"),
    [
        ("clip step", "clip unscale step", "clipping", "still carry the loss scale"),
        ("clip step", "clip_by_hand unscale step", "clipping", "still carry the loss scale"),
        ("clamp step", "clamp unscale step", "clipping", "still carry the loss scale"),
        ("clip step", "unscale step", "clipping", "are not clipped"),
        ("clip step", "unscale step clip", "clipping", "clipped"),
        ("clip step", "unscale clip_each step", "clipping", "by that of 4,709"),
        ("step", "unscale divide step", "loss scaling", "divided twice"),
    ],
)
def test_a_wrong_order_is_named(
    tmp_path, reference, suspect, kind, words, scale, has_scaler, fused
):
    culprit = pair(tmp_path, reference, suspect, scale, has_scaler, fused).culprit
    assert (culprit.kind, culprit.step) == (kind, 0)
    assert words in culprit.reason


@pytest.mark.heavy
def test_a_scale_that_is_never_taken_out_is_named(tmp_path):
    culprit = pair(tmp_path, "step", "step", 128.0, False, False).culprit
    assert culprit.kind == "loss scaling"
    assert "never divided by the loss scale of 128" in culprit.reason


@pytest.mark.heavy(but={"scale": [1.25], "suspect": ["unscale clip step"]})
@scales
@pytest.mark.parametrize(
    ("reference", "suspect"),
    [
        ("clip step", "unscale clip step"),
        ("clip step", "unscale clip_by_hand step"),
        ("clamp step", "unscale clamp step"),
        ("step", "unscale step"),
    ],
)
def test_the_right_order_passes(tmp_path, reference, suspect, scale, has_scaler, fused):
    verdict = pair(tmp_path, reference, suspect, scale, has_scaler, fused)
    assert verdict.passed, verdict


def averaging(acts, count=3.0):
    def backward(loss, optimizer):
        weights = optimizer.param_groups[0]["params"]
        (loss / count if "early" in acts else loss).backward()
        known = {
            "early": lambda: None,
            "late": lambda: [each.grad.div_(count) for each in weights],
            "most": lambda: [each.grad.div_(count) for each in weights[1:]],
            "halve": lambda: [each.grad.div_(2) for each in weights],
            "clip": partial(clip_grad_norm_, weights, 0.05),
        }
        for act in acts.split():
            known[act]()
        optimizer.step()

    return backward


def averaged(tmp_path, reference, suspect, count=3.0):
    ours = {"backward": averaging(suspect, count), "precision": "amp-bf16"}
    return compare(tmp_path, ours, {"backward": averaging(reference, count)}, build=partial(Toy, 1))


@pytest.mark.heavy(but={"count": [3.0], "suspect": ["late"]})
@pytest.mark.parametrize("count", [3.0, 4.0, 1.2])
@pytest.mark.parametrize(
    ("reference", "suspect"),
    [
        ("early", "late"),
        ("late", "early"),
        ("early clip", "late clip"),
        ("late clip", "early clip"),
    ],
)
def test_the_gradients_may_be_divided_instead_of_the_loss(tmp_path, reference, suspect, count):
    verdict = averaged(tmp_path, reference, suspect, count)
    assert verdict.passed, verdict


@pytest.mark.heavy
def test_the_gradients_of_a_summed_loss_may_be_divided(tmp_path):
    def summed(logits, labels):
        return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")

    suspect = {"loss": summed, "backward": averaging("late", 24), "precision": "amp-bf16"}
    verdict = compare(tmp_path, suspect, build=partial(Toy, 1))
    assert verdict.passed, verdict


@pytest.mark.heavy
@pytest.mark.parametrize("count", [3.0, 4.0, 1.2])
@pytest.mark.parametrize(
    ("reference", "suspect"),
    [
        ("early", ""),
        ("early", "most"),
        ("early", "halve"),
        ("early", "late late"),
        ("early clip", "clip late"),
        ("late", "early late"),
    ],
)
def test_a_factor_that_is_not_undone_in_time_is_a_fault(tmp_path, reference, suspect, count):
    verdict = averaged(tmp_path, reference, suspect, count)
    assert verdict.culprit and verdict.culprit.step == 0, verdict
