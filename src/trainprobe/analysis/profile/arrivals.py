"""Holds the ranks' collectives against each other: who waited, and for whom.

A collective ends on all its ranks together. So the least time that a rank spent in it estimates
the transfer, the rest is waiting, and the rank that waited least arrived last.
No clocks are compared.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.schema.profile import Capture, is_point_to_point

Key = tuple[str, int, str, int, int]  # group, step, name or type, turn, and the number of turns
# A rank is slow if it alone holds the others up for this share of their time.
_SLOW_SHARE = 0.1
_NEVER = np.iinfo(np.int64).max


class Lateness(NamedTuple):
    transferring_us: float
    waiting_us: float
    last_in: int  # collectives
    of: int
    delay_us: float  # for which all others waited for this rank alone
    usual_delay_us: float  # without the largest, which may only be a late start
    usual_lateness_us: float  # behind the first to arrive, again without the largest


def collectives_of(capture: Capture) -> list[tuple[Key, int]]:
    """Each with its length. Unnamed ones are matched by turn, where ranks have equally many."""
    own = [each for each in capture.collectives if not is_point_to_point(each.type)]
    series = [
        (each.group, each.step, each.name if each.is_named_alike else each.type) for each in own
    ]
    counts, turns, found = Counter(series), Counter[object](), []
    for each, key in zip(own, series, strict=True):
        found.append(((*key, turns[key], counts[key]), each.end - each.start))
        turns[key] += 1
    return found


class Arrivals:
    def __init__(self) -> None:
        self._keys: dict[Key, int] = {}
        # Ranks are known by their positions in the job.
        self._captures: dict[int, list[NDArray[np.int64]]] = defaultdict(list)  # keys and lengths
        self._members: dict[str, set[int]] = defaultdict(set)

    def add(self, position: int, collectives: list[tuple[Key, int]], groups: set[str]) -> None:
        for group in groups:
            self._members[group].add(position)
        numbers = [self._keys.setdefault(key, len(self._keys)) for key, _ in collectives]
        lengths = [length for _, length in collectives]
        self._captures[position].append(np.array([numbers, lengths], np.int64))

    def aliases(self) -> dict[str, str]:
        """A rank without the vendor's files knows only the last three digits of a group."""
        short = [group for group in self._members if len(group) == 3 and group.isdecimal()]
        longer = defaultdict(list)
        for group in self._members.keys() - short:
            longer[group[-3:]].append(group)
        return {tag: longer[tag][0] for tag in short if len(longer[tag]) == 1}

    def members(self) -> dict[str, set[int]]:
        aliases, joined = self.aliases(), defaultdict[str, set[int]](set)
        for group, own in self._members.items():
            joined[aliases.get(group, group)] |= own
        return joined

    def lateness(self, ranks: int) -> list[Lateness | None]:
        aliases, numbers = self.aliases(), dict[Key, int]()
        renamed = ((aliases.get(key[0], key[0]), *key[1:]) for key in self._keys)
        same = np.array([numbers.setdefault(key, len(numbers)) for key in renamed], int)
        least, second = np.full((2, len(numbers)), _NEVER)
        most = np.zeros(len(numbers), np.int64)
        for keys, lengths in map(np.hstack, self._captures.values()):
            own = same[keys]
            second[own] = np.minimum(second[own], np.maximum(least[own], lengths))
            least[own], most[own] = np.minimum(least[own], lengths), np.maximum(most[own], lengths)
        found: list[Lateness | None] = [None] * ranks
        for position, captures in self._captures.items():
            keys, lengths = np.hstack(captures)
            is_shared = second[same[keys]] < _NEVER
            own, lengths = same[keys][is_shared], lengths[is_shared]
            if not len(own):
                continue
            delays = np.where(lengths == least[own], second[own] - lengths, 0) / 1000
            behind = (most[own] - lengths) / 1000
            found[position] = Lateness(
                transferring_us=int(least[own].sum()) / 1000,
                waiting_us=int((lengths - least[own]).sum()) / 1000,
                last_in=int((delays > 0).sum()),
                of=len(own),
                delay_us=float(delays.sum()),
                usual_delay_us=float(delays.sum() - delays.max() * (len(own) > 1)),
                usual_lateness_us=float(behind.sum() - behind.max()),
            )
        return found


def slowest(lateness: list[Lateness | None], span_us: float) -> int | None:
    """Its position in the job. Where ranks take turns to be last, none is slow."""
    delays = sorted(
        ((each.usual_delay_us, number) for number, each in enumerate(lateness) if each),
        reverse=True,
    )
    if len(delays) < 2 or not span_us:
        return None
    stands_out = delays[0][0] > 3 * delays[len(delays) // 2][0]
    return delays[0][1] if stands_out and delays[0][0] > _SLOW_SHARE * span_us else None


def late_together(lateness: list[Lateness | None], span_us: float) -> list[int]:
    """Several that are always late, as those of one slow node. None alone holds the others up."""
    late = [
        number
        for number, each in enumerate(lateness)
        if each and each.usual_lateness_us > max(_SLOW_SHARE * span_us, 4 * each.waiting_us)
    ]
    return late if 1 < len(late) <= len(lateness) / 2 else []
