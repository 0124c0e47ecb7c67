"""Follows each merged weight from step to step.

Adam turns noise into whole steps of either sign, so the distance between two runs' weights bounds
little. But noise keeps an update's size, and nothing moves a weight between two steps.
"""

import math
from typing import NamedTuple

from trainprobe.analysis.layouts.matching import Match
from trainprobe.analysis.layouts.outline import Name
from trainprobe.analysis.layouts.pairing import Paired, Pairing
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.fingerprint import sketch_distance
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import Phase

_OTHER_SIZE = 0.1  # as a logarithm
_FEWEST_ELEMENTS = 64

_Key = tuple[Name, str]


class WrongWeight(NamedTuple):
    paired: Paired
    cause: Cause
    reason: str


class WeightHistory:
    def __init__(self) -> None:
        self._next_step, self._ends = 0, dict[_Key, float]()
        self._gradient_errors: dict[_Key, float] = {}
        self._starts: dict[_Key, Paired] = {}
        self._is_unbroken = True  # every step so far was compared, with its gradients

    def judge(self, number: int, pairing: Pairing) -> WrongWeight | None:
        starts, gradients, ends = (
            {
                (each.site.module, each.site.name): each
                for each in pairing.weights
                if each.site.phase == phase and each.matches and not _match(each).by_totals
            }
            for phase in (Phase.PARAMETER, Phase.BACKWARD, Phase.OPTIMIZER)
        )
        before = self._ends if number == self._next_step else {}
        earlier, self._starts = self._starts if before else {}, starts
        self._is_unbroken &= number == self._next_step and bool(gradients)
        self._next_step = number + 1
        is_skipped = any(model.end and model.end.skipped for model in pairing.models)
        self._ends = {key: _match(each).distance for key, each in ends.items() if not is_skipped}
        for key, start in starts.items():
            allowed = SAFETY * (before.get(key, math.inf) + _roundoff(start)) + FLOOR
            if _match(start).distance > allowed:
                reason = (
                    f"{start.name} is {_match(start).distance:.1e} from the reference's, and was "
                    f"{before[key]:.1e} after the last update: something else has written to it"
                )
                return WrongWeight(start, Cause.WEIGHTS, reason)
            if (
                key in earlier
                and key not in before
                and _other_size(earlier[key], start, 0) == FLOOR
            ):
                reason = f"{start.name} was not updated in the step before, and the reference's was"
                return WrongWeight(start, Cause.REQUIRES_GRAD, reason)
        judged = [key for key in self._ends if key in starts and key in gradients]
        for key in judged if self._is_unbroken else ():
            error = max(self._gradient_errors.get(key, 0.0), _match(gradients[key]).distance)
            self._gradient_errors[key] = error
            if ratio := _other_size(starts[key], ends[key], error):
                reason = (
                    f"the gradients agree, but the update of {ends[key].name} is {ratio:.3g} "
                    "times as large as the reference's"
                )
                return WrongWeight(ends[key], Cause.UPDATE_RULE, reason)
        return None


def _other_size(start: Paired, end: Paired, gradient_error: float) -> float:
    """Of a matrix: a vector may be a bias whose gradient is all noise. 0 if the sizes agree."""
    old, new = _match(start), _match(end)
    is_matrix = max(len(whole.shape) for whole in (old.theirs, old.ours)) > 1
    if not is_matrix or old.theirs.size < _FEWEST_ELEMENTS or old.theirs.size != new.theirs.size:
        return 0.0
    theirs, ours = map(sketch_distance, old.fingerprints, new.fingerprints)
    if not theirs:
        return 0.0
    rounding = max(_roundoff(start), _roundoff(end)) * old.theirs.fingerprint.norm / theirs
    allowed = _OTHER_SIZE + 2 * math.sqrt(gradient_error) + 2 * SAFETY * rounding
    ratio = max(ours / theirs, FLOOR)
    return ratio if abs(math.log(ratio)) > allowed and allowed < 1 else 0.0


def _match(paired: Paired) -> Match:
    return paired.matches["value"]


def _roundoff(paired: Paired) -> float:
    return max(roundoff(pieces["value"][0].dtype) for pieces in paired.pieces)
