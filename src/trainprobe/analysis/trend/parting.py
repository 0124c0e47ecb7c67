"""Finds the first step and parameter at which two monitored runs part."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainprobe.analysis.completeness import spans
from trainprobe.analysis.trend.levels import columns_of, median, streaks
from trainprobe.analysis.trend.survey import windows
from trainprobe.analysis.weights.by_name import by_plain_name
from trainprobe.schema import history
from trainprobe.schema.history import GRADIENT, SIGNS, UPDATE, WEIGHT, Block, History, Key, Series
from trainprobe.schema.names import abridged

# Relative distances between healthy gradients from equal weights; benchmarks/alerts.py has them.
_FULL_PRECISION, _HALF_PRECISION = 0.02, 0.5
_JUMP = 10  # times the largest distance so far
_UNRELATED = 1.0
# Runs that have repeated each other bit for bit share their kernels, so rounding explains less.
_REPEATED_STEPS, _REPEATED_SHARE = 3, 0.1
_OTHER_UPDATE = 0.05


@dataclass
class Parting:
    step: int
    rank: int
    key: Key
    reason: str
    distance: float | None = None
    bound: float | None = None
    similarity: float | None = None  # the cosine between the two gradients
    sign_agreement: float | None = None
    histogram_shift: float | None = None  # the share of elements in other intervals
    count: int = 1  # of the parameters that part there
    of: int = 1


@dataclass
class Contrast:
    parting: Parting | None = None
    first_difference: int | None = None
    drifted_at: int | None = None  # from there on, gradients say nothing
    steps: int = 0
    gaps: list[str] = field(default_factory=list)
    curve: list[tuple[int, float]] = field(default_factory=list)  # the first rank's distances


def contrast(reference: History, suspect: History) -> Contrast:
    found = Contrast()
    if odd := reference.ranks.keys() ^ suspect.ranks.keys():
        found.gaps.append(f"only one of the runs has rank {spans(odd)}")
    for rank in sorted(reference.ranks.keys() & suspect.ranks.keys()):
        _RankContrast(reference, suspect, rank, found).run()
    found.gaps = list(dict.fromkeys(found.gaps))
    return found


def _earliest(*steps: int | None) -> int:
    return min(step for step in steps if step is not None)


def _under_one_name(theirs: list[Key], ours: list[Key]) -> tuple[list[Key], list[Key]]:
    """The reference's `norm.weight` goes by the suspect's `norm.gamma`, and the other way."""
    names = [{key.name for key in keys} for keys in (theirs, ours)]
    left, right = (by_plain_name(sorted(a - b)) for a, b in (names, names[::-1]))
    alias = {name: right[plain] for plain, name in left.items() if plain in right}
    return [key._replace(name=alias.get(key.name, key.name)) for key in theirs], ours


class _RankContrast:
    def __init__(self, reference: History, suspect: History, rank: int, found: Contrast) -> None:
        self._sides = reference.ranks[rank], suspect.ranks[rank]
        self._is_exact = reference.is_exact and suspect.is_exact
        self._rank, self._found, self._draws_curve = rank, found, not found.curve
        keys = _under_one_name(*([each.key for each in side.series] for side in self._sides))
        self._numbers = [{key: n for n, key in enumerate(own)} for own in keys]
        shapes = [
            {own[n].name: side.series[n].shape for n in columns_of(side.series, GRADIENT)}
            for side, own in zip(self._sides, keys, strict=True)
        ]
        self._names = [name for name, shape in shapes[1].items() if shapes[0].get(name) == shape]
        if odd := sorted((shapes[0] | shapes[1]).keys() - set(self._names)):
            found.gaps.append(f"{abridged(odd)}: only one of the runs has it, in that shape")
        self._largest, self._floor = 0.0, 0.0
        self._repeats, self._last_step = np.zeros(1, np.int64), -1
        self._has_compared = False

    def run(self) -> None:
        found, steps = self._found, np.intersect1d(self._sides[0].steps, self._sides[1].steps)
        found.steps = max(found.steps, len(steps))
        if not (len(steps) and self._names):
            found.gaps.append("the runs have no step with the same gradients in common")
            return
        for side in self._sides:
            if len(side.steps) > len(steps):
                found.gaps.append(
                    f"only one of the runs has step {np.setdiff1d(side.steps, steps)[0]}"
                )
        for window in windows(steps, 4 * sum(len(side.series) for side in self._sides)):
            if found.parting and found.parting.step < window[0]:
                return
            blocks = [side.block(window[0], window[-1], True).at(window) for side in self._sides]
            taken = window[~(blocks[0].skipped | blocks[1].skipped)]
            if not len(taken):
                continue
            with np.errstate(all="ignore"):
                parting = self._compare([block.at(taken) for block in blocks])
            if parting:
                found.parting = min(filter(None, (found.parting, parting)), key=_order)
                return
        if not self._has_compared:
            found.gaps.append("in every step, one of the runs skipped or lacks its gradients")

    def _take(self, blocks: list[Block], kind: str, metric: str = "", part: str = "rows") -> Any:
        """Both sides' tables by step and parameter; zeros for a series that is missing."""
        tables = []
        for block, numbers in zip(blocks, self._numbers, strict=True):
            columns = np.array([numbers.get(Key(kind, n, 0, metric), -1) for n in self._names])
            tables.append(np.take(getattr(block, part), columns, axis=1))
            tables[-1][:, columns < 0] = np.zeros((), tables[-1].dtype)
        return tables

    def _compare(self, blocks: list[Block]) -> Parting | None:
        found, steps, (a, b) = self._found, blocks[0].steps, self._take(blocks, GRADIENT)
        is_shared, agreement = (a["count"] > 0) & (b["count"] > 0), self._agreement(blocks)
        self._has_compared |= bool(is_shared.any())
        x, y = self._take(blocks, GRADIENT, "", "vectors")
        distances, cosines = _distances(a, b, x, y, agreement)
        is_same = (a["hash"] == b["hash"]) & (self._is_exact or distances == 0)
        distances[is_same | ~is_shared] = 0.0
        if len(differing := steps[(is_shared & ~is_same).any(axis=1)]):
            found.first_difference = _earliest(found.first_difference, int(differing[0]))
        larger = np.fmax(a["norm"], b["norm"])
        shares = larger / np.fmax.reduce(larger, axis=1, keepdims=True)
        self._floor = self._floor or max(map(_floor, blocks, (s.series for s in self._sides)))
        # A small gradient may be what is left of a cancellation, and so mostly rounding.
        matters = shares > self._floor**2 / 4
        distances[~matters & (a["nonfinite"] == b["nonfinite"])] = 0.0
        worst = distances.max(axis=1)
        so_far = np.maximum.accumulate(np.append(self._largest, worst))
        floors = self._floor * np.where(self._have_repeated(blocks, is_same), _REPEATED_SHARE, 1)
        bounds, self._largest = np.maximum(floors, _JUMP * so_far[:-1]), float(so_far[-1])
        if self._draws_curve:
            found.curve += zip(steps.tolist(), worst.tolist(), strict=True)
        if len(drifted := steps[bounds >= _UNRELATED]):
            found.drifted_at = _earliest(found.drifted_at, int(drifted[0]))
        partings = [self._other_updates(blocks, worst)]
        if len(beyond := np.flatnonzero(worst > bounds)):
            at, column = int(beyond[0]), int(distances[beyond[0]].argmax())
            norms = f"{b['norm'][at, column]:.3g} here and {a['norm'][at, column]:.3g}"
            key = Key(GRADIENT, self._names[column])
            reason = f"its norm is {norms} in the reference"
            if (is_broken := bool(b["nonfinite"][at, column])) != bool(a["nonfinite"][at, column]):
                reason = f"it holds NaN or Inf only {'here' if is_broken else 'in the reference'}"
            partings.append(parting := Parting(int(steps[at]), self._rank, key, reason))
            parting.distance, parting.bound = float(worst[at]), float(bounds[at])
            parting.similarity, parting.sign_agreement = (
                _known(table[at, column]) for table in (cosines, agreement)
            )
            parting.histogram_shift = self._histogram_shift(blocks, at, key.name)
            parting.count = int((distances[at] > bounds[at]).sum())
            parting.of = int(matters[at].sum())
        return min(filter(None, partings), key=_order, default=None)

    def _have_repeated(self, blocks: list[Block], is_same: Any) -> Any:
        """For each step, whether those just before it had equal gradients and weights."""
        steps, (a, b) = blocks[0].steps, self._take(blocks, WEIGHT)
        is_equal = (is_same & (a["count"] > 0) & (a["hash"] == b["hash"])).all(axis=1)
        before = self._repeats.copy()
        lengths = np.append(before, streaks(is_equal[:, None] & self._is_exact, self._repeats))
        follows, self._last_step = np.diff(steps, prepend=self._last_step) == 1, int(steps[-1])
        return follows & (lengths[:-1] >= _REPEATED_STEPS)

    def _agreement(self, blocks: list[Block]) -> Any:
        a, b = self._take(blocks, GRADIENT, SIGNS)
        if not (a["count"].any() and b["count"].any()):
            return np.full(a.shape, np.nan)
        x, y = (v[..., None].view(np.uint8) for v in self._take(blocks, GRADIENT, SIGNS, "vectors"))
        others = np.unpackbits(x ^ y, axis=-1).sum(axis=-1)
        return np.where(a["count"] == b["count"], 1 - others / a["count"], np.nan)

    def _histogram_shift(self, blocks: list[Block], at: int, name: str) -> float | None:
        keys = [
            key
            for key in self._numbers[0].keys() & self._numbers[1].keys()
            if key[:2] == (GRADIENT, name) and key.metric.startswith("(")
        ]
        a, b = (
            block.rows["mean"][at, [numbers[key] for key in keys]]
            for block, numbers in zip(blocks, self._numbers, strict=True)
        )
        return _known(np.abs(a - b).sum() / 2) if keys else None

    def _other_updates(self, blocks: list[Block], worst: Any) -> Parting | None:
        """Another learning rate leaves the gradients alike at first, and then looks like drift."""
        a, b = (np.log(rows["mean"]) for rows in self._take(blocks, WEIGHT, UPDATE))
        ratios = median(np.where(np.isfinite(b - a), b - a, np.nan).T)
        bounds = np.maximum(max(_OTHER_UPDATE, self._floor), 2 * worst)
        beyond = np.flatnonzero((np.abs(ratios) > bounds) & (worst < self._floor))
        if not len(beyond):
            return None
        at = int(beyond[0])
        column = int(np.nanargmin(np.abs(b[at] - a[at] - ratios[at])))
        reason = (
            f"from like gradients, updates are {math.exp(ratios[at]):.3g} times the reference's"
        )
        key = Key(WEIGHT, self._names[column], 0, UPDATE)
        return Parting(int(blocks[0].steps[at]), self._rank, key, reason)


def _order(parting: Parting) -> tuple[float, ...]:
    return parting.step, parting.distance is None, -(parting.distance or 0)


def _known(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None


def _distances(a: Any, b: Any, x: Any, y: Any, agreement: Any) -> tuple[Any, Any]:
    """Relative distances and cosines. Without sketches, signs or statistics bound the distance."""
    x, y = (v[..., None].view("<f2").astype(np.float32) for v in (x, y))
    lengths = np.linalg.norm(x, axis=-1, keepdims=True), np.linalg.norm(y, axis=-1, keepdims=True)
    cosines = 1 - np.square(x / lengths[0] - y / lengths[1]).sum(axis=-1) / 2
    turned = np.nan_to_num(
        1 - np.where(np.isnan(cosines), np.cos(np.pi * (1 - agreement)), cosines)
    )
    distances = np.sqrt((a["norm"] - b["norm"]) ** 2 + 2 * a["norm"] * b["norm"] * turned)
    for name in "min", "max":
        distances = np.fmax(distances, np.abs(a[name] - b[name]))
    distances = np.nan_to_num(distances / np.maximum(a["norm"], b["norm"]))
    distances[(a["nonfinite"] > 0) != (b["nonfinite"] > 0)] = 2 * _UNRELATED
    return distances, cosines


def _floor(block: Block, series: list[Series]) -> float:
    """Where a run does not say its precision, gradients that fit in 16 bits give it away."""
    told = block.rows["mean"][:, columns_of(series, history.VALUE, metric=history.ROUNDOFF)]
    if told.any():
        return _HALF_PRECISION if told.max() > 1e-6 else _FULL_PRECISION
    largest = block.rows["max"][0, columns_of(series, GRADIENT)]
    largest = largest[np.isfinite(largest) & (largest != 0)]
    is_full = (largest == largest.astype(np.float32)) & (np.frexp(largest)[0] * 2**11 % 1 != 0)
    return _FULL_PRECISION if is_full.sum() > 0.75 * len(largest) else _HALF_PRECISION
