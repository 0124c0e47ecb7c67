"""Detects a moving average of the weights with another decay."""

from collections.abc import Iterator

from trainprobe.analysis.compare.align.results import ResultKind
from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import (
    Candidate,
    Needs,
    detector,
    sketches_and_calls_may_differ,
)
from trainprobe.analysis.compare.measure.averages import other_decay
from trainprobe.schema.findings import Cause


@detector(lambda evidence: sketches_and_calls_may_differ(evidence) and evidence.sees_writes)
def other_decay_of_an_average(trace: Trace) -> Iterator[Candidate]:
    """Early on, an average is so near its weight that any decay gives much the same."""
    averages = [r for r in trace.results if r.kind == ResultKind.WEIGHT and r.start is None]
    for each in averages[:1] + averages[1:][-1:]:  # one line of code updates them all
        if text := other_decay(trace.graphs, each.values):
            reason = f"of {each.name}, {text}"
            yield Candidate(Needs.NO_OTHER_CAUSE, each.calls, Cause.SETTING, reason)
            return
