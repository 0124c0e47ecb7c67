"""Stage 4: independent detectors, each of which names candidates for a cause."""

from importlib import import_module
from pkgutil import iter_modules

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate, Needs, run_detectors

for module in iter_modules(__path__):  # importing one registers its detectors
    import_module(f"{__name__}.{module.name}")


def detect(trace: Trace) -> tuple[Candidate, ...]:
    """In the order of the suspect's calls. Of one call's, the surest come first."""
    found = run_detectors(trace)
    return tuple(sorted(found, key=lambda c: (c.calls[1], c.needs != Needs.NOTHING, c.excess < 0)))
