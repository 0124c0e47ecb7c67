"""Small awkward tensors, and the test that another implementation fingerprints them rightly."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from trainprobe.numerics.fingerprint import Fingerprint, sketch_floor
from trainprobe.numerics.plain_scan import is_integer

_FLOATS = (
    math.nan, math.inf, -math.inf, 0.0, -0.0, -1e9, -65504.0, -65000.0, -7e4, -3e38, 1e-42, 6e-8,
    2.0**24 + 1, -(2.0**28) - 1, 2.0**63 + 2048, -(2.0**63), 2.0**64, 1e-320,
)  # fmt: skip
_INTEGERS = (0, -1, 2**24, 2**24 + 1, 2**31, 2**53 + 1, 2**62 + 2**39, 2**63 - 1, -(2**63))
_EXACT = ("hash", "minimum", "maximum", "nan", "posinf", "neginf", "zeros", "masked", "mask_hash")
# docs/fingerprint.md gives the first. Below the second, float64 has few digits left.
_ROUNDING, _SUBNORMAL = 1e-6, 1e-321


class Probe(NamedTuple):
    name: str
    memory: NDArray[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    global_shape: tuple[int, ...] | None = None

    @property
    def array(self) -> NDArray[Any]:
        size = self.memory.itemsize
        strides = [stride * size for stride in self.strides]
        return as_strided(self.memory.view(f"u{size}"), self.shape, strides).view(self.memory.dtype)


def probes(dtype: np.dtype[Any]) -> list[Probe]:
    """Extreme values drown the sums of ordinary ones, so each sort has a tensor of its own."""
    random = np.random.default_rng(0)  # its own generator: the training's are left alone
    bits = random.integers(0, 2 if dtype.kind == "b" else 256, 1100 * dtype.itemsize, np.uint8)
    extremes, plain = bits.view(dtype), ordinary(dtype, 300)
    special = np.array(_INTEGERS if is_integer(dtype) else _FLOATS)
    with np.errstate(all="ignore"):
        extremes[: len(special)] = special.astype(dtype)
        if not is_integer(dtype):
            plain[: 7 * 7 : 7] = special[:7].astype(dtype)  # none of these is in the body
    whole = (2**20, 5, 7, 9, 301)
    return [
        Probe("extreme values", extremes, extremes.shape, (1,)),
        Probe(
            "a strided shard", plain, (2, 2, 2, 2, 9), (0, 140, 1, 3, 7), 94815 * 2**19 + 60, whole
        ),
    ]


def ordinary(dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    values = np.random.default_rng(count).standard_normal(count, np.float32) * 20
    if is_integer(dtype):
        return values.astype(np.int64).astype(dtype)
    return values.astype(dtype)


def disagreement(got: Fingerprint, want: Fingerprint) -> str:
    """Names a field that differs by more than rounding. Empty if none does."""
    for name in _EXACT:
        # As text, so that NaN equals itself and 1 is not 1.0.
        if repr(getattr(got, name)) != repr(getattr(want, name)):
            return name
    peak = max(abs(want.minimum), abs(want.maximum))
    both_absent = math.isnan(got.mean) and math.isnan(want.mean)
    if not (both_absent or abs(got.mean - want.mean) <= _ROUNDING * peak + _SUBNORMAL):
        return "mean"
    for name in ("norm", "body_norm"):
        a, b = getattr(got, name), getattr(want, name)
        if not math.isclose(a, b, rel_tol=_ROUNDING, abs_tol=_SUBNORMAL):
            return name
    if len(got.sketch) != len(want.sketch):
        return "sketch"
    apart = math.dist(got.sketch.tolist(), want.sketch.tolist())
    return "" if apart <= sketch_floor(got, want) + _SUBNORMAL else "sketch"
