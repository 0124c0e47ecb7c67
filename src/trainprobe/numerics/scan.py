"""Fingerprints NumPy arrays, with the fastest kernel that this installation has."""

import os
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics import plain_scan
from trainprobe.numerics.placement import place
from trainprobe.schema.machine import usable_cores

try:
    from trainprobe.numerics import _kernel
except ImportError:
    KERNELS: tuple[str, ...] = ("plain",)
else:
    KERNELS = (*_kernel.variants(), "plain")

# The element dtypes that the C kernel reads, numbered as in _kernel.h. Other one-byte dtypes come
# with a table of their 256 values.
KINDS = {
    "float32": 0, "bfloat16": 1, "float16": 2, "bool": 3, "int8": 4, "uint8": 5, "int16": 6,
    "uint16": 7, "float64": 9, "int32": 10, "uint32": 11, "int64": 12, "uint64": 13,
}  # fmt: skip

KERNEL = KERNELS[0]


def use_kernel(name: str) -> None:
    """Switches every later scan to one of `KERNELS`."""
    global KERNEL
    if name not in KERNELS:
        raise ValueError(
            f"there is no fingerprint kernel {name!r} here: "
            f"unset TRAINPROBE_KERNEL, or choose from {', '.join(KERNELS)}"
        )
    if name != "plain":
        _kernel.use(name)
    KERNEL = name


use_kernel(os.environ.get("TRAINPROBE_KERNEL") or KERNEL)


def native_address() -> int:
    """Of the C kernel's entry for other native code, or 0."""
    return 0 if KERNEL == "plain" else _kernel.scan_address()


def fingerprint_array(
    array: NDArray[Any], offset: int = 0, global_shape: tuple[int, ...] | None = None
) -> bytes:
    """Fingerprints an array, or a shard whose first element has flat index `offset`.

    Raises ValueError if the elements are not numbers or the shard does not fit.
    """
    array = np.asarray(array)
    placement = place(array.shape, offset, global_shape)
    if array.dtype.kind == "c" or array.dtype.name in ("complex32", "bcomplex32"):
        array, placement = _real_view(array), placement.as_pairs()
    kind = _kind(array.dtype)
    size = array.itemsize
    if KERNEL == "plain" or kind is None or any(stride % size for stride in array.strides):
        return plain_scan.scan_array(array, placement)
    strides = tuple(stride // size for stride in array.strides)
    return _kernel.scan(
        array.ctypes.data, kind, array.shape, strides, 0, -1, usable_cores, placement
    )


def _real_view(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind != "c" or array.itemsize < 8:
        array = array.astype(np.complex64)
    return array[..., None].view(array.real.dtype)


@cache
def _kind(dtype: np.dtype[Any]) -> int | bytes | None:
    """How the C kernel reads this dtype, or None if only the twin can."""
    if dtype.kind in "OSUMmT" or issubclass(dtype.type, np.void):
        raise ValueError(f"an array of {dtype} has no fingerprint: its elements are not numbers")
    if dtype.isnative and dtype.name in KINDS:
        return KINDS[dtype.name]
    if dtype.itemsize == 1 and not plain_scan.is_integer(dtype):
        with np.errstate(all="ignore"):
            return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32).tobytes()
    return None
