"""The relative distance between two tensors, from their fingerprints."""

import math

import numpy as np

from trainprobe.numerics.fingerprint import (
    HALF_FILL_LOW,
    Fingerprint,
    sketch_distance,
    sketch_floor,
)
from trainprobe.numerics.statistics import has_sketch, statistics_distance

UNRELATED = 1.0  # the distance given to tensors that cannot be subtracted
# Twice the sketches' own rounding, as a share of the norm: no smaller distance is measurable.
FLOOR = 2e-6
# A tripled tensor is 2/3 away and a negated one 2. A limit that admits those checks nothing.
WIDEST_LIMIT = 0.5
# Eight random numbers line up this well with eight others about once in 50,000 times.
_IN_LINE, _FEWEST_IN_LINE = 0.98, 8
_MOST_FACTOR = 16  # the rounding errors of two dtypes may be in line, but differ by more


def distance_between(a: Fingerprint, b: Fingerprint) -> float:
    return 0.0 if a.hash == b.hash else relative_distance(a, b)


def relative_distance(a: Fingerprint, b: Fingerprint, factor: float = 1.0) -> float:
    """||factor * a - b|| over the larger of the two norms. The hashes are known to differ."""
    if not (has_sketch(a) and has_sketch(b)):
        rough = statistics_distance(a, b, factor)
        return UNRELATED if rough is None else rough
    norm = max(factor * a.body_norm, b.body_norm)
    if (a.nan, a.posinf) != (b.nan, b.posinf) or len(a.sketch) != len(b.sketch):
        return UNRELATED
    if a.mask_hash != b.mask_hash and not _strays_into_fills(a, b):
        return UNRELATED
    if not norm:
        return 0.0  # only the kind of mask fill differs
    # A few differences may cancel in one bucket. Statistics cannot hide them.
    distance = max(sketch_distance(b, a, factor), abs(factor * a.body_norm - b.body_norm))
    if a.mask_hash != b.mask_hash and not a.neginf:
        # The strays are missing from the sketches, which may misread their size by half.
        strays = math.hypot(
            *(
                k * math.sqrt(max(x.norm - x.body_norm, 0.0) * (x.norm + x.body_norm))
                for k, x in ((factor, a), (1.0, b))
            )
        )
        distance = max(distance - 1.5 * strays, abs(factor * a.norm - b.norm))
    if not (a.masked or b.masked):
        ends = abs(factor * a.maximum - b.maximum), abs(factor * a.minimum - b.minimum)
        distance = max(distance, *ends)
    if a.hash != b.hash and not (a.masked and not distance):
        distance = max(distance, sketch_floor(b, a, factor) / 8)
    relative = distance / norm
    return relative if math.isfinite(relative) else UNRELATED


def is_multiple(a: Fingerprint, b: Fingerprint) -> bool:
    """Whether one tensor is the other times some factor, which rounding errors never make it."""
    if len(a.sketch) != len(b.sketch) or len(a.sketch) < _FEWEST_IN_LINE:
        return False
    smaller, larger = sorted(float(np.linalg.norm(each.sketch)) for each in (a, b))
    if not larger < _MOST_FACTOR * smaller:
        return False
    return abs(float(np.dot(a.sketch / larger, b.sketch))) > _IN_LINE * smaller


def is_spread(a: Fingerprint) -> bool:
    """Whether more than a few elements make up its norm. A few can all err alike by chance."""
    return 2 * max(a.maximum, -a.minimum) < a.body_norm


def _strays_into_fills(a: Fingerprint, b: Fingerprint) -> bool:
    """Whether ordinary values are so large that some pass for mask fills."""
    return a.neginf == b.neginf and max(a.maximum, b.maximum) > -HALF_FILL_LOW / 2
