"""The error that is about, for calls of which a dump shows too little to work out a bound.

One tensor's statistics may agree by chance, and a backward entry lacks what forward saved for it.
So what a call inherits is taken from the latest results, whichever of them it reads.
"""

import math
from collections import deque

from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.records import Phase

_LATEST, _FORWARD = 24, Phase.FORWARD
_GAIN = 2 * SAFETY  # as for any code that was not recorded


class Ambient:
    def __init__(self, roundoff: float, at_least: float) -> None:
        self._roundoff, self._at_least = roundoff, at_least
        self._latest: deque[float] = deque(maxlen=_LATEST)
        self._forward = 0.0
        self._level: float | None = None

    def note(self, error: float, phase: Phase) -> None:
        if error:
            self._latest.append(error)
            self._level = None
            if error > self._forward and phase <= _FORWARD:
                self._forward = max(self._forward, self.level())

    def level(self) -> float:
        """The second largest, since a single result may be all noise."""
        if self._level is None:
            latest = sorted(self._latest)
            self._level = max(latest[-2:][0] if latest else 0.0, self._at_least)
        return self._level

    def bound(self, phase: Phase) -> float:
        error = self.level() + self._roundoff
        if phase > _FORWARD:  # a kink turns an error e in forward into sqrt(e)
            error += self._forward + math.sqrt(self._forward) / 4
        return _GAIN * error
