"""Judges the tokens that only one of the runs has."""

import numpy as np

from trainprobe.analysis.compare.batching.hits import noun_of
from trainprobe.analysis.compare.batching.matching import Matching
from trainprobe.analysis.compare.batching.sequences import Indices, Sequences
from trainprobe.analysis.compare.differences import RUNS
from trainprobe.analysis.graph.completeness import counted
from trainprobe.schema.records import NONE


def unmatched_tokens(sides: tuple[Sequences, Sequences], matching: Matching) -> list[Indices]:
    """By side. Padding is not missed, nor the last token of a sequence that the other run has
    generated, which is never fed back."""
    found = []
    for own, other, is_matched in zip(sides, sides[::-1], matching.is_matched, strict=True):
        is_missed = (own.segment != NONE) & ~is_matched & ~own.has_padding_id
        for tokens, _ in own.segments if other.is_continued.any() else ():
            last = np.flatnonzero(is_matched[tokens]).max(initial=NONE)
            if last != NONE and not is_missed[tokens[last + 2 :]].any():
                is_missed[tokens[last + 1 :]] = False
        found.append(np.flatnonzero(is_missed))
    return found


def has_other_contexts(
    sides: tuple[Sequences, Sequences], matching: Matching, missed: list[Indices]
) -> bool:
    """Whether the data differ, as opposed to one run having more sequences, or having sampled."""
    if any(own.is_continued.any() for own in sides):
        return False
    if len({frozenset(each.width for each in own.batches.values()) for own in sides}) > 1:
        return False  # ids against embeddings, or images of other sizes
    for own, is_matched, tokens in zip(sides, matching.is_matched, missed, strict=True):
        for number in np.unique(own.segment[tokens]).tolist():
            if is_matched[own.segments[number].tokens[-1]]:
                return True
    return all(map(len, missed))


def describe_unmatched(sides: tuple[Sequences, Sequences], missed: list[Indices]) -> str:
    side = int(len(missed[1]) > 0)
    own, first = sides[side], int(missed[side][0])
    call, row, column = own.place(first)
    noun = noun_of(own)
    where = f"model call {call}, row {row}" + f", column {column}" * (noun == "token")
    count = len(missed[side])
    return (
        f"{counted(count, noun)} of the {RUNS[side]} {'has' if count == 1 else 'have'} no "
        f"counterpart, the first in {where}"
    )
