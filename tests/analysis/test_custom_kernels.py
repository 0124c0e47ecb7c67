"""Custom operators in bf16: a few percent of error is found, and their own rounding is not."""

import pytest
import torch

import trainprobe
from support import custom_kernels, toy
from support.custom_kernels import KERNELS, Build, custom_operator, last_rows, noisy, record, scaled

FP32, BF16 = torch.float32, torch.bfloat16


def compare(folder, name, reference_dtype, build, **options):
    kernel = custom_operator(name)
    reference = record(folder / "reference", kernel, reference_dtype, **options)
    return trainprobe.compare(reference, record(folder / "suspect", kernel, BF16, build, **options))


@pytest.mark.heavy(but={"name": ["pool"], "reference": [FP32], "phase": ["backward"]})
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("reference", [FP32, BF16], ids=str)
@pytest.mark.parametrize("name", ["pool", "rms_norm", "swiglu", "scan"])
@pytest.mark.parametrize("fault", [scaled(1.05), noisy(0.15)], ids=["factor", "noise"])
def test_a_wrong_kernel_is_found(tmp_path, name, reference, phase, fault):
    verdict = compare(tmp_path, name, reference, Build(**{phase: fault}))
    toy.assert_blames(verdict, "1", phase)
    assert verdict.culprit.kind == "operator"


@pytest.mark.heavy
@pytest.mark.parametrize("fault", [noisy(0.05), last_rows(0.8)], ids=["noise", "last rows"])
def test_on_equal_inputs_only_its_own_rounding_is_allowed(tmp_path, fault):
    verdict = compare(tmp_path, "layer_norm", BF16, Build(backward=fault))
    toy.assert_blames(verdict, "1", "backward")
    assert verdict.culprit.error_in == 0


@pytest.mark.heavy
def test_a_factor_shows_in_the_norm_however_noisy_the_gradient_is(tmp_path):
    verdict = compare(tmp_path, "pool", FP32, Build(backward=scaled(0.95)), relu=True)
    toy.assert_blames(verdict, "1", "backward")
    assert verdict.culprit.error_in > 0.02


@pytest.mark.heavy
@pytest.mark.parametrize("fp32_inside", [True, False])
@pytest.mark.parametrize("inputs", [{}, {"gain": 0.05}, {"gain": 5}], ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_a_healthy_kernel_passes(tmp_path, name, inputs, fp32_inside):
    assert compare(tmp_path, name, FP32, Build(fp32_inside), **inputs).passed


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["layer_norm", "difference", "softmax", "mixing"])
def test_taking_off_an_offset_is_no_fault(tmp_path, name):
    assert compare(tmp_path, name, FP32, Build(fp32_inside=False), offset=10).passed


@pytest.mark.heavy
def test_ties_that_a_kernels_own_rounding_makes_are_no_fault(tmp_path):
    assert compare(tmp_path, "max_pool", BF16, Build(fp32_inside=False), gain=0.05).passed


@pytest.mark.heavy
def test_a_gradient_that_cancels_is_not_blamed_and_the_report_says_so(tmp_path):
    verdict = compare(tmp_path, "layer_norm", FP32, Build(), last=True, gain=0.05)
    assert verdict.culprit is None
    assert "fused.my_layer_norm_bwd adds an error of over 5%. Its bound is wide" in str(verdict)


def eager_and_fused(folder, monkeypatch, build):
    """The layer before the kernel is called on a line of other text in each run."""

    def eager(block, x):
        hidden = block.up(block.norm(x))
        return x + block.down(KERNELS["swiglu"](hidden, block.gain))

    def fused(block, x):
        return x + block.down(custom_operator("swiglu")(block.up(block.norm(x)), block.gain))

    def using(forward):
        def change(model):
            model.blocks[0].gain = torch.nn.Parameter(torch.ones(2 * toy.WIDTH))
            toy.rewrite(model.blocks[0], forward)

        return change

    ours = {"change": using(fused), "precision": "bf16"}
    monkeypatch.setattr(custom_kernels, "_build", [build])
    return toy.compare(folder, ours, {"change": using(eager)}, build=lambda: toy.Toy(1), steps=1)


def test_a_wrong_backward_kernel_is_blamed_against_eager_code(tmp_path, monkeypatch):
    verdict = eager_and_fused(tmp_path, monkeypatch, Build(backward=lambda x: x.flip(0)))
    toy.assert_blames(verdict, "blocks.0", "backward")
    assert verdict.culprit.op == "fused.my_swiglu_bwd"


@pytest.mark.heavy
def test_a_right_one_passes_against_eager_code(tmp_path, monkeypatch):
    toy.assert_healthy(eager_and_fused(tmp_path, monkeypatch, Build()))
