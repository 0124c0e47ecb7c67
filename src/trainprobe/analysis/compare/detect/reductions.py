"""Detects one gradient that is not reduced over the ranks, while the others are."""

import statistics
from collections.abc import Iterator

from trainprobe.analysis.compare.bound.trace import Site, Trace
from trainprobe.analysis.compare.detect.candidates import (
    Candidate,
    Needs,
    detector,
    sketches_and_calls_may_differ,
)
from trainprobe.analysis.compare.differences import EQUAL
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.gradient_treatment import is_reduced

_STANDS_OUT = 1.5  # times the others' error. Ranks that hold equal gradients need not reduce them.


@detector(lambda evidence: sketches_and_calls_may_differ(evidence) and evidence.sees_writes)
def gradient_not_reduced(trace: Trace) -> Iterator[Candidate]:
    """Behind ReLU and BatchNorm in bf16, one rank's own gradient lies within any bound."""
    reference, suspect = trace.graphs
    if not (reference.step.transfers and suspect.step.transfers):
        return
    errors, local = [], []
    for calls in trace.pairing.paired(suspect.by_kind[kinds.GRADIENT]):
        a, b = reference.calls[calls[0]].inputs[0], suspect.calls[calls[1]].inputs[0]
        known = trace.values[1].of(b) or EQUAL
        if is_reduced(suspect, b):
            errors.append(known.actual)
        elif is_reduced(reference, a):
            local.append((known.actual, calls, (a, b)))
    for error, calls, values in sorted(local)[-1:] if errors else ():
        if error > _STANDS_OUT * max(statistics.median(errors), trace.pair.roundoff):
            yield Candidate(
                Needs.NO_OTHER_CAUSE,
                calls,
                site=Site.ROUTE,
                values=values,
                measured=error,
                explains_updates=True,
            )
