"""Compares the very negative values that sketches leave out as the fills of attention masks.

A softmax treats all fills alike, so between calls only their positions count. In a result they
are values like any other.
"""

import math

from trainprobe.analysis.compare.differences import Site
from trainprobe.analysis.compare.inquiry import Inquiry, Pair
from trainprobe.analysis.compare.results import results_of
from trainprobe.analysis.compare.step_results import Result, ResultKind
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.arguments import Changed
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import FLOOR, UNRELATED
from trainprobe.numerics.fingerprint import Fingerprint, is_plain
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.dtypes import float_format
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE


def fill_error(inquiry: Inquiry, result: Result) -> float:
    """0 for masked scores that the step goes on to compute with: what it makes of them counts."""
    suspect, value = inquiry.graphs[1], result.values[1]
    error = _distance(inquiry, result.values)
    if error and result.kind == ResultKind.OUTPUT and suspect.elements[value].size > 1:
        return 0.0 if suspect.used[value] or suspect.has_backward else error
    return error


def blame_fills(inquiry: Inquiry) -> None:
    """Where a result's fills differ because of an input or a scalar argument."""
    least = SAFETY * max(FLOOR, *(graph.coarsest_roundoff for graph in inquiry.graphs))
    results = (each for each in inquiry.results if each.kind != ResultKind.INPUT)
    result = next((each for each in results if fill_error(inquiry, each) > least), None)
    if result is None or any(each.confirmed for each in inquiry.suspicions):
        return
    reference, suspect = inquiry.graphs
    marks = bytearray(len(suspect.values))
    marks[result.values[1]] = True
    suspect.ancestor_marks(marks)
    for index, other in enumerate(inquiry.alignment.suspect.partner):
        theirs = {} if other == NONE else results_of(reference, other)
        for name, value in results_of(suspect, index).items():
            if marks[value] and name in theirs:
                if (error := _distance(inquiry, (theirs[name], value))) > least:
                    return _blame(inquiry, (other, index), (theirs[name], value), error)


def _blame(inquiry: Inquiry, calls: Pair, values: Pair, error: float) -> None:
    reference, suspect = inquiry.graphs
    theirs, ours = (g.roles[c].signature.arguments for g, c in zip(inquiry.graphs, calls))  # noqa: B905
    scalars = [
        Changed(name, theirs[name], value, error).describe()
        for name, value in ours.items()
        if isinstance(value, float | int) and theirs.get(name, value) != value
    ]
    if suspect.roles[calls[1]].kind == kinds.OPERATOR and scalars:
        cause, reason = Cause.SETTING, scalars[0]
    elif suspect.calls[calls[1]].phase == phases.INPUT:
        there, here = (
            _lowest(reference.fingerprint(values[0])),
            _lowest(suspect.fingerprint(values[1])),
        )
        cause = Cause.INPUT
        reason = f"its lowest value is {here:.6g} here and {there:.6g} in the reference"
    else:
        return
    lead = inquiry.suspicion(Site.FACT, calls, values=values, cause=cause, reason=reason)
    lead.measured, lead.confirmed = error, True


def _distance(inquiry: Inquiry, values: Pair) -> float:
    (reference, suspect), (a, b) = inquiry.graphs, values
    if reference.hashes[a] == suspect.hashes[b] or not (reference.hashes[a] and suspect.hashes[b]):
        return 0.0
    if is_plain(suspect.values[b].fingerprint) or not suspect.elements[b].is_float:
        return 0.0
    x, y = reference.fingerprint(a), suspect.fingerprint(b)
    if not (x.masked and y.masked):
        return 0.0  # a fill on one side only is in the distance of the positions
    # Code fills with the lowest value of its dtype, and in fp16 any other fill overflows.
    ranges = _smallest_range(reference), _smallest_range(suspect)
    is_lowest = [_lowest(z) < -0.99 * most for z, most in zip((x, y), ranges, strict=True)]
    if all(is_lowest) or (ranges[0] != ranges[1] and is_lowest[ranges[1] < ranges[0]]):
        return 0.0
    if x.neginf != y.neginf:
        return UNRELATED
    if x.masked == x.neginf:
        return 0.0
    sizes = [(_norm_of_fills(z), z.minimum) for z in (x, y)]
    gaps = (abs(p - q) / max(abs(p), abs(q)) for p, q in zip(*sizes, strict=True) if p != q)
    return max((gap for gap in gaps if not math.isnan(gap)), default=0.0)


def _lowest(found: Fingerprint) -> float:
    return -math.inf if found.neginf else found.minimum


def _norm_of_fills(found: Fingerprint) -> float:
    return math.sqrt(max(found.norm - found.body_norm, 0.0) * (found.norm + found.body_norm))


def _smallest_range(graph: Graph) -> float:
    formats = (float_format(dtype) for dtype in graph.dtypes if not dtype.startswith("float8"))
    return min((each.largest for each in formats if each), default=math.inf)
