"""Normalizations, softmax and losses."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainprobe.replay.invocation import Array, CannotRunError
from trainprobe.replay.mindspore.references.sums import axes


def require_channels_first(data_format: Any) -> None:
    if data_format not in (0, "NCHW"):
        raise CannotRunError("its reference covers only the format NCHW")


def by_channel(values: Array, like: Array) -> Array:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def log_softmax(x: Array, axis: Any, dtype: Any = None) -> Any:
    shifted = x - x.max(axes(axis), keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes(axis), keepdims=True))


def _bias_add(x: Array, bias: Array, data_format: Any) -> Any:
    require_channels_first(data_format)
    return x + by_channel(bias, x)


def normalized(x: Array, over: tuple[int, ...], epsilon: float) -> Any:
    return (x - x.mean(over, keepdims=True)) / np.sqrt(x.var(over, keepdims=True) + epsilon)


# What normalizations keep for backward differs by device, and is not predicted.
def _layer_norm(x: Array, gamma: Array, beta: Array, first: int, _: int, epsilon: float) -> Any:
    return normalized(x, tuple(range(first % x.ndim, x.ndim)), epsilon) * gamma + beta


def _layer_norm_by_shape(x: Array, shape: Any, weight: Any, bias: Any, epsilon: float) -> Any:
    weight, bias = 1 if weight is None else weight, 0 if bias is None else bias
    return _layer_norm(x, weight, bias, -len(shape), 0, epsilon)


def _group_norm(x: Array, groups: int, weight: Array, bias: Array, epsilon: float) -> Any:
    y = normalized(x.reshape(len(x), groups, -1), (2,), epsilon).reshape(x.shape)
    return y * by_channel(weight, x) + by_channel(bias, x)


def _group_norm_backward(
    dy: Array, x: Array, mean: Array, scale: Array, weight: Array, groups: int, *wanted: bool
) -> Any:
    grouped, others = (len(x), groups, -1), (0, *range(2, x.ndim))
    mean, scale = mean.reshape(grouped), scale.reshape(grouped)
    y, pull = (x.reshape(grouped) - mean) * scale, (dy * by_channel(weight, x)).reshape(grouped)
    dx = scale * (pull - pull.mean(2, keepdims=True) - y * (pull * y).mean(2, keepdims=True))
    gradients = dx.reshape(x.shape), (dy * y.reshape(x.shape)).sum(others), dy.sum(others)
    return tuple(each if kept else None for each, kept in zip(gradients, wanted, strict=True))


def _batch_norm(
    x: Array, weight: Array, bias: Array, mean: Array, variance: Array, *rest: Any
) -> Any:
    is_training, epsilon, momentum, data_format = rest
    require_channels_first(data_format)
    if is_training:
        others = 0, *range(2, x.ndim)
        y = normalized(x, others, epsilon)
        mean += momentum * (x.mean(others) - mean)
        variance += momentum * (x.var(others, ddof=int(x.size > mean.size)) - variance)
    else:
        y = (x - by_channel(mean, x)) / np.sqrt(by_channel(variance, x) + epsilon)
    return y * by_channel(weight, x) + by_channel(bias, x)


def _cross_entropy(logits: Array, labels: Array) -> Any:
    logarithms = log_softmax(logits, -1)
    return -(labels * logarithms).sum(-1), np.exp(logarithms) - labels


def _sparse_cross_entropy(logits: Array, labels: Array, *, is_grad: bool) -> Any:
    losses, gradient = _cross_entropy(logits, labels[:, None] == np.arange(logits.shape[-1]))
    return gradient / len(labels) if is_grad else losses.mean()


def _embedding(indices: Array, weight: Array, padding: Any, max_norm: Any, *_: Any) -> Any:
    if max_norm is not None:
        raise CannotRunError("its reference does not cover max_norm")
    return weight[indices]


REFERENCES: dict[str, Callable[..., Any]] = {
    "BiasAdd": _bias_add,
    "Softmax": lambda x, axis: np.exp(log_softmax(x, axis)),
    "SoftmaxBackward": lambda dy, y, dim: y * (dy - (dy * y).sum(dim, keepdims=True)),
    "LogSoftmax": log_softmax,
    "LogSoftmaxGrad": lambda y, dy, axis: dy - np.exp(y) * dy.sum(axis, keepdims=True),
    "LayerNorm LayerNormV3": _layer_norm,
    "LayerNormExt": _layer_norm_by_shape,
    "RmsNorm": lambda x, gamma, epsilon: (
        gamma * x / np.sqrt((x * x).mean(tuple(range(-gamma.ndim, 0)), keepdims=True) + epsilon)
    ),
    "GroupNorm": _group_norm,
    "GroupNormGrad": _group_norm_backward,
    "BatchNorm": _batch_norm,
    "Embedding": _embedding,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
}
