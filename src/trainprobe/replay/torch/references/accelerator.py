"""PyTorch's own attention and normalization kernels that run only on an accelerator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainprobe.replay.torch.references import normalization
from trainprobe.replay.torch.references.attention import Attention, causal
from trainprobe.replay.torch.references.limits import Unsupported

Results = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class _AttentionKernel:
    """A backend of scaled_dot_product_attention, described by where it differs from the others."""

    # Where is_causal anchors its diagonal when queries and keys differ in number.
    bottom_right: bool = False
    empty_rows_are_zero: bool = False
    # Other backends pad the log-sum-exp, or change its shape between releases.
    plain_logsumexp: bool = False

    def forward(self, **arguments: Any) -> Results:
        out, logsumexp = self._attention(**arguments).forward()
        # The log-sum-exp that a kernel stores for a row without keys is its own convention.
        predicted = self.plain_logsumexp and not logsumexp.isneginf().any()
        return out, logsumexp if predicted else None

    def backward(
        self,
        *,
        out: Tensor,
        grad_input_mask: Sequence[bool] = (True, True, True),
        **arguments: Any,
    ) -> Results:
        grad = arguments["grad_out_" if "grad_out_" in arguments else "grad_out"]
        gradients = self._attention(**arguments).backward(
            grad, out, of_bias=any(grad_input_mask[3:])
        )
        return _wanted(gradients, grad_input_mask)

    def _attention(
        self,
        *,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float,
        is_causal: bool,
        scale: float | None = None,
        attn_bias: Tensor | None = None,
        **rest: Any,
    ) -> Attention:
        if dropout_p > 0:
            raise Unsupported("dropout draws its mask inside the kernel")
        if query.is_nested or query.dim() != 4:
            raise Unsupported("nested or packed sequences have no reference")
        if any(rest.get(f"{name}_descale") is not None for name in "qkv"):
            raise Unsupported("quantized attention has no reference")
        if attn_bias is not None and not attn_bias.is_floating_point():
            raise Unsupported("the bias is not a floating tensor")
        band = causal(query.shape[2], key.shape[2], bottom_right=self.bottom_right)
        return Attention(
            query,
            key,
            value,
            scale=query.shape[3] ** -0.5 if scale is None else scale,
            bias=attn_bias,
            band=band if is_causal else None,
            empty_rows_are_zero=self.empty_rows_are_zero,
        )


def _wanted(results: Sequence[Tensor | None], mask: Sequence[bool]) -> Results:
    return tuple(result if keep else None for result, keep in zip(results, mask, strict=False))


def fused_rms_norm(
    *,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    eps: float | None,
    **_: Any,
) -> Results:
    # The default is the epsilon of the kernel's accumulator, not of the copy that arrives here.
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return normalization.rms_norm(input, weight, len(normalized_shape), eps)


def fused_rms_norm_backward(
    *,
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: Sequence[bool],
    **_: Any,
) -> Results:
    d_input, d_weight = normalization.rms_norm_backward(
        grad_out, input, weight, len(normalized_shape), rstd
    )
    return _wanted((d_input, None if weight is None else d_weight), output_mask)


def batch_norm(
    *,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    exponential_average_factor: float,
    epsilon: float,
    **_: Any,
) -> Results:
    """In training this writes the running statistics, although the schema does not say so."""
    if not training:
        if running_mean is None or running_var is None:
            raise Unsupported("evaluation needs running statistics")
        rstd = (running_var + epsilon).rsqrt()
        return (normalization.batch_norm(input, weight, bias, running_mean, rstd),)
    count = input.numel() // input.shape[1]
    if count < 2:
        raise Unsupported("the unbiased variance of one value is not defined")
    mean, variance = normalization.channel_moments(input)
    for running, latest in (running_mean, mean), (running_var, variance * (count / (count - 1))):
        if running is not None:
            running.lerp_(latest.to(running.dtype), exponential_average_factor)
    rstd = (variance + epsilon).rsqrt()
    return normalization.batch_norm(input, weight, bias, mean, rstd), mean, rstd


def batch_norm_backward(
    *,
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    save_mean: Tensor | None,
    save_var: Tensor | None,
    epsilon: float,
    **_: Any,
) -> Results:
    # Despite its name, save_var holds 1 / sqrt(variance + epsilon).
    if save_mean is None or save_var is None:
        save_mean, variance = normalization.channel_moments(input)
        save_var = (variance + epsilon).rsqrt()
    return normalization.batch_norm_backward(grad_output, input, weight, save_mean, save_var)


_ATTENTION_KERNELS = {
    "aten._scaled_dot_product_flash_attention": _AttentionKernel(
        bottom_right=True, empty_rows_are_zero=True, plain_logsumexp=True
    ),
    "aten._scaled_dot_product_efficient_attention": _AttentionKernel(empty_rows_are_zero=True),
    "aten._scaled_dot_product_cudnn_attention": _AttentionKernel(),
    "aten._scaled_dot_product_fused_attention_overrideable": _AttentionKernel(),
}

REFERENCES: dict[str, Callable[..., Any]] = {
    **{name: kernel.forward for name, kernel in _ATTENTION_KERNELS.items()},
    **{f"{name}_backward": kernel.backward for name, kernel in _ATTENTION_KERNELS.items()},
    "aten._fused_rms_norm": fused_rms_norm,
    "aten._fused_rms_norm_backward": fused_rms_norm_backward,
    "aten.cudnn_batch_norm": batch_norm,
    "aten.cudnn_batch_norm_backward": batch_norm_backward,
    "aten.miopen_batch_norm": batch_norm,
    "aten.miopen_batch_norm_backward": batch_norm_backward,
}
