"""Convolution and pooling over two axes. One place of the window at a time, to spare memory."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainprobe.replay.invocation import Array
from trainprobe.replay.mindspore.references.layers import require_channels_first

_MODES = {0: "pad", 1: "same", 2: "valid"}


class Window:
    def __init__(
        self, x: Array, size: Any, stride: Any, mode: Any, pad: Any = 0, dilation: Any = 1
    ) -> None:
        self._size, self._stride, self._gaps = _pair(size), _pair(stride), _pair(dilation)
        self._lengths, reach = np.array(x.shape[2:]), (self._size - 1) * self._gaps
        mode = str(_MODES.get(mode, mode)).lower()
        self._margins = np.resize(pad if mode == "pad" else 0, (2, 2))
        if mode == "same":
            total = np.maximum(reach - (self._lengths - 1) % self._stride, 0)
            self._margins = np.stack([total // 2, total - total // 2], 1)
        self._room = self._lengths + self._margins.sum(1) - reach

    def padded(self, x: Array, fill: float) -> Array:
        return np.pad(x, [(0, 0), (0, 0), *self._margins], constant_values=fill)

    def cropped(self, padded: Array) -> Array:
        (top, left), (height, width) = self._margins[:, 0], self._lengths
        return padded[..., top : top + height, left : left + width]

    def taps(self) -> Iterator[tuple[Any, Any]]:
        """For each place: its index into a weight, and the elements of `padded` that it meets."""
        for place in np.ndindex(*self._size):
            starts = place * self._gaps
            yield (..., *place), (..., *map(slice, starts, starts + self._room, self._stride))

    def largest(self, x: Array) -> Any:
        padded = self.padded(x, -np.inf)
        return functools.reduce(np.maximum, (padded[tap] for _, tap in self.taps()))

    def total(self, x: Array) -> Any:
        padded = self.padded(x, 0)
        return sum(padded[tap] for _, tap in self.taps())


def _pair(given: Any) -> Array:
    """It comes as one number, two, or one for each of four axes."""
    return np.tile(given, 2)[-2:]


def _convolution(
    x: Array,
    weight: Array,
    *,
    pad_mode: Any,
    pad: Any,
    stride: Any,
    dilation: Any,
    data_format: Any,
) -> Any:
    require_channels_first(data_format)
    groups, width = x.shape[1] // weight.shape[1], weight.shape[1]
    window = Window(x, weight.shape[2:], stride, pad_mode, pad, dilation)
    padded = window.padded(x, 0)
    total: Any = 0.0
    for place, tap in window.taps():
        met = padded[tap]
        part = weight[place].reshape(groups, -1, width) @ met.reshape(len(x), groups, width, -1)
        total = total + part.reshape(len(x), -1, *met.shape[2:])
    return total


def _max_pool(x: Array, *, kernel_size: Any, strides: Any, pad_mode: Any, data_format: Any) -> Any:
    require_channels_first(data_format)
    return Window(x, kernel_size, strides, pad_mode).largest(x)


def _average_pool(x: Array, size: Any, strides: Any, mode: Any, data_format: Any) -> Any:
    require_channels_first(data_format)
    window = Window(x, size, strides, mode)
    return window.total(x) / window.total(np.ones((1, 1, *x.shape[2:])))


REFERENCES: dict[str, Callable[..., Any]] = {
    "Conv2D": _convolution,
    "MaxPool": _max_pool,
    "AvgPool": _average_pool,
}
