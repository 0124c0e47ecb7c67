"""Pairs the series of one rank in two monitored runs, and reads them side by side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainprobe.analysis.trend.levels import Numbers, columns_of
from trainprobe.analysis.weights.by_name import by_plain_name
from trainprobe.schema import history
from trainprobe.schema.history import Block, Key, RankHistory, Series


class Table(NamedTuple):
    """Of one run, by step and series. A series that it lacks has zeros."""

    rows: Any
    vectors: Any


class Pairing:
    """The reference comes first. Names are the suspect's."""

    def __init__(self, reference: RankHistory, suspect: RankHistory) -> None:
        self.sides = reference, suspect
        series = [
            [*side.series, *(side.closing.series if side.closing else ())] for side in self.sides
        ]
        theirs, ours = ({each.key.owner for each in own} for own in series)
        left, right = by_plain_name(sorted(theirs - ours)), by_plain_name(sorted(ours - theirs))
        aliases = {name: right[plain] for plain, name in left.items() if plain in right}
        self._aliases = aliases, dict[str, str]()
        self._classes = [
            sorted({s.key.metric.partition(".")[0] for s in own if s.key.kind == history.SETTING})
            for own in series
        ]
        self.columns = [self.numbered(n, side.series) for n, side in enumerate(self.sides)]

    def numbered(self, side: int, series: Sequence[Series]) -> dict[Key, int]:
        """The reference's `norm.weight` goes by the suspect's `norm.gamma`, and the other way."""
        aliases, numbers = self._aliases[side], {}
        for number, each in enumerate(series):
            owner = each.key.owner
            name = aliases.get(owner, owner) + each.key.name[len(owner) :]
            key = each.key._replace(name=name)
            if key.kind == history.SETTING and all(len(own) == 1 for own in self._classes):
                key = key._replace(metric=f"{self._classes[1][0]}.{key.metric.partition('.')[2]}")
            numbers[key] = number
        return numbers

    def series_of(self, side: int, key: Key) -> Series:
        return self.sides[side].series[self.columns[side][key]]

    def shared(self, kind: str) -> tuple[list[Key], list[Key]]:
        """The tensors that both have in one shape, and those that only one has."""
        theirs, ours = (
            {k: self.series_of(n, k).shape for k in own if k.kind == kind and not k.metric}
            for n, own in enumerate(self.columns)
        )
        both = [key for key, shape in ours.items() if theirs.get(key) == shape]
        return both, sorted((theirs | ours).keys() - set(both))

    def settings(self) -> list[Key]:
        """Of the groups in the steps, and of each parameter at the close."""
        closings = self.closings()[1]
        pairs = [self.columns, *[closings] * (len(closings) == 2)]
        shared = (key for theirs, ours in pairs for key in ours if key in theirs)
        return list(dict.fromkeys(key for key in shared if key.kind == history.SETTING))

    def have_like_optimizers(self) -> bool:
        """Optimizers of other classes may keep other things under one name."""
        return self._classes[0] == self._classes[1]

    def blocks(self, steps: Numbers) -> list[Block]:
        return [side.block(steps[0], steps[-1], True).at(steps) for side in self.sides]

    def closings(self) -> tuple[list[Block], list[dict[Key, int]]]:
        """With their columns. Of those runs that ended in good order."""
        found = [
            (side.closing.block, self.numbered(n, side.closing.series))
            for n, side in enumerate(self.sides)
            if side.closing and not side.problems
        ]
        return [block for block, _ in found], [columns for _, columns in found]

    def tables(
        self,
        blocks: Sequence[Block],
        keys: Sequence[Key],
        columns: Sequence[dict[Key, int]] | None = None,
    ) -> tuple[Table, Table]:
        theirs, ours = (
            _table(block, np.array([numbers.get(key, -1) for key in keys], np.int64))
            for block, numbers in zip(blocks, columns or self.columns, strict=True)
        )
        return theirs, ours

    def is_half_precision(self, side: int, block: Block) -> bool:
        """Where a run does not say its precision, gradients that fit in 16 bits give it away."""
        series = self.sides[side].series
        told = block.rows["mean"][:, columns_of(series, history.VALUE, metric=history.ROUNDOFF)]
        if told.any():
            return bool(told.max() > 1e-6)
        largest = block.rows["max"][0, columns_of(series, history.GRADIENT)]
        largest = largest[np.isfinite(largest) & (largest != 0)]
        is_full = (largest == largest.astype(np.float32)) & (np.frexp(largest)[0] * 2**11 % 1 != 0)
        return not is_full.sum() > 0.75 * len(largest)


def _table(block: Block, columns: Numbers) -> Table:
    parts = []
    for whole in block.rows, block.vectors:
        assert whole is not None
        part = np.zeros((len(whole), len(columns)), whole.dtype)
        if whole.shape[1]:
            np.take(whole, columns, 1, part, "clip")
            part[:, columns < 0] = np.zeros((), part.dtype)
        parts.append(part)
    return Table(*parts)
