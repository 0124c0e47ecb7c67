"""RMS and batch normalization, and their gradients."""

import torch
from torch import Tensor


def _wide(x: Tensor) -> Tensor:
    # Squares and long sums overflow float16 at ordinary magnitudes, so no kernel keeps them there.
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor | None, axes: int, eps: float) -> tuple[Tensor, Tensor]:
    """Normalizes the last `axes` axes. Also returns 1 / RMS, with those axes kept."""
    rstd = (_wide(x).square().mean(tuple(range(-axes, 0)), keepdim=True) + eps).rsqrt()
    y = (x * rstd).to(x.dtype)
    return (y if weight is None else y * weight).to(x.dtype), rstd


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, axes: int, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    rstd = rstd.reshape(*x.shape[:-axes], *[1] * axes)
    unit = x * rstd
    d_unit = grad if weight is None else grad * weight
    along = (d_unit * unit).mean(tuple(range(-axes, 0)), keepdim=True)
    d_x = (d_unit - unit * along) * rstd
    return d_x.to(x.dtype), (grad * unit).sum_to_size(x.shape[-axes:])


def channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance."""
    variance, mean = torch.var_mean(_wide(x), _other_axes(x), correction=0)
    return mean, variance


def batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, mean: Tensor, rstd: Tensor
) -> Tensor:
    y = (x - _by_channel(mean, x)) * _by_channel(rstd * weight, x)
    return (y if bias is None else y + _by_channel(bias, x)).to(x.dtype)


def batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients in training, where the mean and variance depend on x."""
    unit = (x - _by_channel(mean, x)) * _by_channel(rstd, x)
    d_weight = _wide(grad * unit).sum(_other_axes(x))
    d_bias = _wide(grad).sum(_other_axes(x))
    count = x.numel() // x.shape[1]
    through_moments = (_by_channel(d_bias, x) + unit * _by_channel(d_weight, x)) / count
    d_x = (grad - through_moments) * _by_channel(rstd * weight, x)
    return d_x.to(x.dtype), d_weight.to(weight.dtype), d_bias.to(weight.dtype)


def _other_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.dim()))


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))
