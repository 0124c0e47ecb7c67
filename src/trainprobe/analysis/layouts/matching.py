"""Chooses, of the ways to put each run's pieces together, the two that agree best."""

import hashlib
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from trainprobe.analysis.layouts.merging import PLACED, SUMMED, TOTALS, Whole, wholes
from trainprobe.analysis.layouts.outline import Piece
from trainprobe.numerics.distance import FLOOR, UNRELATED, distance_between
from trainprobe.numerics.fingerprint import Fingerprint, encode
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.dtypes import roundoff

# Another order moves a tensor far, and its statistics not at all. An error moves both.
_REORDERED, _LEAST_REORDERED = 20, 0.02
_SHUFFLED = 0.5

Fit = tuple[object, ...]  # how two runs' pieces are put together


@dataclass
class Match:
    theirs: Whole
    ours: Whole
    fingerprints: tuple[Fingerprint, Fingerprint]  # as the comparison is to see them
    distance: float
    by_totals: bool = False
    is_reordered: bool = False  # positions were tried, and only the totals agree
    lacks_sum: bool = False  # it would agree if the suspect's ranks were added up or averaged

    @property
    def fit(self) -> Fit:
        return tuple((whole.how, whole.cut, whole.shape) for whole in (self.theirs, self.ours))

    def stored(self) -> tuple[bytes, bytes]:
        return encode(self.fingerprints[0]), encode(self.fingerprints[1])


def match_pieces(
    theirs: Sequence[Piece],
    ours: Sequence[Piece],
    over_micro_batches: bool = False,
    rows_are_shuffled: bool = False,
    drift: float = 0.0,
    proven: Container[Fit] = (),
) -> Match | None:
    """None if no two wholes have the same size.

    `drift` is how far updates may have moved the statistics of tensors in an unrelated order.
    The `proven` ways have made earlier tensors agree, so an error is no sign of another order.
    """
    unit = max(roundoff(pieces[0].dtype) for pieces in (theirs, ours))
    lefts, rights = (list(wholes(pieces, over_micro_batches)) for pieces in (theirs, ours))
    pairs = [(a, b) for a in lefts for b in rights if a.size == b.size and a.is_allowed]
    placed = [
        by_position(a, b)
        for a, b in pairs
        if TOTALS not in (a.how, b.how) and not (rows_are_shuffled and len(a.places + b.places) > 2)
    ]
    totals = (
        by_totals(a, b, unit)
        for a, b in pairs
        if TOTALS in (a.how, b.how) and SUMMED not in (a.how, b.how)
    )
    best = min((m for m in placed if m.ours.is_allowed), key=_preference, default=None)
    rough = min(totals, key=_preference, default=None)
    if best is None:
        if rough is not None:
            rough.is_reordered = rows_are_shuffled
        return rough
    is_sure = best.theirs.is_sure and best.ours.is_sure
    if rough is not None and not (is_sure or (best.fit in proven and best.distance < _SHUFFLED)):
        allowed = SAFETY * unit + 5 * FLOOR + drift * (best.distance > _SHUFFLED)
        limit = min(best.distance / _REORDERED, allowed)
        if rough.distance <= limit and best.distance > max(SAFETY * unit, _LEAST_REORDERED):
            rough.is_reordered = True
            return rough
    best.lacks_sum = any(not m.ours.is_allowed and m.distance < best.distance / 5 for m in placed)
    return best


def _preference(match: Match) -> tuple[float, int]:
    """A whole of all the pieces, before one that takes different shards for replicas."""
    return match.distance, len(match.theirs.others) + len(match.ours.others)


def by_position(a: Whole, b: Whole) -> Match:
    """Of replicas that disagree, the one that is furthest out stands for all."""
    pairs = [(a.fingerprint, b.fingerprint)]
    pairs += [(other, b.fingerprint) for other, _ in a.others]
    pairs += [(a.fingerprint, other) for other, _ in b.others]
    if b.how != PLACED:
        pairs = [(x, _with_statistics_of(x, y)) for x, y in pairs]
    elif a.how != PLACED:
        pairs = [(_with_statistics_of(y, x), y) for x, y in pairs]
    distance, worst = max((distance_between(*pair), number) for number, pair in enumerate(pairs))
    return Match(a, b, pairs[worst], distance)


def _with_statistics_of(known: Fingerprint, summed: Fingerprint) -> Fingerprint:
    own = math.hypot(*known.sketch.tolist())
    ratio = summed.norm / own if own else 1.0
    return rehashed(
        replace(
            summed,
            norm=known.norm * ratio,
            body_norm=known.body_norm * ratio,
            minimum=float(known.minimum * ratio),
            maximum=float(known.maximum * ratio),
            mean=known.mean * ratio,
        )
    )


def by_totals(a: Whole, b: Whole, unit: float) -> Match:
    """The suspect's sketch is made up, as far from the reference's as the statistics are."""
    x, y = a.fingerprint, b.fingerprint
    gaps, sums = [abs(x.body_norm - y.body_norm)], 0.0
    if not (x.masked or y.masked) and x.minimum == x.minimum:
        gaps += [abs(x.minimum - y.minimum), abs(x.maximum - y.maximum)]
        if unit < FLOOR:  # in 16 bits, errors of one sign would add up beyond any bound
            sums = abs(x.mean - y.mean) * math.sqrt(a.size)
    norm = max(x.body_norm, y.body_norm) or 1.0
    distance = max(*gaps, sums / max(a.size, 1) ** 0.25) / norm  # a bias repeats in every row
    if (x.nan, x.posinf, x.masked) != (y.nan, y.posinf, y.masked) or distance != distance:
        distance = UNRELATED
    stand_in = x
    if unit or distance > FLOOR:
        mask_hash = x.mask_hash if x.masked == y.masked else y.mask_hash
        sketch = x.sketch * (1 + max(distance, unit))
        stand_in = rehashed(replace(y, sketch=sketch, mask_hash=mask_hash))
    return Match(a, b, (x, stand_in), max(distance, sums / norm), by_totals=True)


def at_least(match: Match, distance: float) -> Match:
    """For totals, which cannot show all the error that there may be."""
    return by_totals(match.theirs, match.ours, distance) if distance > match.distance else match


def rehashed(found: Fingerprint) -> Fingerprint:
    digest = hashlib.blake2b(encode(found), digest_size=8).digest()
    return replace(found, hash=int.from_bytes(digest, "little"))
