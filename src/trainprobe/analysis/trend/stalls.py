"""Finds parameters that do not learn, or no longer."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainprobe.analysis.trend.alerts import FROZEN, VANISHING, Alert
from trainprobe.analysis.trend.baseline import Usual
from trainprobe.analysis.trend.holes import holes, is_chosen_part
from trainprobe.analysis.trend.levels import Flags, Floats, columns_of, grown, median, streaks
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.history import (
    FLAT,
    GRADIENT,
    LOCAL_GRADIENT,
    NOT_REQUIRED,
    UPDATE,
    WEIGHT,
    Block,
    Key,
    Series,
)
from trainprobe.schema.names import abridged

LASTING = 25  # measured steps
_SHORTEST, _SHORT_SHARE = 5, 0.25  # at the end of a run that is too short for that
# Against the largest gradient. Some are mere rounding, such as a bias's before a normalisation.
_SIGNIFICANT, _VANISHED = math.log(1e-5), math.log(1e-4)
_ROUNDINGS = 64  # an update of that many roundoffs cannot be lost, even at a lower learning rate
_DROPPED, _LOST, _FADED, _UNMOVED, _ALL_UNMOVED, _REPLACED, _NO_RATE = range(7)
_REASONS = (
    "backward has given it a gradient for {} steps, but the optimizer gets none",
    "its gradient has been missing or zero for {} steps",
    "its gradient has been under a ten-thousandth of its earlier share for {} steps",
    "it has had a gradient for {} steps, but has not changed",
    "it has had a gradient for {} steps, but no parameter has ever changed",
    "it has had a gradient for {} steps, but the optimizer holds other tensors than the model",
    "it has had a gradient for {} steps, but every learning rate is 0",
)


class Stalls:
    def __init__(self, series: Sequence[Series], rank: int) -> None:
        self._series, self._rank, self._width = series, rank, -1
        self._best: Any = np.zeros(0, np.float32)
        self._streaks: Any = np.zeros((len(_REASONS), 0), np.int64)
        self._totals: Any = self._streaks.copy()
        self._told: Any = np.zeros(0, bool)
        self._is_elsewhere: Any = np.zeros(0, bool)  # another rank updates it
        self._ever_moved: Any = np.zeros(0, bool)
        self._is_left_out: Any = np.zeros(0, bool)  # of the optimizer, on purpose
        self._first_live: Any = np.zeros(0, np.float32)  # counted in steps
        self._last: Any = [np.zeros(0, np.float32)] * 3  # moves, weights and gradients
        self._steps, self._count, self._first_step = np.zeros(0, np.int64), 0, 0
        self._has_moved = self._is_flat = False

    def notes(self) -> list[str]:
        if self._count < _SHORTEST:
            return []
        idle = self._gradients[np.isinf(self._first_live) & ~self._told & ~self._is_elsewhere]
        left_out = self._gradients[self._is_left_out & np.isfinite(self._first_live)]
        notes = [
            f"{self._listed(columns)} never {what}"
            for columns, what in (
                (idle, "had a gradient"),
                (self._off, "required a gradient"),
                (left_out, "changed, as if left out of the optimizer on purpose"),
            )
            if len(columns)
        ]
        return notes + ["every gradient of the last step is zero"] * self._is_flat

    def feed(self, block: Block, levels: Floats, usual: Usual) -> Iterator[Alert]:
        if self._width != len(self._series):
            self._pair()
        taken = ~block.skipped
        if not (len(self._gradients) and taken.any()):
            return
        levels, steps = levels[taken], np.append(self._steps, block.steps[taken])
        own, count, known = levels[:, self._gradients], self._count, len(self._steps)
        updates = block.rows[:, self._updates][taken]
        moves = np.where((updates["count"] > 0) & (self._updates >= 0), updates["mean"], np.nan)
        is_given = ~np.isnan(block.rows["min"][:, self._gradients][taken])
        moved = np.logical_or.accumulate(moves > 0) | self._ever_moved
        self._ever_moved = moved[-1]
        rates = block.rows[:, self._rates][taken]
        has_no_rate = np.reshape(rates["count"].any(axis=1) & ~rates["mean"].any(axis=1), (-1, 1))
        middle = usual.middle[taken]
        conditions = self._conditions(levels, middle, moves, is_given, moved, has_no_rate)
        self._first_step = self._first_step if count else int(steps[0])
        self._steps, self._count = steps[-LASTING:], count + len(own)
        self._last = moves[-1], levels[-1, self._weights], own[-1]
        self._totals += conditions.sum(axis=1)
        lengths = np.array([streaks(*pair) for pair in zip(conditions, self._streaks, strict=True)])
        is_due: Any = (lengths > 0) & (lengths % LASTING == 0) if lengths.any() else lengths[:, :0]
        for at in np.flatnonzero(is_due.any(axis=(0, 2))).tolist():
            is_due[_UNMOVED, at] &= self._should_move(moves[at], levels[at, self._weights], own[at])
            self._excuse(is_due[_UNMOVED, at], moved[at])
            yield from self._alerts(is_due[:, at], steps[: known + at + 1], LASTING)
        if count < LASTING <= self._count:
            yield from self._holes(LASTING)

    def finish(self) -> Iterator[Alert]:
        """A stall that is a parameter's first, and fills the end of a short run, counts too."""
        if self._count < _SHORTEST:
            return
        lengths = np.where(self._streaks == self._totals, self._streaks, 0)
        lengths[[_FADED, _ALL_UNMOVED]] = 0  # a warm-up looks like these
        lengths[_UNMOVED] *= self._should_move(*self._last)
        is_due = (lengths >= max(_SHORTEST, _SHORT_SHARE * self._count)) & (lengths < LASTING)
        self._excuse(is_due[_UNMOVED], self._ever_moved)
        for length in np.unique(lengths[is_due])[::-1].tolist():
            yield from self._alerts(is_due & (lengths == length), self._steps, length)
        if self._count < LASTING:
            yield from self._holes(self._count)

    def _excuse(self, is_due: Flags, has_moved: Flags) -> None:
        """Takes those off `is_due` that never changed, if the optimizer was given a chosen part."""
        if not (is_due & ~has_moved).any():
            return
        is_live = np.isfinite(self._first_live)
        own = [self._series[column] for column in self._gradients]
        if (self._is_outside & ~is_live).any():  # it holds weights that the model has replaced
            return
        places = [place for place in np.argsort(self._weights).tolist() if is_live[place]]
        names = [own[place].key.name for place in places]
        sizes = [math.prod(own[place].shape) for place in places]
        learns = has_moved[places].tolist()
        if is_chosen_part(names, learns, sizes):
            self._is_left_out |= is_due & ~has_moved
            is_due &= has_moved

    def _conditions(
        self,
        levels: Floats,
        middle: Floats,
        moves: Floats,
        is_given: Flags,
        moved: Flags,
        has_no_rate: Flags,
    ) -> Any:
        """By rule, step and parameter."""
        own, middle = levels[:, self._gradients], middle[:, self._gradients]
        # Nothing clears the gradients of what no optimizer holds, so they grow without end.
        leads = moved | ~moved.any(axis=1, keepdims=True)
        share, usual_share = (
            x - np.fmax.reduce(np.where(leads, x, np.nan), axis=1, keepdims=True)
            for x in (own, middle)
        )
        best = np.fmax.accumulate(np.concatenate([self._best[None], usual_share]))[1:]
        is_gone, is_live, mattered = own == -np.inf, own > -np.inf, best > _SIGNIFICANT
        turns = np.where(is_live, self._count + np.arange(len(own))[:, None], np.inf)
        first_live = np.minimum.accumulate(np.concatenate([self._first_live[None], turns]))[1:]
        local = np.where(self._locals >= 0, levels[:, self._locals], np.nan)
        local_share = local - np.fmax.reduce(local, axis=1, keepdims=True)
        # A shard may be zero while the whole is not.
        is_dropped = is_gone & (local_share > _SIGNIFICANT) & ~(self._is_shard & is_given)
        is_dead = np.isinf(first_live) & (local == -np.inf) & self._is_matrix & ~self._is_shard
        # A loss can reach its minimum exactly. That leaves zeros, where a mistake leaves none.
        is_flat = is_given.any(axis=1, keepdims=True) & is_gone.all(axis=1, keepdims=True)
        is_flat &= np.isfinite(first_live).any(axis=1, keepdims=True)
        is_moving = (moves > 0).any(axis=1, keepdims=True)
        has_moved = np.logical_or.accumulate(is_moving) | self._has_moved
        is_still = (moves == 0) & (share > _SIGNIFICANT)
        has_stopped = is_still & has_moved & ~is_moving & self._is_matrix
        is_replaced = (is_gone & self._is_outside).any(axis=1, keepdims=True)
        self._best, self._first_live = best[-1], first_live[-1]
        self._has_moved, self._is_flat = bool(has_moved[-1, 0]), bool(is_flat[-1, 0])
        return np.array(
            [
                is_dropped,
                is_gone & (mattered | is_dead) & ~is_flat,
                ~is_gone & mattered & (share < best + _VANISHED),
                is_still & is_moving,
                is_still & ~has_moved & self._is_matrix,
                has_stopped & is_replaced,
                has_stopped & has_no_rate,
            ]
        )

    def _alerts(self, is_due: Flags, steps: Any, length: int) -> Iterator[Alert]:
        """A gradient is lost for all before some point, so the last parameter is the nearest."""
        for rule, flags in enumerate(is_due):
            if len(columns := np.flatnonzero(flags & ~self._told)):
                self._told[columns] = True
                is_still = rule >= _UNMOVED
                name = self._series[self._gradients[columns[0 if is_still else -1]]].key.name
                key = Key(WEIGHT if is_still else GRADIENT, name)
                word, reason = (
                    VANISHING if rule == _FADED else FROZEN,
                    _REASONS[rule].format(length),
                )
                step = int(steps[-length:][0])
                yield Alert(word, step, self._rank, key, reason, count=len(columns))

    def _holes(self, length: int) -> Iterator[Alert]:
        learns = dict(zip(self._gradients.tolist(), self._first_live < length, strict=True))
        is_open = dict(zip(learns, ~(self._told | self._is_shard), strict=True))
        columns = [c for c in sorted([*learns, *self._off]) if _is_matrix(self._series[c])]
        names = [self._series[column].key.name for column in columns]
        found = holes(names, [learns.get(column, False) for column in columns])
        if found := [place for place in found if is_open.get(columns[place], True)]:
            lack = "has had no gradient" if columns[found[-1]] in learns else "requires no gradient"
            reason = f"it {lack} from the start, while similar layers around it learn"
            key = Key(GRADIENT, names[found[-1]])
            yield Alert(FROZEN, self._first_step, self._rank, key, reason, count=len(found))

    def _should_move(self, moves: Floats, weights: Floats, gradients: Floats) -> Flags:
        """Going by the others, whether the optimizer normalises its updates or not."""
        sizes = np.where(moves > 0, np.log(moves) + weights, np.nan)
        expected = np.minimum(median(sizes), median(sizes - gradients) + gradients)
        found: Flags = expected > weights + self._least_move
        return found

    def _listed(self, columns: Any) -> str:
        return abridged([self._series[column].key.name for column in columns])

    def _pair(self) -> None:
        series, self._width = self._series, len(self._series)
        numbers = {each.key: number for number, each in enumerate(series)}
        self._gradients = columns_of(series, GRADIENT)
        own = [series[column] for column in self._gradients]
        self._locals, self._weights, self._updates = (
            np.array([numbers.get(Key(kind, s.key.name, 0, metric), -1) for s in own], np.int64)
            for kind, metric in ((LOCAL_GRADIENT, ""), (WEIGHT, ""), (WEIGHT, UPDATE))
        )
        off = columns_of(series, GRADIENT, metric=NOT_REQUIRED).tolist()
        self._off = [c for c in off if Key(GRADIENT, series[c].key.name) not in numbers]
        self._is_matrix = np.array([_is_matrix(each) for each in own], bool)
        self._is_shard = np.array([each.is_shard for each in own], bool)
        self._is_elsewhere = np.array([each.shape == (0,) for each in own], bool)
        self._is_outside = np.array([each.key.name.startswith(FLAT) for each in own], bool)
        self._rates = [n for n, each in enumerate(series) if each.key.metric.endswith(".lr")]
        roundoffs = [roundoff(series[column].dtype) or 1.0 for column in self._weights]
        self._least_move = np.log(_ROUNDINGS * np.array(roundoffs))
        self._best = grown(self._best, len(own), np.nan)
        self._first_live = grown(self._first_live, len(own), np.inf)
        self._streaks, self._totals = (grown(t, len(own), 0) for t in (self._streaks, self._totals))
        self._told, self._ever_moved, self._is_left_out = (
            grown(flags, len(own), False)
            for flags in (self._told, self._ever_moved, self._is_left_out)
        )
        self._last = [grown(row, len(own), np.nan) for row in self._last]


def _is_matrix(series: Series) -> bool:
    """Vectors, such as a mask token, often go unused."""
    return sum(size > 1 for size in series.shape) > 1
