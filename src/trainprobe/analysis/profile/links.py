"""The links of a whole job, by global rank, and those that are slow."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from trainprobe.analysis.profile.communication import bandwidth
from trainprobe.schema.profile import MatrixRow

_SLOW = 0.5  # of the median among links that carried the same collectives
_LEAST_MEGABYTES = 1.0  # below it, latency decides


class Links:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str, str, int, int], list[float]] = defaultdict(
            lambda: [0.0, 0.0]
        )
        self._seats: dict[str, dict[int, int]] = defaultdict(dict)  # local ranks to positions
        self._sizes: dict[str, int] = defaultdict(int)  # at least
        self._known: set[tuple[int, ...]] = set()

    def add(self, position: int, rows: list[MatrixRow], groups: dict[str, tuple[int, ...]]) -> None:
        """`rows` are a rank's totals. It lists only the links that start at itself."""
        self._known.update(groups.values())
        for row in rows:
            self._seats[row.group].setdefault(row.source, position)
            self._sizes[row.group] = max(self._sizes[row.group], row.source + 1, row.target + 1)
            total = self._totals[row.group, row.type, row.link.transport, row.source, row.target]
            total[0], total[1] = total[0] + row.link.megabytes, total[1] + row.link.milliseconds

    def listed(self, ranks: list[int]) -> list[dict[str, Any]]:
        """`ranks` are by position. One that is not captured or in the metadata is None."""
        peers = defaultdict(list)
        for key, (megabytes, milliseconds) in self._totals.items():
            if megabytes >= _LEAST_MEGABYTES and key[2] != "LOCAL":
                peers[key[:3]].append(bandwidth(megabytes, milliseconds))
        usual = {key: statistics.median(rates) for key, rates in peers.items() if len(rates) >= 3}
        known = defaultdict(list)  # by each local and global rank in them
        for members in self._known:
            for seat in enumerate(members):
                known[seat].append(members)
        seats, links = {group: self._all_seats(group, ranks, known) for group in self._seats}, []
        for key, (megabytes, milliseconds) in self._totals.items():
            group, kind, transport, source, target = key
            rate, median = bandwidth(megabytes, milliseconds), usual.get(key[:3], 0.0)
            is_slow = megabytes >= _LEAST_MEGABYTES and 0 < rate < _SLOW * median
            links.append({
                "group": group, "type": kind, "transport": transport,
                "source": seats[group](source), "target": seats[group](target),
                "local_source": source, "local_target": target,
                "megabytes": megabytes, "transit_ms": milliseconds, "gb_per_s": rate,
                "lost_ms": milliseconds - megabytes / median if is_slow else 0.0,
            })  # fmt: skip
        return links

    def _all_seats(
        self, group: str, ranks: list[int], known: dict[tuple[int, int], list[tuple[int, ...]]]
    ) -> Callable[[int], int | None]:
        """From local ranks to global ones."""
        seats = {local: ranks[position] for local, position in self._seats[group].items()}

        def fits(members: tuple[int, ...]) -> bool:
            return all(members[local : local + 1] == (rank,) for local, rank in seats.items())

        candidates = known.get(next(iter(seats.items())), [])
        fitting = [each for each in candidates if len(each) >= self._sizes[group] and fits(each)]
        least = min(map(len, fitting), default=0)
        if len(smallest := [members for members in fitting if len(members) == least]) == 1:
            return lambda local: smallest[0][local] if local >= 0 else None
        is_world = len(seats) > 1 and all(local == rank for local, rank in seats.items())
        return lambda local: local if is_world and 0 <= local < 1 << 20 else seats.get(local)


def link_name(link: dict[str, Any]) -> str:
    """Of one that `Links.listed` gives, without an article."""
    source, target = (
        f"member {link['local_' + end]}" if link[end] is None else f"rank {link[end]}"
        for end in ("source", "target")
    )
    return f"{link['transport']} link from {source} to {target}"
