"""Compares the very negative values that sketches leave out as the fills of attention masks.

A softmax treats all fills alike, so between calls only their positions count. In a result they
are values like any other.
"""

import math

from trainprobe.analysis.compare.align.results import Result, ResultKind
from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import UNRELATED
from trainprobe.numerics.fingerprint import Fingerprint
from trainprobe.schema.dtypes import float_format


def fill_error(graphs: tuple[Graph, Graph], result: Result) -> float:
    """0 for masked scores that the step goes on to compute with: what it makes of them counts."""
    suspect, value = graphs[1], result.values[1]
    error = fill_distance(graphs, result.values)
    if error and result.kind == ResultKind.OUTPUT and suspect.elements[value].size > 1:
        return 0.0 if suspect.used[value] or suspect.has_backward else error
    return error


def fill_distance(graphs: tuple[Graph, Graph], values: Pair) -> float:
    (reference, suspect), (a, b) = graphs, values
    if reference.hashes[a] == suspect.hashes[b] or not (reference.hashes[a] and suspect.hashes[b]):
        return 0.0
    if suspect.is_plain[b] or not suspect.elements[b].is_float:
        return 0.0
    x, y = reference.fingerprint(a), suspect.fingerprint(b)
    if not (x.masked and y.masked):
        return 0.0  # a fill on one side only is in the distance of the positions
    # Code fills with the lowest value of its dtype, and in fp16 any other fill overflows.
    ranges = _smallest_range(reference), _smallest_range(suspect)
    is_lowest = [lowest(z) < -0.99 * most for z, most in zip((x, y), ranges, strict=True)]
    if all(is_lowest) or (ranges[0] != ranges[1] and is_lowest[ranges[1] < ranges[0]]):
        return 0.0
    if x.neginf != y.neginf:
        return UNRELATED
    if x.masked == x.neginf:
        return 0.0
    sizes = [(_norm_of_fills(z), z.minimum) for z in (x, y)]
    gaps = (abs(p - q) / max(abs(p), abs(q)) for p, q in zip(*sizes, strict=True) if p != q)
    return max((gap for gap in gaps if not math.isnan(gap)), default=0.0)


def lowest(found: Fingerprint) -> float:
    return -math.inf if found.neginf else found.minimum


def _norm_of_fills(found: Fingerprint) -> float:
    return math.sqrt(max(found.norm - found.body_norm, 0.0) * (found.norm + found.body_norm))


def _smallest_range(graph: Graph) -> float:
    formats = (float_format(dtype) for dtype in graph.dtypes if not dtype.startswith("float8"))
    return min((each.largest for each in formats if each), default=math.inf)
