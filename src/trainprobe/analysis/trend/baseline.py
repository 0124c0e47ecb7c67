"""What is usual for each series: quantiles of its recent values."""

from typing import Any, NamedTuple

import numpy as np

from trainprobe.analysis.trend.levels import Floats, grown, quantiles

WINDOW = 128
SETTLED = 32  # until then, the quantiles are taken anew at each step; later, this often


class Usual(NamedTuple):
    """For each step and series, from earlier steps alone."""

    middle: Floats
    high: Floats  # the 90th percentile
    known: Floats  # the number of values behind them
    lately: Floats  # the median of the last three


class Baseline:
    """Gives the same whether steps come one at a time or in blocks."""

    def __init__(self) -> None:
        self._recent: Any = np.full((WINDOW, 0), np.nan, np.float32)
        self._current: Any = np.full((3, 0), np.nan, np.float32)
        self._seen = 0

    def before(self, levels: Floats) -> Usual:
        width = levels.shape[1]
        if width > self._recent.shape[1]:
            self._recent = grown(self._recent, width, np.nan)
            self._current = grown(self._current, width, np.nan)
        table = np.concatenate([self._recent, np.where(np.isfinite(levels), levels, np.nan)])
        found, at = np.empty((3, *levels.shape), np.float32), 0
        while at < len(levels):
            if self._seen < SETTLED or self._seen % SETTLED == 0:
                window = table[at + max(WINDOW - self._seen, 0) : at + WINDOW]
                known = (~np.isnan(window)).sum(axis=0)
                self._current = np.array([*quantiles(window, 0.5, 0.9), known], np.float32)
            lasts = 1 if self._seen < SETTLED else SETTLED - self._seen % SETTLED
            count = min(lasts, len(levels) - at)
            found[:, at : at + count] = self._current[:, None]
            at, self._seen = at + count, self._seen + count
        self._recent = table[-WINDOW:].copy()
        a, b, c = (table[WINDOW - back : -back] for back in (1, 2, 3))
        return Usual(
            found[0], found[1], found[2], np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c))
        )
