"""Judges the distances between two monitored runs: what rounding explains, and what it does not.

Rounding differences grow from step to step, so each step is judged by the distances just before
it. The limits were set on the healthy pairs of benchmarks/trend_pairs.py.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trainprobe.analysis.trend import distances as d
from trainprobe.analysis.trend.distances import Distances
from trainprobe.analysis.trend.levels import Flags, Floats, streaks


class _Floors(NamedTuple):
    """Distances that rounding always explains. Each pair is for full and for half precision."""

    start: tuple[float, float]  # in the first step, from equal weights
    jump: tuple[float, float]  # in one later step, where a ReLU or a router may flip
    lasting: tuple[float, float]  # in each of several steps in a row
    repeated: tuple[float, float]  # in the first step after some that agree bit for bit


_FLOORS = {
    d.GRADIENTS: _Floors((0.02, 0.5), (0.4, 1.5), (0.005, 0.1), (0.002, 0.1)),
    d.TYPICAL: _Floors((0.02, 0.5), (0.2, 1.0), (0.005, np.inf), (0.002, 0.05)),
    d.SCALE: _Floors((0.02, 0.25), (0.1, 0.65), (0.004, 0.05), (5e-4, 0.03)),
    d.RATE: _Floors((0.02, 0.25), (0.04, 0.4), (0.003, 0.006), (1e-4, 1e-4)),
    d.TYPICAL_UPDATE: _Floors((0.02, 0.5), (0.2, 1.0), (0.005, 0.1), (1e-4, 1e-4)),
    d.UPDATES: _Floors((0.2, 1.5), (0.5, 1.9), (0.02, 0.3), (1e-4, 1e-4)),
    d.BUFFERS: _Floors((0.02, 0.3), (0.02, 0.3), (0.005, 0.05), (1e-4, 0.01)),
    d.STATE: _Floors((0.02, 0.5), (0.1, 1.0), (np.inf, np.inf), (1e-4, 0.01)),
}
_OF_GRADIENTS = (d.GRADIENTS, d.TYPICAL, d.SCALE)
# In the order of computing, but a setting explains the updates that follow from it.
_ORDER = (
    *(d.NONFINITE, *_OF_GRADIENTS, d.SETTINGS, d.BUFFERS),
    *(d.RATE, d.UPDATES, d.TYPICAL_UPDATE, d.STATE),
)
_RECENT, _JUMP = 16, 10  # a jump is so many times the largest distance of so many steps
# A shift is so many times that distance at once, and so many times the usual one for some steps.
# A flip fades at once, and a drift has no sudden start.
_SHIFT, _LASTING, _FADED = 4, 5, 0.25
_FLAT = 3  # times its first size, at most
_NEAR = 0.6  # of those factors: such a shift is no finding, and no pass
_SETTLING = 8  # steps in which drift grows fastest, as Adam turns rounding into whole updates
_REPEATED = 3  # steps that agree bit for bit show that two runs share their kernels
_GROWN = 1e-4, 1e-2  # the median gradient's distance, and the farthest
_CONVERGED = 1e-4, 1e-2  # of the highest level of the gradients, in full and in half precision
_EVEN = 8  # rounding puts no gradient so many times farther away than the median one
# Beyond this, a fault of half a tensor's size would hide in the drift.
COMPARABLE = 0.5
_LIMITED = (d.GRADIENTS, d.TYPICAL_UPDATE, d.BUFFERS, d.STATE)
# What other kernels make of equal weights in fp32: by statistics, and by sketches in float16.
_ROUNDING, _ROUNDING_OF_SKETCHES = 2e-5, 2e-3

# Why a step is marked.
JUMP, SHIFT, AFTER_REPEATS, EXACT = "jump", "shift", "after repeats", "exact"  # it diverges
DRIFTED, UNEXPLAINED, BROKEN = "drifted", "unexplained", "broken"  # it cannot pass


@dataclass(frozen=True)
class Mark:
    at: int  # the row among the steps
    measure: str
    rule: str
    bound: float = 0.0


_Ruling = tuple[Flags, Flags, Floats]  # by step: convicted, in doubt, and the bound


class Judgement(NamedTuple):
    divergence: Mark | None
    doubts: list[Mark]  # the first step of each rule
    is_compared: Flags  # by row: within a bound that a fault would have broken


@np.errstate(all="ignore")
def judge(found: Distances) -> Judgement:
    rows, steps = found.steps, _Steps(found)
    is_far = {name: rows[name] > COMPARABLE for name in _LIMITED}
    is_drifted = np.logical_or.reduce(list(is_far.values()))
    # A scheduler may follow the loss, so settings say nothing once the runs have drifted.
    has_drifted = np.append(False, np.logical_or.accumulate(is_drifted))[:-1]
    is_set = (rows[d.SETTINGS] > 0) & rows["differs"] & ~has_drifted & ~steps.has_skipped
    marks = [*_first(rows[d.NONFINITE] > 0, d.NONFINITE, EXACT), *_first(is_set, d.SETTINGS, EXACT)]
    is_open = {}
    for name in _FLOORS:
        own, is_open[name] = steps.judged(name)
        marks += own
    doubts = [*_first(rows["is_broken"], d.NONFINITE, BROKEN)]
    for rule, table in (DRIFTED, is_far), (UNEXPLAINED, is_open):
        firsts = [mark for name, flags in table.items() for mark in _first(flags, name, rule)]
        doubts += sorted(firsts, key=lambda mark: mark.at)[:1]
    divergence = min(marks, key=lambda mark: (mark.at, _ORDER.index(mark.measure)), default=None)
    is_doubted = np.logical_or.reduce([is_drifted, rows["is_broken"], *is_open.values()])
    return Judgement(divergence, doubts, ~is_doubted)


def _first(flags: Flags, measure: str, rule: str, bounds: Any = None) -> Iterator[Mark]:
    for at in np.flatnonzero(flags)[:1].tolist():
        yield Mark(at, measure, rule, 0.0 if bounds is None else float(bounds[at]))


class _Steps:
    """What the rules of all measures need to know of each step."""

    def __init__(self, found: Distances) -> None:
        self._rows = rows = found.steps
        self._is_half, self._is_alone = found.is_half, found.is_single_process
        self._is_start = rows["step"] == 0
        self._is_adjacent = np.diff(rows["step"], prepend=-1) <= 1
        skips = np.searchsorted(rows["step"], found.lone_skips).astype(int)
        self.has_skipped = np.arange(len(rows)) >= skips.min(initial=len(rows))
        is_behind = np.zeros(len(rows) + _SETTLING, bool)  # by an update that one run skipped
        is_behind[skips[:, None] + np.arange(_SETTLING)] = True
        agrees = (~rows["differs"] & found.is_exact)[:, None]
        repeats = np.append(0, streaks(agrees, np.zeros(1, np.int64))[:-1, 0])
        self._follows_repeats = (repeats >= _REPEATED) & rows["differs"] & ~self.has_skipped
        self._has_just_agreed = _before(agrees[:, 0].astype(float)).max(axis=1) > 0
        has_gradients = ~np.isnan(rows[d.GRADIENTS])  # the close has none
        self._has_equal_gradients = has_gradients & ~rows["gradients_differ"]
        typical = np.where(has_gradients, rows[d.TYPICAL], rows[d.TYPICAL_UPDATE])
        self._typical = typical = np.nan_to_num(typical)
        # Runs that are nearly unrelated can be any distance apart in the next step.
        self._farthest = _before(rows[d.GRADIENTS]).max(axis=1)
        self._can_convict = (self._farthest < COMPARABLE) & ~is_behind[: len(rows)]
        self._can_convict &= _before(typical).max(axis=1) < COMPARABLE / 3
        # Where rounding has grown a thousandfold, fp32 is convicted only as 16 bits would be.
        self._has_grown = (_before(typical).max(axis=1) > _GROWN[0]) | (self._farthest > _GROWN[1])
        # In a deep, untrained network, rounding can grow to any size within three steps. A fault
        # has its size at once.
        self._peak = peak = np.fmax.reduce(_ahead(typical, np.nan), axis=1)
        leaps = typical > np.maximum(_JUMP * _before(typical).max(axis=1), _ROUNDING_OF_SKETCHES)
        explodes = leaps & (peak > np.maximum(COMPARABLE, _SHIFT * typical))
        self._is_erratic = explodes | (_before(explodes.astype(float)).max(axis=1) > 0)
        # Once a loss is near 0, a few samples make up the gradient, and they grow exponentially.
        highest = np.maximum.accumulate(np.median(_before(rows["size"]), axis=1))
        self._is_erratic |= has_gradients & (rows["size"] < _CONVERGED[self._is_half] * highest)

    def judged(self, name: str) -> tuple[list[Mark], Flags]:
        """The first step that each rule convicts, and the steps that none could clear."""
        sizes = np.abs(self._rows[name])
        before, inherited = _before(sizes), self._inherited(name)
        largest = np.maximum(before.max(axis=1), inherited)
        usual = np.maximum(np.percentile(before, 75, axis=1), inherited)
        may_convict = self._can_convict & ~(self._is_erratic & ~self._follows_repeats)
        rulings = {AFTER_REPEATS: self._after_repeats(name, sizes)}
        for rule, apply in (
            (JUMP, partial(self._jumps, name, sizes, largest)),
            (SHIFT, partial(self._shifts, name, largest, usual)),
        ):
            convicts, doubts, bounds = apply(self._is_half)
            doubts |= convicts
            if not self._is_half:
                coarse, _, wide = apply(True)
                coarse &= (rule == JUMP) | (self._farthest <= _GROWN[1])  # one flip brings more
                convicts = np.where(self._has_grown, coarse, convicts)
                bounds = np.where(self._has_grown, wide, bounds)
            rulings[rule] = convicts, doubts, bounds
        marks, is_open = list[Mark](), np.zeros(len(sizes), bool)
        for rule, (convicts, doubts, bounds) in rulings.items():
            marks += _first(convicts & may_convict, name, rule, bounds)
            is_open |= convicts | doubts
        return marks, is_open

    def _after_repeats(self, name: str, sizes: Floats) -> _Ruling:
        """Only other kernels can bring rounding in now, as after a restart on other hardware."""
        rows, (full, half) = self._rows, _FLOORS[name].repeated
        # Where backward gave equal bits, 16-bit arithmetic explains nothing.
        is_equal = (rows["locals_agree"] & self._is_alone) | ~rows["gradients_differ"]
        bounds = np.where(self._is_half & ~is_equal, half, full)
        if name not in _OF_GRADIENTS:
            bounds = np.maximum(bounds, _JUMP * np.nan_to_num(rows[d.GRADIENTS]))
        # Between measured steps, rounding grows in gradients about as much as in updates.
        factor = {d.RATE: 1, d.TYPICAL_UPDATE: _JUMP}.get(name)
        later = np.maximum(_JUMP * full, factor * self._typical) if factor else np.inf
        is_direct = self._is_adjacent | self._has_equal_gradients
        bounds = np.where(is_direct, bounds, later)
        doubts = sizes > (full if name == d.TYPICAL_UPDATE else np.inf)
        if name == d.GRADIENTS:
            doubts = (sizes > _ROUNDING_OF_SKETCHES) | is_direct & (rows[d.STATISTICS] > _ROUNDING)
        return self._follows_repeats & (sizes > bounds), self._follows_repeats & doubts, bounds

    def _jumps(self, name: str, sizes: Floats, largest: Floats, is_half: bool) -> _Ruling:
        floors = _FLOORS[name]
        sudden = np.maximum(floors.start[is_half], _JUMP * largest)
        if name == d.GRADIENTS and is_half:
            sudden = np.maximum(sudden, _EVEN * self._typical * self._is_start)
        later = np.maximum(floors.jump[is_half], sudden)
        if is_half:  # a router that flips in most steps can give an expert all or nothing
            later[self._farthest > COMPARABLE / 5] = np.inf
        # Drift may have grown in steps that were not measured, but it grows in all parameters.
        grown = np.inf if name == d.STATE else 3 * _JUMP * self._typical  # state remembers them
        later = np.where(self._is_adjacent, later, np.maximum(later, grown))
        bounds = np.where(self._is_start | self._follows_repeats, sudden, later)
        return sizes > bounds, sizes > sudden, bounds

    def _shifts(self, name: str, largest: Floats, usual: Floats, is_half: bool) -> _Ruling:
        values, floor = self._rows[name], _FLOORS[name].lasting[is_half]
        sizes, ahead = np.abs(values), _ahead(values, np.nan)
        least = np.fmin.reduce(ahead * np.sign(values)[:, None], axis=1)  # with one sign
        is_whole = _ahead(self._is_adjacent, False).all(axis=1) & ~np.isnan(ahead).any(axis=1)
        earlier = np.cumsum(~np.isnan(values)) - 1
        is_settled = earlier >= (_SETTLING if is_half else 1)
        if is_half:  # rounding that came in late is still growing, and equal steps are no yardstick
            is_settled &= ~self._has_just_agreed
        if name in (d.GRADIENTS, d.SCALE):
            # A fault that is there from the start has no steps before it. But it is uneven among
            # the parameters, or gives all of them one factor.
            prior = self._typical * (_EVEN if name == d.GRADIENTS else 0.5) / _SHIFT
            largest, usual = (np.where(self._is_start, prior, each) for each in (largest, usual))
            is_settled |= self._is_start
        bounds = np.maximum(floor, _SHIFT * usual)
        # By how much the weakest of the conditions holds.
        margin = np.minimum.reduce(
            [sizes / (_SHIFT * largest), least / bounds, least / (_FADED * sizes)]
        )
        # Drift that a flip has set off goes on growing, and spreads to all parameters.
        is_flat = np.fmax.reduce(np.abs(ahead), axis=1) < _FLAT * sizes
        if name in (d.GRADIENTS, d.UPDATES):
            is_flat &= self._peak < np.maximum(_SHIFT * self._typical, _FADED * sizes)
        doubts = np.where(is_settled, margin > _NEAR, (margin > 1) & (earlier > 0))
        if name == d.GRADIENTS and is_half:  # a flip lasts, if one batch is used again
            is_settled &= ~self._is_start
        return (margin > 1) & is_whole & is_settled & is_flat, doubts, bounds

    def _inherited(self, name: str) -> Floats:
        """The distance that follows from those of the gradients."""
        rows = self._rows
        if name in (d.GRADIENTS, d.TYPICAL):
            return np.zeros(len(rows))
        source = rows[d.TYPICAL if name in (d.SCALE, d.RATE) else d.GRADIENTS]
        inherited = _before(source).max(axis=1)
        if name != d.SCALE:
            inherited = np.fmax(inherited, source)
        if name in (d.SCALE, d.RATE):  # most of a difference leaves the norm as it is
            return np.asarray(inherited / 5)
        if name == d.UPDATES:  # a part of a parameter may have gradients of mere rounding
            is_early = np.cumsum(~np.isnan(rows[d.RATE])) <= _REPEATED
            return np.asarray(np.maximum(inherited, 2 / _JUMP * is_early))
        return np.asarray(inherited)


def _before(values: Floats) -> Floats:
    """For each step, the last known values before it. The first of them fills up; else 0."""
    known = ~np.isnan(values)
    own, counts = values[known], np.cumsum(known) - known
    padded = np.append(np.full(_RECENT, own[0] if len(own) else 0.0), own)
    return np.asarray(sliding_window_view(padded, _RECENT)[counts] * (counts > 0)[:, None])


def _ahead(values: Any, fill: float) -> Any:
    """For each step, its value and the next ones."""
    return sliding_window_view(np.append(values, [fill] * (_LASTING - 1)), _LASTING)
