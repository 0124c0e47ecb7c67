"""Tells which ranks hold the part of a merged tensor that is wrong."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.layouts.matching import Match
from trainprobe.analysis.layouts.merging import PLACED, Holder, Whole
from trainprobe.numerics.cuts import subscript
from trainprobe.numerics.distance import FLOOR, distance_between
from trainprobe.numerics.fingerprint import decode, sketch_distance
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.run import Run

# Unrelated sketches of 64 buckets have cosines of 0 +- 1/8.
_RELATED = 0.45


def all_holders(whole: Whole) -> list[Holder]:
    return [holder for place in whole.places for holder in place]


def wrong_holders(match: Match, reference: Run, step: int) -> list[Holder]:
    """Empty if the fingerprints cannot tell. The surest evidence is tried first."""
    ours, holders = match.ours, all_holders(match.ours)
    if len(holders) == 1 or match.lacks_sum or (match.is_reordered and match.distance < 5 * FLOOR):
        return holders
    if ours.how == match.theirs.how == PLACED and not match.by_totals:
        if (array := _saved_whole(match.theirs, reference, step)) is not None:
            return _furthest(holders, [_error_against(array, ours, holder) for holder in holders])
        if ours.others:
            wholes = [(ours.fingerprint, [place[0] for place in ours.places if len(place) > 1])]
            wholes += [(whole, [holder]) for whole, holder in ours.others]
            errors = [distance_between(match.theirs.fingerprint, whole) for whole, _ in wholes]
            if min(errors) < max(errors) / 3:
                return [
                    h
                    for (_, own), e in zip(wholes, errors, strict=True)
                    if e > max(errors) / 3
                    for h in own
                ]
            if len(ours.places) == 1:
                return holders
    return (
        _beyond_the_range(match, holders)
        or _in_line_with_the_error(match, holders)
        or _with_other_code(match, holders)
    )


def _furthest(holders: list[Holder], errors: list[float]) -> list[Holder]:
    return [
        holder for holder, error in zip(holders, errors, strict=True) if error >= max(errors) / 3
    ]


def _saved_whole(whole: Whole, run: Run, step: int) -> NDArray[Any] | None:
    array = None
    for holder, *_ in whole.places:
        box, saved = holder.shard.box, run.step(holder.piece.rank, step).tensor(holder.piece.value)
        if saved is None or saved.shape != box.shape:
            return None
        array = np.empty(whole.shape, saved.dtype) if array is None else array
        array[subscript(box.start, box.shape)] = saved
    return array


def _error_against(array: NDArray[Any], whole: Whole, holder: Holder) -> float:
    box = holder.shard.box
    part = np.asarray(array.reshape(whole.shape)[subscript(box.start, box.shape)])
    theirs, ours = decode(fingerprint_array(part, box.offset, box.whole)), holder.fingerprint
    return (
        math.inf
        if (theirs.nan, theirs.posinf) != (ours.nan, ours.posinf)
        else sketch_distance(theirs, ours)
    )


def _beyond_the_range(match: Match, holders: list[Holder]) -> list[Holder]:
    """A shard that holds what the reference's whole tensor does not."""
    known = match.theirs.fingerprint
    if broken := [
        h for h in holders if h.fingerprint.nan + h.fingerprint.posinf > known.nan + known.posinf
    ]:
        return broken
    if match.ours.how != PLACED or match.theirs.how != PLACED:
        return []
    excess = [
        max(h.fingerprint.maximum - known.maximum, known.minimum - h.fingerprint.minimum)
        for h in holders
    ]
    # Only an excess that is much of the whole error says where that lies.
    return _furthest(holders, excess) if max(excess) > match.distance * known.norm / 8 else []


def _in_line_with_the_error(match: Match, holders: list[Holder]) -> list[Holder]:
    """A shard that is scaled, shifted or replaced is itself much of the difference."""
    if match.by_totals:
        return []
    error = match.fingerprints[1].sketch - match.fingerprints[0].sketch
    cosines = []
    for holder in holders:
        sketch = np.resize(np.append(holder.fingerprint.sketch, np.zeros(len(error))), len(error))
        norms = float(np.linalg.norm(sketch) * np.linalg.norm(error))
        cosines.append(abs(float(sketch @ error)) / norms if norms else 0.0)
    if max(cosines) < _RELATED:
        return []
    return [h for h, cosine in zip(holders, cosines, strict=True) if cosine > 0.6 * max(cosines)]


def _with_other_code(match: Match, holders: list[Holder]) -> list[Holder]:
    """Ranks run the same operators, so one that runs others is the suspect."""
    codes = [holder.piece.code for holder in holders]
    theirs = {holder.piece.code for holder in all_holders(match.theirs)}
    usual = [code for code in codes if code in theirs or 2 * codes.count(code) > len(codes)]
    return [holder for holder in holders if usual and holder.piece.code not in usual]
