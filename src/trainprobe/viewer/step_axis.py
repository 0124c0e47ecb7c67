"""The steps of monitored runs as columns, none of which spans a gap in what was measured."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

COLUMNS = 400  # longer stretches are pooled, each column keeping its least and greatest value
MEASURED, BETWEEN, GAP = range(3)  # BETWEEN: passed over by a regular `every`
_MOST_GAPS = 100  # of a run that get columns, the longest first, so that a table stays small
Steps = NDArray[np.int64]


class Columns(NamedTuple):
    firsts: Steps  # the first step that each stands for
    lasts: Steps

    def places(self, steps: Steps) -> Steps:
        return np.searchsorted(self.firsts, steps, "right") - 1

    def hold(self, steps: Steps) -> Any:
        """Whether each step is in a column. A reference may have measured those between."""
        places = self.places(steps)
        return (places >= 0) & (steps <= np.append(self.lasts, -1)[places])

    def states(self, steps: Steps) -> list[int]:
        """What each column is to a run that has measured `steps`."""
        following = np.searchsorted(steps, self.firsts)
        is_measured = following < np.searchsorted(steps, self.lasts, "right")
        is_gap = np.isin(following, [0, *(_gaps(steps)[0] + 1), len(steps)])
        found: list[int] = np.select([is_measured, is_gap], [MEASURED, GAP], BETWEEN).tolist()
        return found

    def add(self, table: NDArray[Any], steps: Steps, values: NDArray[Any]) -> None:
        """Takes values by step and series into the least and the greatest, by series and column."""
        places, starts = np.unique(self.places(steps), return_index=True)
        for end, choose in zip(table, (np.fmin, np.fmax), strict=True):
            end[:, places] = choose(choose.reduceat(values, starts).T, end[:, places])


class StepAxis:
    """The suspect's steps, and in its gaps the reference's."""

    def __init__(self, runs: Sequence[Steps]) -> None:
        """The suspect comes first."""
        self._ours, self._theirs = runs[0], runs[-1]
        self._cuts = np.unique(np.concatenate([_ends_of_gaps(steps) for steps in runs]))
        self._own_cuts = _ends_of_gaps(self._ours)

    def columns(self, first: int, last: int) -> Columns:
        if len(self._ours):
            first, last = max(first, self._ours[0]), min(last, self._ours[-1])
        if first > last or not len(self._ours):
            return Columns(self._ours[:0], self._ours[:0])
        cuts = [first, *_within(self._cuts, first + 1, last + 1), last + 1]
        pieces = [
            (start, end, bool(np.searchsorted(self._own_cuts, start, "right") % 2))
            for start, end in pairwise(cuts)
        ]
        filling = sum(len(_within(self._theirs, a, b)) for a, b, is_gap in pieces if is_gap)
        width = -(-len(_within(self._ours, first, last + 1)) // COLUMNS) or 1
        spans: list[tuple[int, int]] = []
        for start, end, is_gap in pieces:
            steps = _within(self._theirs if is_gap else self._ours, start, end)
            size = max(width, -(-filling // COLUMNS)) if is_gap else width
            if is_gap and not (len(steps) and steps[0] == start):
                spans.append((start, (steps[0] if len(steps) else end) - 1))
            ends = np.minimum(np.arange(0, len(steps), size) + size, len(steps)) - 1
            spans += zip(steps[::size], steps[ends], strict=True)
        return Columns(*np.array(spans, np.int64).reshape(-1, 2).T)


def _within(steps: Steps, start: int, end: int) -> Steps:
    return steps[np.searchsorted(steps, start) : np.searchsorted(steps, end)]


def _gaps(steps: Steps) -> tuple[Steps, Steps]:
    """The places of the steps after which one is missing, and the usual spacing there.

    A spacing is regular if it repeats at once. It may change in a run, so the nearest one on either
    side counts.
    """
    spacings = np.diff(steps)
    regular = np.flatnonzero(spacings[:-1] == spacings[1:])
    if not len(regular):
        return regular, regular
    following = np.searchsorted(regular, np.arange(len(spacings)))
    usual = np.maximum(*(spacings[regular.take(following - n, mode="clip")] for n in (0, 1)))
    places = np.flatnonzero(spacings >= 2 * usual)
    return places, usual[places]


def _ends_of_gaps(steps: Steps) -> Steps:
    """In turn, the first step that is missing and the next that is measured."""
    places, usual = _gaps(steps)
    longest = np.sort(np.argsort(steps[places] - steps[places + 1], kind="stable")[:_MOST_GAPS])
    return np.column_stack([steps[places] + usual, steps[places + 1]])[longest].ravel()
