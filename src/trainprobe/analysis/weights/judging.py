"""Compares one weight with its counterpart, and says what explains their difference."""

import math
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trainprobe.numerics.casts import (
    are_equal,
    explaining_cast,
    is_varied,
    paired_chunks,
    underflow,
    unequal,
)
from trainprobe.numerics.elements import as_real, compare_elements, locate_errors
from trainprobe.numerics.fingerprint import decode, sketch_distance
from trainprobe.numerics.scan import fingerprint_array

SAME, DIFFERENT, MISSING, UNCHECKED = "same", "different", "missing", "unchecked"
_FEWEST_FOR_A_FACTOR = 8
_NONFINITE = "NaN or Inf on one side only"


class Pair(Struct, kw_only=True):
    """A weight and its counterpart. Of a fused weight, one part."""

    reference: str | None = None
    suspect: str | None = None
    result: str = SAME
    explained: list[str] = []  # renamed, cast, transposed, reshaped, padded, fused, split, tied
    reason: str = ""
    paired_by: str = ""
    reference_dtype: str | None = None
    suspect_dtype: str | None = None
    reference_shape: tuple[int, ...] | None = None
    suspect_shape: tuple[int, ...] | None = None
    elements: int = 0
    relative_error: float | None = None  # L2
    distance: float | None = None
    cosine: float | None = None
    max_abs_error: float | None = None
    nonfinite: int = 0  # in the suspect


def judge(pair: Pair, arrays: list[NDArray[Any]]) -> None:
    """Takes the list over, so that a tensor is freed as soon as it has been rearranged."""
    if _line_up(pair, arrays):
        arrays[1] = np.ascontiguousarray(arrays[1]).reshape(arrays[0].shape)
        _compare(pair, np.ascontiguousarray(arrays[0]).reshape(arrays[0].shape), arrays[1])


def settle_casts(pairs: list[Pair]) -> None:
    """Ones against slightly trained ones look like a cast, and are one only among other casts."""
    shown = {pair.reason for pair in pairs if pair.result == SAME and pair.reason}
    for pair in pairs:
        if pair.result == DIFFERENT and "cast" in pair.explained:
            if pair.reason in shown:
                pair.result = SAME
            else:
                pair.explained.remove("cast")
                largest = pair.max_abs_error
                pair.reason = _NONFINITE if largest is None else f"by {largest:.3g} at most"


def _line_up(pair: Pair, arrays: list[NDArray[Any]]) -> bool:
    a, b = arrays
    if (a.dtype.kind == "c") != (b.dtype.kind == "c"):
        pair.result, pair.reason = DIFFERENT, "only one of them is complex"
        return False
    as_stored = np.squeeze(a).shape == np.squeeze(b).shape
    turned = np.swapaxes(b, -1, -2) if b.ndim > 1 else b
    if np.squeeze(b).ndim > 1 and turned.shape == a.shape:
        if not as_stored or _is_nearer(a, turned, b):
            pair.explained.append("transposed")
            arrays[1] = turned
            return True
    if as_stored:
        pair.explained += ["reshaped"] * (a.shape != b.shape)
        return True
    pair.result, pair.reason = DIFFERENT, f"its shape is {list(b.shape)}, not {list(a.shape)}"
    if a.size == b.size:
        if are_equal(a, b) or explaining_cast(as_real(a), as_real(b)):
            pair.reason += ", with the same elements in the same order"
    elif a.ndim == b.ndim > 0 and a.shape[1:] == b.shape[1:] and (rows := min(len(a), len(b))):
        # Vocabularies are padded to suit the tensor-parallel size, with zeros or the last row.
        longer = a if len(a) > rows else b
        if a.ndim == 2 and all(
            not row.any() or are_equal(row, longer[rows - 1]) for row in longer[rows:]
        ):
            pair.result, pair.reason = SAME, ""
            pair.explained.append("padded")
            arrays[:] = a[:rows], b[:rows]
            return True
        if are_equal(a[:rows], b[:rows]):
            pair.reason += f"; the first {rows:,} rows are equal"
    return False


def _is_nearer(a: NDArray[Any], turned: NDArray[Any], stored: NDArray[Any]) -> bool:
    ours, plain = (decode(fingerprint_array(x)) for x in (a, stored))
    apart = sketch_distance(ours, plain)
    return apart > 0.1 * ours.body_norm and (
        4 * sketch_distance(ours, decode(fingerprint_array(turned))) < apart
    )


def _compare(pair: Pair, a: NDArray[Any], b: NDArray[Any]) -> None:
    a, b = as_real(a), as_real(b)
    theirs = decode(fingerprint_array(b))
    pair.elements, pair.nonfinite = a.size, theirs.nan + theirs.posinf + theirs.neginf
    if are_equal(a, b):
        pair.explained += ["cast"] * (a.dtype != b.dtype)
        pair.relative_error, pair.distance, pair.cosine, pair.max_abs_error = 0.0, 0.0, 1.0, 0.0
        return
    found, ours = compare_elements(a, b), decode(fingerprint_array(a))
    if not found.nonfinite_mismatches:
        pair.distance, pair.cosine = found.distance, found.cosine
        pair.max_abs_error = found.max_abs_error
        pair.relative_error = found.distance / ours.body_norm if ours.body_norm else None
    if dtype := explaining_cast(a, b):
        if loss := underflow(a, b, dtype):
            pair.result, pair.reason = DIFFERENT, loss
            return
        pair.explained.append("cast")
        pair.reason = f"rounded to {dtype}"
        if dtype not in (a.dtype.name, b.dtype.name) and not (is_varied(a) and is_varied(b)):
            pair.result = DIFFERENT  # unless other weights show that cast: see `settle_casts`
        return
    pair.result = DIFFERENT
    if found.nonfinite_mismatches:
        pair.reason = f"{_NONFINITE}: {locate_errors(a, b, found)}"
    elif not found.distance:  # the metrics leave out mask fills, and digits beyond float64's
        count = sum(int(unequal(x, y).sum()) for _, x, y in paired_chunks(a, b))
        pair.reason = f"{count:,} of its elements differ, all of them very large"
    elif theirs.zeros == b.size:
        pair.reason = "it is all zeros"
    else:
        factor = math.copysign(theirs.body_norm / (ours.body_norm or 1), found.cosine)
        is_scaled = 1 - abs(found.cosine) < 1e-4 * min((factor - 1) ** 2, 1)
        if is_scaled and a.size >= _FEWEST_FOR_A_FACTOR:
            pair.reason = f"it is {factor:.6g} times the reference"
        elif a.ndim > 1 and found.cosine < 0.99 and _row_hashes(a) == _row_hashes(b):
            pair.reason = "it has the same rows in another order"
        else:
            pair.reason = locate_errors(a, b, found)


def _row_hashes(array: NDArray[Any]) -> list[int]:
    return sorted(hash(row.astype(np.float64).tobytes()) for row in array)
