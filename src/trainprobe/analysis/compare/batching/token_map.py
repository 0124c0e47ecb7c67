"""The error of each token at each edge of a module, as a table that is small enough to draw."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.compare.batching.edge_pairs import EdgePair
from trainprobe.analysis.compare.batching.hits import places_of
from trainprobe.analysis.compare.batching.judgement import Followed
from trainprobe.analysis.compare.batching.matching import TokenPairs
from trainprobe.analysis.compare.batching.paired_rows import PairedRows
from trainprobe.analysis.compare.batching.sequences import Indices, Sequences
from trainprobe.analysis.compare.batching.sketches import NOT_FINITE, Errors, row_errors
from trainprobe.analysis.compare.batching.tokens import LEAST_ERROR
from trainprobe.analysis.graph import kinds
from trainprobe.schema.columns import Mask
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.records import NONE

COMPARED, REROUTED, UNMATCHED, PADDING = "compared", "rerouted", "unmatched", "padding"
_COLUMNS = 256  # about as many as a laptop shows at two pixels each


class Column(NamedTuple):
    """Neighbouring tokens of one sequence. Where there are too many sequences, of several."""

    kind: str
    tokens: int
    first: tuple[int, int]  # a sequence and a position, as in a verdict
    last: tuple[int, int]


class Unpaired(NamedTuple):
    """The tokens of one side and kind that have no error, since they have no counterpart."""

    side: int
    kind: str
    tokens: int
    first: tuple[int, int, int]  # a model call, a row and a column


class Row(NamedTuple):
    pair: EdgePair
    errors: Errors  # the largest in each column. NaN: no rows were kept. Infinity: NaN or Inf.
    calls: Indices  # the suspect's, in which that was measured


@dataclass(frozen=True)
class TokenMap:
    noun: str
    floor: float  # the least error that any module is taken to inherit
    columns: list[Column]
    rows: list[Row]
    unpaired: list[Unpaired]
    worst: int | None  # the column of the token that the verdict names


def token_map(rows: PairedRows, followed: Followed | None = None) -> TokenMap:
    """`followed` tells which tokens the verdict has set aside."""
    pairs = rows.token_pairs
    set_aside = followed.pairs.tokens[1][followed.swept.is_rerouted] if followed else ()
    order, column_of, columns = _columns(rows, np.isin(pairs.tokens[1], set_aside))
    ordered, found = pairs.where(order), list[Row]()
    recent: deque[Errors] = deque(maxlen=4)
    for pair in rows.edge_pairs:
        at, errors, calls = errors_at(pair, ordered)
        row = Row(pair, np.full(len(columns), np.nan), np.full(len(columns), NONE))
        rising = np.argsort(errors, kind="stable")  # so that a column's largest is written last
        row.errors[column_of[at[rising]]] = errors[rising]
        row.calls[column_of[at[rising]]] = calls[rising]
        # Most inputs are an output that has its row already.
        is_input = pair.ours.name.kind == kinds.ENTER
        if len(at) and not (is_input and any(np.array_equal(errors, x) for x in recent)):
            found.append(row)
            recent.append(errors)
    lone = [x for side in (1, 0) for x in _unpaired(side, rows.sides[side], pairs.tokens[side])]
    floor = max(roundoff(rows.dtype), LEAST_ERROR)
    lone.sort(key=lambda each: each.kind == PADDING)
    worst = None
    if followed and (excess := followed.swept.excess):
        theirs, ours = (own[excess.worst] for own in followed.pairs.tokens)
        is_named = (ordered.tokens[0] == theirs) & (ordered.tokens[1] == ours)
        worst = int(column_of[is_named.argmax()])
    return TokenMap(rows.noun, floor, columns, found, lone, worst)


def errors_at(pair: EdgePair, pairs: TokenPairs) -> tuple[Indices, Errors, Indices]:
    """Of the `pairs` that have rows at this edge in both runs: their indices, their errors, and the
    suspect's calls. NaN in both runs is no agreement, so its error is infinite."""
    at = np.flatnonzero(np.isin(pairs.tokens[1], pair.ours.tokens))
    if not (len(at) and len(pair.theirs.tokens)):
        return at[:0], np.zeros(0), at[:0]
    theirs, ours = (edge.rows_of(own[at]) for edge, own in zip(pair, pairs.tokens, strict=True))
    errors = row_errors(theirs, ours, pair.ours.name.width)
    is_known = ~np.isnan(errors)
    errors[(theirs[:, 0] == NOT_FINITE) | (ours[:, 0] == NOT_FINITE)] = np.inf
    at = at[is_known]
    return at, errors[is_known], pair.ours.calls_of(pairs.tokens[1][at])


def _columns(rows: PairedRows, is_rerouted: Mask) -> tuple[Indices, Indices, list[Column]]:
    """The order of the pairs, the column of each in that order, and the columns."""
    sequence, position = places_of(rows.sides, rows.token_pairs)
    order = np.lexsort((position, sequence, is_rerouted))
    places = list(zip(sequence[order].tolist(), position[order].tolist(), strict=True))
    is_few = len(np.unique(sequence)) <= _COLUMNS // 2
    groups = 2 * sequence[order] * (is_few & ~is_rerouted[order]) + is_rerouted[order]
    stride, columns = -(-len(order) // _COLUMNS), list[Column]()
    starts = np.flatnonzero(np.diff(groups, prepend=NONE)).tolist()
    for start, end in zip(starts, [*starts[1:], len(order)], strict=False):
        kind = REROUTED if is_rerouted[order[start]] else COMPARED
        for first in range(start, end, stride):
            after = min(first + stride, end)
            columns.append(Column(kind, after - first, places[first], places[after - 1]))
    sizes = np.array([each.tokens for each in columns], int)
    return order, np.repeat(np.arange(len(columns)), sizes), columns


def _unpaired(side: int, own: Sequences, paired: Indices) -> Iterator[Unpaired]:
    is_lone = np.ones(len(own.segment), bool)
    is_lone[paired] = False
    is_padding = (own.segment == NONE) | own.has_padding_id
    for kind, is_such in (UNMATCHED, ~is_padding), (PADDING, is_padding):
        if len(tokens := np.flatnonzero(is_lone & is_such)):
            yield Unpaired(side, kind, len(tokens), own.place(int(tokens[0])))
