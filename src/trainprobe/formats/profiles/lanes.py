"""Numbers lanes, and splits tables by them. A process may have had thousands of threads."""

from collections.abc import Callable

import numpy as np

from trainprobe.numerics.intervals import Times, innermost
from trainprobe.schema.profile import UNKNOWN, Capture, Lane, Table


def numbering(capture: Capture) -> Callable[[str, str], int]:
    """From the names of a process and a thread to their lane, which is added if it is new."""
    numbers = {(lane.process, lane.thread): n for n, lane in enumerate(capture.lanes)}

    def number(process: str, thread: str) -> int:
        if (process, thread) not in numbers:
            numbers[process, thread] = len(capture.lanes)
            capture.lanes.append(Lane(process, thread))
        return numbers[process, thread]

    return number


def by_lane(lanes: Times) -> dict[int, Times]:
    """The indices of each lane's rows, in order."""
    order = np.argsort(lanes, kind="stable")
    numbers, firsts = np.unique(lanes[order], return_index=True)
    return dict(zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False))


def around(spans: Table, times: Times, lanes: Times) -> Times:
    """The innermost span of its own lane that holds each time, or UNKNOWN."""
    found, rows = np.full(len(times), UNKNOWN), by_lane(spans["lane"])
    for lane, here in by_lane(lanes).items():
        if (own := rows.get(lane)) is not None:
            inner = innermost(spans["start"][own], spans["end"][own], times[here])
            found[here] = np.append(own, UNKNOWN)[inner]
    return found


def names_around(spans: Table, times: Times, lanes: Times) -> Times:
    """0 where no span holds a time."""
    return np.append(spans["name"], 0)[around(spans, times, lanes)]
