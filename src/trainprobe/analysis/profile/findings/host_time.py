"""The host's time in the steps: where each part is spent, and what leaving it out gains."""

from typing import Any

import numpy as np

from trainprobe.analysis.profile.activities import Activity
from trainprobe.analysis.profile.calls import Mask, Rows
from trainprobe.analysis.profile.costs import Computing
from trainprobe.analysis.profile.critical_path import Amounts
from trainprobe.analysis.profile.finding import LEAST_SHARE, heaviest
from trainprobe.analysis.profile.steps import Steps
from trainprobe.numerics.intervals import Times
from trainprobe.schema.profile import PYTHON

_MOST_PLACES = 3  # for one kind


class HostTime:
    """`copies` are the kernels of another finding, which has their syncs too."""

    def __init__(self, steps: Steps, computing: Computing, idle: Amounts, copies: Mask) -> None:
        self.steps, self.calls, self.timeline = steps, steps.calls, steps.host
        self.computing, self._idle = computing, idle
        self.least = LEAST_SHARE / 2 * steps.whole
        self.sources = self.calls.sources[self.timeline.rows]
        self.functions, outer = self.calls.functions, self.calls.outer
        self.copying = np.isin(outer[steps.syncs], outer[steps.launched[copies]])
        self.copying &= outer[steps.syncs] != 0
        self.is_named = self.of(Activity.PYTHON, Activity.SLOW_CALLS, Activity.CPU_OPERATORS)
        self.is_named |= self.timeline.activities > Activity.HOST_SYNC

    def of(self, *activities: Activity) -> Mask:
        return np.isin(self.timeline.activities, activities)

    def is_worth(self, pieces: Mask) -> bool:
        return bool(self.steps.work[pieces].sum() > self.least)

    def gain(self, pieces: Mask, syncs: Any = None) -> float:
        """Activities for which the device waits longer take their share first."""
        activities = self.timeline.activities
        is_larger = np.bincount(activities, self._idle, len(Activity)) > self._idle[pieces].sum()
        is_larger[activities[pieces]] = False
        return self.gain_after_others(self.is_named & is_larger[activities], pieces, syncs=syncs)

    def gain_after_others(
        self, others: Mask, host: Any, device: Any = None, syncs: Any = None
    ) -> float:
        """A faster host would also hide other findings behind the device. They count only once."""
        gain = self.steps.gain_us
        if not others.any():
            return gain(host, device, syncs)
        after = gain(np.maximum(others, host), device, syncs) - gain(others)
        return min(gain(host, device, syncs), after)

    def place(self, pieces: Mask, names: Any = None) -> tuple[str, float]:
        names = self.sources if names is None else names
        return heaviest(names[pieces], self.steps.work[pieces], self.calls.texts)

    def entries(self, activity: Activity) -> Rows:
        """The outermost spans of an activity, within the steps."""
        calls = self.calls
        inside = calls.activities == activity
        is_entry = inside & (calls.activities[calls.parents] < activity)
        return np.flatnonzero(is_entry & self.steps.live.holds(calls.spans["start"]))

    def asked_at(self, rows: Rows) -> str:
        spans = self.calls.spans[rows]
        lengths = spans["end"] - spans["start"]
        return heaviest(self.calls.sources[rows], lengths, self.calls.texts)[0]

    def how_often(self, rows: Rows, noun: str) -> str:
        spans = self.calls.spans[rows]
        some = self.in_some_steps(spans["start"], spans["end"] - spans["start"])
        return f"{len(rows):,} {noun}{'s' * (len(rows) != 1)}{some}"

    def in_some_steps(self, starts: Times, lengths: Any) -> str:
        """One long pause is not a cost of every step."""
        marks = np.sort([mark.start for mark in self.steps.marks])
        totals = np.bincount(np.searchsorted(marks, starts, "right"), lengths, 1)
        hit = int((totals > totals.max() / 10).sum())
        return f", in {hit} of {self.steps.count} steps" * (0 < hit < len(marks))

    def is_for_reading(self, source: int) -> bool:
        """Whether a function is there to read results, as opposed to being the training loop."""
        calls, spans = self.calls, self.calls.spans
        function = self.functions[source]
        is_frame = (spans["kind"] == PYTHON) & (self.functions[spans["source"]] == function)
        inside = calls.innermost(is_frame)[self.computing.rows] != 0
        lengths = self.computing.lengths
        return bool(function and 2 * lengths[inside].sum() < lengths.sum())


def largest(keys: Any, weights: Any, least: float) -> list[int]:
    numbers, inverse = np.unique(keys, return_inverse=True)
    totals = np.bincount(inverse, weights, len(numbers))
    order = np.argsort(-totals, kind="stable")[:_MOST_PLACES]
    found: list[int] = numbers[order[totals[order] > least]].tolist()
    return found
