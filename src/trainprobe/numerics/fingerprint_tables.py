"""Many fingerprints at once, as NumPy records. Only plain ones, which most are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics.fingerprint import BUCKETS, floor_share, plain_layout
from trainprobe.schema.columns import Columns, Ints, Mask

Table = NDArray[np.void]
Floats = NDArray[np.float64]

_LAYOUT, _HEAD = plain_layout(BUCKETS), plain_layout(0).itemsize
_FLOORS = np.array([floor_share(buckets) for buckets in range(BUCKETS + 1)])
_BUCKETS = np.arange(BUCKETS)


def hashes(columns: Columns) -> NDArray[np.uint64]:
    return columns.fingerprint_rows(slice(None), 8).view("<u8")[:, 0]


def are_plain(columns: Columns) -> Mask:
    """`fingerprint.is_plain` for each value."""
    flags, buckets, low, high = columns.fingerprint_rows(slice(None), 12)[:, 8:].T
    fits = columns.fingerprint_length == _HEAD + 4 * buckets.astype(np.int16)
    found: Mask = fits & ((flags | low | high) == 0) & (buckets <= BUCKETS)
    return found


def table_of(columns: Columns, values: Ints) -> Table:
    """Of values whose fingerprints are plain. A short sketch is filled up with zeros."""
    table = columns.fingerprint_rows(values, _LAYOUT.itemsize).view(_LAYOUT)[:, 0]
    table["sketch"][table["length"][:, None] <= _BUCKETS] = 0
    return table


def row_norms(rows: NDArray[Any]) -> Floats:
    found: Floats = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return found


@np.errstate(all="ignore")
def relative_distances(a: Table, b: Table) -> tuple[Floats, Floats]:
    """`distance.relative_distance` and the larger norm, row by row. NaN where that must decide."""
    norms, by_norm = np.maximum(a["norm"], b["norm"]), np.abs(a["norm"] - b["norm"])
    by_ends = np.maximum(np.abs(a["minimum"] - b["minimum"]), np.abs(a["maximum"] - b["maximum"]))
    by_sketch = row_norms(np.subtract(a["sketch"], b["sketch"], dtype=np.float64))
    least = _FLOORS[a["length"]] * (a["norm"] + b["norm"]) / 8
    errors = np.maximum(np.maximum(by_norm, by_ends), np.maximum(by_sketch, least)) / norms
    if not a["length"].all():  # only statistics
        peak = np.max([np.abs(x[end]) for x in (a, b) for end in ("minimum", "maximum")], axis=0)
        moved = np.maximum(by_ends, np.abs(a["mean"] - b["mean"])) / peak
        errors = np.where(a["length"], errors, np.maximum(moved, by_norm / norms))
    errors[(a["length"] != b["length"]) | np.isinf(errors)] = np.nan
    return errors, norms
