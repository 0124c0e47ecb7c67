"""Which calls lie behind a cause.

A cause's error is let pass once it fits in a bound, and later bounds grow from it. That keeps those
calls from being blamed. It is not rounding, so no table or page may say so.
"""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from trainprobe.analysis.compare import results
from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.analysis.graph.reads import has_every_operator, reads_of
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.rounding import SAFETY


class Aftermath(NamedTuple):
    reached: list[bool]  # by call
    limit: float  # what rounding explains in the calls that were not reached


def aftermath(
    inquiry: Inquiry,
    states: Sequence[str],
    bounds: Sequence[float | None],
    is_after_a_cause: bool,
) -> Aftermath:
    """From the worst result of each of the suspect's calls, and its bound."""
    graph = inquiry.graphs[1]
    # Without every operator, only the order tells what a cause may have reached.
    reads = reads_of(graph) if has_every_operator(graph) and not is_after_a_cause else None
    reached: list[bool] = []
    has_begun = is_after_a_cause
    for call, state in enumerate(states):
        is_wrong = state in (results.CAUSE, results.FOLLOWS)
        has_begun |= is_wrong
        is_fed = not reads or any(reached[each] for each in reads[call])
        reached.append(is_wrong or (has_begun and is_fed and state != results.IDENTICAL))
    unreached = [
        bound
        for bound, state, is_reached in zip(bounds, states, reached, strict=True)
        if bound and state == results.ROUNDING and not is_reached
    ]
    return Aftermath(reached, max(SAFETY * inquiry.roundoff + FLOOR, median(unreached or [0.0])))
