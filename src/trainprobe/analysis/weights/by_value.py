"""Pairs renamed and tied weights by their sketches. Every pair is then compared in full."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.weights.links import (
    NUMBER,
    REFERENCE,
    SUSPECT,
    Link,
    Pairing,
    layer_of,
    template,
)
from trainprobe.numerics.fingerprint import BUCKETS, decode
from trainprobe.numerics.scan import fingerprint_array

# Unrelated weights are 1.4 apart, relative to their norm; a cast to 8 bits moves one by 0.06.
NEAR = 0.25
# Twice what bfloat16's rounding can do: all that is nearer counts as equally good.
SAME = 2.0**-7
_NEAREST = 32


class _Sketch(NamedTuple):
    forms: NDArray[np.float64]  # as stored, and transposed
    norm: float
    is_constant: bool


class Sketches:
    """Each weight is read once for its sketch, and only if its name did not pair it."""

    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._known: dict[tuple[int, str], _Sketch] = {}

    def of(self, side: int, name: str) -> _Sketch:
        if (side, name) not in self._known:
            forms, norm, is_constant = np.full((2, BUCKETS), math.nan), math.nan, True
            if (array := self._pairing.try_load(side, name)) is not None:
                views = [array, np.swapaxes(array, -1, -2)] if array.ndim > 1 else [array]
                found = [decode(fingerprint_array(view)) for view in views]
                for index, each in enumerate(found):
                    forms[index] = np.pad(each.sketch, (0, BUCKETS - len(each.sketch)))
                norm, is_constant = found[0].body_norm, found[0].minimum == found[0].maximum
            self._known[side, name] = _Sketch(forms, norm, is_constant)
        return self._known[side, name]

    @np.errstate(all="ignore")
    def near(
        self, side: int, names: Iterable[str], others: Iterable[str], limit: float
    ) -> list[tuple[float, str, str]]:
        """Each weight's few nearest on the other side, with the distance, nearest first."""
        groups: dict[tuple[int, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for index, (at, listed) in enumerate([(side, names), (1 - side, others)]):
            for name in listed:
                shape = self._pairing.shape(at, name)
                groups[tuple(sorted(n for n in shape if n != 1))][index].append(name)
        found = []
        for ours, theirs in (group for group in groups.values() if all(group)):
            table = np.stack([self.of(1 - side, name).forms[0] for name in theirs])
            squares = np.square(table).sum(1)
            layers = np.array([layer_of(name) for name in theirs])
            by_first = np.argsort(table[:, 0])
            firsts = table[by_first, 0]
            for name in ours:
                forms, norm, _ = self.of(side, name)
                # What is near is so in its first bucket, which rules out most of a model's experts.
                reach = np.array([-1.001, 1.001]) * limit * max(norm, 1e-300)
                ends = np.searchsorted(firsts, forms[:, :1] + reach)
                near = np.union1d(*(by_first[low:high] for low, high in ends))
                apart = squares[near] + np.square(forms).sum(1)[:, None] - 2 * forms @ table[near].T
                apart = np.sqrt(np.fmin(*apart).clip(0)) / max(norm, 1e-300)
                near, apart = near[apart <= limit], apart[apart <= limit].round(6)
                order = np.lexsort((layers[near] != layer_of(name), apart))[:_NEAREST]
                found += [(float(apart[i]), name, theirs[near[i]]) for i in order]
        return sorted(found, key=lambda each: (each[0], -likeness(*each[1:])))


def likeness(a: str, b: str) -> float:
    from rapidfuzz.fuzz import ratio

    return 200 * (NUMBER.findall(a) == NUMBER.findall(b)) + float(ratio(a, b))


def pair_by_value(pairing: Pairing, sketches: Sketches, limit: float, constants: bool) -> None:
    """The names' pattern outranks values: otherwise two swapped weights would pass as renamed."""
    while True:
        links, taken = [], (set[str](), set[str]())
        free = pairing.free(SUSPECT), pairing.free(REFERENCE)
        for _, suspect, reference in sketches.near(SUSPECT, *free, limit):
            if reference not in taken[REFERENCE] and suspect not in taken[SUSPECT]:
                links.append(Link(reference, suspect, "value"))
                taken[REFERENCE].add(reference)
                taken[SUSPECT].add(suspect)
        # A constant equals many others, so its name must place it if that can.
        telling = [link for link in links if not sketches.of(SUSPECT, link.suspect).is_constant]
        if not (links if constants else telling):
            return
        before = len(pairing.links)
        _pair_by_analogy(pairing, telling)
        ours, theirs = set(pairing.free(REFERENCE)), set(pairing.free(SUSPECT))
        rest = links if not telling and before == len(pairing.links) else telling
        pairing.links += [
            link for link in rest if link.reference in ours and link.suspect in theirs
        ]


def _pair_by_analogy(pairing: Pairing, found: list[Link]) -> None:
    """What most layers' weights were renamed to holds for the other layers, and for the biases."""
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for reference, suspect, by in [*found, *pairing.links]:
        if by == "value":
            is_in_step = NUMBER.findall(reference) == NUMBER.findall(suspect)
            votes[template(suspect)][template(reference) if is_in_step else ""] += 1
    rules = {}
    for source, counts in votes.items():
        target, count = max(counts.items(), key=lambda each: (bool(each[0]), each[1]))
        if target and 2 * count >= counts.total() and (count > 1 or counts.total() == 1):
            rules[source] = target
    for source, target in list(rules.items()):
        if source.endswith(".weight") and target.endswith(".weight"):
            rules.setdefault(source[:-6] + "bias", target[:-6] + "bias")
    free = {(template(name), *NUMBER.findall(name)): name for name in pairing.free(REFERENCE)}
    by_value = {link[:2] for link in found}
    for name in pairing.free(SUSPECT):
        key = (rules.get(template(name), ""), *NUMBER.findall(name))
        if key in free and _size(pairing, REFERENCE, free[key]) == _size(pairing, SUSPECT, name):
            by = "value" if (free[key], name) in by_value else "analogy"
            pairing.links.append(Link(free.pop(key), name, by))


def pair_tied(pairing: Pairing, sketches: Sketches) -> None:
    """A weight that one side stores twice, and the other once."""
    for side in REFERENCE, SUSPECT:
        weights = pairing.sides[side].weights
        partners = {link[side]: link for link in pairing.links}
        shared = {weights[name].memory: name for name in partners if weights[name].memory}
        free = pairing.free(side)
        twins = {
            name: shared[weights[name].memory] for name in free if weights[name].memory in shared
        }
        # Equal values alone prove little for a vector, or for layers that began as copies.
        matrices = [name for name in free if name not in twins and len(weights[name].shape) > 1]
        back = {link[1 - side]: name for name, link in partners.items()}
        for _, name, other in sketches.near(side, matrices, back, SAME):
            if template(name) != template(back[other]) and not sketches.of(side, name).is_constant:
                twins.setdefault(name, back[other])
        for name, twin in twins.items():
            reference, suspect, _ = partners[twin]
            ends = (name, suspect) if side == REFERENCE else (reference, name)
            pairing.links.append(Link(*ends, "tie"))


def _size(pairing: Pairing, side: int, name: str) -> int:
    return pairing.sides[side].weights[name].size
