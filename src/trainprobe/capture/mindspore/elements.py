"""Reads a tensor's elements with NumPy: MindSpore's own reductions can drop a NaN."""

from functools import cache
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from trainprobe.capture.mindspore.monitor.host import host_array, unobserved
from trainprobe.schema.dtypes import numpy_dtype

_DEVICES = {"ascend": "npu", "gpu": "cuda"}  # as PyTorch calls them


def is_array(value: object) -> bool:
    if isinstance(value, ms.Tensor):
        return True
    return isinstance(value, np.ndarray) and numpy_dtype(value.dtype.name) is not None


@cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).lower()


@cache
def device_name(device: str) -> str:
    kind, colon, index = device.lower().partition(":")
    return "cpu" if kind == "cpu" else _DEVICES.get(kind, kind) + colon + index


def copied(tensor: Any) -> NDArray[Any]:
    """Through the framework, from any device."""
    with unobserved():
        return host_array(tensor)


def in_place(
    address: int, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
) -> NDArray[Any]:
    """Host memory where it lies, which holds only until the training goes on."""
    size = dtype.itemsize
    memory = _Memory()
    memory.__array_interface__ = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{size}",
        "shape": shape,
        "strides": tuple([stride * size for stride in strides]),
    }
    return np.asarray(memory).view(dtype)


class _Memory:
    __array_interface__: dict[str, Any]
