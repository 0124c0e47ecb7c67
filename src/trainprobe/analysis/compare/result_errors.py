"""How far apart the two runs' results of a step are, each relative to the size that matters."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare.fills import fill_error
from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.analysis.compare.step_results import LOSS, Result, ResultKind
from trainprobe.numerics.distance import FLOOR, WIDEST_LIMIT, is_multiple, relative_distance
from trainprobe.numerics.fingerprint import Fingerprint, sketch_dot
from trainprobe.numerics.rounding import SAFETY
from trainprobe.numerics.statistics import has_sketch
from trainprobe.schema.records import NONE

# A gradient below this many roundoffs of its neighbours is only their rounding error.
_NOISE_ROUNDOFFS = 16
# Behind ReLU and BatchNorm in bf16, all gradients may be this far apart, and then small ones are
# noise. Up to the second limit, a tripled gradient of ordinary size still fails.
_NOISY_STEP, _MOST_NOISE = 0.125, 1.25
_ROUGH_STEP = 0.03  # from here on, kinks have flipped, and the gradients' errors have long tails
_SCALED = 1 / 3  # the distance of a tensor from 1.5 times itself
_FEWEST_UPDATED = 4  # with fewer elements, one that rounding turns round decides
_MOST_TERMS = 64
# The ratio of norms and the cosine, if half of a gradient's terms are others. Among a few elements,
# chance takes both further, though not as far as tripling or negating does.
_AMONG_MANY, _AMONG_FEW, _FEW = (2.0, 0.5), (2.5, 0.25), 16

Errors = list[tuple[float, Result]]  # NaN where there is nothing to measure


class Update(NamedTuple):
    """Of one weight, in the two runs."""

    weight: str
    ratio: float  # of the larger to the smaller
    cosine: float


class ResultErrors:
    def __init__(self, inquiry: Inquiry, results: list[Result], roundoff: float) -> None:
        """Both runs have values for all of `results`."""
        self._inquiry, self._graphs, self._history = inquiry, inquiry.graphs, inquiry.history
        self._results, self._roundoff = results, roundoff
        self.underflowing = 0  # gradients of which fp16 keeps little

    def plain(self, kind: ResultKind) -> Errors:
        return [(self._distance(each), each) for each in self._results if each.kind == kind]

    def outputs(self, kind: ResultKind) -> Errors:
        errors = []
        for error, result in self.plain(kind):
            if result.name == LOSS and self.has_overflowed(result):
                continue
            if error and self._graphs[1].elements[result.values[1]].size == 1:
                own = max(each.body_norm for each in self._fingerprints(result))
                if own < (terms := self._size_of_terms(result.values[1])):
                    error *= own / terms  # a loss may cancel to nothing, as a policy's does
            errors.append((max(error, fill_error(self._inquiry, result)), result))
        return errors

    def gradients(self) -> Errors:
        measured, errors = self.plain(ResultKind.GRADIENT), []
        usual = statistics.median([error for error, _ in measured if error >= 0] or [0.0])
        is_rough = usual > _ROUGH_STEP
        sizes = [self._element_size(result) for _, result in measured] if is_rough else []
        for error, result in measured:
            if error > FLOOR:
                is_noise = error * self._size_over_noise(result, usual) <= WIDEST_LIMIT
                if error > WIDEST_LIMIT / SAFETY or (is_noise and error > SAFETY * usual):
                    self._history.noisy_weights.add(result.weight)
                if is_noise:
                    error = min(error, usual)
                elif error > WIDEST_LIMIT and (is_rough or self._inquiry.choices_differ):
                    is_chance = is_rough and self._is_chance(result, error / usual, sizes)
                    if is_chance or self._points_the_same_way(result):
                        error = max(usual, WIDEST_LIMIT)
            errors.append((max(error, fill_error(self._inquiry, result)), result))
        return errors

    def weights(self) -> Errors:
        """Without those that began at zero: they consist of their updates, judged together."""
        errors, history = self.plain(ResultKind.WEIGHT), self._history
        if not any(error for error, _ in errors):
            return errors
        history.weight_error = max(history.weight_error, *(e for e, _ in errors if e >= 0), 0.0)
        moves = [self._update_size(result) for _, result in errors]
        history.update_size = max(history.update_size, statistics.median(moves))
        steps = self._graphs[1].step.number + 1
        return [
            (error, result)
            for (error, result), move in zip(errors, moves, strict=True)
            if math.isnan(error)
            or self._element_size(result) > SAFETY * steps * max(move, history.update_size)
        ]

    def optimizer_state(self) -> Errors:
        noisy = self._history.noisy_weights
        return [each for each in self.plain(ResultKind.STATE) if each[1].weight not in noisy]

    def updates(self) -> Iterator[Update]:
        for error, result in self.plain(ResultKind.WEIGHT):
            if error and (sketches := self._update_sketches(result)):
                smaller, larger = sorted(float(np.linalg.norm(each)) for each in sketches)
                if not smaller:
                    yield Update(result.name, math.inf, 0.0)
                elif len(sketches[0]) >= _FEWEST_UPDATED:
                    cosine = float(np.dot(*sketches)) / (smaller * larger)
                    yield Update(result.name, larger / smaller, cosine)

    def has_overflowed(self, result: Result) -> bool:
        """Under a gradient scaler, which then skips the update."""
        overflows = (g.has_nonfinite(v) for g, v in zip(self._graphs, result.values, strict=True))
        return bool(self._inquiry.overflow_is_expected) and any(overflows)

    def _fingerprints(self, result: Result) -> tuple[Fingerprint, Fingerprint]:
        (reference, suspect), (a, b) = self._graphs, result.values
        return reference.fingerprint(a), suspect.fingerprint(b)

    def _distance(self, result: Result) -> float:
        inquiry, (a, b), (reference, suspect) = self._inquiry, result.values, self._graphs
        key, size = (reference.hashes[a], suspect.hashes[b]), suspect.elements[b].size
        if inquiry.rounded and suspect.has_nonfinite(b):
            if all(each.nan == size for each in self._fingerprints(result)):
                return math.nan
        if key[0] == key[1] and reference.elements[a].size == size:
            return 0.0
        found = inquiry.pairs.get(key) or inquiry.measure(a, b, result.calls[1])
        return found.actual if found else 0.0

    def _size_of_terms(self, scalar: int) -> float:
        """Of the largest term that was added up or averaged into a single number."""
        graph, largest, waiting = self._graphs[1], 0.0, [scalar]
        for value in waiting:
            if graph.producers[value] == NONE or len(waiting) > _MOST_TERMS:
                continue
            role = graph.roles[graph.producers[value]]
            for parent in graph.parents(value):
                term = self._inquiry.suspect.operand(parent, "")
                if role.name in ("add", "sub", "sum", "mean") and term and term.size:
                    largest = max(largest, term.norm if role.name == "sum" else term.rms)
                is_linear = role.is_copy or role.name in ("add", "sub", "neg", "mul", "div")
                if is_linear and graph.elements[parent].size == 1:
                    waiting.append(parent)
        return largest

    def _size_over_noise(self, gradient: Result, usual_error: float) -> float:
        """A gradient far below its neighbours is mostly their rounding error, as that of a bias
        before a norm is."""
        inquiry = self._inquiry
        sides = (inquiry.reference, inquiry.suspect), gradient.values, gradient.calls
        below = min(inquiry.expectations.cancellation(*each) for each in zip(*sides, strict=True))
        noise = min(SAFETY * usual_error, _MOST_NOISE) if usual_error > _NOISY_STEP else 0.0
        # Rounding errors may be much alike in two runs, but one is no multiple of the other.
        if self._distance(gradient) < _SCALED or not is_multiple(*self._fingerprints(gradient)):
            noise = max(noise, min(_NOISE_ROUNDOFFS * self._roundoff, _MOST_NOISE))
        share = 1 / (below * noise) if noise else math.inf
        if (size := self._element_size(gradient)) < inquiry.underflow * min(share, 1.0):
            self.underflowing += self._distance(gradient) > WIDEST_LIMIT / 2
            return size / inquiry.underflow
        return share

    def _points_the_same_way(self, gradient: Result) -> bool:
        """All that can be asked in a noisy step, or of an expert that got another token. A
        negated or tripled gradient fails it."""
        x, y = self._fingerprints(gradient)
        if not (has_sketch(x) and len(x.sketch) == len(y.sketch) and x.norm and y.norm):
            return False
        scale, ratio = math.log(self._inquiry.scale), math.log(y.norm / x.norm)
        most_ratio, least_cosine = _AMONG_FEW if len(x.sketch) <= _FEW else _AMONG_MANY
        is_alike = min(abs(ratio), abs(ratio - scale)) < math.log(most_ratio)
        lengths = float(np.linalg.norm(x.sketch) * np.linalg.norm(y.sketch))
        return is_alike and sketch_dot(x, y) > least_cosine * lengths

    def _is_chance(self, gradient: Result, times_usual: float, sizes: list[float]) -> bool:
        """A few elements can all be small by chance, while their errors are like any other's."""
        share = min(self._element_size(gradient) / (statistics.median(sizes) or 1.0), 1.0)
        if self._graphs[1].elements[gradient.values[1]].size > _FEW or times_usual * share > SAFETY:
            return False
        return share < 0.5 or not is_multiple(*self._fingerprints(gradient))

    def _element_size(self, result: Result) -> float:
        norm = max(each.norm for each in self._fingerprints(result))
        return norm / math.sqrt(self._graphs[1].elements[result.values[1]].size or 1)

    def _update_size(self, weight: Result) -> float:
        """For each element, in the run that moved it further."""
        sizes = [0.0]
        for graph, before, after in zip(self._graphs, weight.start or (), weight.values):  # noqa: B905
            if graph.hashes[before] and graph.hashes[before] != graph.hashes[after]:
                x, y = graph.fingerprint(before), graph.fingerprint(after)
                if len(x.sketch) == len(y.sketch):
                    moved = relative_distance(x, y) * max(x.norm, y.norm)
                    sizes.append(moved / math.sqrt(graph.elements[after].size or 1))
        return max(sizes)

    def _update_sketches(self, weight: Result) -> list[NDArray[np.float64]]:
        """In both runs. Empty if rounding the weight to its dtype hides the update."""
        updates, hidden = [], 0.0
        for graph, before, after in zip(self._graphs, weight.start or (), weight.values):  # noqa: B905
            if graph.hashes[before]:
                x, y = graph.fingerprint(before), graph.fingerprint(after)
                if has_sketch(x) and len(x.sketch) == len(y.sketch):
                    updates.append(y.sketch - x.sketch)
                    element = graph.elements[after]
                    underflow = element.spacing * math.sqrt(element.size)
                    hidden = max(hidden, max(element.roundoff, FLOOR) * y.norm + underflow)
        is_whole = len(updates) == 2 and len(updates[0]) == len(updates[1])
        return updates if is_whole and max(map(np.linalg.norm, updates)) > SAFETY * hidden else []
