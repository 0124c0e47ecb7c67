"""What a judgement of tokens says of each call that enters or leaves a module."""

from typing import NamedTuple

import numpy as np

from trainprobe.analysis.compare.batching.judgement import Judgement
from trainprobe.analysis.compare.batching.row_sweep import GAIN_OF_ONE
from trainprobe.analysis.compare.batching.token_map import errors_at
from trainprobe.analysis.compare.batching.tokens import LEAST_ERROR
from trainprobe.analysis.compare.explain.marks import (
    AGREES_LATER,
    FOLLOWS,
    GRAVITY,
    NOT_JUDGED,
    ROUNDING,
)
from trainprobe.numerics.distance import WIDEST_LIMIT
from trainprobe.schema.dtypes import roundoff


class EdgeMark(NamedTuple):
    result: str
    error: float  # of its worst token
    other: int  # the reference's call that has that token


def edge_marks(judgement: Judgement, is_after_a_cause: bool) -> dict[int, EdgeMark]:
    """By the suspect's call. Tokens that rounding sent to another expert do not count."""
    if judgement.followed is None:
        return {}
    rows, pairs, swept = judgement.followed
    excess, agreeing = swept.excess, set(swept.agreeing)
    first_wrong = rows.edge_pairs.index(excess.pair) if excess else len(rows.edge_pairs)
    # The sweep allows for weights that have drifted apart. After a cause, that is no rounding.
    plain = np.full(len(pairs), GAIN_OF_ONE * max(roundoff(rows.dtype), LEAST_ERROR))
    found: dict[int, EdgeMark] = {}
    for index, pair in enumerate(rows.edge_pairs):
        at, errors, calls = errors_at(pair, pairs)
        limits, beyond = np.full(len(pairs), WIDEST_LIMIT if judgement.gaps else np.inf), NOT_JUDGED
        if is_after_a_cause:
            limits, beyond = plain, FOLLOWS
        elif excess and index >= first_wrong:
            limits, beyond = excess.limits, FOLLOWS if judgement.culprit else NOT_JUDGED
        elif index in swept.dismissed:
            limits, beyond = plain, AGREES_LATER
        elif pair.ours not in agreeing:
            continue
        counts = ~swept.is_rerouted[at]
        for call in np.unique(calls[counts]).tolist():
            own = np.flatnonzero(counts & (calls == call))
            worst = own[errors[own].argmax()]
            result = ROUNDING if (errors[own] < limits[at[own]]).all() else beyond
            other = pair.theirs.call_of(int(pairs.tokens[0][at[worst]]))
            mark = EdgeMark(result, float(errors[worst]), other)
            found[call] = max(mark, found.get(call, mark), key=_gravity)
    return found


def _gravity(mark: EdgeMark) -> tuple[int, float]:
    return GRAVITY.index(mark.result), mark.error
