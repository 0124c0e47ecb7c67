import pytest

from trainprobe.operators import Role, lookup
from trainprobe.operators.attention import common_arguments, common_name, main_results, scale_of


@pytest.mark.parametrize(
    ("kernel", "argument"),
    [
        ("_scaled_dot_product_efficient_attention_backward", "grad_out_"),
        ("_scaled_dot_product_cudnn_attention_backward", "grad_out"),
        ("_flash_attn_varlen_backward", "dout"),
        ("npu_fusion_attention_grad", "dy"),
        ("FlashAttentionScoreGrad", "input3"),
    ],
)
def test_every_vendors_gradient_has_one_name(kernel, argument):
    assert Role.ATTENTION in lookup(kernel).roles
    assert common_name(kernel, argument) == "gradient"


def test_mindspores_output_follows_its_statistics():
    results = ["out0", "out1", "out2", "out3"]
    assert list(main_results("FlashAttentionScore", results, is_backward=False)) == ["out3"]
    assert common_arguments("FlashAttentionScore", {"input12": 0.5}) == {"scale": 0.5}


def test_the_default_scale_is_that_of_one_head():
    merged = scale_of((2, 9, 64), {"input_layout": "BSH", "head_num": 4})
    assert merged == scale_of((2, 4, 9, 16), {"scale": None}) == 0.25
