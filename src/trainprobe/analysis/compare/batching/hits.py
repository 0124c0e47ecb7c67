"""Says which tokens an error has hit, and where the worst of them stands."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.compare.batching.matching import TokenPairs
from trainprobe.analysis.compare.batching.sequences import Indices, Sequences
from trainprobe.schema.columns import Mask

_NEARLY_ALL = 0.95
_DECODED, _CACHED = "only decoded tokens", "only tokens that go on from a cache"
_PACKED, _PADDED = "only tokens after a document's boundary", "only tokens of padded rows"
ADVICE = {
    _DECODED: "Check the positions, the cache and the mask of decoding there.",
    _CACHED: "Check the positions, the cache and the mask there.",
    _PACKED: "Check that positions restart at each document, and that attention stays inside it.",
    _PADDED: "Check that the mask and the positions allow for the padding.",
}


class Places(NamedTuple):
    """Of paired tokens."""

    sequence: Indices
    position: Indices


def places_of(sides: tuple[Sequences, Sequences], pairs: TokenPairs) -> Places:
    """Sequences are numbered as in the run that tells more of them apart, or in the reference."""
    whole = [all(each.is_beginning for each in side.segments) for side in sides]
    has_more = len(sides[1].segments) > len(sides[0].segments)
    # Without positions, the chunks of a sequence look like sequences.
    side = int(whole[1] and (not whole[0] or (has_more and (sides[1].position >= 0).any())))
    own, tokens = sides[side], pairs.tokens[side]
    is_beginning = np.array([each.is_beginning for each in own.segments])[own.segment[tokens]]
    position = np.where(is_beginning, own.depth[tokens], own.position[tokens])
    return Places(own.segment[tokens], position)


def noun_of(side: Sequences) -> str:
    are_samples = all(each.width and each.columns == 1 for each in side.batches.values())
    return "sample" if are_samples else "token"


def where_it_stands(suspect: Sequences, token: int, sequence: int, position: int) -> str:
    call, row, column = suspect.place(token)
    if noun_of(suspect) == "sample":
        return f"sample {sequence} (here in model call {call}, row {row})"
    here = f"here in model call {call}, row {row}, column {column}"
    return f"sequence {sequence}, position {position} ({here})"


def pattern_of(
    sides: tuple[Sequences, Sequences], pairs: TokenPairs, places: Places, is_hit: Mask, among: Mask
) -> str:
    """The narrowest kind of token that takes in those that were hit. Empty if there is none."""
    best, size = "", int(among.sum())
    for text, is_such in _kinds(sides, pairs, places, is_hit):
        count = int((is_such & among).sum())
        if count < size and (is_such & is_hit).sum() >= _NEARLY_ALL * is_hit.sum():
            # A later kind is vaguer, and must be much narrower to be the better word.
            best, size = text, int(count * 0.6)
    return best


def _kinds(
    sides: tuple[Sequences, Sequences], pairs: TokenPairs, places: Places, is_hit: Mask
) -> Iterator[tuple[str, Mask]]:
    (theirs, ours), (a, b) = sides, pairs.tokens
    yield _DECODED, theirs.is_decoded[a] | ours.is_decoded[b]
    is_continued = theirs.is_continued[a] | ours.is_continued[b]
    yield _CACHED, is_continued
    is_packed = np.maximum(theirs.offset[a], ours.offset[b]) > places.position
    yield _PACKED, is_packed
    yield _PADDED, theirs.in_padded_row[a] | ours.in_padded_row[b]
    if is_continued.any():
        yield "only tokens of the prefill", ~is_continued
    # The first token of a sequence attends to itself alone, which few faults change.
    if (first := int(places.position[is_hit].min())) > 1 and is_hit.sum() > 3:
        is_late = places.position >= first
        if 2 * is_hit.sum() > is_late.sum():
            yield f"only tokens from position {first} on", is_late
    if len(hit := np.unique(places.sequence[is_hit])) == 1 and noun_of(ours) == "token":
        yield f"only tokens of sequence {hit[0]}", places.sequence == hit[0]
