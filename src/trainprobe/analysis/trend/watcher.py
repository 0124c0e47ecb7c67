"""Raises the alerts of one rank, while it trains or afterwards. docs/monitor.md has the rules."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainprobe.analysis.trend.alerts import NONFINITE, SPIKE, Alert
from trainprobe.analysis.trend.baseline import SETTLED, Baseline, Usual
from trainprobe.analysis.trend.levels import Flags, Floats, grown, levels_of, median, streaks
from trainprobe.analysis.trend.stalls import Stalls
from trainprobe.schema import history
from trainprobe.schema.history import Block, Series

_SCALED = (
    *(history.ACTIVATION_GRADIENT, history.MICRO_GRADIENT, history.LOCAL_GRADIENT),
    *(history.COLLECTIVE, history.GRADIENT),
)
_SPIKING = (
    *(history.ACTIVATION, history.ACTIVATION_GRADIENT, history.LOCAL_GRADIENT),
    *(history.GRADIENT, history.WEIGHT),
)
# A scaler that starts at 65,536 has brought its scale far below 1 by then.
_TOO_MANY_SKIPS = 24
_LEAST_HISTORY = 3
# Over the 90th percentile. benchmarks/alerts.py shows how near healthy runs come.
_FACTOR, _EARLY_FACTOR, _SPREADS = math.log(5), math.log(20), 4
_JUMP, _EXPLOSION = math.log(3), math.log(100)
_NEGLIGIBLE = math.log(0.01)  # against the usual level of its kind
_COMPARABLE = math.log(3)


class Watcher:
    def __init__(self, series: Sequence[Series], rank: int) -> None:
        """`series` may grow between blocks."""
        self._series, self._rank, self._width = series, rank, -1
        self._baseline, self._stalls = Baseline(), Stalls(series, rank)
        self._broken: Any = np.zeros(0, np.int64)
        self._skips = np.zeros(1, np.int64)

    def notes(self) -> list[str]:
        return self._stalls.notes()

    def feed(self, block: Block) -> list[Alert]:
        if not len(block.steps):
            return []
        if self._width != len(self._series):
            self._classify()
        levels = levels_of(block.rows)
        levels[block.skipped[:, None] & self._is_scaled] = np.nan
        usual = self._baseline.before(levels)
        with np.errstate(all="ignore"):
            return [
                *self._nonfinite(block),
                *self._spikes(block, levels, usual),
                *self._stalls.feed(block, levels, usual),
            ]

    def _classify(self) -> None:
        keys, self._width = [each.key for each in self._series], len(self._series)
        self._kinds = np.array([key.kind for key in keys], str)
        self._is_scaled = np.isin(self._kinds, _SCALED)
        self._is_plain = np.array([not key.metric for key in keys], bool)
        is_loss = np.array([key.kind == history.VALUE and "loss" in key.name for key in keys], bool)
        is_real = np.array([not s.dtype.startswith(("int", "uint", "bool")) for s in self._series])
        self._can_spike = self._is_plain & is_real & (np.isin(self._kinds, _SPIKING) | is_loss)
        self._broken = grown(self._broken, self._width, 0)

    def _nonfinite(self, block: Block) -> Iterator[Alert]:
        """A gradient scaler expects some. Collectives and masks carry infinities on purpose."""
        skips = streaks(block.skipped[:, None], self._skips)
        is_expected = (skips > 0) & (skips < _TOO_MANY_SKIPS) & self._is_scaled
        is_broken = (block.rows["nonfinite"] > 0) & self._is_plain & ~is_expected
        is_broken &= self._kinds != history.COLLECTIVE
        for at, columns in self._by_kind(streaks(is_broken, self._broken) == 1):
            row, key = block.rows[at, columns[0]], self._series[columns[0]].key
            reason = f"{row['nonfinite']:,.0f} of {row['count']:,.0f} elements are NaN or Inf"
            if block.skipped[at] and self._is_scaled[columns[0]]:
                reason += f", and the scaler has skipped {skips[at, 0]} updates in a row"
            step, place = int(block.steps[at]), int(columns[0])
            yield Alert(NONFINITE, step, self._rank, key, reason, 0.0, place, len(columns))

    def _spikes(self, block: Block, levels: Floats, usual: Usual) -> Iterator[Alert]:
        levels = self._unclipped(levels, usual)
        is_settled, excess = usual.known >= SETTLED // 2, levels - usual.high
        margin = np.maximum(
            np.where(is_settled, _FACTOR, _EARLY_FACTOR), _SPREADS * (usual.high - usual.middle)
        )
        # Gradients grow fast but evenly while a warm-up lifts weights from zero.
        is_sudden = ~(levels - usual.previous < _JUMP) | (is_settled & (excess > _EXPLOSION))
        flags = (excess > margin) & is_sudden & (usual.known >= _LEAST_HISTORY) & self._can_spike
        for at, columns in self._by_kind(flags):
            kind = self._kinds[columns[0]]
            peers = median(usual.middle[at, (self._kinds == kind) & self._can_spike])
            columns = columns[levels[at, columns] > peers + _NEGLIGIBLE * (kind != history.WEIGHT)]
            if len(columns):
                # It spreads in the order of computing, so the first of the large ones began it.
                sizes = levels[at, columns] - usual.middle[at, columns]
                first = int(np.argmax(sizes >= sizes.max() - _COMPARABLE))
                column, factor = columns[first], math.exp(min(sizes[first], 700))
                norm = math.exp(levels[at, column]) * math.sqrt(block.rows["count"][at, column])
                reason = f"its norm is {norm:.3g}, {factor:.3g} times the usual {norm / factor:.3g}"
                if norm > 2 * block.rows["norm"][at, column]:
                    reason = f"before clipping, {reason}"
                step, key = int(block.steps[at]), self._series[column].key
                size = float(sizes.max())
                yield Alert(SPIKE, step, self._rank, key, reason, size, count=len(columns))

    def _unclipped(self, levels: Floats, usual: Usual) -> Floats:
        """Clipping turns one parameter's spike into a fall of all others."""
        changes, is_reduced = levels - usual.middle, self._kinds == history.GRADIENT
        local, reduced = (
            median(changes[:, chosen & self._is_plain].T)
            for chosen in (self._kinds == history.LOCAL_GRADIENT, is_reduced)
        )
        lift = np.where(np.minimum(local, 0) - reduced > _JUMP, np.minimum(local, 0) - reduced, 0)
        lifted: Floats = levels + np.outer(lift, is_reduced)
        return lifted

    def _by_kind(self, flags: Flags) -> Iterator[tuple[int, Any]]:
        for at in np.flatnonzero(flags.any(axis=1)).tolist():
            columns = np.flatnonzero(flags[at])
            for kind in np.unique(self._kinds[columns]):
                yield at, columns[self._kinds[columns] == kind]
