"""How msprobe describes a value: statistics from its fingerprint, or a checksum of its bytes."""

import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics.fingerprint import Fingerprint, decode
from trainprobe.schema.dtypes import is_discrete, numpy_dtype

STATISTICS = ("Max", "Min", "Mean", "Norm")


def spread(found: Fingerprint) -> tuple[float, float, float, float]:
    """Max, min, mean and norm. A fingerprint counts NaN and Inf apart; here they spread."""
    high, low = found.maximum, found.minimum
    if found.nan:
        return math.nan, math.nan, math.nan, math.nan
    if infinities := [math.inf] * bool(found.posinf) + [-math.inf] * bool(found.neginf):
        extremes = infinities + ([] if math.isnan(high) else [high, low])
        return max(extremes), min(extremes), sum(infinities), math.inf
    return high, low, found.mean, found.norm


def statistics(
    fingerprint: bytes, dtype: str, shape: tuple[int, ...], precision: str, version: int
) -> dict[str, Any]:
    if not fingerprint or 0 in shape:
        return dict.fromkeys(STATISTICS)
    high, low, mean, norm = spread(decode(fingerprint))
    values: tuple[Any, ...]
    if dtype == "bool":
        values = bool(high), bool(low), None, None
    elif not shape:
        values = (high,) * 4
    elif is_discrete(dtype) and version != 8:
        values = int(high), int(low), None, None
    else:
        is_half = dtype in ("float16", "bfloat16") and precision == "low"
        stored = dtype if is_half or dtype == "float64" else "float32"
        with np.errstate(over="ignore"):
            mean, norm = np.array([mean, norm]).astype(numpy_dtype(stored)).astype(float).tolist()
        values = float(high), float(low), mean, norm
    return dict(zip(STATISTICS, values, strict=True))


def crc32(array: NDArray[Any]) -> str:
    """What msprobe calls md5. Its dumps show that bfloat16 counts as it is stored."""
    return f"{zlib.crc32(_bytes_of(array).data):08x}"


def xor(array: NDArray[Any]) -> Any:
    if not array.shape and array.dtype.kind != "c":
        return array.item()
    raw = _bytes_of(array)
    whole = len(raw) // 8 * 8
    words = int(np.bitwise_xor.reduce(raw[:whole].view("<u8")))
    return f"0x{words ^ int.from_bytes(raw[whole:].tobytes(), 'little'):016x}"


def holds_nonfinite(described: Any) -> bool:
    """Whether any tensor in a described value has a NaN or an infinity among its elements."""
    if isinstance(described, list):
        return any(map(holds_nonfinite, described))
    if not isinstance(described, dict):
        return False
    if isinstance(described.get("type"), str):
        extremes = described.get("Max"), described.get("Min")
        return any(isinstance(x, float) and not math.isfinite(x) for x in extremes)
    return any(map(holds_nonfinite, described.values()))


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
