"""Stage 4: independent detectors, each of which names candidates for a cause."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect import (
    code,
    kernels,
    precision,
    quantisation,
    updates,
    values,
    weights,
)
from trainprobe.analysis.compare.detect.candidates import Candidate, Needs, run_detectors

__all__ = ["code", "detect", "kernels", "precision", "quantisation", "updates", "values", "weights"]


def detect(trace: Trace) -> tuple[Candidate, ...]:
    """In the order of the suspect's calls. Of one call's, the surest come first."""
    found = run_detectors(trace)
    return tuple(sorted(found, key=lambda c: (c.calls[1], c.needs != Needs.NOTHING, c.excess < 0)))
