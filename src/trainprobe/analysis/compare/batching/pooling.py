"""Finds the results that a model has for each sequence, as opposed to each token."""

from collections.abc import Sequence

import numpy as np

from trainprobe.analysis.compare.batching.sequences import Indices, Sequences
from trainprobe.schema.records import LOOSE, NONE, Rows, Tokens


def may_be_by_position(rows: Rows, tokens: Tokens) -> bool:
    """Whether a row's elements may be tokens or other rows, as log-probabilities and similarities
    are. Those move with the padding and the order."""
    return (
        rows.count == tokens.rows
        and rows.width in (tokens.columns, tokens.columns - 1, tokens.rows)
        and rows.width > 1
    )


def last_tokens(sequences: Sequences, batch: int) -> Indices:
    """One for each of a model call's sequences, in their order: it stands for what is pooled."""
    found = []
    numbers = np.unique(sequences.segment[sequences.batch == batch])
    for number in numbers[numbers != NONE].tolist():
        tokens = sequences.segments[number].tokens
        found.append(tokens[np.flatnonzero(~sequences.has_padding_id[tokens]).max(initial=0)])
    return np.array(found, np.int64)


def tail_of(listed: Sequence[tuple[int, Rows]]) -> int:
    """The index of a model call's last new rows that are by token. An expert's come before it."""
    fitted = (index for index, rows in listed if rows.fit != LOOSE and rows.same == NONE)
    return max(fitted, default=NONE)
