"""Advice for where that of a culprit's kind would hide the mistake, or not help."""

from trainprobe.analysis.compare.bound.trace import Site, Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import Phase

# Turning dropout off would hide the mistake, where no device stands in the way of equal draws.
_ON_ONE_DEVICE = (
    "Seed both runs alike (seed_everything, --seed), and look for a draw or a seed before this "
    "call that only one run has."
)
_OF_A_START = (
    "Seed both runs (seed_everything, --seed), or record the reference with --save-start and the "
    "suspect with --start-from."
)
_OF_A_LATER_WEIGHT = (
    "Look for code that loads or writes this weight before this step, and record the steps before "
    "it if they are missing."
)


def advice_for(trace: Trace, candidate: Candidate, call: int, cause: Cause) -> str:
    reference, suspect = trace.graphs
    if cause == Cause.OPERATOR and call in suspect.step.checks:
        return "Run `trainprobe repro` on the suspect for a script."
    if cause == Cause.WEIGHTS and candidate.site == Site.ROUTE and suspect.step.number:
        return _OF_A_LATER_WEIGHT
    if cause == Cause.RANDOM and suspect.calls[call].phase == Phase.PARAMETER:
        return _OF_A_START
    if cause == Cause.RANDOM and _devices(reference) == _devices(suspect):
        return "" if trace.pair.evidence.is_port else _ON_ONE_DEVICE
    return ""


def _devices(graph: Graph) -> set[str]:
    return {element.device for element in graph.distinct_elements.values()}
