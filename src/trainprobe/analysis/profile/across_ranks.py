"""A job's findings, from those of its ranks and from what lies between them."""

import statistics
from collections import defaultdict
from typing import Any

from msgspec import structs

from trainprobe.analysis.graph.completeness import spans
from trainprobe.analysis.profile.account import OTHER_RANKS
from trainprobe.analysis.profile.finding import Finding
from trainprobe.analysis.profile.links import link_name
from trainprobe.analysis.profile.ranks import RankProfile

_EXPLAINS = 0.5  # of a slow rank's delay


def of_job(ranks: list[RankProfile], slow: list[RankProfile]) -> list[Finding]:
    """The mean over the ranks. What makes a slow rank late costs all ranks its delay."""
    alike: dict[tuple[str, str], list[tuple[RankProfile, Finding]]] = defaultdict(list)
    for rank in ranks:
        for each in _without_waiting(rank):
            alike[each.key].append((rank, each))
    numbers = sorted(rank.rank for rank in slow)
    others = [rank.account.get(OTHER_RANKS, 0.0) for rank in ranks if rank.rank not in numbers]
    delay = statistics.median(others) if slow and others else 0.0
    if len(slow) == 1:
        alone = (slow[0].across_ranks or {})["delay_us"] / len(slow[0].counted())
        delay = min(alone, max(others, default=0.0) or alone)
    found, explained = [], 0.0
    count = sum(rank.basis != "vendor's summary" for rank in ranks)
    for own in alike.values():
        times = [each.time_us for _, each in own] + [0.0] * (count - len(own))
        time = statistics.fmean(times)
        late = [each.time_us for rank, each in own if rank.rank in numbers]
        if slow and len(late) >= len(slow):
            usual = statistics.median_low(times)
            if (excess := min(min(late) - usual, delay)) > 0:
                time, explained = usual + excess, explained + excess
        largest = max((each for _, each in own), key=lambda each: each.time_us)
        where = sorted({rank.rank for rank, each in own if each.time_us > largest.time_us / 2})
        found.append(structs.replace(largest, time_us=time, ranks=where))
    waiting = statistics.fmean(rank.account.get(OTHER_RANKS, 0.0) for rank in ranks)
    if not slow:
        found.append(
            Finding(
                kind="uneven ranks",
                time_us=waiting,
                where="collectives",
                detail="ranks arrive at different times, and no one rank is always late",
                advice="Give all ranks equal work in each step, as by batching samples of like "
                "length, and let all log and collect garbage in the same steps.",
                ranks=sorted({rank.rank for rank in ranks}),
            )
        )
    elif explained < _EXPLAINS * delay:
        found.append(
            Finding(
                kind="slow rank",
                time_us=delay,
                where=f"rank {spans(numbers)}",
                detail="all other ranks wait for this",
                advice="Compare its capture with another rank's, with --against. If the same "
                "kernels take longer, check its device; if it has more work, share that out.",
                ranks=numbers,
            )
        )
    return found


def _without_waiting(rank: RankProfile) -> list[Finding]:
    """A collective's wait for another rank is no fault of the collective."""
    transfer = rank.account.get("communication", 0.0)
    caveat = "" if rank.across_ranks else ". With one rank alone, waiting for others counts too"
    return [
        structs.replace(each, time_us=min(each.time_us, transfer), detail=each.detail + caveat)
        if each.kind == "communication"
        else each
        for each in rank.findings
    ]


def of_links(links: list[dict[str, Any]], steps: int, account: dict[str, float]) -> list[Finding]:
    """Only the slowest, since a collective waits for that one."""
    link = max(links, key=lambda each: each["lost_ms"], default=None)
    if link is None or not link["lost_ms"]:
        return []
    exposed = account.get("communication", 0.0) + account.get(OTHER_RANKS, 0.0)
    return [
        Finding(
            kind="slow link",
            time_us=min(1000 * link["lost_ms"] / steps, exposed),
            where=f"the {link_name(link)}",
            detail=f"{link['gb_per_s']:.3g} GB/s, under half of what links like it carry",
            advice="Check its cable and ports, or leave one of its nodes out.",
            ranks=sorted({link[end] for end in ("source", "target")} - {None}),
        )
    ]
