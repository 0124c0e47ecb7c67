"""Says which kernels were cleared only by a bound that a real fault might pass too."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.graph.culprits import call_name
from trainprobe.numerics.fingerprint import BUCKETS

_NOTABLE = 0.05
_MOST_NOTES = 3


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
