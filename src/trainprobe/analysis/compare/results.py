"""What a comparison found of each single result, for tables and the viewer."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from trainprobe.analysis.compare.differences import Difference
from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.records import NONE, Kind

IDENTICAL, ROUNDING, AGREES_LATER = "identical", "rounding", "agrees again later"
NOT_JUDGED, NOT_COMPARED, ONE_SIDED = "not judged", "not compared", "only in the suspect"
FOLLOWS, CAUSE = "follows", "cause"
GRAVITY = (IDENTICAL, ROUNDING, AGREES_LATER, ONE_SIDED, NOT_COMPARED, NOT_JUDGED, FOLLOWS, CAUSE)


class Judged(NamedTuple):
    name: str
    theirs: int
    ours: int
    result: str
    error: float | None = None
    bound: float | None = None
    difference: Difference | None = None


def results_of(graph: Graph, index: int) -> dict[str, int]:
    call, role = graph.calls[index], graph.roles[index]
    if role.kind != Kind.OPERATOR:
        return dict(zip(role.signature.inputs, call.inputs, strict=True))
    return {} if role.is_copy else dict(zip(role.signature.outputs, call.outputs, strict=True))


def counterparts(ours: dict[str, int], reference: Graph, other: int) -> dict[str, int]:
    """The results of the reference's call `other`. As many as `ours` go by their names."""
    theirs = {} if other == NONE else results_of(reference, other)
    if len(theirs) == len(ours) and theirs.keys() != ours.keys():
        return dict(zip(ours, theirs.values(), strict=True))
    return theirs


def confirmed_calls(inquiry: Inquiry) -> set[int]:
    return {lead.calls[1] for lead in inquiry.suspicions if lead.confirmed}


def judged_results(inquiry: Inquiry, index: int, is_cause: bool) -> Iterator[Judged]:
    """Of one of the suspect's calls."""
    reference, suspect = inquiry.graphs
    ours = results_of(suspect, index)
    theirs = counterparts(ours, reference, inquiry.alignment.suspect.partner[index])
    for name, b in ours.items():
        if (a := theirs.get(name)) is None:
            yield Judged(name, NONE, b, ONE_SIDED)
            continue
        key = reference.hashes[a], suspect.hashes[b]
        found, bound = inquiry.pairs.get(key), inquiry.bounds.get(key, math.inf)
        error = found.actual if found else None
        if key[0] and key[0] == key[1] and reference.elements[a].size == suspect.elements[b].size:
            result, error = IDENTICAL, 0.0
        elif found is None:
            result = NOT_COMPARED
        elif is_cause:
            result = CAUSE
        elif found.leads:
            result = FOLLOWS if any(x.confirmed for x in found.leads) else AGREES_LATER
        else:
            result = ROUNDING if bound < math.inf else NOT_JUDGED
        yield Judged(name, a, b, result, error, bound if math.isfinite(bound) else None, found)
