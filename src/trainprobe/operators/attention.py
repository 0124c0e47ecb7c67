"""What the attention kernels of all vendors have in common, under one set of names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_SPELLINGS = {
    "gradient": "grad_out grad_out_ grad_output dout dy do",
    "query": "query q",
    "key": "key k",
    "value": "value v",
    "out": "out output attention_in o",
    "scale": "scale scale_value softmax_scale sm_scale",
    "is_causal": "is_causal causal",
}
_COMMON = {each: name for name, spellings in _SPELLINGS.items() for each in spellings.split()}
_MASKS = ("mask", "bias", "pse", "shift", "alibi")
# MindSpore's kernels have no schema, so their arguments are recorded as input0 and so on.
_SETTINGS = "head_num keep_prob scale pre_tokens next_tokens inner_precise input_layout"
_POSITIONS = {
    "FlashAttentionScore": "query key value real_shift drop_mask padding_mask attn_mask prefix "
    f"actual_seq_qlen actual_seq_kvlen {_SETTINGS}",
    "FlashAttentionScoreGrad": "query key value dy pse_shift drop_mask padding_mask atten_mask "
    "softmax_max softmax_sum softmax_in attention_in prefix actual_seq_qlen actual_seq_kvlen "
    f"{_SETTINGS}",
}
_MAIN_RESULT = {"FlashAttentionScore": "out3"}  # it follows the softmax's statistics
_GRADIENTS = ("dq", "dk", "dv")


def common_name(kernel: str, argument: str) -> str:
    """Returns "gradient" for Ascend's `dy`. An argument of one vendor keeps its name."""
    names, position = _POSITIONS.get(kernel, "").split(), argument.removeprefix("input")
    if position.isdecimal() and int(position) < len(names):
        argument = names[int(position)]
    return _COMMON.get(argument, argument)


def is_mask(name: str) -> bool:
    return any(word in name for word in _MASKS)


def common_arguments(kernel: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {common_name(kernel, name): value for name, value in arguments.items()}


def main_results(kernel: str, results: Sequence[str], is_backward: bool) -> Iterable[str]:
    """The output, or the gradients of query, key and value. The rest is a vendor's own."""
    if is_backward:
        return _GRADIENTS if set(_GRADIENTS) <= set(results) else results[:3]
    return [_MAIN_RESULT[kernel]] if _MAIN_RESULT.get(kernel) in results else results[:1]


def head_width(query: Sequence[int], arguments: Mapping[str, Any]) -> int:
    """In the layouts BSH and SBH, the last dimension holds all heads."""
    heads = arguments.get("head_num")
    is_merged = arguments.get("input_layout") in ("BSH", "SBH") and isinstance(heads, int)
    return max(query[-1] // heads, 1) if is_merged and heads else query[-1]


def scale_of(query: Sequence[int], arguments: Mapping[str, Any]) -> float:
    scale = arguments.get("scale")
    return float(scale if isinstance(scale, int | float) else head_width(query, arguments) ** -0.5)
