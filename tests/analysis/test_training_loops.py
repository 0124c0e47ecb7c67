"""Faults and harmless differences in the code around a model, and in the order of its calls."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprobe
from support.toy import assert_blames, assert_healthy, compare, rewrite, train

in_both_precisions = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def hook(change):
    return lambda model: model.blocks[1].up.register_forward_hook(lambda m, i, out: change(out))


@in_both_precisions
def test_norm_after_instead_of_before(tmp_path, precision):
    def post_norm(self, x):
        return self.norm(x + self.down(F.gelu(self.up(x))))

    suspect = {"change": lambda model: rewrite(model.blocks[0], post_norm), "precision": precision}
    assert_blames(compare(tmp_path, suspect), "blocks.0", "forward")


def stretched(align):
    def change(x):
        wide = F.interpolate(x[None, None], scale_factor=2, mode="bilinear", align_corners=align)
        return wide[0, 0, ::2, ::2]

    return hook(change)


@in_both_precisions
@pytest.mark.parametrize(
    ("reference", "suspect"),
    [
        (stretched(False), stretched(True)),
        (hook(lambda x: F.normalize(x, dim=-1)), hook(lambda x: F.normalize(x, dim=0))),
    ],
)
def test_switch_or_axis(tmp_path, reference, suspect, precision):
    verdict = compare(tmp_path, {"change": suspect, "precision": precision}, {"change": reference})
    assert_blames(verdict, "blocks.1.up", "forward", "setting")


def test_one_axis_spelled_two_ways(tmp_path):
    suspect = {"change": hook(lambda x: x.softmax(1)), "precision": "bf16"}
    assert_healthy(compare(tmp_path, suspect, {"change": hook(lambda x: x.softmax(-1))}))


@pytest.mark.parametrize(("decay", "differs"), [(0.1, True), (0.0, False)])
def test_adam_for_adamw(tmp_path, decay, differs):
    suspect = {
        "optimizer": lambda p: torch.optim.Adam(p, weight_decay=decay),
        "precision": "amp-bf16",
    }
    verdict = compare(
        tmp_path, suspect, {"optimizer": lambda p: torch.optim.AdamW(p, weight_decay=decay)}
    )
    assert verdict.status == ("diverged" if differs else "rounding"), str(verdict)


def test_optimizer_that_steps_twice(tmp_path):
    suspect = {
        "backward": lambda loss, optimizer: (loss.backward(), optimizer.step(), optimizer.step())
    }
    assert_blames(compare(tmp_path, suspect), "", "optimizer", "repeated update")


def by_hand(denominator):
    def backward(loss, optimizer):
        loss.backward()
        for p in optimizer.param_groups[0]["params"]:
            p.data.sub_(1e-3 * p.grad / denominator(p.grad * p.grad))

    return {"backward": backward}


def test_update_written_by_hand(tmp_path):
    inside, outside = by_hand(lambda v: (v + 1e-8).sqrt()), by_hand(lambda v: v.sqrt() + 1e-8)
    assert_blames(compare(tmp_path, inside, outside, steps=1), "", "optimizer")


@in_both_precisions
def test_term_missing_from_the_loss(tmp_path, precision):
    def smoothed(logits, labels):
        return F.cross_entropy(logits.float(), labels, label_smoothing=0.2)

    assert_blames(compare(tmp_path, {"precision": precision}, {"loss": smoothed}), "", "forward")


def test_average_of_the_weights_left_out(tmp_path):
    average = torch.zeros(32, 8)

    def backward(loss, optimizer):
        loss.backward()
        optimizer.step()
        average.lerp_(optimizer.param_groups[0]["params"][0].detach(), 0.1)

    verdict = compare(tmp_path, {}, {"backward": backward})
    assert (
        verdict.status == "inconclusive"
        and "updates a persistent tensor that follows embed.weight" in str(verdict)
    )


def test_other_batch_size(tmp_path):
    def loss(logits, _):
        return logits.square().mean()

    verdict = compare(tmp_path, {"data": lambda step, x: x[:12]}, loss=loss)
    assert_blames(verdict, "", "input", "input data")


def test_recurrent_state_that_is_not_carried(tmp_path):
    for name in "carried", "reset":
        torch.manual_seed(0)
        model, state = nn.LSTM(4, 8), None
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with trainprobe.record(model, tmp_path / name):
            for x in torch.randn(2, 5, 3, 4):
                out, state = model(x, None if name == "reset" else state)
                state = tuple(part.detach() for part in state)
                out.square().mean().backward()
                optimizer.step()
    assert_blames(
        trainprobe.compare(tmp_path / "carried", tmp_path / "reset"), "", "forward", step=1
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_left_padding_under_eager_and_fused_attention(tmp_path, dtype):
    transformers = pytest.importorskip("transformers", reason="needs the test extra")
    for attention, own_type in ("sdpa", torch.float32), ("eager", dtype):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
        model = transformers.LlamaForCausalLM(config).to(own_type)
        model.set_attn_implementation(attention)
        tokens, mask = torch.randint(50, (3, 12)), torch.ones(3, 12, dtype=torch.long)
        mask[0, :3] = 0
        labels = tokens.masked_fill(mask.roll(1, 1) * mask == 0, -100)
        with trainprobe.record(model, tmp_path / attention):
            model(tokens, attention_mask=mask, labels=labels).loss.backward()
    assert_healthy(trainprobe.compare(tmp_path / "sdpa", tmp_path / "eager"))


def test_two_backward_passes_at_module_depth(tmp_path):
    def backward(loss, optimizer):
        weight = optimizer.param_groups[0]["params"][0]
        (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
        (loss + 9 * gradient.square().sum()).backward()

    runs = (
        train(tmp_path / p, precision=p, backward=backward, depth="modules", steps=1)
        for p in ("fp32", "bf16")
    )
    assert_healthy(trainprobe.compare(*runs))


def test_step_that_an_exception_ends_is_not_blamed_for_its_unclipped_gradients(tmp_path):
    def clipped(fails):
        def backward(loss, optimizer):
            loss.backward()
            if fails:
                raise TimeoutError
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01)
            optimizer.step()

        return backward

    reference = train(tmp_path / "reference", backward=clipped(False), steps=1)
    with pytest.raises(TimeoutError):
        train(tmp_path / "suspect", backward=clipped(True), steps=1)
    assert trainprobe.compare(reference, tmp_path / "suspect").status == "inconclusive"


def test_bias_that_adam_moves_by_noise_is_no_cause_after_unseen_steps(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 5))

    verdict = compare(tmp_path, {"precision": "fp64"}, build=build, steps=6, steps_recorded=5)
    assert verdict.culprit is None, verdict


def keeps_gradients(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad = lambda: None


@in_both_precisions
@pytest.mark.parametrize("in_suspect", [True, False])
def test_a_missing_zero_grad_is_one_cause(tmp_path, precision, in_suspect):
    sides = [{}, {"backward": keeps_gradients}][:: 1 if in_suspect else -1]
    verdict = compare(tmp_path, {**sides[1], "precision": precision}, sides[0])
    assert_blames(verdict, "head" if in_suspect else "embed", "backward", "accumulation", step=1)
    assert ("which the reference has cleared" in verdict.culprit.reason) == in_suspect
    assert verdict.further == ()
    assert verdict.culprit.repeats == 10  # eleven modules have weights


class Sliced(nn.Linear):
    def forward(self, x, keep=0):
        return super().forward(x[-keep:])


def test_an_argument_that_only_one_run_passes_is_named_and_tensors_are_asked_for_once(tmp_path):
    for name, keywords in ("reference", {"keep": 1}), ("suspect", {}):
        torch.manual_seed(0)
        model = Sliced(4, 4)
        with trainprobe.record(model, tmp_path / name, tensors="*"):
            model(torch.randn(3, 4), **keywords)
    culprit = trainprobe.compare(tmp_path / "reference", tmp_path / "suspect").culprit
    assert "only the reference passes keep=1 to the model" in culprit.details
    assert culprit.save_with == ""
