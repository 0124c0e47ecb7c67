"""What a report says of each single call and result. Tables and the viewer show just this."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from trainprobe.analysis.compare.differences import Bounded, Difference
from trainprobe.analysis.compare.explain.report import StepReport
from trainprobe.analysis.compare.explain.wrappers import shown_partners
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.reads import has_every_operator, reads_of
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.records import NONE

IDENTICAL, ROUNDING, AGREES_LATER = "identical", "rounding", "agrees again later"
NOT_JUDGED, NOT_COMPARED, ONE_SIDED = "not judged", "not compared", "only in the suspect"
FOLLOWS, CAUSE = "follows", "cause"
GRAVITY = (IDENTICAL, ROUNDING, AGREES_LATER, ONE_SIDED, NOT_COMPARED, NOT_JUDGED, FOLLOWS, CAUSE)


class Mark(NamedTuple):
    """Of one result of one of the suspect's calls."""

    name: str
    theirs: int
    ours: int  # NONE for a cause that has no result of its own, such as a view
    result: str
    error: float | None = None
    bound: float | None = None  # what rounding explains
    is_downstream: bool = False  # within a bound that a cause's error has widened


def counterparts(ours: dict[str, int], reference: Graph, other: int) -> dict[str, int]:
    """The results of the reference's call `other`. As many as `ours` go by their names."""
    theirs = {} if other == NONE else reference.results(other)
    if len(theirs) == len(ours) and theirs.keys() != ours.keys():
        return dict(zip(ours, theirs.values(), strict=True))
    return theirs


def worst(marks: list[Mark]) -> Mark | None:
    return max(marks, key=lambda m: (GRAVITY.index(m.result), m.error or 0.0), default=None)


def marks_of(report: StepReport) -> Iterator[list[Mark]]:
    """For each of the suspect's calls."""
    marks = (_call_marks(report, *pair) for pair in enumerate(shown_partners(report.trace)[1]))
    if report.findings or report.causes or report.is_after_a_cause:
        return _with_downstream(report, list(marks))
    return marks


def _call_marks(report: StepReport, index: int, other: int) -> list[Mark]:
    reference, suspect = report.trace.graphs
    ours = suspect.results(index)
    theirs = counterparts(ours, reference, other)
    marks = [_mark(report, index, name, theirs.get(name, NONE), b) for name, b in ours.items()]
    if index not in report.causes:
        return marks
    marks = marks or [Mark("", NONE, NONE, ONE_SIDED)]
    # The results that carry the fault, or else those that are nearest to showing it.
    gravest = max(GRAVITY.index(each.result) for each in marks)
    return [m._replace(result=CAUSE) if GRAVITY.index(m.result) == gravest else m for m in marks]


def _mark(report: StepReport, index: int, name: str, a: int, b: int) -> Mark:
    trace, (reference, suspect) = report.trace, report.trace.graphs
    if a == NONE:
        return Mark(name, a, b, ONE_SIDED)
    key = reference.hashes[a], suspect.hashes[b]
    if key[0] and key[0] == key[1] and reference.elements[a].size == suspect.elements[b].size:
        return Mark(name, a, b, IDENTICAL, 0.0)
    found, bound = trace.differences.get(key), trace.bounds.get(key)
    if found is None:
        return Mark(name, a, b, NOT_COMPARED)
    limit = bound.limit if isinstance(bound, Bounded) else None
    if bound is None:
        limit = report.limit_of_state  # an optimizer's state has no bound of its own
    if not found.excesses:
        return Mark(name, a, b, NOT_JUDGED if limit is None else ROUNDING, found.actual, limit)
    result = AGREES_LATER if report.faulty.isdisjoint(found.excesses) else FOLLOWS
    is_victim = result == FOLLOWS and index not in report.causes
    return Mark(
        name, a, b, result, found.actual, _of_a_victim(found, limit) if is_victim else limit
    )


def _of_a_victim(found: Difference, limit: float | None) -> float | None:
    """Its bound allows for the error that it inherits, which is no rounding."""
    return limit and min(limit, SAFETY * found.explained + FLOOR)


def _with_downstream(report: StepReport, marks: list[list[Mark]]) -> Iterator[list[Mark]]:
    """A cause's error is let pass once it fits in a bound, and later bounds grow from it. That
    keeps those calls from being blamed. It is not rounding, so no table or page may say so."""
    graph, has_begun = report.trace.graphs[1], report.is_after_a_cause
    # Without every operator, only the order tells what a cause may have reached.
    reads = reads_of(graph) if has_every_operator(graph) and not has_begun else None
    reached: list[bool] = []
    unreached = []
    for call, mark in enumerate(map(worst, marks)):
        result = mark.result if mark else NOT_COMPARED
        has_begun |= (is_wrong := result in (CAUSE, FOLLOWS))
        is_fed = not reads or any(reached[each] for each in reads[call])
        reached.append(is_wrong or (has_begun and is_fed and result != IDENTICAL))
        if mark and mark.bound and result == ROUNDING and not reached[-1]:
            unreached.append(mark.bound)
    limit = max(SAFETY * report.trace.pair.roundoff + FLOOR, median(unreached or [0.0]))
    for own, is_reached in zip(marks, reached, strict=True):
        yield [_downstream(each, limit) for each in own] if is_reached else own


def _downstream(mark: Mark, limit: float) -> Mark:
    """`limit` is what rounding explains in the calls that no cause has reached."""
    if mark.result == CAUSE:
        return mark
    mark = mark._replace(bound=mark.bound and min(mark.bound, limit))
    if mark.result == ROUNDING and (mark.error or 0.0) > limit:
        return mark._replace(result=FOLLOWS, is_downstream=True)
    return mark
