"""Where a tensor has the rows of some tokens, and the sketch of a row."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.schema.records import FITS, LOOSE, MAY_FIT, ROW_SKETCH

# Masks are filled with this or less, as are forbidden tokens' logits. It would hide all else.
MASKED = -(2.0**29)


class Fit(NamedTuple):
    """`axes` hold a tensor's tokens. They come first, in this order, and the rest is one row."""

    kind: int
    axes: tuple[int, ...]
    count: int  # type: ignore[assignment]


def mixed(numbers: NDArray[Any]) -> NDArray[np.uint32]:
    """A hash that is the same in every release: docs/format.md has its definition."""
    x = numbers.astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        x = x * np.uint64(0x9E3779B97F4A7C15)
        x ^= x >> np.uint64(32)
    return x.astype(np.uint32)


def signs(width: int) -> NDArray[np.float32]:
    return (mixed(np.arange(width)) >> np.uint32(31)).astype(np.float32) * -2 + 1


def sketch_array(array: NDArray[Any], found: Fit) -> bytes:
    """Number `j` of a row's sketch is the sum of its elements `j`, `j + 16`, ..., with signs."""
    rows = np.moveaxis(array, found.axes, range(len(found.axes))).reshape(found.count, -1)
    rows = rows.astype(np.float32)
    terms = np.where(rows <= MASKED, np.float32(0), rows) * signs(rows.shape[1])
    terms = np.pad(terms, ((0, 0), (0, -rows.shape[1] % ROW_SKETCH)))
    return bytes(terms.reshape(found.count, -1, ROW_SKETCH).sum(axis=1).astype("<f4"))


def fit_of(shape: tuple[int, ...], rows: int, columns: int, of_samples: bool) -> Fit | None:
    """None if a tensor of this shape has no rows."""
    count = rows * columns
    if not shape or 0 in shape:
        return None
    if of_samples:
        if shape[0] != rows and len(shape) > 2 and shape[1] == rows:
            return Fit(FITS, (1,), rows)
        if shape[0] % rows == 0:  # as windows of an image
            return Fit(FITS if len(shape) > 2 else MAY_FIT, (0,), rows)
        return Fit(LOOSE, (0,), shape[0]) if len(shape) == 2 else None
    if shape == (rows, columns) and columns > 1:
        return Fit(LOOSE, (0,), rows)  # log-probabilities also depend on the token that follows
    if len(shape) == 1:
        return Fit(LOOSE, (0,), shape[0]) if rows > 1 else Fit(LOOSE, (), 1)
    if shape[:2] == (rows, columns):
        return Fit(MAY_FIT if rows == columns > 1 else FITS, (0, 1), count)
    if len(shape) > 2 and shape[:2] == (columns, rows):
        return Fit(FITS, (1, 0), count)
    if len(shape) == 4 and (shape[0], shape[2]) == (rows, columns):
        return Fit(FITS, (0, 2), count)
    if len(shape) > 1 and shape[0] == count:
        return Fit(MAY_FIT, (0,), count)
    if len(shape) in (2, 3):
        return Fit(LOOSE, (0, 1)[: len(shape) - 1], shape[0] * (shape[1] if len(shape) > 2 else 1))
    return None
