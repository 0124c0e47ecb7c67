"""The backward of kernels whose own backward kernels a dispatch mode does not see.

Each takes the gradient of the first result, and then the forward kernel's arguments. It returns
their gradients in that order. A masked element is one that the kernel is free to choose.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainprobe.replay.invocation import Array, CannotRunError
from trainprobe.replay.mindspore.references import layers, pointwise, sums, windows


def _spread(share: Callable[[Array, Any], Any]) -> Callable[..., Any]:
    """The backward of a reduction, in whose result each element has a `share`."""

    def backward(dy: Array, x: Array, axis: Any = None, *_: Any) -> Any:
        over = sums.axes(axis) if x.ndim else None
        dy = dy.reshape(x.sum(over, keepdims=True).shape)
        return np.broadcast_to(dy * share(x, over), x.shape)

    return backward


def _shared(chosen: Array, over: Any) -> Any:
    return chosen / chosen.sum(over, keepdims=True)


def _unbroadcast(gradient: Array, like: Any) -> Any:
    gradient = gradient.sum(tuple(range(gradient.ndim - np.ndim(like))))
    return gradient.sum(tuple(i for i, n in enumerate(np.shape(like)) if n == 1), keepdims=True)


def _bias_add(dy: Array, x: Any, bias: Any, data_format: Any) -> Any:
    layers.require_channels_first(data_format)
    return dy, dy.sum((0, *range(2, dy.ndim)))


def _softmax(dy: Array, x: Array, axis: Any) -> Any:
    y = np.exp(layers.log_softmax(x, axis))
    return y * (dy - (dy * y).sum(axis, keepdims=True))


def _log_softmax(dy: Array, x: Array, axis: int) -> Any:
    return dy - np.exp(layers.log_softmax(x, axis)) * dy.sum(axis, keepdims=True)


def _through_normalizing(pull: Array, x: Array, over: tuple[int, ...], epsilon: float) -> Any:
    y = layers.normalized(x, over, epsilon)
    kept = pull - pull.mean(over, keepdims=True) - y * (pull * y).mean(over, keepdims=True)
    return kept / np.sqrt(x.var(over, keepdims=True) + epsilon), y


def _layer_norm(
    dy: Array, x: Array, gamma: Array, beta: Any, first: int, _: int, eps: float
) -> Any:
    dx, y = _through_normalizing(dy * gamma, x, tuple(range(first % x.ndim, x.ndim)), eps)
    others = tuple(range(x.ndim - gamma.ndim))
    return dx, (dy * y).sum(others), dy.sum(others)


def _batch_norm(dy: Array, x: Array, weight: Array, bias: Any, *rest: Any) -> Any:
    mean, variance, is_training, epsilon, _, data_format = rest
    layers.require_channels_first(data_format)
    others, pull = (0, *range(2, x.ndim)), dy * layers.by_channel(weight, x)
    if is_training:
        dx, y = _through_normalizing(pull, x, others, epsilon)
    else:
        spread = np.sqrt(layers.by_channel(variance, x) + epsilon)
        dx, y = pull / spread, (x - layers.by_channel(mean, x)) / spread
    return dx, (dy * y).sum(others), dy.sum(others)


def _gather(dy: Array, x: Array, indices: Array, axis: Any, batch_dims: int = 0) -> Any:
    if batch_dims:
        raise CannotRunError("its reference does not cover batch_dims")
    gradient = np.zeros(x.shape)
    np.add.at(gradient, (*[slice(None)] * (int(axis) % x.ndim), indices), dy)  # type: ignore[arg-type]
    return gradient


def _convolution(
    dy: Array,
    x: Array,
    weight: Array,
    *,
    pad_mode: Any,
    pad: Any,
    stride: Any,
    dilation: Any,
    data_format: Any,
) -> Any:
    layers.require_channels_first(data_format)
    groups, width = x.shape[1] // weight.shape[1], weight.shape[1]
    window = windows.Window(x, weight.shape[2:], stride, pad_mode, pad, dilation)
    dx, dw = window.padded(np.zeros(x.shape), 0), np.zeros(weight.shape)
    padded, dy = window.padded(x, 0), dy.reshape(len(x), groups, len(weight) // groups, -1)
    for place, tap in window.taps():
        met = padded[tap].reshape(len(x), groups, width, -1)
        dw[place] = (dy @ met.swapaxes(2, 3)).sum(0).reshape(-1, width)
        weights = weight[place].reshape(groups, -1, width)
        dx[tap] += (weights.swapaxes(1, 2) @ dy).reshape(dx[tap].shape)
    return window.cropped(dx), dw


def _max_pool(
    dy: Array, x: Array, *, kernel_size: Any, strides: Any, pad_mode: Any, data_format: Any
) -> Any:
    layers.require_channels_first(data_format)
    window = windows.Window(x, kernel_size, strides, pad_mode)
    padded, largest = window.padded(x, -np.inf), window.largest(x)
    winners = sum(padded[tap] == largest for _, tap in window.taps())
    dx, is_tied = np.zeros(padded.shape), np.zeros(padded.shape, bool)
    for _, tap in window.taps():
        dx[tap] += np.where(padded[tap] == largest, dy, 0)
        is_tied[tap] |= (padded[tap] == largest) & (winners > 1)
    return np.ma.masked_array(window.cropped(dx), window.cropped(is_tied))


def _average_pool(dy: Array, x: Array, size: Any, strides: Any, mode: Any, data_format: Any) -> Any:
    layers.require_channels_first(data_format)
    window = windows.Window(x, size, strides, mode)
    dx, shares = window.padded(np.zeros(x.shape), 0), dy / window.total(np.ones(x.shape))
    for _, tap in window.taps():
        dx[tap] += shares
    return window.cropped(dx)


REFERENCES: dict[str, Callable[..., Any]] = {
    "Sqrt": lambda dy, x: dy / (2 * np.sqrt(x)),
    "Rsqrt": lambda dy, x: -dy / (2 * x**1.5),
    "Reciprocal": lambda dy, x: -dy / (x * x),
    "RealDiv": lambda dy, a, b: (_unbroadcast(dy / b, a), _unbroadcast(-dy * a / b**2, b)),
    "Tril": lambda dy, x, *, diagonal: np.tril(dy, diagonal),
    "Elu": lambda dy, x, alpha: dy * np.where(x > 0, 1, alpha * np.exp(x)),
    "ReLU6": lambda dy, x: np.where((x > 0) & (x <= 6), dy, 0),
    "Softplus": lambda dy, x: dy * pointwise.sigmoid(x),
    "CumSum": lambda dy, x, axis, exclusive, reverse: sums.running_sum(
        dy, axis, exclusive, not reverse
    ),
    "ReduceSum": _spread(lambda x, over: 1.0),
    "ReduceMean": _spread(lambda x, over: x.sum(over).size / x.size),
    "Max ReduceMax": _spread(lambda x, over: _shared(x == x.max(over, keepdims=True), over)),
    "Min ReduceMin": _spread(lambda x, over: _shared(x == x.min(over, keepdims=True), over)),
    "BiasAdd": _bias_add,
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "LayerNorm": _layer_norm,
    "BatchNorm": _batch_norm,
    "Gather": _gather,
    "Conv2D": _convolution,
    "MaxPool": _max_pool,
    "AvgPool": _average_pool,
}
