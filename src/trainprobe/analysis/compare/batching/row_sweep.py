"""Follows the error of each token through the paired edges, to the first that adds its own."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.compare.batching.edge_pairs import EdgePair
from trainprobe.analysis.compare.batching.edges import Edge
from trainprobe.analysis.compare.batching.matching import TokenPairs
from trainprobe.analysis.compare.batching.sequences import Indices
from trainprobe.analysis.compare.batching.sketches import Errors
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.columns import Mask

# How many times its inherited error a module may return: in several tokens, and in any one.
GAIN, GAIN_OF_ONE = 5.0, 15.0
_SEVERAL, _SHARE = 4, 0.03
_UNRELATED = 0.9  # as rows are that a shape has misled into pairing
_TIE = 6.0  # scores closer than this many inherited errors may swap


class Excess(NamedTuple):
    pair: EdgePair
    is_hit: Mask
    errors: Errors
    inherited: Errors
    limits: Errors
    last_agreeing: EdgePair | None


@dataclass
class Swept:
    agreeing: int  # edges
    level: float  # the usual error of the noisiest of them
    is_rerouted: Mask
    is_shaken: Mask  # of a sequence that has a rerouted token
    has_choices: bool
    excess: Excess | None = None


class RowSweep:
    def __init__(
        self,
        graphs: Sequence[Graph],
        edges: Sequence[list[Edge]],
        paired: list[EdgePair],
        pairs: TokenPairs,
        sequence: Indices,
    ) -> None:
        """`sequence` says which tokens can reach each other."""
        self._paired, self._pairs, self._sequence = paired, pairs, sequence
        self._errors = [each.errors(pairs) for each in paired]
        self._margins = [_margins(own, x) for own, x in zip(edges, pairs.tokens, strict=True)]
        suspect = graphs[1]
        self._parents = {each.parent for each in suspect.step.tables.modules}
        self._holders = {suspect.calls[call].module for call in suspect.weights}

    def run(self, floor: float, names_agree: bool) -> Swept:
        """`floor` is the least error that any module is taken to inherit."""
        count = len(self._pairs)
        has_choices = any(each is not None for own in self._margins for each in own.values())
        swept = Swept(0, 0.0, np.zeros(count, bool), np.zeros(count, bool), has_choices)
        inherited, trusted = np.zeros(count), set[object]()
        recent: deque[tuple[int, Errors]] = deque(maxlen=4)  # with what each had inherited
        for index, (pair, errors) in enumerate(zip(self._paired, self._errors, strict=True)):
            if np.isnan(errors).all():
                continue
            base = np.maximum(inherited, max(swept.level, floor))
            is_tied = self._margin(pair) < _TIE * base
            limits = self._limits(swept, base, [self._errors[each] for each, _ in recent])
            if _is_excess(errors, limits, ~is_tied) or _is_mostly_beyond(errors, limits):
                is_trusted = names_agree or pair.pattern in trusted
                if not self._is_undone(index, errors > limits, limits, is_trusted):
                    swept.excess = self._origin(index, base, limits, recent)
                    return swept
                continue
            swept.is_rerouted |= is_tied & (errors > limits)
            swept.is_shaken = np.isin(self._sequence, self._sequence[swept.is_rerouted])
            inherited = np.fmax(inherited, errors)
            if len(usual := errors[~swept.is_rerouted & ~np.isnan(errors)]):
                swept.level = max(swept.level, float(np.median(usual)))
            swept.agreeing += 1
            trusted.add(pair.pattern)
            recent.append((index, base))
        return swept

    def _margin(self, pair: EdgePair) -> Errors:
        found = (own[edge] for own, edge in zip(self._margins, pair, strict=True))
        least: Errors = np.fmin.reduce(
            [np.full(len(self._pairs), np.inf), *(each for each in found if each is not None)]
        )
        return least

    def _limits(self, swept: Swept, base: Errors, recent: list[Errors]) -> Errors:
        """A token that went to another expert is free, and attention hands some of its error on."""
        limits = GAIN * base
        if swept.is_rerouted.any():
            largest = np.zeros(self._sequence.max() + 1)
            own = np.nan_to_num(np.fmax.reduce(recent))[swept.is_rerouted]
            np.maximum.at(largest, self._sequence[swept.is_rerouted], own)
            limits = np.maximum(limits, largest[self._sequence] / 2)
        return np.where(swept.is_rerouted, np.inf, limits)

    def _is_undone(self, index: int, is_hit: Mask, limits: Errors, is_trusted: bool) -> bool:
        """Rows may differ and not matter, as the angles of rotary positions do under left padding,
        or pair by mistake. The next block's result tells."""
        errors, module = self._errors[index], self._paired[index].ours.module
        own = float(np.median(errors[is_hit]))
        is_plain = is_trusted and (module in self._holders or module in self._parents)
        if is_plain and own < _UNRELATED:
            return False
        for pair, later in zip(self._paired[index + 1 :], self._errors[index + 1 :], strict=True):
            is_block = pair.ours.name.kind == kinds.EXIT and pair.ours.module in self._parents
            is_known = is_hit & ~np.isnan(later)
            if is_block and is_known.any() and not np.allclose(later[is_known], errors[is_known]):
                is_small = not is_plain or np.median(later[is_known]) < own / 10
                is_free = ~(self._margin(pair) < _TIE * limits / GAIN)
                is_beyond = _is_excess(later, limits, is_known & is_free)
                return bool(is_small) and not (is_beyond or _is_mostly_beyond(later, limits))
        return False

    def _origin(
        self, index: int, base: Errors, limits: Errors, recent: deque[tuple[int, Errors]]
    ) -> Excess:
        """The error may have come in just below its limit, an edge or two before."""
        errors = self._errors[index]
        is_hit, before = errors > limits, list(recent)
        while before:
            earlier, inherited = self._errors[before[-1][0]], before[-1][1]
            if not (is_known := is_hit & ~np.isnan(earlier)).any():
                break
            if np.median(earlier[is_known] / inherited[is_known]) < GAIN / 2:
                break
            index, base = before.pop()
            errors, limits = earlier, GAIN / 2 * base
        last = self._paired[before[-1][0]] if before else None
        # Tokens that are hit less than most still show the pattern.
        is_hit = errors > np.minimum(limits, np.maximum(limits / 2, np.nanmax(errors) / 10))
        return Excess(self._paired[index], is_hit, errors, base, limits, last)


def _is_excess(errors: Errors, limits: Errors, among: Mask) -> bool:
    ratios = (errors / limits)[among & ~np.isnan(errors)]
    several = min(max(_SEVERAL, _SHARE * len(ratios)), max(len(ratios), 1))
    return bool((ratios > 1).sum() >= several or (ratios > GAIN_OF_ONE / GAIN).any())


def _is_mostly_beyond(errors: Errors, limits: Errors) -> bool:
    """Rounding reroutes a few tokens, however many are nearly tied."""
    ratios = (errors / limits)[np.isfinite(limits) & ~np.isnan(errors)]
    return bool((ratios > 1).sum() >= max(2 * _SEVERAL, len(ratios) / 2))


def _margins(edges: list[Edge], tokens: Indices) -> dict[Edge, Errors | None]:
    """For each edge: the least margin in the latest module that has made choices."""
    found: dict[Edge, Errors | None] = {}
    least, module = None, None
    for edge in edges:
        if edge.name.kind == kinds.OPERATOR:
            own = edge.rows_of(tokens)[:, 0]
            least = np.fmin(least, own) if least is not None and edge.module == module else own
            module = edge.module
        found[edge] = least
    return found
