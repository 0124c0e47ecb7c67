"""Buffers that a step updates, such as running statistics. Nothing says how they are sharded."""

from collections import defaultdict

from trainprobe.analysis.layouts.outline import Name, Outline
from trainprobe.numerics.distance import FLOOR, relative_distance
from trainprobe.numerics.fingerprint import Fingerprint, decode

# A statistic is an average, so it errs less than the edges of its module may.
_ROUNDOFFS = 32


def unmatched_buffer(reference: list[Outline], suspect: list[Outline]) -> str:
    """The first of the suspect's that is on no rank close to one of the reference's.

    Pipeline stages number their layers anew, so only a buffer's own name has to match.
    """
    theirs, ours = defaultdict(list), dict[tuple[Name, str], list[Fingerprint]]()
    for outline in reference:
        for (_, name), raw in outline.buffers.items():
            theirs[name].append(decode(raw))
    for outline in suspect:
        for key, raw in outline.buffers.items():
            ours.setdefault(key, []).append(decode(raw))
    limit = _ROUNDOFFS * max(FLOOR, *(each.roundoff for each in (*reference, *suspect)))
    for ((_, path), name), copies in ours.items():
        distances = (relative_distance(a, b) for a in theirs[name] for b in copies)
        if not any(distance <= limit for distance in distances):
            return f"{path}.{name}".removeprefix(".")
    return ""
