"""Raises the alerts of one rank, while it trains or afterwards. docs/monitor.md has the rules."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainprobe.analysis.graph.completeness import spans
from trainprobe.analysis.trend.alerts import NONFINITE, Alert
from trainprobe.analysis.trend.baseline import Baseline
from trainprobe.analysis.trend.levels import Flags, columns_of, grown, levels_of, streaks
from trainprobe.analysis.trend.spikes import Spikes
from trainprobe.analysis.trend.stalls import Stalls
from trainprobe.schema import history
from trainprobe.schema.history import Block, Closing, Series

_SCALED = (
    *(history.ACTIVATION_GRADIENT, history.MICRO_GRADIENT, history.LOCAL_GRADIENT),
    *(history.COLLECTIVE, history.GRADIENT),
)
# A scaler that starts at 65,536 has brought its scale far below 1 by then.
_TOO_MANY_SKIPS = 24


class Watcher:
    def __init__(self, series: Sequence[Series], rank: int) -> None:
        """`series` may grow between blocks."""
        self._series, self._rank, self._width = series, rank, -1
        self._baseline = Baseline()
        self._spikes, self._stalls = Spikes(series, rank), Stalls(series, rank)
        self._is_broken: Any = np.zeros(0, bool)  # when each series was last measured
        self._measured_at: Any = np.zeros(0, np.int64)
        self._skips, self._discarded = np.zeros(1, np.int64), list[int]()

    def notes(self) -> list[str]:
        notes = self._stalls.notes()
        if steps := self._discarded:
            notes.append(f"the training discarded NaN or Inf gradients in step {spans(steps)}")
        return notes

    def feed(self, block: Block) -> list[Alert]:
        if not len(block.steps):
            return []
        if self._width != len(self._series):
            self._classify()
        self._discarded += block.steps[block.rows["count"][:, self._marks].any(axis=1)].tolist()
        levels = levels_of(block.rows)
        levels[block.skipped[:, None] & self._is_scaled] = np.nan
        usual = self._baseline.before(levels)
        with np.errstate(all="ignore"):
            return [
                *self._nonfinite(block),
                *self._spikes.feed(block, levels, usual),
                *self._stalls.feed(block, levels, usual),
            ]

    def finish(self, closing: Closing | None = None) -> list[Alert]:
        """What only the end of a run shows."""
        with np.errstate(all="ignore"):
            return [*self._stalls.finish(), *(self._at_close(closing) if closing else ())]

    def _classify(self) -> None:
        keys, self._width = [each.key for each in self._series], len(self._series)
        self._kinds = np.array([key.kind for key in keys], str)
        # A logged norm of the gradients overflows with them.
        is_logged = np.array([key.kind == history.VALUE and not key.is_loss for key in keys], bool)
        self._is_scaled = np.isin(self._kinds, _SCALED) | is_logged
        self._marks = columns_of(self._series, history.VALUE, metric=history.DISCARDED)
        self._is_plain = np.array([not key.metric for key in keys], bool)
        self._is_broken = grown(self._is_broken, self._width, False)
        self._measured_at = grown(self._measured_at, self._width, -1)

    def _nonfinite(self, block: Block) -> Iterator[Alert]:
        """A gradient scaler expects some. Collectives and masks carry infinities on purpose."""
        skips = streaks(block.skipped[:, None], self._skips)
        is_expected = (skips > 0) & (skips < _TOO_MANY_SKIPS) & self._is_scaled
        is_broken = (block.rows["nonfinite"] > 0) & self._is_plain & ~is_expected
        is_broken &= self._kinds != history.COLLECTIVE
        # Some series are not measured at each step, so each is compared with its own last row.
        steps = np.where(block.rows["count"] > 0, block.steps[:, None], -1)
        steps = np.concatenate([self._measured_at[None], steps])
        turns = np.maximum.accumulate(np.where(steps >= 0, np.arange(len(steps))[:, None], 0))
        was_broken = np.take_along_axis(np.vstack([self._is_broken, is_broken]), turns, 0)
        seen_at = np.maximum.accumulate(steps)
        self._is_broken, self._measured_at = was_broken[-1], seen_at[-1]
        for at, columns in self._by_kind(is_broken & ~was_broken[:-1]):
            row, key = block.rows[at, columns[0]], self._series[columns[0]].key
            reason, finite_at = _share(row), seen_at[at, columns[0]]
            if 0 <= finite_at < block.steps[at] - 1:
                reason += f"; it was last seen finite at step {finite_at:,}"
            if block.skipped[at] and self._is_scaled[columns[0]]:
                reason += f", and the scaler has skipped {skips[at, 0]} updates in a row"
            step, place = int(block.steps[at]), int(columns[0])
            yield Alert(NONFINITE, step, self._rank, key, reason, 0.0, place, len(columns))

    def _at_close(self, closing: Closing) -> Iterator[Alert]:
        known = {each.key: n for n, each in enumerate(self._series[: max(self._width, 0)])}
        rows, keys = closing.block.rows[0], [each.key for each in closing.series]
        places = [
            place
            for place in np.flatnonzero(rows["nonfinite"] > 0).tolist()
            if not (keys[place] in known and self._is_broken[known[keys[place]]])
        ]
        if places:
            key, reason = keys[places[0]], f"{_share(rows[places[0]])} when the monitor closes"
            if key in known and (finite_at := self._measured_at[known[key]]) >= 0:
                reason += f"; it was last seen finite at step {finite_at:,}"
            yield Alert(NONFINITE, closing.step, self._rank, key, reason, count=len(places))

    def _by_kind(self, flags: Flags) -> Iterator[tuple[int, Any]]:
        for at in np.flatnonzero(flags.any(axis=1)).tolist():
            columns = np.flatnonzero(flags[at])
            for kind in np.unique(self._kinds[columns]):
                yield at, columns[self._kinds[columns] == kind]


def _share(row: Any) -> str:
    return f"{row['nonfinite']:,.0f} of {row['count']:,.0f} elements are NaN or Inf"
