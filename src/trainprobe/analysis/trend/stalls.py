"""Finds parameters that have stopped learning while others go on."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainprobe.analysis.trend.alerts import FROZEN, VANISHING, Alert
from trainprobe.analysis.trend.baseline import Usual
from trainprobe.analysis.trend.levels import Flags, Floats, columns_of, grown, median, streaks
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.history import GRADIENT, UPDATE, WEIGHT, Block, Key, Series

LASTING = 25  # measured steps
# Against the largest gradient. Some are mere rounding, such as a bias's before a normalisation.
_SIGNIFICANT, _VANISHED = math.log(1e-5), math.log(1e-4)
_ROUNDINGS = 64  # an update of that many roundoffs cannot be lost, even at a lower learning rate
_REASONS = (
    f"its gradient has been missing or zero for {LASTING} steps",
    f"its gradient has been under a ten-thousandth of its earlier share for {LASTING} steps",
    f"it has had a gradient for {LASTING} steps, but has not changed",
)


class Stalls:
    def __init__(self, series: Sequence[Series], rank: int) -> None:
        self._series, self._rank, self._width = series, rank, -1
        self._best: Any = np.zeros(0, np.float32)
        self._streaks: Any = np.zeros((3, 0), np.int64)
        self._told: Any = np.zeros(0, bool)
        self._steps = np.zeros(0, np.int64)

    def notes(self) -> list[str]:
        idle = np.flatnonzero(np.isnan(self._best)).tolist()
        if len(self._steps) < LASTING or not idle:
            return []
        name = self._series[int(self._gradients[idle[0]])].key.name
        return [f"{name}{f' and {len(idle) - 1:,} more' * (len(idle) > 1)} never had a gradient"]

    def feed(self, block: Block, levels: Floats, usual: Usual) -> Iterator[Alert]:
        if self._width != len(self._series):
            self._pair()
        taken = ~block.skipped
        if not (len(self._gradients) and taken.any()):
            return
        own, middle = levels[:, self._gradients][taken], usual.middle[:, self._gradients][taken]
        share, usual_share = (x - np.fmax.reduce(x, axis=1, keepdims=True) for x in (own, middle))
        best = np.fmax.accumulate(np.concatenate([self._best[None], usual_share]))[1:]
        updates = block.rows[:, self._updates][taken]
        moves = np.where((updates["count"] > 0) & (self._updates >= 0), updates["mean"], np.nan)
        is_gone, mattered = own == -np.inf, best > _SIGNIFICANT
        conditions = (
            is_gone & mattered,
            ~is_gone & mattered & (share < best + _VANISHED),
            (moves == 0) & (share > _SIGNIFICANT) & (moves > 0).any(axis=1, keepdims=True),
        )
        steps, known = np.append(self._steps, block.steps[taken]), len(self._steps)
        self._best, self._steps = best[-1], steps[-LASTING:]
        lengths = np.array([streaks(*pair) for pair in zip(conditions, self._streaks, strict=True)])
        is_due = (lengths > 0) & (lengths % LASTING == 0) if lengths.any() else lengths[:, :0]
        for at in np.flatnonzero(is_due.any(axis=(0, 2))).tolist():
            weights = levels[np.flatnonzero(taken)[at], self._weights]
            is_due[2, at] &= self._should_have_moved(moves[at], weights, own[at])
            for rule, columns in enumerate(map(np.flatnonzero, is_due[:, at] & ~self._told)):
                if len(columns):
                    self._told[columns] = True
                    step = int(steps[max(known + at - LASTING + 1, 0)])
                    yield self._alert(rule, step, columns)

    def _alert(self, rule: int, step: int, columns: Any) -> Alert:
        """A gradient is lost for all before some point, so the last parameter is the nearest."""
        name = self._series[self._gradients[columns[0 if rule == 2 else -1]]].key.name
        key = Key(WEIGHT if rule == 2 else GRADIENT, name)
        word = VANISHING if rule == 1 else FROZEN
        return Alert(word, step, self._rank, key, _REASONS[rule], count=len(columns))

    def _should_have_moved(self, moves: Floats, weights: Floats, gradients: Floats) -> Flags:
        """Going by the others, whether the optimizer normalises its updates or not."""
        sizes = np.where(moves > 0, np.log(moves) + weights, np.nan)
        expected = np.minimum(median(sizes), median(sizes - gradients) + gradients)
        found: Flags = expected > weights + self._least_move
        return found

    def _pair(self) -> None:
        series, self._width = self._series, len(self._series)
        numbers = {each.key: number for number, each in enumerate(series)}
        self._gradients = columns_of(series, GRADIENT)
        names = [series[column].key.name for column in self._gradients]
        self._weights, self._updates = (
            np.array([numbers.get(Key(WEIGHT, name, 0, metric), -1) for name in names], np.int64)
            for metric in ("", UPDATE)
        )
        roundoffs = [roundoff(series[column].dtype) or 1.0 for column in self._weights]
        self._least_move = np.log(_ROUNDINGS * np.array(roundoffs))
        self._best = grown(self._best, len(names), np.nan)
        self._streaks = grown(self._streaks, len(names), 0)
        self._told = grown(self._told, len(names), False)
