"""Measures of a training's health. None draws random numbers or waits for a device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainprobe.capture.monitor.health import BOUNDS, ITERATIONS, intervals, underflow_limits

_QUERIES = 128  # of one sample, evenly spread


def _share(flags: Tensor) -> Tensor:
    return flags.sum() / flags.numel()


def underflow(tensor: Tensor) -> dict[str, Tensor]:
    """The share of elements that a cast would turn to zero. 8-bit dtypes are scaled per tensor."""
    sizes = tensor.float().abs()
    largest, is_real = sizes.max(), sizes > 0
    limits = underflow_limits(largest)
    return {name: _share(is_real & (sizes <= limit)) for name, limit in limits.items()}


def histogram(tensor: Tensor, bounds: Sequence[float] = BOUNDS) -> dict[str, Tensor]:
    values = tensor.float()
    return intervals(bounds, lambda bound: _share(values <= bound))


def agreement(gradient: Tensor, momentum: Tensor) -> dict[str, Tensor]:
    return {"agreement": _share(gradient.sign().flatten() == momentum.sign().flatten())}


def spectrum(weight: Tensor) -> dict[str, Tensor]:
    """By power iteration, which can only fall short of the spectral norm."""
    matrix = weight.float().flatten(1)
    vector = (
        torch.arange(1, matrix.shape[1] + 1, device=matrix.device).float().sqrt().mul(1e3).sin()
    )
    for _ in range(ITERATIONS):
        vector = matrix.T @ _unit(matrix @ _unit(vector))
    largest = vector.norm()
    ratio = matrix.norm() / largest.clamp_min(1e-30)  # adapters start at zero
    return {"spectral_norm": largest, "stable_rank": ratio.square()}


def spread(inputs: Tensor) -> dict[str, Tensor]:
    """The standard deviation over the last dimension, averaged over the others."""
    return {"spread": inputs.float().std(dim=-1, correction=0).mean()}


def similarity(output: Tensor) -> dict[str, Tensor]:
    """The mean cosine between different tokens of a sample, given as [batch, tokens, width]."""
    count = output.shape[1]
    total = _unit(output.float()).sum(dim=1).square().sum(dim=-1).mean()
    return {"token_similarity": (total - count) / (count * (count - 1))}


def of_probabilities(probabilities: Tensor) -> dict[str, Tensor]:
    rows = probabilities.float()
    entropy = -(rows * rows.clamp_min(1e-30).log()).sum(dim=-1)
    return {"entropy": entropy.nanmean(), "softmax_max": rows.amax(dim=-1).nanmean()}


def of_attention(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> dict[str, Tensor]:
    """The tensors are [batch, heads, tokens, width]. Only the first sample is scored."""
    length, stride = query.shape[-2], -(-query.shape[-2] // _QUERIES)
    queries, keys = query[0, :, ::stride].float(), key[0].float()
    keys = keys.repeat_interleave(len(queries) // len(keys), dim=0)
    scores = queries @ keys.mT * (scale or query.shape[-1] ** -0.5)
    if mask is not None:
        mask = mask.expand(*query.shape[:-1], key.shape[-2])[0, :, ::stride]
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    if is_causal:
        places = torch.arange(max(length, key.shape[-2]), device=query.device)
        is_later = places[: key.shape[-2]] > places[:length:stride, None]
        scores = scores.masked_fill(is_later, -math.inf)
    return of_probabilities(scores.softmax(dim=-1))


def _unit(vectors: Tensor) -> Tensor:
    return torch.div(vectors, vectors.norm(dim=-1, keepdim=True).clamp_min(1e-30))
