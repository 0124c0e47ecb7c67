import pytest
import torch
from torch.nn import functional as F

import trainprobe
from support.toy import assert_blames, train

at_both_depths = pytest.mark.parametrize("depth", ["operators", "modules"])


def search(tmp_path, **keywords):
    return trainprobe.find_nonfinite(train(tmp_path, **keywords))


def hook(change):
    return lambda model: model.blocks[1].up.register_forward_hook(lambda m, i, out: change(out))


def log_of_negative(x):
    return x.log()


@at_both_depths
def test_origin_in_forward(tmp_path, depth):
    verdict = search(tmp_path, change=hook(log_of_negative), depth=depth)
    assert verdict.status == "nonfinite"
    assert_blames(verdict, "blocks.1.up", "forward", "nan")
    if depth == "operators":
        assert verdict.culprit.line == log_of_negative.__code__.co_firstlineno + 1
        assert "input self: from -" in str(verdict) and "-> the loss" in str(verdict)


def test_the_infinity_is_blamed_and_not_the_nan_that_follows(tmp_path):
    verdict = search(tmp_path, change=hook(lambda x: x * 6e4), precision="fp16", steps=1)
    assert_blames(verdict, "blocks.1.up", "forward", "overflow")
    assert verdict.culprit.op == "aten.mul"


@at_both_depths
def test_origin_in_backward(tmp_path, depth):
    verdict = search(tmp_path, change=hook(lambda x: (x * 0).sqrt() + x), depth=depth)
    assert_blames(verdict, "blocks.1.up", "backward")


def test_origin_in_the_optimizer(tmp_path):
    verdict = search(tmp_path, precision="fp16")  # Adam's epsilon is 0 in fp16
    assert_blames(verdict, "", "optimizer")
    assert verdict.culprit.op == "aten.addcdiv_" and "division by zero" in verdict.culprit.reason


@at_both_depths
def test_bad_batch_in_a_later_step(tmp_path, depth):
    verdict = search(tmp_path, data=lambda step, x: x / (step != 2), steps=4, depth=depth)
    assert (verdict.culprit.phase, verdict.culprit.kind, verdict.culprit.step) == (
        "input",
        "input data",
        2,
    )


@at_both_depths
def test_bad_checkpoint(tmp_path, depth):
    verdict = search(
        tmp_path, change=lambda model: model.head.bias.data.fill_(torch.nan), depth=depth
    )
    assert_blames(verdict, "head", "parameter", "weights")


def test_label_on_a_masked_class(tmp_path):
    def loss(logits, labels):
        return F.cross_entropy(logits.masked_fill(torch.arange(5) == 2, -torch.inf), labels)

    verdict = search(tmp_path, loss=loss, steps=1)
    assert verdict.culprit.op == "aten.nll_loss_forward"


def test_output_of_inference(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softmax(-1))
    model[0].register_forward_hook(lambda m, i, out: out / 0)
    with trainprobe.record(model, tmp_path), torch.no_grad():
        model(torch.ones(2, 4)).argmax(-1)
    assert_blames(trainprobe.find_nonfinite(tmp_path), "0", "forward")


def masked(x):
    return x + x.masked_fill(torch.arange(64) % 2 == 0, -torch.inf).softmax(-1)


def two_fills(x):
    fill = torch.zeros(64).masked_fill(torch.arange(64) % 2 == 0, torch.finfo(torch.float32).min)
    return x + (x + fill + fill).softmax(-1)


def uninitialised(x):
    torch.full((24, 64), torch.nan)  # leaves NaN in memory that empty() may be given
    buffer = torch.empty(24, 64)
    buffer[:12], buffer[12:] = x[:12], x[12:]
    return buffer


def discarded(x):
    return x + torch.where(x > 0, x.detach().log(), 0.0) + x.detach().sqrt().nan_to_num()


def only_logged(x):
    (x.detach().sum() / 0).item()
    return x


@at_both_depths
@pytest.mark.parametrize("harmless", [masked, two_fills, uninitialised, discarded, only_logged])
def test_harmless(tmp_path, harmless, depth):
    verdict = search(tmp_path, change=hook(harmless), depth=depth)
    assert (verdict.status, verdict.culprit) == ("clean", None), str(verdict)


def with_scaler(scale):
    scaler = torch.amp.GradScaler("cpu", scale)

    def backward(loss, optimizer):
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        scaler.step(optimizer)
        scaler.update()

    return {"backward": backward, "precision": "amp-fp16"}


@at_both_depths
def test_steps_that_a_scaler_skips(tmp_path, depth):
    verdict = search(tmp_path, steps=3, depth=depth, **with_scaler(2.0**30))
    assert verdict.status == "clean" and "overflowed in 3 steps" in str(verdict)


def test_scaler_that_never_recovers(tmp_path):
    change = hook(lambda x: (x * 0).sqrt() + x)
    assert_blames(
        search(tmp_path, steps=26, change=change, **with_scaler(1024.0)), "blocks.1.up", "backward"
    )


def test_scaler_does_not_excuse_the_forward_pass(tmp_path):
    verdict = search(tmp_path, change=hook(log_of_negative), **with_scaler(1024.0))
    assert_blames(verdict, "blocks.1.up", "forward")


def test_unchecked_is_not_clean(tmp_path):
    assert search(tmp_path / "structure", depth="structure").status == "inconclusive"
    file = train(tmp_path / "cut") / "rank0.trainprobe"
    file.write_bytes(file.read_bytes()[:-30])
    assert trainprobe.find_nonfinite(file.parent).status == "inconclusive"


@pytest.mark.parametrize("phases", ["input", "input,parameter"])
def test_a_run_without_loss_and_gradients_is_not_clean(tmp_path, phases):
    verdict = search(tmp_path, phases=phases, steps=1, loss=lambda y, _: y.sum() * float("nan"))
    assert verdict.status != "clean"


@pytest.mark.parametrize(
    ("bad", "status"), [([-1.0, -1.0], "nonfinite"), ([-1.0, 1.0], "inconclusive")]
)
def test_a_loss_that_is_a_view_and_has_finite_gradients(tmp_path, bad, status):
    model, x = torch.nn.Linear(2, 1), torch.tensor(bad)
    with trainprobe.record(model, tmp_path):
        (model(torch.ones(2, 2))[:, 0] + x.log())[0].backward()
    assert trainprobe.find_nonfinite(tmp_path).status == status
