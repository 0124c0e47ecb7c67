"""Pairs all weights of two checkpoints, compares each pair, and concludes."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from msgspec import Struct

from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.weights import by_name, by_value
from trainprobe.analysis.weights.fusions import find_fusions
from trainprobe.analysis.weights.judging import (
    DIFFERENT,
    MISSING,
    SAME,
    UNCHECKED,
    Pair,
    judge,
    settle_casts,
)
from trainprobe.analysis.weights.links import (
    REFERENCE,
    SUSPECT,
    Fusion,
    Link,
    Pairing,
    as_rows,
    row_shape,
)
from trainprobe.analysis.weights.roles import doubt_roles
from trainprobe.analysis.weights.squares import doubt_square_weights
from trainprobe.formats.checkpoints.stored import Checkpoint
from trainprobe.formats.mapping import ModuleMapping
from trainprobe.schema.names import abridged

SIDES = ("reference", "suspect")
_MOST_TRACED = 8  # differing weights whose values are looked for elsewhere


class WeightsOutcome(Struct, kw_only=True):
    status: str  # identical, equivalent, different or inconclusive
    formats: tuple[str, str]
    pairs: list[Pair]  # the worst first
    notes: list[str]


def compare_weights(
    reference: Checkpoint,
    suspect: Checkpoint,
    mapping: ModuleMapping | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> WeightsOutcome:
    pairing = Pairing((reference, suspect))
    sketches = by_value.Sketches(pairing)
    if mapping:
        by_name.pair_by_mapping(pairing, mapping)
    by_name.pair_by_name(pairing)
    by_value.pair_by_value(pairing, sketches, by_value.SAME, constants=False)
    find_fusions(pairing)
    by_value.pair_by_value(pairing, sketches, by_value.NEAR, constants=True)
    by_value.pair_tied(pairing, sketches)

    pairs: list[Pair] = []
    work: list[Link | Fusion] = [*pairing.links, *pairing.fusions]
    for done, item in enumerate(work, 1):
        pairs += [_linked(pairing, item)] if isinstance(item, Link) else _fused(pairing, item)
        progress(done, len(work))
    settle_casts(pairs)
    doubt_roles(pairs, pairing.fusions, sketches)
    notes = doubt_square_weights(pairing, pairs)
    notes += _notes(pairing, pairs)
    pairs += _unpaired(pairing, pairs, notes)
    for pair in pairs:
        for side, name in enumerate((pair.reference, pair.suspect)):
            if conflict := pairing.sides[side].conflicts.get(name or ""):
                pair.result, pair.reason = DIFFERENT, f"in the {SIDES[side]}, {conflict}"
    pairs.sort(key=_severity)
    _trace_swaps(pairing, sketches, pairs)
    formats = reference.format, suspect.format
    status = _status(pairs, is_whole=not (reference.unread_files or suspect.unread_files))
    return WeightsOutcome(status=status, formats=formats, pairs=pairs, notes=notes)


def _described(pairing: Pairing, reference: str | None, suspect: str | None, by: str) -> Pair:
    pair = Pair(reference=reference, suspect=suspect, paired_by=by)
    if weight := pairing.sides[REFERENCE].weights.get(reference or ""):
        pair.reference_dtype, pair.reference_shape = weight.dtype, weight.shape
    if weight := pairing.sides[SUSPECT].weights.get(suspect or ""):
        pair.suspect_dtype, pair.suspect_shape = weight.dtype, weight.shape
    return pair


def _unchecked(pairing: Pairing, pair: Pair) -> Pair:
    for side, name in enumerate((pair.reference, pair.suspect)):
        if reason := pairing.sides[side].unreadable.get(name or ""):
            pair.result, pair.reason = UNCHECKED, f"in the {SIDES[side]}, {reason}"
    return pair


def _linked(pairing: Pairing, link: Link) -> Pair:
    pair = _described(pairing, *link)
    if link.reference != link.suspect:
        pair.explained.append("tied" if link.by == "tie" else "renamed")
    arrays = [
        x for side, name in enumerate(link[:2]) if (x := pairing.try_load(side, name)) is not None
    ]
    if len(arrays) == 2:
        judge(pair, arrays)
    return _unchecked(pairing, pair)


def _fused(pairing: Pairing, fusion: Fusion) -> Iterator[Pair]:
    side, start = fusion.side, 0
    whole = pairing.try_load(side, fusion.whole)
    if whole is not None:
        whole = as_rows(whole, fusion.turned[0])
        whole = whole.reshape(fusion.groups, -1, whole.shape[1])
    for name in fusion.parts:
        names = (fusion.whole, name) if side == REFERENCE else (name, fusion.whole)
        pair = _described(pairing, *names, "value")
        pair.explained.append("split" if side == REFERENCE else "fused")
        shape = pairing.shape(1 - side, name)
        pair.explained += ["transposed"] * (len(set(fusion.turned)) > 1 and len(shape) > 1)
        share = row_shape(shape, fusion.turned[1])[0] // fusion.groups
        if whole is not None and (part := pairing.try_load(1 - side, name)) is not None:
            is_turned = fusion.turned[1] and len(shape) > 1
            # Brought into the part's own shape, so that errors are placed by its indices.
            piece = whole[:, start : start + share].reshape(
                np.swapaxes(part, -1, -2).shape if is_turned else shape
            )
            piece = np.swapaxes(piece, -1, -2) if is_turned else piece
            judge(pair, [piece, part] if side == REFERENCE else [part, piece])
        start += share
        yield _unchecked(pairing, pair)


def _unpaired(pairing: Pairing, pairs: list[Pair], notes: list[str]) -> Iterator[Pair]:
    listed = {(side, name) for p in pairs for side, name in enumerate((p.reference, p.suspect))}
    for side, checkpoint in enumerate(pairing.sides):
        other, counters = pairing.sides[1 - side], 0
        hidden = other.unreadable.keys() - checkpoint.weights.keys() - checkpoint.unreadable.keys()
        for name in dict.fromkeys([*pairing.free(side), *checkpoint.unreadable]):
            if (side, name) in listed:
                continue
            if name.endswith("num_batches_tracked"):  # other frameworks have no such counter
                counters += 1
                continue
            twin = name if name in other.unreadable or name in other.weights else None
            listed.add((1 - side, twin))
            ends = (name, twin) if side == REFERENCE else (twin, name)
            pair = _described(pairing, ends[0], ends[1], "")
            pair.result, pair.reason = MISSING, f"only the {SIDES[side]} has it"
            if hidden:
                pair.result = UNCHECKED
                pair.reason = f"it may be one of the {SIDES[1 - side]}'s that could not be read"
            yield _unchecked(pairing, pair)
        if counters:
            notes.append(f"only the {SIDES[side]} has BatchNorm's num_batches_tracked")


def _trace_swaps(pairing: Pairing, sketches: by_value.Sketches, pairs: list[Pair]) -> None:
    far = [p for p in pairs if p.result == DIFFERENT and (p.relative_error or 0) > by_value.NEAR]
    worst = {pair.suspect: pair for pair in far[:_MOST_TRACED] if pair.suspect}
    others = [pair.reference for pair in far if pair.reference]
    for _, name, other in reversed(sketches.near(SUSPECT, worst, others, by_value.SAME)):
        if other != worst[name].reference and not sketches.of(SUSPECT, name).is_constant:
            worst[name].reason = f"it holds the values of the reference's {other}"


def _notes(pairing: Pairing, pairs: list[Pair]) -> list[str]:
    notes = [
        f"training state of the {side} was left out ({', '.join(checkpoint.left_out[:6])})"
        for side, checkpoint in zip(SIDES, pairing.sides, strict=True)
        if checkpoint.left_out
    ]
    for side, checkpoint in zip(SIDES, pairing.sides, strict=True):
        if files := checkpoint.unread_files:
            notes.append(f"not compared, though in the {side}'s folder: {abridged(files, 4)}")
    if broken := [pair.suspect for pair in pairs if pair.nonfinite and pair.result == SAME]:
        notes.append(f"both have NaN or Inf in {counted(len(broken), 'weight')}, first {broken[0]}")
    if any(pair.paired_by == "value" and pair.result == SAME for pair in pairs):
        notes.append(
            "pairing by value finds the numbers, but cannot show that their layers are right"
        )
    return notes


def _severity(pair: Pair) -> tuple[int, float]:
    rank = (DIFFERENT, MISSING, UNCHECKED, SAME).index(pair.result)
    error = math.inf if pair.relative_error is None else pair.relative_error
    return rank, -error if pair.result == DIFFERENT else 0


def _status(pairs: list[Pair], is_whole: bool) -> str:
    results = {pair.result for pair in pairs}
    if results & {DIFFERENT, MISSING}:
        return "different"
    if results != {SAME} or not is_whole:
        return "inconclusive"
    return "equivalent" if any(pair.explained for pair in pairs) else "identical"
