"""Fingerprints made from four statistics, where a foreign dump has no more.

Such a fingerprint has no sketch. NaN stands for a statistic that is not known, and a count of 1
for "at least one". Two of them show a change of scale or range, and never one of order.
"""

import math
import struct
from hashlib import blake2b

import numpy as np

from trainprobe.numerics.fingerprint import Fingerprint, encode, is_mask_fill

_NO_SKETCH = np.zeros(0)
_FOUR = struct.Struct("<dddd")
_FLAGS, _ZEROS = bytes(4), bytes(8)


def from_statistics(low: float, high: float, mean: float, norm: float, checksum: str = "") -> bytes:
    """NaN in `low` or `high` means that the tensor holds one."""
    packed = _FOUR.pack(low, high, mean, norm)
    digest = blake2b(checksum.encode() or packed, digest_size=8).digest()
    if -65000 < low <= high < math.inf and math.isfinite(mean + norm):
        return (_ZEROS if low == high == 0 else digest) + _FLAGS + packed + _ZEROS
    is_nan, is_masked = low != low or high != high, is_mask_fill(low)
    flags = int(is_nan), int(high == math.inf), int(low == -math.inf)
    ends = [end for end in (low, high) if math.isfinite(end)]
    peak = max((abs(end) for end in ends if not is_mask_fill(end)), default=0.0)
    if not math.isfinite(mean + norm):
        mean, norm = math.nan, peak
    low, high = min(ends, default=math.nan), max(ends, default=math.nan)
    body = peak if is_masked else norm
    hashed = int.from_bytes(digest, "little")
    return encode(
        Fingerprint(hashed, low, high, mean, norm, *flags, 0, int(is_masked), 0, body, _NO_SKETCH)
    )


def from_checksum(checksum: str) -> bytes:
    digest = blake2b(checksum.encode(), digest_size=8).digest()
    return digest + _FLAGS + _FOUR.pack(math.nan, math.nan, math.nan, 0.0) + _ZEROS


def has_sketch(found: Fingerprint) -> bool:
    return len(found.sketch) > 0


def statistics_distance(a: Fingerprint, b: Fingerprint, factor: float = 1.0) -> float | None:
    """The largest relative change of a statistic. None if the tensors cannot be related.

    Under rounding it is of the size of the relative L2 error, but may by chance be far smaller.
    """
    if a.nan or b.nan:
        return 0.0 if a.nan and b.nan else None
    if bool(a.posinf) != bool(b.posinf):
        return None
    ends = [(factor * a.maximum, b.maximum), (factor * a.minimum, b.minimum)]
    if a.masked or b.masked:
        if not all(x.masked or x.minimum < -60_000 for x in (a, b)):
            return None
        ends = [(x, y) for x, y in ends[:1] if not (is_mask_fill(x) and is_mask_fill(y))]
    elif not a.posinf and (a.minimum != a.minimum or b.minimum != b.minimum):
        return None  # a checksum alone
    ends = [(x, y) for x, y in ends if x == x and y == y and not a.posinf]
    peak = max([abs(end) for pair in ends for end in pair], default=0.0)
    if not peak:
        return 0.0
    distance = max([abs(x - y) for x, y in ends]) / peak
    if len(ends) == 2 and a.mean == a.mean and b.mean == b.mean:
        norms = factor * a.norm, b.norm
        by_norm = abs(norms[0] - norms[1]) / (max(norms) or 1.0)
        distance = max(distance, by_norm, abs(factor * a.mean - b.mean) / peak)
    return distance
