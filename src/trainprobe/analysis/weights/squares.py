"""A square weight loads without complaint whichever way round it is, so the others must tell."""

from collections import defaultdict

import numpy as np

from trainprobe.analysis.weights.judging import DIFFERENT, SAME, Pair
from trainprobe.analysis.weights.links import REFERENCE, Pairing, template
from trainprobe.numerics.casts import are_equal
from trainprobe.schema.names import abridged


def doubt_square_weights(pairing: Pairing, pairs: list[Pair]) -> list[str]:
    """Marks those that are the wrong way round. Returns notes on those that may be."""
    turned = [pair for pair in pairs if _is_turned(pair)]
    if not turned:
        return []
    kept = [p for p in pairs if len(p.reference_shape or ()) > 1 and not _is_turned(p)]
    squares = [
        pair
        for pair in kept
        if pair.result == SAME and _is_square(pair) and not _is_symmetric(pairing, pair)
    ]
    if all(pair.paired_by == "name" and _is_square(pair) for pair in turned):
        if squares or not all(map(_is_square, kept)):
            _reject(turned, "it is transposed, while the other weights are not")
        return []
    kinds: dict[object, list[Pair]] = defaultdict(list)
    for pair in (*filter(_is_square, turned), *squares):
        kinds[template(pair.reference or ""), pair.reference_shape].append(pair)
    unsure = []
    for kind in kinds.values():
        yes, no = ([p for p in kind if _is_turned(p) == flag] for flag in (True, False))
        if not yes:
            unsure += [pair for pair in no if len(pair.reference_shape or ()) == 2]
        elif len(no) <= len(yes):
            _reject(no, "it is not transposed, while it is in other layers")
        else:
            _reject(yes, "it is transposed, while it is not in other layers")
    if not unsure:
        return []
    names = abridged([pair.suspect or "" for pair in unsure])
    return [f"square and not transposed, while other weights are: {names}"]


def _is_turned(pair: Pair) -> bool:
    return "transposed" in pair.explained


def _is_square(pair: Pair) -> bool:
    shape = pair.reference_shape or ()
    return len(shape) > 1 and shape[-1] == shape[-2] and shape == pair.suspect_shape


def _is_symmetric(pairing: Pairing, pair: Pair) -> bool:
    array = pairing.try_load(REFERENCE, pair.reference or "")
    return array is None or are_equal(array, np.swapaxes(array, -1, -2))


def _reject(pairs: list[Pair], reason: str) -> None:
    for pair in pairs:
        pair.result, pair.reason = DIFFERENT, reason
