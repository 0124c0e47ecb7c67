"""Element types by their framework-neutral names."""

from typing import NamedTuple

import ml_dtypes
import numpy as np


class FloatFormat(NamedTuple):
    roundoff: float  # largest relative error of rounding to nearest
    spacing: float  # distance between subnormals
    largest: float


def _format(dtype: type) -> FloatFormat:
    info = ml_dtypes.finfo(dtype)
    return FloatFormat(float(info.eps) / 2, float(info.smallest_subnormal), float(info.max))


_EXTENDED = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_FORMATS = {
    "float64": _format(np.float64),
    "float32": _format(np.float32),
    "float16": _format(np.float16),
    "complex128": _format(np.float64),
    "complex64": _format(np.float32),
    "complex32": _format(np.float16),
    **{name: _format(getattr(ml_dtypes, name)) for name in _EXTENDED},
}


def is_discrete(dtype: str) -> bool:
    return dtype.startswith(("int", "uint", "bool", "bits"))


def float_format(dtype: str) -> FloatFormat | None:
    """None for integers. An unknown vendor type counts as the coarsest 8-bit float."""
    if dtype in _FORMATS:
        return _FORMATS[dtype]
    return None if is_discrete(dtype) else _FORMATS["float8_e5m2"]


def roundoff(dtype: str) -> float:
    found = float_format(dtype)
    return found.roundoff if found else 0.0


def numpy_dtype(dtype: str) -> np.dtype[np.generic] | None:
    if dtype in _EXTENDED:
        element: type[np.generic] = getattr(ml_dtypes, dtype)
        return np.dtype(element)
    known = dtype in _FORMATS or is_discrete(dtype)
    return np.dtype(dtype) if known and dtype in np.sctypeDict else None
