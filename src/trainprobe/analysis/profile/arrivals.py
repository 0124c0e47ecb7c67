"""Holds the ranks' collectives against each other: who waited, and for whom.

A collective ends on all its ranks together. So the least time that a rank spent in it estimates
the transfer, the rest is waiting, and the rank that waited least arrived last.
No clocks are compared.
"""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from trainprobe.schema.profile import Capture, is_point_to_point

Key = tuple[str, int, str, int, int]  # group, step, name or type, turn, and the number of turns
# A rank is slow if it alone holds the others up for this share of their time.
_SLOW_SHARE = 0.1


class Lateness(NamedTuple):
    transferring_us: float
    waiting_us: float
    last_in: int  # collectives
    of: int
    delay_us: float  # for which all others waited for this rank alone
    usual_delay_us: float  # without the largest, which may only be a late start


def collectives_of(capture: Capture) -> list[tuple[Key, int]]:
    """Each with its length. Unnamed ones are matched by turn, where ranks have equally many."""
    own = [each for each in capture.exchanges if not is_point_to_point(each.type)]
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
        self._ranks: list[tuple[Any, Any]] = []
        self._members: dict[str, set[int]] = defaultdict(set)  # by position among the captures

    def add(self, collectives: list[tuple[Key, int]], groups: set[str]) -> None:
        for group in groups:
            self._members[group].add(len(self._ranks))
        numbers = [self._keys.setdefault(key, len(self._keys)) for key, _ in collectives]
        self._ranks.append(
            (np.array(numbers, np.int32), np.array([n for _, n in collectives], np.int64))
        )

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

    def lateness(self) -> list[Lateness | None]:
        aliases, numbers = self.aliases(), dict[Key, int]()
        same = np.array(
            [
                numbers.setdefault((aliases.get(k[0], k[0]), *k[1:]), len(numbers))
                for k in self._keys
            ],
            int,
        )
        least, second = np.full((2, len(numbers)), np.iinfo(np.int64).max)
        for keys, lengths in self._ranks:
            own = same[keys]
            second[own] = np.minimum(second[own], np.maximum(least[own], lengths))
            least[own] = np.minimum(least[own], lengths)
        found: list[Lateness | None] = []
        for keys, lengths in self._ranks:
            is_shared = second[same[keys]] < np.iinfo(np.int64).max
            own, lengths = same[keys][is_shared], lengths[is_shared]
            delays = np.where(lengths == least[own], second[own] - lengths, 0) / 1000
            times = int(least[own].sum()) / 1000, int((lengths - least[own]).sum()) / 1000
            usual = float(delays.sum() - delays.max(initial=0) * (len(own) > 1))
            found.append(
                Lateness(*times, int((delays > 0).sum()), len(own), float(delays.sum()), usual)
                if len(own)
                else None
            )
        return found


def slowest(lateness: list[Lateness | None], span_us: float) -> int | None:
    """Its position among the captures. Where ranks take turns to be last, none is slow."""
    delays = sorted(
        ((each.usual_delay_us, number) for number, each in enumerate(lateness) if each),
        reverse=True,
    )
    if len(delays) < 2 or not span_us:
        return None
    stands_out = delays[0][0] > 3 * delays[len(delays) // 2][0]
    return delays[0][1] if stands_out and delays[0][0] > _SLOW_SHARE * span_us else None
