"""Stage 4: independent detectors, each of which names candidates for a cause."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect import code, kernels, precision, updates, values, weights
from trainprobe.analysis.compare.detect.candidates import Candidate, run_detectors

__all__ = ["code", "detect", "kernels", "precision", "updates", "values", "weights"]


def detect(trace: Trace) -> tuple[Candidate, ...]:
    """In the order of the suspect's calls."""
    return tuple(sorted(run_detectors(trace), key=lambda each: (each.calls[1], each.excess < 0)))
