"""Detects a wrong kernel by evidence that is finer than a bound: checks and saved tensors."""

from collections.abc import Iterator

from trainprobe.analysis.compare.bound.trace import ResultCheck, Trace
from trainprobe.analysis.compare.detect.candidates import Candidate, Needs, detector
from trainprobe.numerics.elements import ElementMetrics
from trainprobe.numerics.rounding import LINEAR_LIMIT
from trainprobe.operators import Role
from trainprobe.schema.findings import Cause

# A Gaussian's largest of a billion errors is 1.2 times the 17th largest. Real activations have
# heavier tails, so an element must also be wrong by far more than its own size explains.
_STANDS_OUT = 8.0
_BEYOND_ITS_SIZE = 16.0
_ENOUGH_ELEMENTS = 256


@detector()
def failed_check(trace: Trace) -> Iterator[Candidate]:
    """A check against float64 sees an operator's own error, however much it inherited."""
    reference, suspect = trace.graphs
    for index, check in suspect.step.checks.items():
        if check.result != "failed":
            continue
        other = trace.pairing.partner[index]
        theirs = reference.step.checks.get(other)
        is_shared = theirs and theirs.result == "failed" and check.error < 2 * theirs.error
        results = (suspect.hashes[value] for value in suspect.calls[index].outputs)
        # If the reference has the same fault, the runs do not diverge here.
        if not (is_shared or reference.hash_set.issuperset(results)):
            reason = f"against float64 on its own inputs, {check.reason}"
            yield Candidate(
                Needs.NOTHING,
                (other, index),
                Cause.OPERATOR,
                reason,
                measured=check.error,
                limit=check.bound,
            )


@detector()
def stray_elements(trace: Trace) -> Iterator[Candidate]:
    """A few elements may be wrong in a result whose L2 error looks like rounding."""
    for check in trace.result_checks if trace.distances.saved.exist else ():
        is_cleared = not (check.is_excess or check.inherited.excesses or check.deliberate)
        if is_cleared and check.bound.limit < LINEAR_LIMIT and _has_stray_element(trace, check):
            yield Candidate(
                Needs.A_LATER_DIFFERENCE,
                check.calls,
                Cause.OPERATOR,
                "a few elements are wrong by far more than all the others",
                values=check.result.values,
                inherited=check.inherited.explained,
                measured=check.result.difference.actual,
            )


def _has_stray_element(trace: Trace, check: ResultCheck) -> bool:
    """A matrix product spreads an odd input over a row, so it cannot inherit such elements. A
    custom operator can, so its inputs must be free of them."""
    (reference, suspect), metrics = trace.graphs, trace.distances.saved.metrics
    op, values = suspect.ops[check.calls[1]], check.result.values
    if op.standard and not op.roles & (Role.MATRIX_PRODUCT | Role.CONVOLUTION):
        return False
    found = metrics(*values) if suspect.elements[values[1]].size >= _ENOUGH_ELEMENTS else None
    if found is None or not _stands_out(found, _STANDS_OUT):
        return False
    if found.max_abs_error <= _BEYOND_ITS_SIZE * check.typical * abs(found.worst_reference):
        return False
    read = (each.values for each in check.inputs)
    inherited = (metrics(a, b) for a, b in read if reference.hashes[a] != suspect.hashes[b])
    return all(each and not _stands_out(each, _STANDS_OUT / 2) for each in inherited)


def _stands_out(found: ElementMetrics, factor: float) -> bool:
    return found.max_abs_error > factor * found.runner_up > 0
