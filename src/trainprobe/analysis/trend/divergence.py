"""Finds the first step and tensor at which two monitored runs diverge, and what was compared."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainprobe.analysis.trend import bounds, distances
from trainprobe.analysis.trend.bounds import Mark
from trainprobe.analysis.trend.distances import Distances, Meter
from trainprobe.analysis.trend.pairing import Pairing
from trainprobe.schema import history
from trainprobe.schema.history import GRADIENT, Block, History, Key, RankHistory
from trainprobe.schema.numerals import significant


@dataclass
class Divergence:
    step: int
    rank: int
    key: Key
    reason: str
    rule: str
    distance: float | None = None
    bound: float | None = None
    similarity: float | None = None  # the cosine between the two gradients
    sign_agreement: float | None = None
    histogram_shift: float | None = None  # the share of elements in other intervals
    count: int = 1  # of the parameters that diverge there
    of: int = 1


@dataclass(frozen=True)
class Doubt:
    """The first step that could not be compared, for one reason."""

    step: int
    rule: str
    key: Key
    distance: float


@dataclass
class RankContrast:
    divergence: Divergence | None = None
    doubts: list[Doubt] = field(default_factory=list)
    first_difference: int | None = None
    steps: Any = field(default_factory=lambda: np.zeros(0, np.int64))  # that both runs measured
    is_compared: Any = field(default_factory=lambda: np.zeros(0, bool))  # by step
    curve: list[tuple[int, float]] = field(default_factory=list)  # of the farthest gradient
    kinds: set[str] = field(default_factory=set)  # of the series that were compared
    has_close: bool = False
    lone_skips: list[int] = field(default_factory=list)
    unpaired: list[Key] = field(default_factory=list)
    unselected: list[Key] = field(default_factory=list)  # differ at the close, and only they
    other_constants: list[Key] = field(default_factory=list)


def contrast(reference: History, suspect: History) -> dict[int, RankContrast]:
    """For each rank that both have."""
    is_exact = reference.is_exact and suspect.is_exact
    is_single_process = reference.world_size == suspect.world_size == 1
    with np.errstate(all="ignore"):
        return {
            rank: _of_rank(reference.ranks[rank], own, rank, is_exact, is_single_process)
            for rank, own in sorted(suspect.ranks.items())
            if rank in reference.ranks
        }


def _of_rank(
    reference: RankHistory, suspect: RankHistory, rank: int, is_exact: bool, is_single: bool
) -> RankContrast:
    pairing = Pairing(reference, suspect)
    meter = Meter(pairing, is_exact, is_single)
    found = meter.measure(np.intersect1d(reference.steps, suspect.steps))
    rows = found.steps
    result = RankContrast(lone_skips=found.lone_skips, unpaired=found.unpaired)
    if not len(rows):
        return result
    judgement, own = bounds.judge(found), slice(len(rows) - found.has_close)
    result.steps, result.is_compared = rows["step"][own], judgement.is_compared[own]
    farthest = np.where(rows["has_bad_gradient"], np.nan, rows[distances.GRADIENTS])
    result.curve = list(zip(result.steps.tolist(), farthest[own].tolist(), strict=True))
    result.kinds, result.has_close = found.compared, found.has_close
    result.other_constants = found.other_constants
    if rows["differs"].any():
        result.first_difference = int(rows["step"][rows["differs"].argmax()])
    else:
        result.unselected = found.differing_at_close
    for mark in judgement.doubts:
        step, distance = int(rows["step"][mark.at]), float(abs(rows[mark.measure][mark.at]))
        result.doubts.append(Doubt(step, mark.rule, _key_of(found, mark), distance))
    if judgement.divergence:
        result.divergence = _described(pairing, meter, found, judgement.divergence, rank)
    return result


def _key_of(found: Distances, mark: Mark) -> Key:
    return found.keys[mark.measure][int(found.steps[f"{mark.measure}_at"][mark.at])]


def _described(
    pairing: Pairing, meter: Meter, found: Distances, mark: Mark, rank: int
) -> Divergence:
    row, key = found.steps[mark.at], _key_of(found, mark)
    step, value = int(row["step"]), float(row[mark.measure])
    is_at_close = found.has_close and mark.at == len(found.steps) - 1
    if is_at_close:
        blocks, columns = pairing.closings()
    else:
        blocks, columns = pairing.blocks(np.array([step])), pairing.columns
    if key.kind == GRADIENT and mark.measure != distances.NONFINITE:
        return _of_gradient(pairing, meter, found, mark, blocks, rank)
    theirs, ours = (table.rows[0, 0] for table in pairing.tables(blocks, [key], columns))
    divergence = Divergence(step, rank, key, _reason(mark, key, value, theirs, ours), mark.rule)
    if is_at_close:
        divergence.reason += ", when the monitors close"
    elif (before := int(found.steps["step"][mark.at - 1])) < step - 1:
        divergence.reason += f"; the last step that both measured before is {before:,}"
    if mark.measure in (
        distances.UPDATES,
        distances.TYPICAL_UPDATE,
        distances.BUFFERS,
        distances.STATE,
    ):
        divergence.distance, divergence.bound = value, mark.bound
    return divergence


def _reason(mark: Mark, key: Key, value: float, theirs: Any, ours: Any) -> str:
    if mark.measure == distances.NONFINITE:
        return f"it holds NaN or Inf only {'here' if ours['nonfinite'] else 'in the reference'}"
    if mark.measure == distances.SETTINGS:
        now, before = ours["mean"], theirs["mean"]
        factor = f", {significant(now / before, 4)} times as much" if now and before else ""
        name, now, before = (
            key.metric.partition(".")[2],
            *(significant(x, 6) for x in (now, before)),
        )
        return f"{name} is {now} here and {before} in the reference{factor}"
    if mark.measure == distances.RATE and abs(value) < math.log(distances.FARTHEST):
        factor = significant(math.exp(value), 4)
        return f"although the gradients agree, updates are {factor} times the reference's"
    if key.kind == history.WEIGHT:
        return "its change differs from the reference's"
    return _norms(theirs, ours)


def _norms(theirs: Any, ours: Any) -> str:
    return f"its norm is {ours['norm']:.4g} here and {theirs['norm']:.4g} in the reference"


def _of_gradient(
    pairing: Pairing, meter: Meter, found: Distances, mark: Mark, blocks: list[Block], rank: int
) -> Divergence:
    """The farthest one, whichever measure has found the step."""
    row = found.steps[mark.at]
    step, column = int(row["step"]), int(row[f"{distances.GRADIENTS}_at"])
    apart, _, cosines, matters = (table[0] for table in meter.of_gradients(blocks))
    key = meter.gradients[column]
    theirs, ours = (table.rows[0, 0] for table in pairing.tables(blocks, [key]))
    reason = _norms(theirs, ours)
    if mark.measure == distances.SCALE:
        factor = math.exp(min(float(row[distances.SCALE]), 700))
        reason += f"; the median gradient is {significant(factor, 4)} times the reference's"
    if (before := int(found.steps["step"][mark.at - 1])) < step - 1:
        reason += f"; the last step that both measured before is {before:,}"
    return Divergence(
        *(step, rank, key, reason, mark.rule),
        distance=float(row[distances.GRADIENTS]),
        bound=mark.bound,
        similarity=_known(cosines[column]),
        sign_agreement=_known(meter.sign_agreement(blocks)[0, column]),
        histogram_shift=_histogram_shift(pairing, blocks, key.name),
        count=max(int((apart[matters] > mark.bound).sum()), 1),
        of=max(int(matters.sum()), 1),
    )


def _histogram_shift(pairing: Pairing, blocks: list[Block], name: str) -> float | None:
    keys = [
        key
        for key in pairing.columns[0].keys() & pairing.columns[1].keys()
        if key[:2] == (GRADIENT, name) and key.metric.startswith("(")
    ]
    theirs, ours = (table.rows["mean"] for table in pairing.tables(blocks, keys))
    return _known(np.abs(theirs - ours).sum() / 2) if keys else None


def _known(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
