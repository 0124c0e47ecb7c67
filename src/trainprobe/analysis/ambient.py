"""The error that is about, for calls of which a dump shows too little to work out a bound.

One tensor's statistics may agree by chance, and a backward entry lacks what forward saved for it.
So what a call inherits is taken from the latest results, whichever of them it reads.
"""

import math
from collections import deque

from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.records import Phase

_LATEST = 24
_GAIN = 2 * SAFETY  # as for any code that was not recorded


class Ambient:
    def __init__(self, roundoff: float, at_least: float) -> None:
        self._roundoff, self._at_least = roundoff, at_least
        self._latest: deque[float] = deque(maxlen=_LATEST)
        self._forward = 0.0

    def note(self, error: float, phase: Phase) -> None:
        if error:
            self._latest.append(error)
            if phase <= Phase.FORWARD and error > self._forward:
                self._forward = max(self._forward, self.level())

    def level(self) -> float:
        """The second largest, since a single result may be all noise."""
        latest = sorted(self._latest)
        return max(latest[-2:][0] if latest else 0.0, self._at_least)

    def bound(self, phase: Phase) -> float:
        error = self.level() + self._roundoff
        if phase > Phase.FORWARD:  # a kink turns an error e in forward into sqrt(e)
            error += self._forward + math.sqrt(self._forward) / 4
        return _GAIN * error
