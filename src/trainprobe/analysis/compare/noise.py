"""Calibrates bounds from healthy runs, each compared with the reference as the suspect is."""

import math

from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.numerics.distance import FLOOR

# One more healthy run may be this much further out than the few that were seen: twice for the
# sketches' spread, and half as much again for chance.
_MARGIN = 3.0
# In smaller tensors the error varies too much from run to run to tighten a bound by it.
_STABLE_SIZE = 1024
# So it does where the bound is this far above the expectation: a few elements decide it.
_STABLE_GAIN = 16.0


class NoiseProfile:
    """What healthy runs showed at each value of the reference, in one step."""

    def __init__(self) -> None:
        self._errors: dict[int, float] = {}
        self._gains: dict[tuple[str, int], float] = {}  # error over the model's expectation

    def learn_from(self, inquiry: Inquiry) -> None:
        working_type = inquiry.graphs[1].working_type

        def learn(value: int, error: float, expected: float, bound: float) -> float:
            self._errors[value] = max(self._errors.get(value, 0.0), error)
            if expected:
                key = working_type, value
                self._gains[key] = max(self._gains.get(key, 0.0), error / expected)
            return math.inf  # whatever a healthy run does is healthy

        inquiry.calibrate, inquiry.needs_bounds = learn, True

    def apply_to(self, inquiry: Inquiry) -> None:
        working_type, elements = inquiry.graphs[1].working_type, inquiry.graphs[0].elements

        def calibrate(value: int, error: float, expected: float, bound: float) -> float:
            gain = self._gains.get((working_type, value))
            stable = elements[value].size >= _STABLE_SIZE and bound < _STABLE_GAIN * expected
            if gain is not None and stable:
                bound = min(bound, _MARGIN * max(gain, 0.5) * expected + FLOOR)
            return max(bound, _MARGIN * self._errors[value]) if value in self._errors else bound

        inquiry.calibrate, inquiry.needs_bounds = calibrate, True
