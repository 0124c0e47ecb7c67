"""Says where a kernel's bound is wide: what it has cleared, and what was found in spite of it."""

import math

from trainprobe.analysis.compare.bound.size_changes import BY_ITS_NORM
from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.differences import Bounded, Pair
from trainprobe.analysis.graph.culprits import call_name
from trainprobe.numerics.fingerprint import BUCKETS
from trainprobe.schema.records import NONE

_NOTABLE = 0.05
_MOST_NOTES = 3


def details_on_the_norm(trace: Trace, values: Pair) -> list[str]:
    if NONE in values or trace.distances.scale != 1:
        return []
    (reference, suspect), (a, b) = trace.graphs, values
    bound = trace.bounds.get((reference.hashes[a], suspect.hashes[b]))
    if not (isinstance(bound, Bounded) and bound.rule == BY_ITS_NORM):
        return []
    ratio = suspect.fingerprint(b).body_norm / reference.fingerprint(a).body_norm
    if math.isclose(ratio, 1, abs_tol=0.01):  # it is negated
        return []
    return [f"its norm is {ratio:.3g} times the reference's, which rounding noise does not explain"]


def notes_on_wide_bounds(trace: Trace) -> list[str]:
    suspect, names = trace.graphs[1], dict[str, None]()
    for check in () if trace.pair.evidence.only_statistics else trace.result_checks:
        error, inherited = check.result.difference.actual, check.inherited
        is_cleared = not (check.is_excess or inherited.excesses or inherited.other_choice)
        is_added = error > max(_NOTABLE, 2 * inherited.actual)
        is_large = suspect.elements[check.result.values[1]].size > BUCKETS
        if is_cleared and is_added and is_large and suspect.ops[check.calls[1]].is_fused:
            names[call_name(suspect, check.calls[1])] = None
    return [
        f"{name} adds an error of over {_NOTABLE:.0%}. Its bound is wide, since its terms may "
        "cancel or cross a kink: record with check=True, or in fp32, to rule out a fault"
        for name in list(names)[:_MOST_NOTES]
    ]
