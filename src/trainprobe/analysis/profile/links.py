"""The links of a whole job, by global rank, and those that are slow."""

import statistics
from collections import defaultdict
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
        self._known: set[tuple[int, ...]] = set()

    def add(self, position: int, rows: list[MatrixRow], groups: dict[str, tuple[int, ...]]) -> None:
        """`rows` are a rank's totals. It lists only the links that start at itself."""
        self._known.update(groups.values())
        for row in rows:
            self._seats[row.group].setdefault(row.source, position)
            total = self._totals[row.group, row.type, row.link.transport, row.source, row.target]
            total[0], total[1] = total[0] + row.link.megabytes, total[1] + row.link.milliseconds

    def listed(self, ranks: list[int]) -> list[dict[str, Any]]:
        """`ranks` are by position. One that is not captured or in the metadata is None."""
        peers = defaultdict(list)
        for key, (megabytes, milliseconds) in self._totals.items():
            if megabytes >= _LEAST_MEGABYTES and key[2] != "LOCAL":
                peers[key[:3]].append(bandwidth(megabytes, milliseconds))
        usual = {key: statistics.median(rates) for key, rates in peers.items() if len(rates) >= 3}
        seats, links = {group: self._all_seats(group, ranks) for group in self._seats}, []
        for key, (megabytes, milliseconds) in self._totals.items():
            group, kind, transport, source, target = key
            rate, median = bandwidth(megabytes, milliseconds), usual.get(key[:3], 0.0)
            is_slow = megabytes >= _LEAST_MEGABYTES and 0 < rate < _SLOW * median
            links.append({
                "group": group, "type": kind, "transport": transport,
                "source": seats[group].get(source), "target": seats[group].get(target),
                "local_source": source, "local_target": target,
                "megabytes": megabytes, "transit_ms": milliseconds, "gb_per_s": rate,
                "lost_ms": milliseconds - megabytes / median if is_slow else 0.0,
            })  # fmt: skip
        return links

    def _all_seats(self, group: str, ranks: list[int]) -> dict[int, int]:
        seats = {local: ranks[position] for local, position in self._seats[group].items()}
        size = 1 + max(max(key[3:]) for key in self._totals if key[0] == group)

        def fits(members: tuple[int, ...]) -> bool:
            return all(members[local : local + 1] == (rank,) for local, rank in seats.items())

        fitting = [members for members in self._known if len(members) >= size and fits(members)]
        smallest = [members for members in fitting if len(members) == min(map(len, fitting))]
        if len(smallest) == 1:
            return dict(enumerate(smallest[0]))
        is_world = len(seats) > 1 and all(local == rank for local, rank in seats.items())
        return {local: local for local in range(size)} if is_world and size < 1 << 20 else seats
