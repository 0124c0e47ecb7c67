"""Element dtypes by their framework-neutral names."""

import sys
from typing import NamedTuple

import numpy as np


class FloatFormat(NamedTuple):
    roundoff: float  # largest relative error of rounding to nearest
    spacing: float  # distance between subnormals
    largest: float


def _format(precision: int, least_exponent: int, largest: float) -> FloatFormat:
    return FloatFormat(2.0**-precision, 2.0 ** (least_exponent - precision + 1), largest)


_EXTENDED = {
    "bfloat16": _format(8, -126, 2.0**128 - 2.0**120),
    "float8_e4m3fn": _format(4, -6, 448.0),
    "float8_e4m3fnuz": _format(4, -7, 240.0),
    "float8_e5m2": _format(3, -14, 57344.0),
    "float8_e5m2fnuz": _format(3, -15, 57344.0),
}
TF32_ROUNDOFF = 2.0**-11  # no tensor is stored in it, so it has no format
_FORMATS = {
    **dict.fromkeys(("float64", "complex128"), _format(53, -1022, sys.float_info.max)),
    **dict.fromkeys(("float32", "complex64"), _format(24, -126, 2.0**128 - 2.0**104)),
    **dict.fromkeys(("float16", "complex32"), _format(11, -14, 65504.0)),
    **_EXTENDED,
}


def is_discrete(dtype: str) -> bool:
    return dtype.startswith(("int", "uint", "bool", "bits"))


def float_format(dtype: str) -> FloatFormat | None:
    """None for integers. An unknown vendor dtype counts as the coarsest 8-bit float."""
    if dtype in _FORMATS:
        return _FORMATS[dtype]
    return None if is_discrete(dtype) else _FORMATS["float8_e5m2"]


def roundoff(dtype: str) -> float:
    found = float_format(dtype)
    return found.roundoff if found else 0.0


def numpy_dtype(dtype: str) -> np.dtype[np.generic] | None:
    if dtype in _EXTENDED:
        import ml_dtypes  # only now: loading it can take a second

        element: type[np.generic] = getattr(ml_dtypes, dtype)
        return np.dtype(element)
    known = dtype in _FORMATS or is_discrete(dtype)
    return np.dtype(dtype) if known and dtype in np.sctypeDict else None
