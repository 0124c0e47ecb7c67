"""Ascend's fused normalization, rotary, activation, softmax and optimizer operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainprobe.replay.torch.references import normalization
from trainprobe.replay.torch.references.limits import Unsupported

# The softmax kernel's stand-in for minus infinity, so a row that is all masked comes out uniform.
_MASKED_LOGIT = -10000.0
_FAST_GELU_GAIN = 1.702


def matmul_backward(
    *, grad: Tensor, self: Tensor, other: Tensor, mask: list[bool], **_: Any
) -> tuple[Tensor | None, Tensor | None]:
    """PyTorch has it for nested tensors alone. On Ascend, each Linear without a bias runs it."""
    if min(self.dim(), other.dim()) < 2:
        raise Unsupported("a product with a vector has no reference")
    if other.dim() == 2:
        return (
            grad @ other.mT if mask[0] else None,
            self.flatten(0, -2).mT @ grad.flatten(0, -2) if mask[1] else None,
        )
    if self.shape[:-2] != other.shape[:-2]:
        raise Unsupported("the kernel chooses whether to add up over a broadcast batch")
    return grad @ other.mT if mask[0] else None, self.mT @ grad if mask[1] else None


def rms_norm(
    *, self: Tensor, gamma: Tensor, epsilon: float = 1e-6, **_: Any
) -> tuple[Tensor, Tensor]:
    return normalization.rms_norm(self, gamma, gamma.dim(), epsilon)


def rms_norm_backward(
    *, dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor, **_: Any
) -> tuple[Tensor, Tensor]:
    return normalization.rms_norm_backward(dy, self, gamma, gamma.dim(), rstd)


def add_rms_norm(
    *, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6, **_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    total = x1 + x2
    return *normalization.rms_norm(total, gamma, gamma.dim(), epsilon), total


def _quarter_turn(x: Tensor, mode: str) -> Tensor:
    """Takes each pair (a, b) of features to (-b, a). The mode says which features pair up."""
    if mode not in ("half", "interleave"):
        raise Unsupported(f"the rotary mode {mode!r} has no reference")
    shape, axis = ((2, -1), -2) if mode == "half" else ((-1, 2), -1)
    a, b = x.unflatten(-1, shape).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def rotary_mul(
    *,
    self: Tensor,
    r1: Tensor,
    r2: Tensor,
    rotary_mode: str = "half",
    rotate: Tensor | None = None,
    **_: Any,
) -> Tensor:
    turned = _quarter_turn(self, rotary_mode) if rotate is None else self @ rotate.to(self.dtype)
    return (self * r1 + turned * r2).to(self.dtype)


def rotary_mul_backward(
    *, grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", **_: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    # The transpose of a quarter turn is its negative.
    d_self = (grad * r1 - _quarter_turn(grad * r2, rotary_mode)).to(self.dtype)
    # The kernel may leave the tables' gradients unwritten unless both tables require one.
    if not (r1.requires_grad and r2.requires_grad):
        return d_self, None, None
    d_r1 = (grad * self).sum_to_size(r1.shape)
    d_r2 = (grad * _quarter_turn(self, rotary_mode)).sum_to_size(r2.shape)
    return d_self, d_r1, d_r2


def _swish_slope(x: Tensor) -> Tensor:
    """The derivative of x * sigmoid(x)."""
    return x.sigmoid() * (1 + x * (-x).sigmoid())


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    if x.shape[dim] % 2:
        raise Unsupported("the axis to be halved has an odd length")
    return x.tensor_split(2, dim)


def swiglu(*, self: Tensor, dim: int = -1, **_: Any) -> Tensor:
    gate, signal = _halves(self, dim)
    return gate * gate.sigmoid() * signal


def swiglu_backward(*, grad_output: Tensor, self: Tensor, dim: int = -1, **_: Any) -> Tensor:
    gate, signal = _halves(self, dim)
    d_gate = grad_output * signal * _swish_slope(gate)
    return torch.cat([d_gate, grad_output * gate * gate.sigmoid()], dim)


def fast_gelu(*, self: Tensor, **_: Any) -> Tensor:
    return self * (_FAST_GELU_GAIN * self).sigmoid()


def fast_gelu_backward(*, grad: Tensor, self: Tensor, **_: Any) -> Tensor:
    return grad * _swish_slope(_FAST_GELU_GAIN * self)


def _softmax_mask(mask: Tensor, fixed_triu_mask: bool) -> Tensor:
    if fixed_triu_mask:
        raise Unsupported("fixed_triu_mask is documented as reserved")
    return mask.bool()


def scaled_masked_softmax(
    *, x: Tensor, mask: Tensor, scale: float = 1.0, fixed_triu_mask: bool = False, **_: Any
) -> Tensor:
    return torch.where(_softmax_mask(mask, fixed_triu_mask), _MASKED_LOGIT, x * scale).softmax(-1)


def scaled_masked_softmax_backward(
    *, y_grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool, **_: Any
) -> Tensor:
    d_logits = y * (y_grad - (y_grad * y).sum(-1, keepdim=True))
    return torch.where(_softmax_mask(mask, fixed_triu_mask), 0.0, d_logits * scale)


def _advance_moments(
    state: dict[str, Any], grad: Tensor, beta1: float, beta2: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the parameter and its updated moments. These out= arguments are also inputs."""
    if any(state.get(name) is None for name in ("var", "m", "v")):
        raise Unsupported("only the out= form carries the parameter and its moments")
    state["m"].mul_(beta1).add_(grad, alpha=1 - beta1)
    state["v"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    return state["var"], state["m"], state["v"]


def _bias_corrections(*powers: float) -> list[float]:
    if any(power >= 1 for power in powers):
        raise Unsupported("a beta power of 1 or more leaves the bias correction undefined")
    return [1 - power for power in powers]


def apply_adam(
    *,
    beta1_power: float,
    beta2_power: float,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    use_nesterov: bool | None = None,
    **state: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The powers are this step's, and epsilon joins the root before its bias correction."""
    first, second = _bias_corrections(beta1_power, beta2_power)
    var, m, v = _advance_moments(state, grad, beta1, beta2)
    direction = beta1 * m + (1 - beta1) * grad if use_nesterov else m
    var.sub_(direction / (v.sqrt() + epsilon), alpha=lr * second**0.5 / first)
    return var, m, v


def apply_adam_w(
    *,
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    amsgrad: bool | None = None,
    maximize: bool | None = None,
    **state: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The powers are the previous step's, so the first step passes 1."""
    if amsgrad:
        raise Unsupported("with amsgrad, the vendor's sources disagree on what v holds afterwards")
    first, second = _bias_corrections(beta1_power * beta1, beta2_power * beta2)
    var, m, v = _advance_moments(state, -grad if maximize else grad, beta1, beta2)
    var.mul_(1 - lr * weight_decay).sub_(m / ((v / second).sqrt() + epsilon), alpha=lr / first)
    return var, m, v


REFERENCES: dict[str, Callable[..., Any]] = {
    "aten.matmul_backward": matmul_backward,
    "npu.npu_rms_norm": rms_norm,
    "npu.npu_rms_norm_backward": rms_norm_backward,
    "npu.npu_add_rms_norm": add_rms_norm,
    "npu.npu_rotary_mul": rotary_mul,
    "npu.npu_rotary_mul_backward": rotary_mul_backward,
    "npu.npu_swiglu": swiglu,
    "npu.npu_swiglu_backward": swiglu_backward,
    "npu.fast_gelu": fast_gelu,
    "npu.npu_fast_gelu": fast_gelu,
    "npu.npu_fast_gelu_backward": fast_gelu_backward,
    "npu.npu_scaled_masked_softmax": scaled_masked_softmax,
    "npu.npu_scaled_masked_softmax_backward": scaled_masked_softmax_backward,
    "npu.npu_apply_adam": apply_adam,
    "npu.npu_apply_adam_w": apply_adam_w,
}
