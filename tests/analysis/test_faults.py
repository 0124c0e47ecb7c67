"""Each kind of cause is found, placed and named, in fp32 and under bf16 noise."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.toy import assert_blames, compare, rewrite

in_both_precisions = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def block(forward):
    return lambda model: rewrite(model.blocks[1], forward)


def hook(change):
    return lambda model: model.blocks[1].up.register_forward_hook(lambda m, i, out: change(out))


def set_eps(model):
    model.blocks[1].norm.eps = 1e-6


def transpose(model):
    weight = model.blocks[1].up.weight.data
    weight.copy_(weight.T.reshape(weight.shape).clone())


def tie(model):
    model.blocks[2].norm.weight = model.blocks[1].norm.weight


def drop_bias(model):
    model.blocks[1].norm.bias = None


def freeze(model):
    model.blocks[1].up.weight.requires_grad_(False)


def tanh_gelu(self, x):
    return x + self.down(F.gelu(self.up(self.norm(x)), approximate="tanh"))


def silu(self, x):
    return x + self.down(F.silu(self.up(self.norm(x))))


def no_residual(self, x):
    return self.down(F.gelu(self.up(self.norm(x))))


def normed_residual(self, x):
    x = self.norm(x)
    return x + self.down(F.gelu(self.up(x)))


def without_grad(self, x):
    with torch.no_grad():
        branch = self.down(F.gelu(self.up(self.norm(x))))
    return x + branch


FAULTS = {
    "eps": (set_eps, "blocks.1.norm", "forward", "setting"),
    "gelu_form": (block(tanh_gelu), "blocks.1", "forward", "setting"),
    "activation": (block(silu), "blocks.1", "forward", "other code"),
    "removed_call": (block(no_residual), "blocks.1", "forward", "other code"),
    "wiring": (block(normed_residual), "blocks.1", "forward", "other code"),
    "factor": (hook(lambda x: x * 1.5), "blocks.1.up", "forward", "constant factor"),
    "small_factor": (hook(lambda x: x * 1.01), "blocks.1.up", "forward", None),
    "order": (hook(lambda x: x.T.reshape(x.shape)), "blocks.1.up", "forward", "layout"),
    "fp8": (
        hook(lambda x: x.to(torch.float8_e4m3fn).to(x.dtype)),
        *("blocks.1.up", "forward", "lower precision"),
    ),
    "weights": (transpose, "blocks.1.up", "parameter", "weights"),
    "missing_weight": (drop_bias, "blocks.1.norm", "parameter", "weights"),
    "tied": (tie, "blocks.2.norm", "parameter", "aliasing"),
    "frozen": (freeze, "blocks.1.up", "parameter", "requires_grad"),
    "detach": (hook(lambda x: x.detach()), "blocks.1.up", "backward", "requires_grad"),
    "no_grad": (block(without_grad), "blocks.1.down", "backward", "requires_grad"),
}


@pytest.mark.heavy(but={"precision": ["bf16"]})
@in_both_precisions
@pytest.mark.parametrize("name", FAULTS)
def test_fault_in_the_model(tmp_path, name, precision):
    change, *expected = FAULTS[name]
    verdict = compare(tmp_path, {"change": change, "precision": precision})
    assert_blames(verdict, *expected)
    assert verdict.status == "diverged" and verdict.culprit.advice
    assert not verdict.further, str(verdict)


@pytest.mark.heavy(but={"precision": ["bf16"]})
@in_both_precisions
@pytest.mark.parametrize("name", ["eps", "removed_call", "factor", "order", "weights", "frozen"])
def test_fault_at_module_depth(tmp_path, name, precision):
    change, module, phase, _ = FAULTS[name]
    verdict = compare(tmp_path, {"change": change, "precision": precision}, depth="modules")
    assert_blames(verdict, module, phase)


def test_report_names_the_line_and_both_values(tmp_path):
    verdict = compare(tmp_path, {"change": block(tanh_gelu)})
    assert verdict.culprit.file == __file__
    assert verdict.culprit.line == tanh_gelu.__code__.co_firstlineno + 1
    assert verdict.culprit.op == "aten.gelu"
    assert "approximate is 'tanh' here and 'none' in the reference" in str(verdict)


@in_both_precisions
@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_input_that_differs_in_a_later_step(tmp_path, precision, depth):
    suspect = {"data": lambda step, x: x.flip(0) if step == 2 else x, "precision": precision}
    assert_blames(
        compare(tmp_path, suspect, steps=3, depth=depth), "", "input", "input data", step=2
    )


@in_both_precisions
def test_other_random_state(tmp_path, precision):
    def reseed(step, x):
        torch.manual_seed(5)
        return x

    verdict = compare(
        tmp_path, {"data": reseed, "precision": precision}, change=hook(lambda x: F.dropout(x, 0.2))
    )
    assert_blames(verdict, "blocks.1.up", "forward", "random state")


@in_both_precisions
@pytest.mark.parametrize("factor", [0.25, 1.1])
def test_scaled_loss(tmp_path, precision, factor):
    def loss(logits, labels):
        return F.cross_entropy(logits.float(), labels) * factor

    verdict = compare(tmp_path, {"loss": loss, "precision": precision})
    assert_blames(verdict, "", "forward")
    assert verdict.culprit.line == loss.__code__.co_firstlineno + 1


@in_both_precisions
@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_optimizer_setting(tmp_path, precision, depth):
    def optimizer(parameters):
        return torch.optim.AdamW(parameters, lr=1e-3, betas=(0.9, 0.95))

    verdict = compare(tmp_path, {"optimizer": optimizer, "precision": precision}, depth=depth)
    assert_blames(verdict, "", "optimizer", "setting")
    assert "0.95 here and 0.999" in verdict.culprit.reason


class WrongBackward(torch.autograd.Function):
    factor = 1.0

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


@in_both_precisions
@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_fault_in_backward_only(tmp_path, precision, depth):
    suspect = {"change": hook(lambda x: WrongBackward.apply(x, -1.0)), "precision": precision}
    reference = {"change": hook(lambda x: WrongBackward.apply(x, 1.0))}
    assert_blames(compare(tmp_path, suspect, reference, depth=depth), "blocks.1.up", "backward")


@in_both_precisions
def test_tensor_overwritten_after_it_was_handed_on(tmp_path, precision):
    def branch(in_place):
        def forward(self, x):
            x = x * 1.0
            hidden = self.down(self.up(F.relu(x, inplace=in_place)))
            return x + hidden

        return block(forward)

    verdict = compare(
        tmp_path, {"change": branch(True), "precision": precision}, {"change": branch(False)}
    )
    assert_blames(verdict, "blocks.1", "forward", "aliasing")
    assert verdict.culprit.op == "aten.relu_"


def test_independent_causes_are_listed(tmp_path):
    def change(model):
        set_eps(model)
        rewrite(model.blocks[2], tanh_gelu)

    verdict = compare(tmp_path, {"change": change})
    assert_blames(verdict, "blocks.1.norm", "forward")
    assert [(other.module, other.op) for other in verdict.further] == [("blocks.2", "aten.gelu")]


@in_both_precisions
def test_fault_behind_renumbered_layers(tmp_path, precision):
    def change(model):
        set_eps(model)
        model.blocks.insert(0, nn.Identity())

    assert_blames(
        compare(tmp_path, {"change": change, "precision": precision}), "blocks.2.norm", "forward"
    )


def test_removed_layer(tmp_path):
    def change(model):
        del model.blocks[1]

    verdict = compare(tmp_path, {"change": change})
    assert verdict.status == "diverged"
    assert "blocks.1.norm.weight exists only in the reference" in verdict.culprit.reason


def test_new_nan_is_never_rounding(tmp_path):
    def loss(floor):
        return lambda logits, _: (logits - logits.detach()).square().add(floor).sqrt().sum()

    assert (
        compare(tmp_path, {"loss": loss(0.0)}, {"loss": loss(1e-12)}, steps=1).status == "diverged"
    )
