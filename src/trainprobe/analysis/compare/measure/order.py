"""The distance of two tensors that may be stored in another way: permuted, padded or shifted."""

import math

from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.compare.measure.distances import Distances
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.numerics.distance import FLOOR, UNRELATED
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY


def distance_in_any_order(distances: Distances, values: Pair) -> float:
    """By their norms and ranges, so a lower bound. Padding with zeros changes neither."""
    pair, scale = distances.pair, distances.scale
    sides = list(zip(pair.graphs, values, strict=True))
    theirs, ours = (graph.statistics(value) for graph, value in sides)
    if not (theirs and ours) or any(graph.has_nonfinite(value) for graph, value in sides):
        return UNRELATED
    if shifted := _gain_around_zero(pair.graphs, values):
        return shifted
    if theirs[0] and ours[0]:  # a gradient may carry the loss scale
        ratio = theirs[0] / ours[0]
        factor = min((1.0, scale), key=lambda each: abs(math.log(each * ratio)))
        theirs = factor * theirs[0], factor * theirs[1], factor * theirs[2]
    peak = max(map(abs, (*theirs[1:], *ours[1:])))
    ends = max(abs(theirs[1] - ours[1]), abs(theirs[2] - ours[2]))
    return max(abs(theirs[0] - ours[0]) / max(theirs[0], ours[0]), ends / peak) if peak else 0.0


def norm_gap(distances: Distances, values: Pair) -> float:
    """Relative, and without the loss scale. No order brings two tensors closer than this."""
    graphs, scale = distances.pair.graphs, distances.scale
    theirs, ours = (graph.statistics(value) for graph, value in zip(graphs, values, strict=True))
    if not (theirs and ours and max(theirs[0], ours[0])):
        return 0.0
    norms = (factor * theirs[0] for factor in (1.0, scale, 1 / scale))
    return min(abs(each - ours[0]) / max(each, ours[0]) for each in norms)


@heuristic
def _gain_around_zero(graphs: tuple[Graph, Graph], values: Pair) -> float | None:
    """A norm may store its gain less one. Returns the distance that is left without that."""
    a, b = (graph.fingerprint(value) for graph, value in zip(graphs, values, strict=True))
    shift = math.copysign(1.0, b.mean - a.mean)
    gaps = b.mean - a.mean, b.minimum - a.minimum, b.maximum - a.maximum
    left = max(abs(each - shift) for each in gaps)
    return max(left, FLOOR / 2) if left < LINEAR_LIMIT / SAFETY else None


def are_alike_in_any_order(distances: Distances, values: Pair, is_computed: bool) -> bool:
    """A tensor that was only loaded has the reference's extremes, up to a cast."""
    pair = distances.pair
    if is_computed:
        limit = min(SAFETY * math.sqrt(max(pair.roundoff, FLOOR)), LINEAR_LIMIT)
    else:
        limit = 2 * max(g.elements[v].roundoff for g, v in zip(pair.graphs, values, strict=True))
    return distance_in_any_order(distances, values) <= limit + FLOOR
