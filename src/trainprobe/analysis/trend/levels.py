"""Arithmetic on tables of steps by series, in which NaN stands for a missing value."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trainprobe.schema.history import Series

Floats = NDArray[np.floating]
Flags = NDArray[np.bool_]
Numbers = NDArray[np.int64]


def levels_of(rows: NDArray[np.void]) -> Floats:
    """The logarithm of the root mean square, which does not depend on a batch's size."""
    with np.errstate(all="ignore"):
        levels: Floats = np.log(rows["norm"] / np.sqrt(rows["count"])).astype(np.float32)
    levels[rows["nonfinite"] > 0] = np.nan
    return levels


def quantiles(values: Floats, *shares: float) -> list[Floats]:
    """Along the first axis, rounded up to an element. NumPy's own is slow where there are NaNs."""
    if not len(values):
        return [np.full(values.shape[1:], np.nan) for _ in shares]
    ordered = np.sort(values, axis=0)
    last = np.maximum((~np.isnan(ordered)).sum(axis=0, keepdims=True) - 1, 0)
    places = (np.ceil(share * last).astype(np.int64) for share in shares)
    return [np.take_along_axis(ordered, place, 0)[0] for place in places]


def median(values: Floats) -> Floats:
    return quantiles(values, 0.5)[0]


class UsualSize:
    """Raises each norm to the geometric mean of its last ones: a tensor can pass through 0."""

    _STEPS = 16

    def __init__(self) -> None:
        self._recent: Floats | None = None

    def __call__(self, norms: Floats) -> Floats:
        if self._recent is None:
            self._recent = np.full((self._STEPS, norms.shape[1]), np.nan)
        logs = np.concatenate([self._recent, np.log(norms)])
        self._recent, is_known = logs[-self._STEPS :], np.isfinite(logs)
        sums, counts = (np.cumsum(each, axis=0) for each in (np.where(is_known, logs, 0), is_known))
        sums, counts = (each[self._STEPS :] - each[: -self._STEPS] for each in (sums, counts))
        return np.asarray(np.fmax(norms, np.exp(sums / counts)))


def streaks(flags: Flags, before: Numbers) -> Numbers:
    """For how many steps in a row each flag has been up. `before` is carried on, in place."""
    if not flags.any():
        before[:] = 0
        return np.zeros(flags.shape, np.int64)
    turns = np.arange(1, len(flags) + 1)[:, None]
    lengths: Numbers = turns - np.maximum.accumulate(np.where(flags, -before, turns), axis=0)
    before[:] = lengths[-1]
    return lengths


def columns_of(series: Sequence[Series], *kinds: str, metric: str = "") -> Numbers:
    chosen = (n for n, s in enumerate(series) if s.key.kind in kinds and s.key.metric == metric)
    return np.fromiter(chosen, np.int64)


def grown(table: NDArray[np.generic], width: int, fill: float) -> NDArray[np.generic]:
    """A series may first appear at any step."""
    missing = np.full((*table.shape[:-1], width - table.shape[-1]), fill, table.dtype)
    return np.concatenate([table, missing], axis=-1)
