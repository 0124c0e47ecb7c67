"""How far apart two tensors are whose elements may stand in another order."""

import math

from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.compare.measure.distances import Distances
from trainprobe.numerics.distance import FLOOR, UNRELATED
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY


def distance_in_any_order(distances: Distances, values: Pair) -> float:
    """By their norms and ranges, so a lower bound."""
    pair, scale = distances.pair, distances.scale
    sides = list(zip(pair.graphs, values, strict=True))
    theirs, ours = (graph.statistics(value) for graph, value in sides)
    if not (theirs and ours) or any(graph.has_nonfinite(value) for graph, value in sides):
        return UNRELATED
    if theirs[0] and ours[0]:  # a gradient may carry the loss scale
        ratio = theirs[0] / ours[0]
        factor = min((1.0, scale), key=lambda each: abs(math.log(each * ratio)))
        theirs = factor * theirs[0], factor * theirs[1], factor * theirs[2]
    peak = max(map(abs, (*theirs[1:], *ours[1:])))
    ends = max(abs(theirs[1] - ours[1]), abs(theirs[2] - ours[2]))
    return max(abs(theirs[0] - ours[0]) / max(theirs[0], ours[0]), ends / peak) if peak else 0.0


def are_alike_in_any_order(distances: Distances, values: Pair, is_computed: bool) -> bool:
    """A tensor that was only loaded has the reference's extremes, up to a cast."""
    pair = distances.pair
    if is_computed:
        limit = min(SAFETY * math.sqrt(max(pair.roundoff, FLOOR)), LINEAR_LIMIT)
    else:
        limit = 2 * max(g.elements[v].roundoff for g, v in zip(pair.graphs, values, strict=True))
    return distance_in_any_order(distances, values) <= limit + FLOOR
