"""Beam search reorders its cache, so a decoded token need not go on from the one above it."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from trainprobe.analysis.compare.batching.matching import TokenPairs, nearest_pairs
from trainprobe.analysis.compare.batching.sequences import Indices, Sequences
from trainprobe.analysis.compare.batching.sketches import Errors

_MOST_RIVALS = 64


def with_nearer_beams(
    sides: tuple[Sequences, Sequences], pairs: TokenPairs, distance: Callable[[TokenPairs], Errors]
) -> TokenPairs:
    """An equal token at the wanted position of another row is the counterpart, if it is nearer."""
    for side, (own, other) in enumerate((sides, sides[::-1])):
        wanted = other.positions_or_depths[pairs.tokens[1 - side]]
        index, rivals = _rivals(own, pairs.tokens[side], wanted)
        tried = pairs.where(index)
        tried.tokens[side][:] = rivals
        is_best = nearest_pairs(index, np.nan_to_num(distance(tried), nan=np.inf))[0]
        pairs = pairs.where(np.arange(len(pairs)))
        pairs.tokens[side][index[is_best]] = rivals[is_best]
    return pairs


def _rivals(own: Sequences, tokens: Indices, positions: Indices) -> tuple[Indices, Indices]:
    """Indices into `tokens`, each with itself first, and then with its equals."""
    equals = defaultdict(list)
    for token in np.flatnonzero(own.is_decoded & own.is_kept).tolist():
        equals[own.position[token], own.keys[token]].append(token)
    found = []
    for index in np.flatnonzero(own.is_decoded[tokens] & own.is_kept[tokens]).tolist():
        token = tokens[index]
        if others := [x for x in equals[positions[index], own.keys[token]] if x != token]:
            found += [(index, each) for each in (token, *others[:_MOST_RIVALS])]
    indices, rivals = np.array(found, np.int64).reshape(-1, 2).T
    return indices, rivals
