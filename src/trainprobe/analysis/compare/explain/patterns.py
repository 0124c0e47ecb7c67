"""How two differing tensors are related: in shape, masks, order or scale."""

import math

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.numerics.distance import FLOOR, relative_distance
from trainprobe.numerics.fingerprint import sketch_dot
from trainprobe.numerics.statistics import has_sketch
from trainprobe.schema.findings import Cause


def pattern_of(trace: Trace, candidate: Candidate) -> tuple[Cause | None, str]:
    """The kind of cause, if the fingerprints tell it, and what they show."""
    (a, b), (reference, suspect) = candidate.values, trace.graphs
    left, right = reference.elements[a], suspect.elements[b]
    if left.size != right.size:
        return (
            None,
            f"its shape is {list(right.shape)} here and {list(left.shape)} in the reference",
        )
    x, y = reference.fingerprint(a), suspect.fingerprint(b)
    if not (has_sketch(x) and has_sketch(y)):
        if bool(x.nan or x.posinf) != bool(y.nan or y.posinf):
            return (
                None,
                f"only {'this run' if y.nan or y.posinf else 'the reference'} has NaN or Inf",
            )
        if x.masked or y.masked or not (x.norm and y.norm):
            return None, ""
    elif (x.nan, x.posinf) != (y.nan, y.posinf):
        return (
            None,
            f"it has {y.nan:,} NaN and {y.posinf:,} Inf, "
            f"and the reference {x.nan:,} and {x.posinf:,}",
        )
    if x.mask_hash != y.mask_hash:
        return None, f"{y.masked:,} elements are masked here and {x.masked:,} in the reference"
    if left.size == 1:
        return None, f"it is {y.mean:.7g} here and {x.mean:.7g} in the reference"
    noise = max(candidate.inherited or 0.0, left.roundoff, right.roundoff, FLOOR)
    spread, error = max(x.maximum - x.minimum, FLOOR), candidate.measured or 0.0
    ends = max(abs(x.minimum - y.minimum), abs(x.maximum - y.maximum), abs(x.mean - y.mean))
    if (
        error > 20 * noise
        and ends <= 2 * noise * spread
        and math.isclose(x.norm, y.norm, rel_tol=noise)
    ):
        return Cause.LAYOUT, "the same values stand in another order"
    if x.body_norm and y.body_norm and right.is_float:
        sign = sketch_dot(x, y) if has_sketch(x) and has_sketch(y) else 1.0
        factor = math.copysign(y.body_norm / x.body_norm, sign)
        if factor > 0 and relative_distance(x, y, factor) < error / 3:
            return Cause.FACTOR, f"its values are {factor:.5g} times the reference's"
    return None, ""
