"""A tensor's fingerprint: its stored bytes, and what two of them say about their tensors.

docs/fingerprint.md has the exact definition.
"""

import math
import struct
import sys
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

# The estimate's relative spread is 1 / sqrt(2 * BUCKETS): 9%, for 256 bytes.
BUCKETS = 64

# Between -1e9 and the nearest bfloat16 to it lies no power of two, so this one takes in both.
FILL_BELOW = -(2.0**29)
# float16's lowest value, -65504, with room for scores added to it and for rounding to bfloat16.
HALF_FILL_LOW, HALF_FILL_HIGH = -66048.0, -65024.0

# A sketch whose largest bucket is within 2**±100 keeps all 24 bits in float32 with no exponent.
PLAIN_EXPONENTS = 100

_HAS_NONFINITE, _HAS_MASK, _SIGNED, _UNSIGNED = 1, 2, 4, 8
_FLAGS_AT, _SKETCH_AT = 8, 52
_NONFINITE, _MASK = struct.Struct("<QQQ"), struct.Struct("<QQd")
# Indexed by the two flags that give the dtype of the minimum and maximum.
_HEADS = [struct.Struct(f"<QBBh{code}{code}ddQ") for code in "dqQ"]
_STORED = np.dtype("<f4")
_STATISTICS = ("minimum", "maximum", "mean", "norm")
_FULL = _SKETCH_AT + 4 * BUCKETS

_ROUNDOFF = 2.0**-24
# Summing 32 rows in float32 and storing the total errs by about two roundoffs of the norm
# (benchmarks/sketch_accuracy.py). Four times that keeps an estimate at the floor accurate.
_SUMMED_FLOOR = 8 * _ROUNDOFF
# Between these, squares of buckets neither overflow nor vanish in float64.
_TINY, _HUGE = 1e-140, 1e140
_LARGEST = sys.float_info.max


class Fingerprint(msgspec.Struct, frozen=True, eq=False, gc=False):
    """What is known about a tensor's values. A complex tensor counts as pairs of reals."""

    hash: int
    # Of the finite elements. Without any, the norm is 0 and the others are NaN.
    minimum: int | float
    maximum: int | float
    mean: float
    norm: float
    nan: int
    posinf: int
    neginf: int
    zeros: int
    masked: int
    mask_hash: int
    # The body is the finite elements that are not mask fills.
    body_norm: float
    # Of the body, in the tensor's own units. For 64 elements or fewer: the elements.
    sketch: NDArray[np.float64]


def is_mask_fill(x: Any) -> Any:
    """Whether attention masks are filled with this float. Also for arrays and tensors."""
    return (x <= FILL_BELOW) | ((x >= HALF_FILL_LOW) & (x <= HALF_FILL_HIGH))


def has_nonfinite(raw: bytes) -> bool:
    """Whether the tensor holds a NaN or an infinity, as a mask fill or not."""
    return bool(raw[_FLAGS_AT] & _HAS_NONFINITE)


def decode(raw: bytes) -> Fingerprint:
    """Reads a stored fingerprint. Raises ValueError if the bytes are not one."""
    try:
        head = _HEADS[raw[_FLAGS_AT] >> 2].unpack_from(raw)
        hashed, flags, length, exponent, low, high, mean, norm, zeros = head
        end = _SKETCH_AT + 4 * length
        nan = posinf = neginf = masked = mask_hash = 0
        body_norm = norm
        if flags & _HAS_NONFINITE:
            nan, posinf, neginf = _NONFINITE.unpack_from(raw, end)
            end += _NONFINITE.size
        if flags & _HAS_MASK:
            masked, mask_hash, body_norm = _MASK.unpack_from(raw, end)
            end += _MASK.size
    except (IndexError, struct.error):
        raise ValueError(f"malformed fingerprint of {len(raw)} bytes") from None
    if end != len(raw) or length > BUCKETS:
        raise ValueError(f"malformed fingerprint of {len(raw)} bytes")
    sketch = np.frombuffer(raw, _STORED, length, _SKETCH_AT).astype(np.float64)
    if exponent:
        sketch = rescale(sketch, exponent)
    sketch.setflags(write=False)
    return Fingerprint(
        hashed, low, high, mean, norm, nan, posinf, neginf, zeros, masked, mask_hash, body_norm,
        sketch,
    )  # fmt: skip


def norm_and_range(raw: bytes) -> tuple[float, float, float]:
    """The body's norm, the minimum and the maximum, without decoding the sketch."""
    flags = raw[_FLAGS_AT]
    _, _, _, _, low, high, _, norm, _ = _HEADS[flags >> 2].unpack_from(raw)
    if flags & _HAS_MASK:
        norm = _MASK.unpack_from(raw, len(raw) - _MASK.size)[2]
    return (norm, low, high) if low == low else (0.0, 0.0, 0.0)


def plain_layout(buckets: int) -> np.dtype[np.void]:
    """The stored bytes as a NumPy record, where `is_plain` holds."""
    head = [("hash", "<u8"), ("flags", "u1"), ("length", "u1"), ("exponent", "<i2")]
    head += [(name, "<f8") for name in _STATISTICS]
    return np.dtype([*head, ("zeros", "<u8"), ("sketch", _STORED, (buckets,))])


def is_plain(raw: bytes) -> bool:
    """Whether it is of finite floats of ordinary size, none of them a mask fill."""
    if len(raw) < _SKETCH_AT:
        return False
    flags, length, low, high = raw[_FLAGS_AT : _FLAGS_AT + 4]
    return not (flags or low or high) and len(raw) == _SKETCH_AT + 4 * length <= _FULL


def encode(value: Fingerprint) -> bytes:
    """The stored form of a fingerprint."""
    flags, tail = 0, b""
    if isinstance(value.maximum, int):
        flags = _UNSIGNED if value.maximum >= 2**63 else _SIGNED
    if value.nan or value.posinf or value.neginf:
        flags |= _HAS_NONFINITE
        tail += _NONFINITE.pack(value.nan, value.posinf, value.neginf)
    if value.masked:
        flags |= _HAS_MASK
        tail += _MASK.pack(value.masked, value.mask_hash, value.body_norm)
    exponent = _peak_exponent(value.sketch)
    if abs(exponent) <= PLAIN_EXPONENTS:
        exponent = 0
    head = _HEADS[flags >> 2].pack(
        value.hash, flags, len(value.sketch), exponent,
        value.minimum, value.maximum, value.mean, value.norm, value.zeros,
    )  # fmt: skip
    with np.errstate(under="ignore"):
        return head + np.ldexp(value.sketch, -exponent).astype(_STORED).tobytes() + tail


def rescale(sketch: NDArray[np.float64], exponent: int | NDArray[np.int32]) -> NDArray[np.float64]:
    """The sketch times 2**exponent. A bucket beyond float64's range stays at its edge."""
    with np.errstate(over="ignore", under="ignore"):
        scaled: NDArray[np.float64] = np.ldexp(sketch, exponent).clip(-_LARGEST, _LARGEST)
    return scaled


def sketch_distance(a: Fingerprint, b: Fingerprint, scale_b: float = 1.0) -> float:
    """Estimates ||a - scale_b * b|| over the bodies of two tensors of one size."""
    if scale_b == 1.0 and a.hash == b.hash:
        return 0.0
    x, y = _same_length(a, b)
    if _TINY < a.body_norm + abs(scale_b) * b.body_norm < _HUGE:
        difference = x - y if scale_b == 1.0 else x - scale_b * y
        return math.sqrt(difference.dot(difference))
    return math.dist(x.tolist(), [scale_b * bucket for bucket in y.tolist()])


def sketch_floor(a: Fingerprint, b: Fingerprint, scale_b: float = 1.0) -> float:
    """The distance below which the sketches' own rounding decides `sketch_distance`."""
    unit = floor_share(len(a.sketch))
    return unit * a.body_norm + unit * abs(scale_b) * b.body_norm


def floor_share(buckets: int) -> float:
    """A short sketch is the elements themselves, each rounded once."""
    return _ROUNDOFF if buckets < BUCKETS else _SUMMED_FLOOR


def sketch_dot(a: Fingerprint, b: Fingerprint) -> float:
    """Estimates the dot product of the bodies, to about an eighth of the product of their norms."""
    x, y = _same_length(a, b)
    if _TINY < a.body_norm < _HUGE and _TINY < b.body_norm < _HUGE:
        return float(x.dot(y))
    ex, ey = _peak_exponent(x), _peak_exponent(y)
    with np.errstate(over="ignore", under="ignore"):
        return float(np.ldexp(np.ldexp(x, -ex).dot(np.ldexp(y, -ey)), ex + ey))


def merge(parts: Sequence[tuple[Fingerprint, int]]) -> Fingerprint:
    """The fingerprint of a tensor, from those of disjoint shards and their element counts."""
    if not parts:
        raise ValueError("there are no shards to merge")
    shards = [shard for shard, _ in parts]
    finite = [(s, n) for s, count in parts if (n := count - s.nan - s.posinf - s.neginf) > 0]
    low = min((s.minimum for s, _ in finite), default=math.nan)
    high = max((s.maximum for s, _ in finite), default=math.nan)
    total = sum(n for _, n in finite)
    mean = sum(s.mean * (n / total) for s, n in finite)
    sketch = np.zeros(max(len(s.sketch) for s in shards))
    with np.errstate(over="ignore"):
        for shard in shards:
            sketch[: len(shard.sketch)] += shard.sketch
    return Fingerprint(
        hash=sum(s.hash for s in shards) % 2**64,
        minimum=low,
        maximum=high,
        mean=float(min(max(mean, low), high)) if finite else math.nan,
        norm=math.hypot(*(s.norm for s in shards)),
        nan=sum(s.nan for s in shards),
        posinf=sum(s.posinf for s in shards),
        neginf=sum(s.neginf for s in shards),
        zeros=sum(s.zeros for s in shards),
        masked=sum(s.masked for s in shards),
        mask_hash=sum(s.mask_hash for s in shards) % 2**64,
        body_norm=math.hypot(*(s.body_norm for s in shards)),
        sketch=sketch.clip(-_LARGEST, _LARGEST),
    )


def _peak_exponent(sketch: NDArray[np.float64]) -> int:
    return math.frexp(np.abs(sketch).max(initial=0.0))[1]


def _same_length(a: Fingerprint, b: Fingerprint) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    x, y = a.sketch, b.sketch
    if len(x) != len(y):
        raise ValueError(f"sketches of {len(x)} and {len(y)} values come from different sizes")
    return x, y
