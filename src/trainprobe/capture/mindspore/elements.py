"""Reads a tensor's elements with NumPy: MindSpore's own reductions can drop a NaN."""

from functools import cache
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from trainprobe.capture.mindspore.private import unobserved
from trainprobe.numerics import scan
from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.records import Spec

if scan.KERNELS != ("plain",):
    from trainprobe.numerics._kernel import scan as _scan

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


def host_array(tensor: Any) -> NDArray[Any]:
    """It may share the tensor's memory."""
    if tensor.dtype == ms.bfloat16:  # asnumpy() refuses it under NumPy 2
        return np.asarray(tensor.float().asnumpy()).astype(numpy_dtype("bfloat16"))
    return np.asarray(tensor.asnumpy())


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


def fingerprint_in_place(address: int, spec: Spec) -> bytes | None:
    """The short way, without an array. None if the C kernel cannot take it."""
    kind = scan.KINDS.get(spec.dtype)
    if kind is None or scan.KERNEL == "plain":
        return None
    return _scan(address, kind, spec.shape, spec.strides, 0, -1, _one_thread, None)


def _one_thread() -> int:
    return 1  # MindSpore's own threads are spinning on the other cores


class _Memory:
    __array_interface__: dict[str, Any]
