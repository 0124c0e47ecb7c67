"""Follows the error of each token through the paired edges, to the first that adds its own.

The constants come from healthy pretrained models in bf16: see docs/batching.md.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.compare.batching.edge_pairs import EdgePair
from trainprobe.analysis.compare.batching.edges import Edge, blocks_of, holders_of
from trainprobe.analysis.compare.batching.hits import Places
from trainprobe.analysis.compare.batching.matching import TokenPairs
from trainprobe.analysis.compare.batching.sensitivity import Drift, attention_gains, choice_margins
from trainprobe.analysis.compare.batching.sketches import Errors
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.columns import Mask

# How many times its inherited error a module may return: in several tokens, in two, and in one.
GAIN, _GAIN_OF_TWO, GAIN_OF_ONE = 5.0, 8.0, 15.0
_SEVERAL, _SHARE = 4, 0.03
_OF_A_SINK = 4.0  # trained models blow a sequence's first token up a thousandfold, and back
_FADING = 0.93  # of an inherited error from edge to edge, or chance alone would raise it with depth
_UNRELATED = 0.9  # as rows are that a shape has misled into pairing
_TIE = 6.0  # scores closer than this many inherited errors may swap


class Excess(NamedTuple):
    pair: EdgePair
    is_hit: Mask
    errors: Errors
    inherited: Errors
    limits: Errors
    last_agreeing: EdgePair | None

    @property
    def worst(self) -> int:
        """The pair of tokens that the verdict names."""
        return int(np.where(self.is_hit, self.errors, 0.0).argmax())


@dataclass
class Swept:
    agreeing: list[Edge]  # of the suspect
    level: float  # the usual error of the noisiest of them
    is_rerouted: Mask
    is_shaken: Mask  # of a sequence that has a rerouted token
    has_choices: bool
    excess: Excess | None = None
    dismissed: list[int] = field(default_factory=list)  # the edges that differ to no effect


class RowSweep:
    def __init__(
        self,
        graphs: Sequence[Graph],
        edges: Sequence[list[Edge]],
        paired: list[EdgePair],
        pairs: TokenPairs,
        places: Places,
    ) -> None:
        self._paired, self._count, self._sequence = paired, len(pairs), places.sequence
        is_sink = (places.position == 0) & (places.position.max() > 0)
        self._gains = GAIN * np.where(is_sink, _OF_A_SINK, 1.0)
        self._errors = [each.errors(pairs) for each in paired]
        self._margins = [choice_margins(*each) for each in zip(edges, pairs.tokens, strict=True)]
        self._attention = [attention_gains(*each) for each in zip(graphs, edges, strict=True)]
        self._suspect, self._tokens = graphs[1], pairs.tokens[1]
        self._blocks, self._holders = blocks_of(graphs[1]), holders_of(graphs[1])

    def run(self, floor: float, drift: Drift, names_agree: bool) -> Swept:
        """`floor` is the least error that any module is taken to inherit."""
        count, has_choices = self._count, any(self._margins)
        swept = Swept([], 0.0, np.zeros(count, bool), np.zeros(count, bool), has_choices)
        inherited, latest, trusted = np.zeros(count), 0.0, set[object]()
        recent: deque[tuple[int, Errors]] = deque(maxlen=4)  # each with what it had inherited
        for index, (pair, errors) in enumerate(zip(self._paired, self._errors, strict=True)):
            is_seen = any(
                np.array_equal(errors, self._errors[x], equal_nan=True) for x, _ in recent
            )
            if is_seen or np.isnan(errors).all():
                swept.agreeing += [pair.ours] * is_seen
                if is_seen and not np.nanmax(errors):  # other tensors, if all are equal
                    recent.append((index, recent[-1][1]))
                continue
            usual = np.maximum(inherited, max(swept.level, floor))
            own = self._gain(pair) * (latest + floor), drift.at(self._suspect, pair.ours)
            base = np.maximum(usual, max(own))
            is_tied = self._margin(pair) < _TIE * usual
            limits = self._limits(swept, base, [self._errors[each] for each, _ in recent])
            if _is_excess(errors, limits, ~is_tied):
                is_trusted = names_agree or pair.pattern in trusted
                if not self._is_undone(index, limits, usual, latest + floor, is_trusted):
                    swept.excess = self._origin(index, base, limits, list(recent))
                    return swept
                swept.dismissed.append(index)
                continue
            swept.is_rerouted |= is_tied & (errors > limits)
            swept.is_shaken = np.isin(self._sequence, self._sequence[swept.is_rerouted])
            inherited = np.where(np.isnan(errors), inherited, np.fmax(_FADING * inherited, errors))
            if len(known := errors[~swept.is_rerouted & ~np.isnan(errors)]):
                latest = float(np.median(known))
                swept.level = max(swept.level, latest * (len(known) >= min(_SEVERAL, count)))
            swept.agreeing.append(pair.ours)
            trusted.add(pair.pattern)
            recent.append((index, base))
        return swept

    def measured_calls(self) -> set[int]:
        """The suspect's calls in which some token has an error, be it 0."""
        return {
            call
            for pair, errors in zip(self._paired, self._errors, strict=True)
            if len(tokens := self._tokens[~np.isnan(errors)])
            for call in np.unique(pair.ours.calls_of(tokens)).tolist()
        }

    def _gain(self, pair: EdgePair) -> float:
        return max(own.get(edge, 0.0) for own, edge in zip(self._attention, pair, strict=True))

    def _margin(self, pair: EdgePair) -> Errors:
        found = [own[edge] for own, edge in zip(self._margins, pair, strict=True) if edge in own]
        least: Errors = np.fmin.reduce([np.full(self._count, np.inf), *found])
        return least

    def _limits(self, swept: Swept, base: Errors, recent: list[Errors]) -> Errors:
        """A token that went to another expert is free, and attention hands some of its error on."""
        limits = self._gains * base
        if swept.is_rerouted.any():
            largest = np.zeros(self._sequence.max() + 1)
            own = np.nan_to_num(np.fmax.reduce(recent))[swept.is_rerouted]
            np.maximum.at(largest, self._sequence[swept.is_rerouted], own)
            limits = np.maximum(limits, largest[self._sequence] / 2)
        return np.where(swept.is_rerouted, np.inf, limits)

    def _is_undone(
        self, index: int, limits: Errors, usual: Errors, entering: float, is_trusted: bool
    ) -> bool:
        """Rows may differ and not matter, as the angles of rotary positions do under left padding,
        or pair by mistake. The next block's result tells."""
        errors, module = self._errors[index], self._paired[index].ours.module
        is_hit = errors > limits
        own = float(np.median(errors[is_hit]))
        is_plain = is_trusted and (module in self._holders or module in self._blocks)
        if is_plain and own < _UNRELATED:
            return False
        for pair, later in zip(self._paired[index + 1 :], self._errors[index + 1 :], strict=True):
            limits = np.maximum(limits, GAIN * self._gain(pair) * entering)
            is_block = pair.ours.name.kind == kinds.EXIT and pair.ours.module in self._blocks
            is_known = is_hit & ~np.isnan(later)
            if is_block and is_known.any() and not np.allclose(later[is_known], errors[is_known]):
                is_small = not is_plain or np.median(later[is_known]) < own / 10
                is_free = ~(self._margin(pair) < _TIE * usual)
                return bool(is_small) and not _is_excess(later, limits, is_known & is_free)
        return False

    def _origin(
        self, index: int, base: Errors, limits: Errors, before: list[tuple[int, Errors]]
    ) -> Excess:
        """The error may have come in just below its limit, an edge or two before."""
        errors = self._errors[index]
        is_hit = errors > limits
        while before:
            earlier, inherited = self._errors[before[-1][0]], before[-1][1]
            is_known = is_hit & ~np.isnan(earlier)
            if not is_known.any() or np.median((earlier / inherited)[is_known]) < 0.6 * GAIN:
                break
            index, base = before.pop()
            errors, limits = earlier, 0.6 * GAIN * base
        last = self._paired[before[-1][0]] if before else None
        # Tokens that are hit less than most still show the pattern.
        is_hit = errors > np.minimum(limits, np.maximum(0.7 * limits, np.nanmax(errors) / 10))
        return Excess(self._paired[index], is_hit, errors, base, limits, last)


def _is_excess(errors: Errors, limits: Errors, among: Mask) -> bool:
    """Rounding reroutes a few of the other tokens, however many of them are nearly tied."""
    is_judged = np.isfinite(limits) & ~np.isnan(errors)
    gains = GAIN * errors / limits
    if (gains > GAIN).sum() >= max(2 * _SEVERAL, is_judged.sum() / 2):
        return True
    gains = gains[among & is_judged]
    several = min(max(_SEVERAL, _SHARE * len(gains)), max(len(gains), 1))
    rules = (GAIN, several), (_GAIN_OF_TWO, 2), (GAIN_OF_ONE, 1)
    return any((gains > gain).sum() >= count for gain, count in rules)
