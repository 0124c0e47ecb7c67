"""Finds each token's counterparts by what it is and what precedes it. Values decide among them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.compare.batching.sequences import Indices, Segment, Sequences
from trainprobe.analysis.compare.batching.sketches import Errors
from trainprobe.schema.columns import Mask
from trainprobe.schema.records import NONE

_NO_CHANCE = 4  # so many tokens in a row are seldom equal by chance
_MOST_TWINS, _MOST_GUESSES = 16, 256  # that are kept for a long stretch, and for a single token


class TokenPairs(NamedTuple):
    tokens: tuple[Indices, Indices]  # the reference's and the suspect's
    is_sure: Mask  # what precedes them is known to be the same
    is_only: Mask  # neither has another possible counterpart

    def __len__(self) -> int:
        return len(self.is_sure)

    def where(self, chosen: Mask | Indices) -> "TokenPairs":
        tokens = self.tokens[0][chosen], self.tokens[1][chosen]
        return TokenPairs(tokens, self.is_sure[chosen], self.is_only[chosen])


class Matching(NamedTuple):
    candidates: TokenPairs
    is_matched: tuple[Mask, Mask]
    pieces: int  # the side whose sequences are in more pieces

    def best(
        self, distance: Callable[[TokenPairs], Errors], has_more: tuple[bool, bool]
    ) -> TokenPairs:
        """Each token with its nearest candidate. A distance is NaN if it is not known. In a run
        that `has_more` tokens than the other, one may have a candidate only by chance."""
        pairs = self.candidates.where(self.candidates.is_sure) if all(has_more) else self.candidates
        own = 1 - self.pieces if has_more[self.pieces] else self.pieces
        errors = np.zeros(len(pairs))
        errors[~pairs.is_only] = distance(pairs.where(~pairs.is_only))
        known = np.nan_to_num(errors, nan=np.inf)
        chosen, least = nearest_pairs(pairs.tokens[own], known)
        # The true counterpart may be one whose rows were not kept.
        is_open = np.bincount(pairs.tokens[own], np.isnan(errors))[pairs.tokens[own]] > 0
        is_plain = ~is_open | pairs.is_sure
        is_meant = (pairs.is_sure & (not any(has_more))) | (known <= 2 * least)
        return pairs.where(
            (chosen | (nearest_pairs(pairs.tokens[1 - own], known)[0] & is_meant)) & is_plain
        )


def nearest_pairs(tokens: Indices, errors: Errors) -> tuple[Mask, Errors]:
    """Which pairs are their token's best, and for each pair the error of that."""
    order = np.lexsort((errors, tokens))
    is_first = np.diff(tokens[order], prepend=NONE) != 0
    is_best, least = np.zeros(len(order), bool), np.zeros(len(order))
    is_best[order], least[order] = is_first, errors[order][is_first][is_first.cumsum() - 1]
    return is_best, least


def match(sides: tuple[Sequences, Sequences]) -> Matching:
    """A token on its own is looked for at its position. If many are not there, the positions may
    be the fault."""
    strict = _match(sides, trusts_positions=True)
    own = sides[strict.pieces]
    is_lost = ~strict.is_matched[strict.pieces] & (own.segment != NONE) & own.is_continued
    return strict if is_lost.sum() < _NO_CHANCE else _match(sides, trusts_positions=False)


def _match(sides: tuple[Sequences, Sequences], trusts_positions: bool) -> Matching:
    pieces = int(len(sides[1].segments) >= len(sides[0].segments))
    own, other = sides[pieces], sides[1 - pieces]
    search, found = _Search(own, other, trusts_positions), [np.zeros((3, 0), np.int64)]
    for segment in own.segments if other.segments else ():
        found += search.place(segment)
    mine, theirs, is_sure = np.concatenate(found, axis=1)
    masks = np.zeros(len(own.keys), bool), np.zeros(len(other.keys), bool)
    masks[0][mine], masks[1][search.tokens[search.is_reached]] = True, True
    is_only = (np.bincount(mine)[mine] == 1) & (np.bincount(theirs)[theirs] == 1)
    pairs = TokenPairs((theirs, mine) if pieces else (mine, theirs), is_sure > 0, is_only)
    is_padding = own.may_be_padding[mine] & other.may_be_padding[theirs]
    return Matching(pairs.where(~is_padding), (masks[1], masks[0]) if pieces else masks, pieces)


class _Search:
    """The other run's segments as one text, in which this run's are looked for in their order."""

    def __init__(self, own: Sequences, other: Sequences, trusts_positions: bool) -> None:
        self._own, self._other, self._trusts_positions = own, other, trusts_positions
        parts = [each.tokens for each in other.segments]
        self.tokens = np.concatenate([np.zeros(0, np.int64), *parts])
        lengths = np.array([len(each) for each in parts], np.int64)
        self._keys, self._ends = other.keys[self.tokens], np.repeat(lengths.cumsum(), lengths)
        self._is_start = other.depth[self.tokens] == 0
        beginnings = np.array([each.is_beginning for each in other.segments], bool)
        self._is_beginning = self._is_start & np.repeat(beginnings, lengths)
        self._positions = other.positions_or_depths[self.tokens]
        self._order = np.argsort(self._keys, kind="stable")
        self._sorted = self._keys[self._order]
        self.is_reached = np.zeros(len(self.tokens), bool)

    def place(self, segment: Segment) -> list[Indices]:
        """Arrays of three rows: this run's tokens, the other's, and whether that is sure."""
        keys, found = self._own.keys[segment.tokens], []
        # Padding at its end need not be found.
        needed = int(np.flatnonzero(~self._own.has_padding_id[segment.tokens]).max(initial=0)) + 1
        at, after = 0, np.zeros(0, np.int64)
        while at < needed or (at < len(keys) and len(after)):
            token = int(segment.tokens[at])
            places, lengths = self._stretches(segment, keys, at, needed, after)
            if not len(places):
                at, after = at + 1, places
                continue
            length, begins = int(lengths.max()), not at and segment.is_beginning and len(keys) > 1
            if length < _NO_CHANCE and not begins:
                length, most = 1, _MOST_GUESSES
            else:
                places, most = places[lengths == length], _MOST_TWINS
            is_elsewhere = self._other.position[self.tokens[places]] != self._own.position[token]
            ranked = places[np.lexsort((self.is_reached[places], is_elsewhere))]
            self.is_reached[places[:, None] + np.arange(length)] = True
            for start in ranked[:most].tolist():
                is_whole = self._is_beginning[start] and self._ends[start] == start + length
                is_sure = (begins and self._is_beginning[start]) or (
                    length >= _NO_CHANCE and (not at or is_whole)
                )
                rows = segment.tokens[at : at + length], self.tokens[start : start + length]
                found.append(np.stack([*rows, np.full(length, is_sure)]))
            at, after = at + length, places + length
        return found

    def _stretches(
        self, segment: Segment, keys: Indices, at: int, needed: int, after: Indices
    ) -> tuple[Indices, Indices]:
        """Where the segment may go on from `at`, and for how many tokens. `after` are the places
        behind the stretch before."""
        low, high = np.searchsorted(self._sorted, [keys[at], keys[at] + 1])
        places = self._order[low:high]
        is_start = self._is_start[places]
        follows = ~is_start & self.is_reached[places - 1]
        if at or needed < 3:
            places, is_start, follows = (x[is_start | follows] for x in (places, is_start, follows))
        lengths = self._common_lengths(keys[at:], places)
        is_rest = at + lengths >= needed
        is_there = self._positions[places] == self._own.position[segment.tokens[at]]
        if not at:  # the other run may have packed it with no boundary
            may_go_on = not segment.is_beginning or self._own.position[segment.tokens[0]] == NONE
            is_possible = is_start | is_rest | (follows & may_go_on)
            if self._trusts_positions and not segment.is_beginning:
                is_possible &= is_there | (lengths >= _NO_CHANCE)
        elif at >= needed:
            is_possible = np.isin(places, after)
        else:
            is_whole = is_start & (is_rest | (places + lengths >= self._ends[places]))
            # Requests that stand side by side in one row may happen to have consecutive positions.
            is_possible = is_whole | np.isin(places, after)
            is_possible |= follows & is_there & self._own.is_continued[segment.tokens[at]]
        return places[is_possible], lengths[is_possible]

    def _common_lengths(self, keys: Indices, places: Indices) -> Indices:
        lengths = np.ones(len(places), np.int64)
        most, alive, size = np.minimum(self._ends[places] - places, len(keys)), places >= 0, 1
        while len(chosen := np.flatnonzero(alive & (lengths < most))):
            steps = lengths[chosen, None] + np.arange(size)
            is_inside = steps < most[chosen, None]
            steps *= is_inside
            is_equal = is_inside & (self._keys[places[chosen, None] + steps] == keys[steps])
            gained = np.where(is_equal.all(axis=1), size, is_equal.argmin(axis=1))
            lengths[chosen] += gained
            alive[chosen], size = gained == size, min(2 * size, 1024)
        return lengths
