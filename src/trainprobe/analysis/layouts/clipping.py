"""Judges gradients as they were before clipping, and then the clipping.

Clipping spreads one gradient's error over all, and hides a factor that they have in common.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from trainprobe.analysis.layouts.matching import rehashed
from trainprobe.analysis.layouts.outline import Outline, Piece
from trainprobe.analysis.layouts.pairing import Paired
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.fingerprint import decode, encode
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.schema.findings import Outcome
from trainprobe.schema.records import NONE, Kind
from trainprobe.schema.run import Run, Step

_OF_THE_ELEMENTS = ("minimum", "maximum", "mean", "norm", "body_norm", "sketch")


class WrongClip(NamedTuple):
    piece: Piece
    name: str
    due: float


def unclip(outlines: list[Outline]) -> bool:
    """Only if every rank of both runs shows its factors."""
    pieces = [piece for outline in outlines for piece in _gradients(outline)]
    if not all(0 < piece.clip < math.inf for piece in pieces):
        return False
    for piece in (each for each in pieces if each.clip != 1):
        piece.fingerprint = _divided(piece.fingerprint, piece.clip)
        piece.shards = [
            shard._replace(fingerprint=_divided(shard.fingerprint, piece.clip))
            for shard in piece.shards
        ]
    return True


def wrong_clip(weights: list[Paired], roundoff: float) -> WrongClip | None:
    """A norm errs no more than the gradients that it is taken of."""
    by_factor = defaultdict(list)
    for each in weights:
        if each.site.kind == Kind.GRADIENT and each.matches:
            by_factor[each.pieces[0]["value"][0].clip].append(each)
    for due, gradients in by_factor.items():
        matches = [each.matches["value"] for each in gradients]
        norms = [match.theirs.fingerprint.norm for match in matches]
        error = math.hypot(*(m.distance * norm for m, norm in zip(matches, norms, strict=True)))
        allowed = 2 * error / (math.hypot(*norms) or 1.0) + SAFETY * max(roundoff, FLOOR)
        for each in (each for each, norm in zip(gradients, norms, strict=True) if norm):
            for piece in each.pieces[1]["value"]:
                is_empty = not (piece.fingerprint and decode(piece.fingerprint).norm)
                if abs(math.log(piece.clip / due)) > allowed and not is_empty:
                    return WrongClip(piece, each.name, due)
    return None


def hides_the_cause(runs: tuple[Run, Run], outcome: Outcome) -> bool:
    """Whether a comparison rank by rank has blamed a trainer's clipping, or has passed although it
    has put other factors on the gradients. Python computes the factor, so no dataflow leads there.
    """
    culprit = outcome.culprit
    if culprit is not None and (culprit.module or culprit.phase != "backward"):
        return False
    rank = culprit.rank if culprit else min(runs[1].processes, default=0)
    if not all(rank in run.processes for run in runs):
        return False
    theirs, ours = (run.processes[rank].unread() for run in runs)
    for number in sorted(set(theirs.step_numbers) & set(ours.step_numbers)):
        if culprit and culprit.step != number:
            continue
        steps = theirs.step(number), ours.step(number)
        if not all(step.end and step.end.layout for step in steps):
            return False
        low, high = sorted(step.end.clip for step in steps if step.end)
        if culprit and 0 < low < high:
            return high == 1 or _takes_the_factor(steps[1], culprit.call)
        if 0 < low * (1 + LINEAR_LIMIT) < high:
            return True
    return False


def _takes_the_factor(step: Step, call: int) -> bool:
    scalars = step.signature(call).arguments.values() if call != NONE else ()
    said = step.end.clip if step.end else 0.0
    return any(type(each) is float and math.isclose(each, said, rel_tol=1e-5) for each in scalars)


def _gradients(outline: Outline) -> Iterator[Piece]:
    for site, pieces in outline.sites.items():
        yield from pieces.values() if site.kind == Kind.GRADIENT else ()


def _divided(raw: bytes, divisor: float) -> bytes:
    if not raw:
        return raw
    found = decode(raw)
    scaled = {name: getattr(found, name) / divisor for name in _OF_THE_ELEMENTS}
    return encode(rehashed(replace(found, **scaled)))
