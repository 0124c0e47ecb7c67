"""Makes one tensor's fingerprint of the pieces that ranks and micro-batches hold of it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from trainprobe.analysis.layouts.outline import Piece, Shard
from trainprobe.numerics import cuts
from trainprobe.numerics.fingerprint import Fingerprint, decode, merge

LOCAL = "local"
# How a whole is made: by position; by adding ranks' partial results; by statistics alone.
PLACED, SUMMED, TOTALS = "placed", "summed", "totals"
_MOST_DISSENTERS = 16


@dataclass
class Holder:
    """The ranks that hold the same bits at one place."""

    shard: Shard
    piece: Piece
    fingerprint: Fingerprint
    mask: int = 0
    count: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shard.box.shape)


@dataclass
class Whole:
    how: str
    cut: str
    shape: tuple[int, ...]
    fingerprint: Fingerprint
    places: list[list[Holder]]  # at each, the most common bits first
    is_allowed: bool = True  # False: a sum that the program never takes
    # What it would be with another replica's bits at one place.
    others: list[tuple[Fingerprint, Holder]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_sure(self) -> bool:
        """What ranks hold alone is a whole only if they agree. Halves may be of one size."""
        return self.cut == cuts.DECLARED or (self.cut == LOCAL and not self.others)


def wholes(pieces: Sequence[Piece], over_micro_batches: bool = False) -> Iterator[Whole]:
    """Every way in which the pieces may make up one tensor."""
    if not all(piece.fingerprint for piece in pieces):
        return
    by_cut: dict[str, dict[tuple[int, ...], dict[bytes, Holder]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for piece in pieces:
        for shard in (Shard(cuts.entire(LOCAL, piece.shape), piece.fingerprint), *piece.shards):
            box = shard.box
            fits = box.cut == LOCAL or cuts.is_over_micro_batches(box.cut) == over_micro_batches
            if fits and shard.fingerprint:
                holders, digest = by_cut[box.cut][box.start], shard.fingerprint[:8]
                if digest not in holders:
                    holders[digest] = Holder(shard, piece, decode(shard.fingerprint))
                holders[digest].mask |= 1 << piece.rank
                holders[digest].count += 1
    for cut, starts in by_cut.items():
        places = [sorted(each.values(), key=lambda h: -h.count) for each in starts.values()]
        yield from _positional(
            cut, [place for place in places if place[0].size or len(places) == 1]
        )
    held = [holder for holders in by_cut[LOCAL].values() for holder in holders.values()]
    for counts in dict.fromkeys([tuple(1 for _ in held), tuple(h.count for h in held)]):
        parts = [
            (h.fingerprint, h.size) for h, n in zip(held, counts, strict=True) for _ in range(n)
        ]
        if len(parts) > 1:
            yield Whole(
                TOTALS, "", (sum(size for _, size in parts),), merge(parts), [[h] for h in held]
            )


def _positional(cut: str, places: list[list[Holder]]) -> Iterator[Whole]:
    boxes = [holder.shard.box for place in places for holder in place]
    if not boxes or any(len({h.shard.box.shape for h in place}) > 1 for place in places):
        return
    shape = max(box.whole for box in boxes)
    if sum(place[0].size for place in places) != math.prod(shape):
        return  # they do not tile it
    usual = [(place[0].fingerprint, place[0].size) for place in places]
    partial = places[0][0].shard.partial
    if not partial:
        whole = Whole(PLACED, cut, shape, _merged(usual), places)
        for number, place in enumerate(places):
            for holder in place[1 : 1 + _MOST_DISSENTERS - len(whole.others)]:
                swapped = [*usual[:number], (holder.fingerprint, holder.size), *usual[number + 1 :]]
                whole.others.append((_merged(swapped), holder))
        yield whole
    holders = [holder for place in places for holder in place]
    if partial or len(holders) > len(places):
        # A loss is each rank's own, and is averaged or added up by whoever logs it.
        is_loss = math.prod(shape) == 1
        allowed = (
            bool(partial)
            or (is_loss and not holders[0].shard.box.shape)
            or all(h.piece.is_summed for h in holders)
        )
        copies = sum(holder.count for holder in places[0])
        divisors = {"sum": [1], "avg": [copies]}.get(partial, [1, copies, holders[0].count])
        for divisor in dict.fromkeys(divisors):
            total = _summed([(h.fingerprint, h.count / divisor) for h in holders])
            yield Whole(
                SUMMED,
                cut,
                shape,
                total,
                places,
                allowed and (divisor == 1 or is_loss or bool(partial)),
            )


def _merged(parts: list[tuple[Fingerprint, int]]) -> Fingerprint:
    return parts[0][0] if len(parts) == 1 else merge(parts)


def _summed(terms: list[tuple[Fingerprint, float]]) -> Fingerprint:
    """Only the sketch is linear. The statistics are estimates from it."""
    sketch = np.zeros(max(len(found.sketch) for found, _ in terms))
    for found, weight in terms:
        sketch[: len(found.sketch)] += weight * found.sketch
    norm, total = float(np.linalg.norm(sketch)), merge([(found, 1 << 40) for found, _ in terms])
    return replace(total, sketch=sketch, norm=norm, body_norm=norm, minimum=-norm, maximum=norm)
