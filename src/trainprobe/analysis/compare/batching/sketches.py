"""Distances between the sketches of rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.schema.records import ROW_SKETCH

Sketches = NDArray[np.floating[Any]]  # one in each row; NaN where there is none
Errors = NDArray[np.floating[Any]]
# What stands for a row with a NaN or an infinity. It is as far from any other as a row can be.
NOT_FINITE = np.float32(3e38)
_AT_ONCE = 1 << 22
_FEW = ROW_SKETCH // 2


def sketch_of(stored: bytes) -> Sketches:
    sketches = np.frombuffer(stored, "<f4").reshape(-1, ROW_SKETCH)
    if (is_finite := np.isfinite(sketches).all(axis=1, keepdims=True)).all():
        return sketches
    return np.where(is_finite, sketches, NOT_FINITE)


def row_errors(a: Sketches, b: Sketches, width: int) -> Errors:
    """Relative to the larger row, or to a share of the usual one: a few elements may all be nearly
    zero by chance."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    sizes = np.maximum(np.linalg.norm(a, axis=-1), np.linalg.norm(b, axis=-1))
    ordinary = sizes[sizes < NOT_FINITE]
    share = 0.1 if width >= _FEW else 2.0 if width * len(ordinary) >= _FEW else 8.0
    least = max(share * float(np.median(ordinary)) if len(ordinary) else 0.0, 1e-300)
    errors: Errors = np.linalg.norm(a - b, axis=-1) / np.maximum(sizes, least)
    return errors


def all_errors(a: Sketches, b: Sketches) -> Errors:
    """Of each row of `a` from each of `b`. Leading dimensions are kept."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    x, y = (a * a).sum(-1)[..., :, None], (b * b).sum(-1)[..., None, :]
    squares = np.maximum(x + y - 2 * a @ b.swapaxes(-1, -2), 0.0)
    errors: Errors = np.sqrt(squares / np.maximum(np.maximum(x, y), 1e-300))
    return errors


def nearest(rows: Sketches, among: Sketches) -> tuple[NDArray[np.int64], Errors]:
    """For each row, the index of the nearest and its error."""
    size = max(_AT_ONCE // len(among), 1)
    parts = (all_errors(rows[start : start + size], among) for start in range(0, len(rows), size))
    found = [(each.argmin(axis=1), each.min(axis=1)) for each in parts]
    return np.concatenate([x for x, _ in found]), np.concatenate([x for _, x in found])


def copies(rows: Sketches, among: Sketches) -> NDArray[np.int64]:
    """For each row, the index of one that is the same but for the sketch's own rounding, or -1."""
    sums = among.sum(axis=1, dtype=np.float64)
    order, wanted = np.argsort(sums), rows.sum(axis=1, dtype=np.float64)
    after = np.searchsorted(sums[order], wanted).clip(max=len(order) - 1)
    found = np.full(len(rows), -1)
    for guess in order[np.maximum(after - 1, 0)], order[after]:
        gaps = np.abs(among[guess] - rows.astype(np.float64)).max(axis=1)
        found = np.where(gaps < 1e-5 * np.abs(rows).max(axis=1), guess, found)
    return found
