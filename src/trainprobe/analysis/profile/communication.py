"""One rank's collectives in total, and the matrix of its links."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from trainprobe.schema.profile import (
    Capture,
    Collective,
    Link,
    MatrixRow,
    Transport,
    is_point_to_point,
)


def class_of(kind: str) -> str:
    return "p2p" if is_point_to_point(kind) else "collective"


def bandwidth(megabytes: float, milliseconds: float) -> float:
    """In GB/s."""
    return round(megabytes / milliseconds, 4) if milliseconds else 0.0


def share(part: float, transit: float) -> float:
    return round(part / (part + transit), 4) if part + transit else 0.0


def summed_transports(collectives: Sequence[Collective]) -> dict[str, Transport]:
    totals: dict[str, Transport] = defaultdict(Transport)
    for name, own in (item for each in collectives for item in each.transports.items()):
        total = totals[name]
        total.megabytes += own.megabytes
        total.milliseconds += own.milliseconds
        for size, (count, time) in own.sizes.items():
            before = total.sizes.get(size, (0, 0.0))
            total.sizes[size] = before[0] + count, before[1] + time
    return dict(totals)


def total_of(collectives: Sequence[Collective]) -> dict[str, Any]:
    elapse = sum(each.end - each.start for each in collectives) / 1e6
    total: dict[str, Any] = {"operations": len(collectives), "elapse_ms": elapse}
    if size := sum(each.size for each in collectives):
        total["bytes"] = size
    if waits := [each.waits for each in collectives if each.waits]:
        transit, wait, synchronisation = map(sum, zip(*waits, strict=True))
        total |= {"transit_ms": transit, "wait_ms": wait, "synchronization_ms": synchronisation}
        total |= {
            "wait_ratio": share(wait, transit),
            "synchronization_ratio": share(synchronisation, transit),
        }
    total["transports"] = {
        name: {
            "megabytes": t.megabytes,
            "transit_ms": t.milliseconds,
            "gb_per_s": bandwidth(t.megabytes, t.milliseconds),
        }
        for name, t in summed_transports(collectives).items()
    }
    return total


def totals(capture: Capture) -> dict[str, Any]:
    """By class, and within each by type."""
    classes: dict[str, dict[str, list[Collective]]] = defaultdict(lambda: defaultdict(list))
    for each in capture.collectives:
        classes[class_of(each.type)][each.type].append(each)
    return {
        name: total_of([each for own in types.values() for each in own])
        | {"types": {kind: total_of(own) for kind, own in types.items()}}
        for name, types in classes.items()
    }


def added_totals(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Of two results of `totals`, with the ratios worked out again."""
    total = first | second
    for key in first.keys() & second.keys():
        a, b = first[key], second[key]
        total[key] = added_totals(a, b) if isinstance(a, dict) else a + b
    if "gb_per_s" in total:
        total["gb_per_s"] = bandwidth(total["megabytes"], total["transit_ms"])
    for name in ("wait", "synchronization"):
        if f"{name}_ratio" in total:
            total[f"{name}_ratio"] = share(total[f"{name}_ms"], total["transit_ms"])
    return total


def link_matrix(capture: Capture) -> list[MatrixRow]:
    """For each step, type, group and link: the fastest, the middle and the slowest operations."""
    if not any(each.links for each in capture.collectives):
        return capture.given_matrix
    links: dict[tuple[int, str, str, int, int], list[tuple[Link, str]]] = defaultdict(list)
    for each in capture.collectives:
        for (source, target), link in each.links.items():
            links[each.step, each.type, each.group, source, target].append((link, each.name))
    rows = []
    for (step, kind, group, source, target), own in links.items():
        own.sort(key=lambda item: -bandwidth(*item[0][1:]))
        picks = {"top1": own[0], "middle": own[len(own) // 2]}
        picks |= {f"bottom{n}": own[-n] for n in (1, 2, 3) if n <= len(own)}
        sums = sum(link.megabytes for link, _ in own), sum(link.milliseconds for link, _ in own)
        picks["total"] = Link(own[0][0].transport, *sums), ""
        rows += [
            MatrixRow(step, kind, pick, group, source, target, *chosen)
            for pick, chosen in picks.items()
        ]
    return rows
