"""What outlives a step must keep the bits that the reference's keeps."""

import copy
from functools import partial

import pytest
import torch

import trainprobe
from support.optimizers import HandAdam
from support.toy import Toy, assert_healthy, compare

BF16 = torch.bfloat16
small = partial(Toy, 1)


def after_update(write, number=1):
    updates = []

    def backward(loss, optimizer):
        loss.backward()
        optimizer.step()
        updates.append(None)
        if len(updates) == number:
            with torch.no_grad():
                write(optimizer)

    return backward


def reload(optimizer):
    """It casts the state to the weights' dtype."""
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def round_state(optimizer):
    for state in optimizer.state.values():
        state["m"] = state["m"].to(BF16).float()


def round_weights(optimizer):
    for weight in optimizer.param_groups[0]["params"]:
        weight.data = weight.data.to(BF16).float()


def round_to_half(optimizer):
    for weight in optimizer.param_groups[0]["params"]:
        weight.copy_(weight.half())


def pair(tmp_path, write, reference, suspect, number=1, **options):
    ours = {"precision": suspect, "backward": after_update(write, number)}
    options = {"build": small, "optimizer": HandAdam, **options}
    return compare(tmp_path, ours, {"precision": reference}, **options)


@pytest.mark.heavy(but={"write": [reload], "reference": ["bf16"], "depth": ["operators"]})
@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize(
    ("write", "reference", "suspect", "words"),
    [
        (reload, "bf16", "bf16", "m of embed.weight (and of 9 more weights) is rounded from"),
        (reload, "fp32", "bf16", "from float32 to bfloat16 between two updates"),
        (round_state, "amp-bf16", "amp-bf16", "from float32 to bfloat16 between two updates"),
        (round_weights, "fp32", "amp-bf16", "embed.weight (and 9 more weights) is rounded"),
        (round_to_half, "fp32", "amp-bf16", "float16"),
    ],
)
def test_a_cast_between_two_updates_is_named(tmp_path, write, reference, suspect, words, depth):
    verdict = pair(tmp_path, write, reference, suspect, depth=depth)
    assert verdict.culprit and verdict.culprit.kind == "lower precision", verdict
    assert words in verdict.culprit.reason
    if depth == "operators":
        assert write.__name__ in verdict.culprit.stack[0], verdict


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("write", "precision"), [(reload, "bf16"), (round_state, "bf16"), (round_to_half, "amp-bf16")]
)
def test_a_cast_after_the_last_update_is_named(tmp_path, write, precision):
    verdict = pair(tmp_path, write, precision, precision, steps=1)
    assert verdict.culprit and verdict.culprit.kind == "lower precision", verdict


@pytest.mark.heavy
@pytest.mark.parametrize("reference", ["bf16", "fp32"])
def test_a_cast_before_the_recorded_steps_is_named(tmp_path, reference):
    verdict = pair(tmp_path, reload, reference, "bf16", steps_recorded=[1])
    assert verdict.culprit and verdict.culprit.kind == "lower precision", verdict


@pytest.mark.heavy(but={"optimizer": [torch.optim.Adam]})
@pytest.mark.parametrize(
    ("optimizer", "suspect"), [(torch.optim.Adam, "bf16"), (HandAdam, "amp-bf16")]
)
def test_loading_state_in_its_own_dtype_is_no_fault(tmp_path, optimizer, suspect):
    assert_healthy(pair(tmp_path, reload, "fp32", suspect, optimizer=optimizer))


@pytest.mark.heavy
def test_a_cast_that_both_runs_make_is_no_fault(tmp_path):
    ours, theirs = ({"backward": after_update(reload)} for _ in range(2))
    assert_healthy(compare(tmp_path, ours, theirs, optimizer=HandAdam, precision="bf16"))


def averaged(folder, dtype, kept):
    torch.manual_seed(0)
    model = small().to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    averages = [weight.detach().to(kept, copy=True) for weight in model.parameters()]
    with trainprobe.record(model, folder):
        for x in torch.randn(2, 24, 8):
            optimizer.zero_grad()
            model(x.to(dtype)).float().square().mean().backward()
            optimizer.step()
            for average, weight in zip(averages, model.parameters(), strict=True):
                average.mul_(0.99).add_(weight.detach(), alpha=0.01)
    return folder


@pytest.mark.heavy
@pytest.mark.parametrize("reference", [BF16, torch.float32], ids=str)
def test_an_average_may_be_only_as_coarse_as_the_weights_make_it(tmp_path, reference):
    theirs = averaged(tmp_path / "reference", reference, torch.float32)
    verdict = trainprobe.compare(theirs, averaged(tmp_path / "suspect", BF16, BF16))
    if reference == BF16:
        assert verdict.culprit and verdict.culprit.kind == "lower precision", verdict
    else:
        assert_healthy(verdict)
