"""A profile's report: the verdict first, then what stands behind it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.graph.completeness import counted, spans
from trainprobe.report.contents import table

Data = dict[str, Any]
_PARTS = {
    "computing_us": "computing",
    "exposed_communication_us": "communication not overlapped",
    "idle_us": "idle",
    "copy_us": "copying",
}
_CAUSES = {
    "host": "waiting for the host to launch",
    "between kernels": "short ones between queued kernels",
    "unknown": "before kernels whose launch was not captured",
}
_WITHOUT_KERNELS = {
    "vendor's summary": "the vendor's step times are used instead",
    "host": "the means leave that out",
}
_TALLIES = {
    "by_type": "kernel type",
    "by_operator": "launched by",
    "by_host_operator": "operator on the host",
}
_MOST_RANKS, _MOST_KERNELS = 8, 5


def duration(microseconds: float) -> str:
    if abs(microseconds) >= 1e6:
        return f"{microseconds / 1e6:.2f} s"
    if abs(microseconds) >= 1000:
        return f"{microseconds / 1000:.1f} ms"
    return f"{microseconds:.0f} us"


def lines(data: Data) -> Iterator[str]:
    if "against" in data:
        yield from _against(data["against"])
        yield ""
    yield from _verdict(data)
    if data["bound_by"]:
        yield ""
        yield from _ranks(data["ranks"])
    yield from _kernels(data)
    yield from _memory(data["ranks"])
    yield from _remarks(data)


def headlines(data: Data) -> list[str]:
    """The report without its tables."""
    against = list(_against(data["against"]))[:1] if "against" in data else []
    return [*against, *_verdict(data), *_remarks(data)]


def _remarks(data: Data) -> Iterator[str]:
    for basis, effect in _WITHOUT_KERNELS.items():
        ranks = {rank["rank"] for rank in data["ranks"] if rank["basis"] == basis}
        if ranks and data["bound_by"]:
            yield f"Note: no kernels were captured on rank {spans(ranks)}; {effect}."
    yield from _notes(data)
    yield from (f"Warning: {text}." for text in data["warnings"][:10])
    if len(data["warnings"]) > 10:
        yield f"Warning: {len(data['warnings']) - 10:,} more; see --json."


def size(count: int) -> str:
    if count < 1 << 20:
        return f"{count / 1024:,.1f} KiB"
    return f"{count / 2**20:,.1f} MiB"


def _notes(data: Data) -> Iterator[str]:
    ranks = {rank["rank"] for rank in data["ranks"]}
    unnamed = sorted({rank["rank"] for rank in data["ranks"] if not rank["is_rank_named"]})
    if unnamed and len(ranks) > 1:
        yield (
            f"Note: rank {spans(unnamed)} is numbered by device or by order, since its capture "
            "names no rank; --json has the paths."
        )
    if len(ranks) > 1 and not any(rank["across_ranks"] for rank in data["ranks"]):
        yield "Note: no collective shows on two ranks, so a slow rank could not be looked for."
    if "against" in data and data["bound_by"] and data["idle_after_us"] is None:
        yield "Note: the capture does not show the host's time after its last kernel."
    if "against" in data and (before := data["against"]["baseline_ranks"]) != len(ranks):
        yield f"Note: the baseline has {counted(before, 'rank')}, and this capture {len(ranks):,}."


def _verdict(data: Data) -> Iterator[str]:
    step, time = data["step"], data["step"]["time_us"]
    unit = "a step" if any(rank["steps"] for rank in data["ranks"]) else "the capture"
    if data["bound_by"]:
        parts = ", ".join(
            f"{name} {duration(step[key])} ({step[key] / time:.0%})"
            for key, name in _PARTS.items()
            if step[key] >= time / 200
        )
        yield f"{data['status'].upper()}  {unit} takes {duration(time)}: {parts}"
    elif data["status"] != "host only":
        yield f"{data['status'].upper()}  the capture has no device events, operators or steps"
    else:
        length = f"; a step takes {duration(time)}" * bool(time)
        yield f"HOST ONLY  the capture has no device events{length}"
    if (after := data["idle_after_us"] or 0) > time / 10:
        yield f"  The host keeps working for {duration(after)} of {unit} after the last kernel."
    yield from _arrivals(data)
    if step["bubble_us"] > time / 200:
        yield f"  Pipeline receives take {duration(step['bubble_us'])} of {unit}."
    for link in data["slow_links"][:3]:
        source, target = (
            f"member {link['local_' + end]}" if link[end] is None else f"rank {link[end]}"
            for end in ("source", "target")
        )
        yield (
            f"  The {link['transport']} link from {source} to {target} is slow: "
            f"{link['gb_per_s']:.1f} GB/s in {link['type']}, "
            f"which costs {duration(1000 * link['lost_ms'])}."
        )
    yield from _idleness(data["ranks"])


def _arrivals(data: Data) -> Iterator[str]:
    late = {rank["rank"]: rank["across_ranks"] for rank in data["ranks"] if rank["across_ranks"]}
    if slow := late.get(data["slow_rank"]):
        rank = next(rank for rank in data["ranks"] if rank["rank"] == data["slow_rank"])
        where = "" if rank["is_rank_named"] else f" ({rank['path']})"
        yield (
            f"  Rank {rank['rank']}{where} is slow: it arrives last at {slow['last_in']:,} of "
            f"{counted(slow['of'], 'collective')}, and alone holds the others up for "
            f"{duration(slow['delay_us'])}."
        )
        excess = data["slow_rank_excess_us"]
        if excess and excess[key := max(excess, key=excess.get)] > 0:
            yield f"  In a step, it is {_PARTS[key]} for {duration(excess[key])} more than they."
    if late:
        waiting, moving = (
            duration(sum(each[key] for each in late.values()) / len(late))
            for key in ("waiting_us", "transferring_us")
        )
        yield (
            f"  In all its collectives, a rank waits for {waiting} and transfers for {moving}."
            + f" None of these {len(late):,} ranks is slow." * (slow is None)
        )


def _idleness(ranks: list[Data]) -> Iterator[str]:
    causes: Counter[str] = Counter()
    for rank in ranks:
        causes.update(rank["idle_us"])
    gaps = [(gap, rank["rank"]) for rank in ranks for gap in rank["longest_gaps"][:1]]
    if not gaps:
        return
    shares = (
        f"{part / causes.total():.0%} {_CAUSES.get(cause, cause)}"
        for cause, part in causes.most_common()
        if part >= causes.total() / 200
    )
    yield f"  Gaps between kernels: {', '.join(shares)}."
    gap, number = max(gaps, key=lambda each: each[0]["length_us"])
    names = gap["operator"] or gap["before_kernel"], gap["scope"]
    where = " in ".join(_short(name) for name in names if name)
    yield f"  The longest is {duration(gap['length_us'])}, on rank {number}, before {where}."


def _ranks(ranks: list[Data]) -> Iterator[str]:
    shown = ranks
    if len(ranks) > _MOST_RANKS:
        shown = sorted(ranks, key=lambda rank: -rank["total"]["span_us"])[:_MOST_RANKS]
    keys = "span_us", "computing_us", "communication_us", "exposed_communication_us", "free_us"
    rows = [["rank", "steps", "span", "computing", "communication", "not overlapped", "idle"]]
    for rank in shown:
        is_one_of_several = sum(other["path"] == rank["path"] for other in ranks) > 1
        name = f"{rank['rank']}" + f" (device {rank['device']})" * is_one_of_several
        rows.append(
            [name, str(len(rank["steps"]) or "-"), *(duration(rank["total"][key]) for key in keys)]
        )
    yield from table(rows)
    if len(shown) < len(ranks):
        yield f"These are the longest of {len(ranks):,} ranks; see --json or --out."


def _kernels(data: Data) -> Iterator[str]:
    for key, title in _TALLIES.items():
        kernels = data["kernels"].get(key)
        whole = data["kernels"].get("by_type" if key == "by_operator" else key, ())
        total = sum(each["total_us"] for each in whole)
        if kernels and total:
            rows = [
                [
                    _short(k["name"]),
                    f"{k['count']:,}",
                    duration(k["total_us"]),
                    f"{k['total_us'] / total:.0%}",
                ]
                for k in kernels[:_MOST_KERNELS]
            ]
            yield ""
            yield from table([[title, "calls", "time", "share"], *rows])
    if flops := data["flops"]:
        yield (
            f"Over the time of all kernels, cube units do {flops['cube_gflops']:,.1f} GFLOPS, "
            f"and vector units {flops['vector_gflops']:,.1f}."
        )


def _memory(ranks: list[Data]) -> Iterator[str]:
    def peak(rank: Data) -> int:
        found = rank["memory"]["peaks"][rank["memory"]["component"]]
        return int(found["allocated_bytes"] or found["reserved_bytes"] or 0)

    fullest = max((rank for rank in ranks if rank["memory"]), key=peak, default=None)
    if fullest is None:
        return
    memory = fullest["memory"]
    yield ""
    amount = size(peak(fullest))
    amount += " or more" * memory["peaks"][memory["component"]]["is_lower_bound"]
    yield f"Memory peaks at {amount} ({memory['component']}), on rank {fullest['rank']}."
    for key, title in (
        ("alive_at_peak", "Alive then"),
        ("never_released", f"Never released ({counted(memory['never_released_blocks'], 'block')})"),
    ):
        if memory[key]:
            holders = (f"{_short(each['name'])} {size(each['bytes'])}" for each in memory[key][:3])
            yield f"  {title}: {', '.join(holders)}."


def _against(data: Data) -> Iterator[str]:
    step = data["step"]
    if data["problem"]:
        yield f"INCONCLUSIVE  {data['problem']}"
        return
    threshold = data["threshold_percent"]
    whose = " of the slowest rank" * data["is_of_slowest_rank"]
    yield (
        f"{data['status'].upper()}  a step{whose} takes {duration(step['us'])}, against "
        f"{duration(step['baseline_us'])}: {data['change_percent']:+.1f}%"
        + ("" if threshold is None else f"; the threshold is {threshold:g}%")
    )
    rows = [["", "baseline", "now", "change"]]
    parts = [
        (_PARTS[part["name"]], part) for part in data["parts"] if part["us"] or part["baseline_us"]
    ]
    kernels = [(f"  {_short(each['name'])}", each) for each in data["kernels"][:_MOST_KERNELS]]
    for name, change in [*parts[:1], *kernels, *parts[1:]]:
        sign = "+" * (change["change_us"] >= 0)
        before, now, more = (duration(change[key]) for key in ("baseline_us", "us", "change_us"))
        rows.append([name, before, now, sign + more])
    yield from table(rows)


def _short(name: str) -> str:
    return name if len(name) <= 60 else name[:57] + "..."


def exit_code(data: Data) -> int:
    return {"slower": 1, "inconclusive": 3}.get(data.get("against", data)["status"], 0)
