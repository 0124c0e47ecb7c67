"""The attention kernels of all vendors are one operator."""

from functools import partial

import pytest
import torch

import trainprobe
from support import toy
from support.attention_kernels import ATTENTION, record
from support.custom_kernels import noisy, scaled

FP32, BF16 = torch.float32, torch.bfloat16


def compare(folder, theirs, ours, dtype=BF16, faults=None, **options):
    reference = record(folder / "reference", ATTENTION[theirs], dtype, **options)
    suspect = record(folder / "suspect", ATTENTION[ours], BF16, **options, **faults or {})
    return trainprobe.compare(reference, suspect)


@pytest.mark.heavy(but={"gradient": ["dv"], "factor": [1.15], "theirs": ["plain"]})
@pytest.mark.parametrize("factor", [-1, 3, 1.15])
@pytest.mark.parametrize("gradient", ["dq", "dk", "dv"])
@pytest.mark.parametrize("theirs", ["plain", "sdpa", "BSH"])
def test_a_wrong_gradient_is_placed_on_the_attention(tmp_path, theirs, gradient, factor):
    verdict = compare(tmp_path, theirs, "flash-attn", faults={gradient: scaled(factor)})
    toy.assert_blames(verdict, "1", "backward")
    assert verdict.culprit.op == "vendor._flash_attn_backward"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "kernels", [("sdpa", "BNSD"), ("flash-attn", "BSND"), ("BSH", "flash-attn")]
)
def test_kernels_with_one_order_of_elements_are_paired(tmp_path, kernels):
    verdict = compare(tmp_path, *kernels, faults={"dk": noisy(0.15)})
    toy.assert_blames(verdict, "1", "backward")
    assert verdict.culprit.kind == "operator"


@pytest.mark.heavy
@pytest.mark.parametrize("scores", [{}, {"gain": 5}, {"shared": 3}], ids=str)
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("theirs", ["plain", "sdpa"])
@pytest.mark.parametrize("ours", ["flash-attn", "BNSD", "BSH", "SBH"])
def test_healthy_kernels_pass(tmp_path, theirs, ours, dtype, scores):
    assert compare(tmp_path, theirs, ours, dtype, **scores).passed


@pytest.mark.heavy
def test_another_scale_is_named_whatever_the_vendor_calls_it(tmp_path):
    reference = record(tmp_path / "reference", ATTENTION["sdpa"], BF16)
    suspect = record(tmp_path / "suspect", partial(ATTENTION["BNSD"], scale=0.125), BF16)
    verdict = trainprobe.compare(reference, suspect)
    toy.assert_blames(verdict, "0", "forward")
    assert verdict.culprit.reason == "scale is 0.125 here and 0.1768 in the reference"


@pytest.mark.heavy(but={"name": ["flash-attn"]})
@pytest.mark.parametrize("name", ["flash-attn", "BNSD"])
def test_what_a_kernel_leaves_uninitialised_is_not_compared(tmp_path, name):
    assert compare(tmp_path, name, name).status == "identical"
    assert trainprobe.find_nonfinite(tmp_path / "suspect").passed


@pytest.mark.heavy
def test_a_nan_in_backward_is_not_put_down_to_the_infinite_padding(tmp_path):
    run = record(tmp_path, ATTENTION["flash-attn"], BF16, dq=scaled(torch.nan))
    verdict = trainprobe.find_nonfinite(run)
    toy.assert_blames(verdict, "1", "backward")
    assert "from finite inputs" in verdict.culprit.reason
