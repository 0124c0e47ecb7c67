"""Finds norms that jump: all of a kind together, or one against the others."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainprobe.analysis.trend.alerts import SPIKE, Alert
from trainprobe.analysis.trend.baseline import SETTLED, Baseline, Usual
from trainprobe.analysis.trend.levels import Flags, Floats, Numbers, columns_of, grown, median
from trainprobe.schema import history
from trainprobe.schema.dtypes import is_discrete
from trainprobe.schema.history import Block, Series

_GRADIENTS = (history.ACTIVATION_GRADIENT, history.LOCAL_GRADIENT, history.GRADIENT)
_KINDS = (history.ACTIVATION, history.VALUE, *_GRADIENTS, history.WEIGHT)
_LEAST_HISTORY, _LEAST_PEERS = 3, 4
# Set on the healthy runs of benchmarks/alerts.py.
_FACTOR, _EARLY_FACTOR, _EXPLOSION = math.log(8), math.log(20), math.log(1000)
_JUMPS = 3  # times the 90th percentile of earlier jumps: five standard deviations
# Of the whole gradient. Attention's small gradients jump sixtyfold while it begins to learn.
_LEAST_SHARE = 0.15
_ALONE = math.log(6)
_COMPARABLE = math.log(3)
_CONVERGED = math.log(1000)  # so far below its earlier size, a loss or gradient is mere noise


class Spikes:
    def __init__(self, series: Sequence[Series], rank: int) -> None:
        self._series, self._rank, self._width = series, rank, -1
        self._own = {kind: Baseline() for kind in _KINDS}
        self._columns: dict[str, Numbers] = {}
        self._highest: Any = np.zeros(0, np.float32)

    def feed(self, block: Block, levels: Floats, usual: Usual) -> Iterator[Alert]:
        if self._width != len(self._series):
            self._width = len(self._series)
            self._columns = {kind: self._watched(kind) for kind in _KINDS}
            self._highest = grown(self._highest, self._width, np.nan)
        settled = np.where(usual.known >= SETTLED // 2, usual.middle, np.nan)
        highest = np.fmax.accumulate(np.concatenate([self._highest[None], settled]))[1:]
        self._highest, heights = highest[-1], levels - highest
        for kind, columns in self._columns.items():
            if len(columns):
                own = Usual(*(table[:, columns] for table in usual))
                flags, sizes = self._jumps(kind, levels[:, columns], own, heights[:, columns])
                for at in np.flatnonzero(flags.any(axis=1)).tolist():
                    norms = block.rows["norm"][at, columns]
                    rises = levels[at, columns] - own.lately[at]
                    matters = flags[at] & self._matter(kind, norms, rises, levels[at, columns])
                    if matters.any():
                        yield self._alert(
                            block, at, columns[matters], sizes[at, matters], rises[matters]
                        )

    def _watched(self, kind: str) -> Numbers:
        columns = columns_of(self._series, kind)
        chosen = (self._series[column] for column in columns)
        is_real = (
            each.key.is_loss if kind == history.VALUE else not is_discrete(each.dtype)
            for each in chosen
        )
        return np.compress(np.fromiter(is_real, bool), columns)

    def _jumps(
        self, kind: str, levels: Floats, usual: Usual, heights: Floats
    ) -> tuple[Flags, Floats]:
        """Against the last steps, since healthy norms wander by orders of magnitude.

        A hard batch, or clipping, moves all norms together. That is judged apart from the rest.
        `heights` are the levels over the highest that each series has ever held.
        """
        rises = np.where(np.isfinite(levels), levels - usual.lately, np.nan)
        has_peers = np.isfinite(rises).sum(axis=1) >= _LEAST_PEERS
        common = np.where(has_peers, median(rises.T), 0)[:, None]
        jumps = np.concatenate([common, rises - common], axis=1)
        earlier = self._own[kind].before(np.abs(jumps))
        is_settled = earlier.known >= SETTLED // 2
        margins = np.maximum(np.where(is_settled, _FACTOR, _EARLY_FACTOR), _JUMPS * earlier.high)
        is_beyond, excess = jumps > margins, levels - usual.middle
        # A return from a few easy batches is no spike.
        is_high = (excess - np.minimum(common, 0) > _FACTOR / 2) & ~(heights < -_CONVERGED)
        flags = (is_beyond[:, 1:] | (is_beyond[:, :1] & (rises > _FACTOR))) & is_high
        has_exploded = is_settled[:, 1:] & (levels - usual.high > _EXPLOSION) & (heights > 0)
        sizes = np.where(flags, rises - np.minimum(common, 0), excess)
        return (flags | has_exploded) & (usual.known >= _LEAST_HISTORY), sizes

    def _matter(self, kind: str, norms: Floats, rises: Floats, levels: Floats) -> Flags:
        if kind not in _GRADIENTS:  # weights that start at zero grow fast, but stay small
            return np.asarray((levels >= median(levels - rises)) | (kind == history.VALUE))
        now, before = (np.sqrt(np.nansum(np.square(x))) for x in (norms, norms / np.exp(rises)))
        is_large: Flags = norms >= _LEAST_SHARE * min(now, before)
        if np.log(now / before) > _FACTOR:
            return is_large
        # An odd batch lifts many gradients, some of them thirtyfold, but never one module's alone.
        modules = np.array(
            [self._series[c].key.name.rpartition(".")[0] for c in self._columns[kind]]
        )
        rises = np.where(np.isfinite(rises), rises, -np.inf)
        is_top = modules == modules[np.where(is_large, rises, -np.inf).argmax()]
        others = rises[~is_top & (norms > _LEAST_SHARE**2 * now)].max(initial=-np.inf)
        return np.asarray(is_large & is_top & (rises > others + _ALONE))

    def _alert(
        self, block: Block, at: int, columns: Numbers, sizes: Floats, rises: Floats
    ) -> Alert:
        """It spreads in the order of computing, so the first of the large ones began it."""
        first = int(np.argmax(sizes >= sizes.max() - _COMPARABLE))
        rise, size = (math.exp(min(values[first], 700)) for values in (rises, sizes))
        norm = block.rows["norm"][at, columns[first]]
        reason = f"its norm is {norm:.3g}, {rise:.3g} times the recent {norm / rise:.3g}"
        step, key = int(block.steps[at]), self._series[columns[first]].key
        if key.is_number:  # a policy's loss may be negative
            value = block.rows["mean"][at, columns[first]]
            reason = f"it is {value:.3g}, {rise:.3g} times its recent magnitude"
        if size > 2 * rise:
            reason += f", and {size:.3g} times its usual share"
        return Alert(SPIKE, step, self._rank, key, reason, float(sizes.max()), count=len(columns))
