"""Finds angles that were rounded before a sine or cosine."""

from trainprobe import operators
from trainprobe.analysis.compare.differences import Difference, Site
from trainprobe.analysis.compare.inquiry import Inquiry, Pair
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE

PERIODIC = operators.names_with(operators.Role.PERIODIC)

# Error that a sine may take from a rounded angle before positions count as lost.
LOST_ANGLE = 0.1


def check_angles(
    inquiry: Inquiry, calls: Pair, angles: Pair, read: Difference, results: Pair, found: Difference
) -> None:
    """A large angle needs all its bits: rounding explains the damage, but it is a fault."""
    reference, suspect = inquiry.graphs
    if suspect.roles[calls[1]].name not in PERIODIC or found.actual < LOST_ANGLE:
        return
    (a, value), blamed = angles, NONE
    finest = reference.elements[a].roundoff
    for _ in range(16):  # back to the first call that made the angles narrow
        is_narrow = suspect.elements[value].roundoff > finest
        if is_narrow and suspect.producers[value] != NONE:
            blamed = suspect.producers[value]
        parents = [p for p in suspect.parents(value) if suspect.elements[p].is_float]
        if not parents or (blamed != NONE and not is_narrow):
            break
        value = max(parents, key=lambda parent: suspect.elements[parent].roundoff)
    if blamed != NONE and not read.leads:
        name = suspect.roles[calls[1]].name
        largest = suspect.fingerprint(angles[1]).maximum
        lead = inquiry.suspicion(
            Site.FACT,
            calls,
            values=results,
            cause=Cause.PRECISION,
            blamed=blamed,
            reason=f"angles as large as {largest:.4g} are rounded before {name}, "
            "which the reference computes from wider ones",
            inherited=read.actual,
            measured=found.actual,
        )
        lead.confirmed = True
