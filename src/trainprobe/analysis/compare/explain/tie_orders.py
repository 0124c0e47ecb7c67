"""A sort's order of equal keys that has an effect."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.explain.blame import Blame
from trainprobe.analysis.compare.measure.order import norm_gap
from trainprobe.analysis.graph.culprits import call_name, source_line
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.schema.findings import Cause

_REASON = "puts equal keys in another order, as it may, but more than the order differs after it"
_ADVICE = (
    "The code after it depends on that order, or has a fault. Record both runs again with a stable "
    "sort, so that those calls can be judged."
)


def order_of_ties(trace: Trace, candidate: Candidate) -> Blame | None:
    if candidate.excess <= 0 or not trace.excesses[candidate.excess].is_tie_order:
        return None
    details = _first_other_norm(trace, candidate.excess)
    return Blame(candidate.calls[1], Cause.LAYOUT, _REASON, details=details, advice=_ADVICE)


def _first_other_norm(trace: Trace, excess: int) -> tuple[str, ...]:
    """No order changes a norm, so that is the place to look at."""
    suspect = trace.graphs[1]
    for check in trace.result_checks:
        call, (_, values, found) = check.calls[1], check.result
        if excess in found.excesses and suspect.elements[values[1]].is_float:
            limit = min(check.bound.limit, LINEAR_LIMIT / SAFETY)  # noise hardly moves a norm
            if (gap := norm_gap(trace.distances, values)) > limit:
                return (
                    f"the first norm to differ, by {gap:.1e}, is that of {call_name(suspect, call)}"
                    f"{source_line(suspect, call)}, in {suspect.calls[call].phase.label}",
                )
    return ()
