"""Gathers the rows at each edge of a module from all of a step's model calls, by token."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.compare.batching.pooling import last_tokens, may_be_by_position, tail_of
from trainprobe.analysis.compare.batching.sequences import Indices, Sequences
from trainprobe.analysis.compare.batching.sketches import Sketches, copies, sketch_of
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.records import FITS, LOOSE, MARGINS, NONE, Kind, Rows
from trainprobe.schema.run import bare_path

_RECENT = 8  # edges, among which the rows that a module is handed are looked for


class EdgeName(NamedTuple):
    model: int
    path: str
    kind: Kind  # ENTER, EXIT, or OPERATOR for the margins of a choice
    slot: int
    repeat: int  # of a module that one model call calls several times
    width: int
    is_pooled: bool = False  # it has a row for each sequence, which goes by the last token


@dataclass(eq=False)
class Edge:
    name: EdgeName
    module: int
    dtype: str
    parts: list[tuple[int, Indices, Sketches]] = field(default_factory=list)  # each with its call

    @cached_property
    def tokens(self) -> Indices:
        return np.concatenate([tokens for _, tokens, _ in self.parts])

    @property
    def pattern(self) -> tuple[str, Kind, int]:
        """Equal for the same edge of each layer."""
        return re.sub(r"\d+", "*", self.name.path, count=1), self.name.kind, self.name.slot

    def rows_of(self, tokens: Indices) -> Sketches:
        at = self._find(tokens)
        rows: Sketches = np.concatenate([sketches for _, _, sketches in self.parts])[at]
        rows[self.tokens[at] != tokens] = np.nan
        return rows

    def calls_of(self, tokens: Indices) -> Indices:
        """Of tokens that have rows here."""
        calls, sizes = zip(*((call, len(own)) for call, own, _ in self.parts), strict=True)
        found: Indices = np.repeat(calls, sizes)[self._find(tokens)]
        return found

    def _find(self, tokens: Indices) -> Indices:
        order = np.argsort(self.tokens, kind="stable")
        at: Indices = order[np.searchsorted(self.tokens[order], tokens).clip(max=len(order) - 1)]
        return at

    def call_of(self, token: int) -> int:
        return next((call for call, own, _ in self.parts if token in own), self.parts[0][0])


def holders_of(graph: Graph) -> set[int]:
    """The modules that have weights of their own."""
    return {graph.calls[call].module for call in graph.weights}


def blocks_of(graph: Graph) -> set[int]:
    """The modules that have others inside."""
    return {each.parent for each in graph.step.tables.modules}


def edges_of(graph: Graph, sequences: Sequences) -> list[Edge]:
    """In the order of a model call."""
    by_batch: dict[int, list[tuple[int, Rows]]] = {index: [] for index in sequences.batches}
    for index, rows in enumerate(graph.step.rows):
        by_batch.get(rows.tokens, []).append((index, rows))
    edges: dict[EdgeName, Edge] = {}
    order: list[Edge] = []
    unknown: set[EdgeName] = set()
    certain: set[EdgeName] = set()  # of the pooled ones
    layers = holders_of(graph) - blocks_of(graph)
    for batch, listed in by_batch.items():
        repeats, last = Counter[EdgeName](), None
        reader = _BatchRows(graph, sequences, batch, layers)
        for rows, tokens, sketches, is_pooled in reader.read(listed):
            module = graph.calls[rows.call].module
            if module == NONE:
                continue
            record, kind = graph.step.tables.modules[module], graph.ops[rows.call].kind
            name = EdgeName(
                record.model, bare_path(record.path), kind, rows.slot, 0, rows.width, is_pooled
            )
            if tokens is None:
                unknown.add(name)
                continue
            if is_pooled and not reader.is_doubtful(rows):
                certain.add(name)
            if rows.fit != LOOSE or is_pooled:  # as opposed to a head that is called for each chunk
                repeats[name] += 1
                name = name._replace(repeat=repeats[name] - 1)
            if name not in edges:
                edges[name] = Edge(name, module, rows.dtype)
                is_last = last is None or order[-1] is last
                order.insert(len(order) if is_last else order.index(last) + 1, edges[name])  # type: ignore[arg-type]
            last, is_known = edges[name], tokens != NONE
            last.parts.append((rows.call, tokens[is_known], sketches[is_known]))
    names = ((each, each.name._replace(repeat=0)) for each in order)
    return [
        x for x, name in names if name not in unknown and (name in certain or not name.is_pooled)
    ]


class _Order(NamedTuple):
    """Which tokens some rows are, where their shape does not say so."""

    tokens: Indices
    count: int  # type: ignore[assignment]
    scope: int


class _BatchRows:
    """An expert or a head is handed some of the tokens. Its rows are known by their values."""

    def __init__(self, graph: Graph, sequences: Sequences, batch: int, layers: set[int]) -> None:
        self._layers, self._batch = layers, batch
        self._graph, self._sequences, self._record = graph, sequences, sequences.batches[batch]
        self._all = sequences.first[batch] + np.arange(self._record.rows * self._record.columns)
        self._kept = self._all[sequences.is_kept[self._all]]
        self._recent: deque[tuple[int, Indices, Sketches]] = deque(maxlen=_RECENT)
        self._order: _Order | None = None

    def read(
        self, listed: list[tuple[int, Rows]]
    ) -> Iterator[tuple[Rows, Indices | None, Sketches, bool]]:
        """The flag marks rows that are read as one for each sequence. They come again by token."""
        known: dict[int, tuple[Indices | None, Sketches]] = {}
        tail, may_pool = tail_of(listed), not self._sequences.is_continued.any()
        anchors = last_tokens(self._sequences, self._batch) if may_pool else None
        for index, rows in listed:
            if rows.slot == MARGINS:
                margins = np.frombuffer(rows.sketch, "<f4")[:, None]
                yield rows, self._natural(margins), margins, False
                continue
            if rows.same == NONE:
                sketches = sketch_of(rows.sketch)
                tokens = self._tokens(rows, sketches)
                if tokens is self._all or tokens is self._kept:
                    self._recent.append((rows.width, tokens, sketches))
            else:
                tokens, sketches = known[rows.same]
            known[index] = tokens, sketches
            if tokens is not None and rows.fit != FITS:
                is_natural = tokens is self._all or tokens is self._kept
                if self._graph.ops[rows.call].kind == kinds.ENTER and not is_natural:
                    if self._inherited(rows, sketches) is not tokens or rows.fit == LOOSE:
                        self._order = _Order(tokens, rows.count, rows.call)
            if rows.fit == LOOSE and anchors is not None:
                is_pooled = len(sketches) == rows.count == len(anchors) and (
                    index > tail or tokens is None
                )
                yield rows, anchors if is_pooled else None, sketches, True
            yield rows, tokens, sketches, False

    def is_doubtful(self, rows: Rows) -> bool:
        maker = rows if rows.same == NONE else self._graph.step.rows[rows.same]
        is_of_layer = self._graph.calls[maker.call].module in self._layers
        return may_be_by_position(rows, self._record) and not is_of_layer

    def _natural(self, sketches: Sketches) -> Indices:
        return self._all if len(sketches) == len(self._all) else self._kept

    def _tokens(self, rows: Rows, sketches: Sketches) -> Indices | None:
        natural = None if rows.fit == LOOSE else self._natural(sketches)
        if rows.fit == FITS:
            return natural
        if natural is None or self._graph.ops[rows.call].kind == kinds.ENTER:
            for width, tokens, earlier in reversed(self._recent):
                if width != rows.width:
                    continue
                if np.array_equal(earlier, sketches):
                    return tokens
                found = copies(sketches, earlier)
                is_partial = len(earlier) < len(self._all) and natural is None
                if (found >= 0).all() or (is_partial and self._record.kept and found.max() >= 0):
                    return np.where(found >= 0, tokens[found], NONE)
        inherited = None if self.is_doubtful(rows) else self._inherited(rows, sketches)
        return natural if inherited is None else inherited

    def _inherited(self, rows: Rows, sketches: Sketches) -> Indices | None:
        order = self._order
        if order is None or (order.count, len(order.tokens)) != (rows.count, len(sketches)):
            return None
        is_inside = rows.fit == LOOSE or self._graph.encloses(order.scope, rows.call)
        return order.tokens if is_inside else None
