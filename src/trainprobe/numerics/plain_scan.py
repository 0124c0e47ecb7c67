"""The fingerprint in NumPy: the reference for the C kernel, and its stand-in without a compiler."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics.fingerprint import (
    BUCKETS,
    Fingerprint,
    encode,
    is_mask_fill,
    merge,
    rescale,
)
from trainprobe.numerics.placement import Placement, pieces

Words = NDArray[np.uint64]

# The constants of SplitMix64.
GOLDEN, MIX_FIRST, MIX_SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
NAN_WORD = 0x7FC00000
# These move the words of wide values away from those of float32 values, which are below 2**32.
DOUBLE_TAG, INTEGER_TAG = 0x7FF8000000000000, 0x5851F42D00000000

# Elements scanned at a time: their dozen temporaries stay in the L2 cache.
CHUNK = 1 << 14

_U = np.uint64


def _scramble(n: Words) -> Words:
    z: Words = n * _U(GOLDEN)
    z = (z ^ (z >> _U(30))) * _U(MIX_FIRST)
    z = (z ^ (z >> _U(27))) * _U(MIX_SECOND)
    return z ^ (z >> _U(31))


BUCKET_KEYS = _scramble(~np.arange(BUCKETS, dtype=np.uint64)) | _U(1)


def scan_array(array: NDArray[Any], placement: Placement) -> bytes:
    """Fingerprints an array of real numbers, in bounded memory."""

    def indices(shape: tuple[int, ...], offset: int) -> NDArray[np.int64]:
        index = np.array([offset], np.int64)
        strides = placement.strides[array.ndim - len(shape) :]
        for size, stride in zip(shape, strides, strict=True):
            index = np.add.outer(index, np.arange(size, dtype=np.int64) * stride).reshape(-1)
        return index

    boxes = ((array[(*where, ...)], at) for where, at in pieces(array.shape, placement, CHUNK))
    chunks = ((indices(box.shape, at), box.reshape(-1)) for box, at in boxes)
    return scan_entries(chunks, array.size, placement.global_count, array.dtype)


def scan_entries(
    chunks: Iterable[tuple[NDArray[np.int64], NDArray[Any]]],
    count: int,
    global_count: int,
    dtype: np.dtype[Any],
) -> bytes:
    """Fingerprints `count` elements, given as (logical indices, values). The rest are zeros."""
    length = min(global_count, BUCKETS)
    zero = 0 if is_integer(dtype) else 0.0

    def zeros(n: int) -> tuple[Fingerprint, int]:
        return Fingerprint(0, zero, zero, 0.0, 0.0, 0, 0, 0, n, 0, 0, 0.0, np.zeros(length)), n

    total, seen = zeros(0)
    with np.errstate(all="ignore"):
        for index, values in chunks:
            total = merge([(total, seen), (_scan_chunk(index, values, length), len(values))])
            seen += len(values)
    return encode(merge([(total, seen), zeros(count - seen)]))


def is_integer(dtype: np.dtype[Any]) -> bool:
    """True for bool too, and for ml_dtypes' int4 and its like, whose kind is not an integer's."""
    return dtype.kind in "biu" or dtype.name.startswith(("int", "uint"))


def _scan_chunk(index: NDArray[np.int64], values: NDArray[Any], length: int) -> Fingerprint:
    position = index.view(np.uint64)
    signs = _scramble(position >> _U(6))
    more = (signs ^ (signs >> _U(32))) * _U(GOLDEN)
    bucket = (position ^ (more >> _U(26))) & _U(BUCKETS - 1)
    keys = ((more >> _U(32)) | _U(1)) * BUCKET_KEYS[bucket.view(np.int64)]

    finite: NDArray[Any]
    if is_integer(values.dtype):
        unsigned = values.dtype.kind == "u" and values.itemsize == 8
        finite = values.astype(np.uint64 if unsigned else np.int64)
        words, x = _integer_words(finite), finite.astype(np.float64)
        fill, body = np.zeros(len(x), bool), x
    else:
        x = values.astype(np.float64)
        words = _float_words(x) if values.itemsize > 4 else _narrow_words(values.astype(np.float32))
        fill = is_mask_fill(x)
        is_finite = np.isfinite(x)
        finite, body = x[is_finite] + 0.0, np.where(is_finite & ~fill, x, 0.0)

    scaled, exponent = _normalise(finite.astype(np.float64, copy=False))
    body, body_exponent = _normalise(body)
    signed = (body.view(np.uint64) ^ ((signs >> bucket) << _U(63))).view(np.float64)
    sketch = np.bincount(bucket.view(np.int64), signed, BUCKETS)[:length].astype(np.float64)
    return Fingerprint(
        hash=int((words * keys).sum()),
        minimum=finite.min().item() if len(finite) else math.nan,
        maximum=finite.max().item() if len(finite) else math.nan,
        mean=float(np.ldexp(scaled.mean(), exponent)) if len(finite) else math.nan,
        norm=float(np.ldexp(np.sqrt(np.square(scaled).sum()), exponent)),
        nan=int(np.count_nonzero(x != x)),
        posinf=int(np.count_nonzero(x == np.inf)),
        neginf=int(np.count_nonzero(x == -np.inf)),
        zeros=int(np.count_nonzero(words == 0)),
        masked=int(np.count_nonzero(fill)),
        mask_hash=int(keys[fill].sum()),
        body_norm=float(np.ldexp(np.sqrt(np.square(body).sum()), body_exponent)),
        sketch=rescale(sketch, body_exponent),
    )


def _normalise(x: NDArray[np.float64]) -> tuple[NDArray[np.float64], int]:
    """Divides by a power of two, if squares would otherwise overflow or vanish."""
    exponent = math.frexp(np.abs(x).max(initial=0.0))[1]
    return (x, 0) if abs(exponent) < 400 else (np.ldexp(x, -exponent), exponent)


def _fold(bits: Words) -> Words:
    return bits ^ (bits >> _U(32))


def _narrow_words(x: NDArray[np.float32]) -> Words:
    # In integers, because a processor set to flush subnormals takes them for zeros.
    words = x.view(np.uint32).astype(np.uint64)
    size = words & _U(0x7FFFFFFF)
    words[size == 0] = 0
    words[size > 0x7F800000] = NAN_WORD
    return words


def _integer_words(x: NDArray[Any]) -> Words:
    size = np.abs(x).view(np.uint64)
    # float32 holds it if no more than 24 bits lie between its highest and lowest set bits.
    exact = ((size >> _U(24)) < (size & -size)) | (size == 0)
    wide = _fold(x.view(np.uint64) ^ _U(INTEGER_TAG))
    return np.where(exact, _narrow_words(x.astype(np.float32)), wide)


def _float_words(x: NDArray[np.float64]) -> Words:
    narrow = x.astype(np.float32)
    exact = (narrow == x) | (x != x)
    words = np.where(exact, _narrow_words(narrow), _fold(x.view(np.uint64) ^ _U(DOUBLE_TAG)))
    whole = ~exact & (np.trunc(x) == x) & (x >= -(2.0**63)) & (x < 2.0**64)
    for chosen, integer in ((whole & (x < 0), np.int64), (whole & (x > 0), np.uint64)):
        words[chosen] = _integer_words(x[chosen].astype(integer))
    return words
