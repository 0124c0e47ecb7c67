"""A profile's report: the verdict first, then what stands behind it."""

from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.graph.completeness import counted, spans
from trainprobe.analysis.profile.links import link_name
from trainprobe.report import profile_costs
from trainprobe.report.contents import table
from trainprobe.report.profile_costs import MOST_ROWS, duration, rate, short, short_path
from trainprobe.schema.numerals import fixed, percent

Data = dict[str, Any]
_PARTS = {
    "computing_us": "computing",
    "exposed_communication_us": "communication not overlapped",
    "idle_us": "idle",
    "copy_us": "copying",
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
_MOST_RANKS = 8


def lines(data: Data) -> Iterator[str]:
    if "against" in data:
        yield from _against(data["against"])
        yield ""
    yield from _verdict(data)
    yield from [""] * bool(data["account"])
    yield from profile_costs.findings(data)
    yield from profile_costs.account(data)
    if data["bound_by"]:
        yield ""
        yield from _ranks(data)
    yield from _kernels(data)
    yield from profile_costs.places(data)
    yield from profile_costs.roofline(data)
    yield from _memory(data["ranks"])
    yield from _remarks(data)


def headlines(data: Data) -> list[str]:
    """The report without its tables."""
    against = list(_change(data["against"])) if "against" in data else []
    return [*against, *_verdict(data), *_remarks(data)]


def _remarks(data: Data) -> Iterator[str]:
    for basis, effect in _WITHOUT_KERNELS.items():
        ranks = {rank["rank"] for rank in data["ranks"] if rank["basis"] == basis}
        if ranks and data["bound_by"]:
            yield f"Note: no kernels were captured on rank {spans(ranks)}; {effect}."
    yield from _notes(data)
    yield from profile_costs.notes(data)
    yield from (f"Warning: {text}." for text in data["warnings"][:10])
    if len(data["warnings"]) > 10:
        yield f"Warning: {len(data['warnings']) - 10:,} more; see --json."


def size(count: int) -> str:
    if count < 1 << 10:
        return f"{count} B"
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
            f"{name} {duration(step[key])} ({percent(step[key] / time)})"
            for key, name in _PARTS.items()
            if step[key] >= time / 200
        )
        yield f"{data['status'].upper()}  {unit} takes {duration(time)}: {parts}"
    elif data["status"] != "host only":
        yield f"{data['status'].upper()}  the capture has no device events, operators or steps"
    else:
        length = f"; a step takes {duration(time)}" * bool(time)
        yield f"HOST ONLY  all work runs on the CPU, or no device was profiled{length}"
    if (after := data["idle_after_us"] or 0) > time / 10:
        yield f"  The host keeps working for {duration(after)} of {unit} after the last kernel."
    yield from _arrivals(data)
    if step["bubble_us"] > time / 200:
        yield f"  Pipeline receives take {duration(step['bubble_us'])} of {unit}."
    for link in data["slow_links"][:3]:
        yield (
            f"  The {link_name(link)} is slow: "
            f"{rate(link['gb_per_s'])} GB/s in {link['type']}, "
            f"which costs {duration(1000 * link['lost_ms'])}."
        )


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
    if len(data["slow_ranks"]) > 1:
        yield f"  Ranks {spans(data['slow_ranks'])} are slow: the others wait for them."
    if late:
        waiting, moving = (
            duration(sum(each[key] for each in late.values()) / len(late))
            for key in ("waiting_us", "transferring_us")
        )
        yield (
            f"  In all its collectives, a rank waits for {waiting} and transfers for {moving}."
            + f" None of these {len(late):,} ranks is slow." * (not data["slow_ranks"])
        )


def _ranks(data: Data) -> Iterator[str]:
    """Each rank's mean step, in the parts that the verdict gives for all."""
    shown = ranks = data["ranks"]
    if len(ranks) > _MOST_RANKS:
        slow = data["slow_ranks"]
        shown = sorted(ranks, key=lambda r: (r["rank"] not in slow, -r["mean_step"]["time_us"]))
        shown = shown[:_MOST_RANKS]
    columns = {
        "time_us": "a step takes" if any(rank["steps"] for rank in ranks) else "time",
        "computing_us": "computing",
        "communication_us": "communication",
        "exposed_communication_us": "not overlapped",
        **({"copy_us": "copying"} if data["step"]["copy_us"] else {}),
        "idle_us": "idle",
    }
    rows = [["rank", "steps", *columns.values()]]
    for rank in shown:
        is_one_of_several = sum(other["path"] == rank["path"] for other in ranks) > 1
        name = f"{rank['rank']}" + f" (device {rank['device']})" * is_one_of_several
        times = (duration(rank["mean_step"][key]) for key in columns)
        rows.append([name, str(len(rank["steps"]) or "-"), *times])
    yield from table(rows)
    if len(shown) < len(ranks):
        which = "the slow and the longest" if data["slow_ranks"] else "the longest"
        yield f"These are {which} of {len(ranks):,} ranks; see --json or --out."


def kernel_total(data: Data, key: str) -> float:
    """What shares in that list are of. Some lists are cut short, or leave kernels out."""
    whole = data["kernels"].get(key if key == "by_host_operator" else "by_type", ())
    return float(sum(each["total_us"] for each in whole))


def _kernels(data: Data) -> Iterator[str]:
    for key, title in _TALLIES.items():
        kernels, total = data["kernels"].get(key), kernel_total(data, key)
        if kernels and total:
            rows = [
                [
                    short(k["name"]),
                    f"{k['count']:,}",
                    duration(k["total_us"]),
                    percent(k["total_us"] / total),
                ]
                for k in kernels[:MOST_ROWS]
            ]
            yield ""
            yield from table([[title, "calls", "total time", "share"], *rows])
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
        ("by_module", "By module"),
        ("never_released", f"Never released ({counted(memory['never_released_blocks'], 'block')})"),
    ):
        if memory[key]:
            cut = short if memory["by_module"] and key != "by_module" else short_path
            holders = (f"{cut(each['name'])} {size(each['bytes'])}" for each in memory[key][:3])
            yield f"  {title}: {', '.join(holders)}."
    if 0 < (listed := sum(each["bytes"] for each in memory["alive_at_peak"])) < peak(fullest) / 2:
        yield f"  The blocks alive then are {size(listed)} of the peak."
    if memory["by_module"] and memory["earlier_bytes"] > peak(fullest) / 20:
        yield f"  {size(memory['earlier_bytes'])} of the peak is from before the capture."


def _change(data: Data) -> Iterator[str]:
    step = data["step"]
    if data["problem"]:
        yield f"INCONCLUSIVE  {data['problem']}"
        return
    threshold, change = data["threshold_percent"], round(data["change_percent"], 6) + 0.0
    whose = " of the slowest rank" * data["is_of_slowest_rank"]
    yield (
        f"{data['status'].upper()}  a step{whose} takes {duration(step['us'])}, against "
        f"{duration(step['baseline_us'])}: {'+' * (change >= 0)}{fixed(change, 1)}%"
        + ("" if threshold is None else f"; the threshold is {threshold:g}%")
    )
    if cause := data["cause"]:
        more = "more" if cause["change_us"] > 0 else "less"
        most = f", most of all in {cause['where']}" * bool(cause["where"])
        yield f"  {duration(abs(cause['change_us']))} {more} goes to {cause['name']}{most}."


def _against(data: Data) -> Iterator[str]:
    yield from _change(data)
    if data["problem"]:
        return
    rows, least = [["", "baseline", "now", "change"]], data["step"]["baseline_us"] / 200
    for part in data["account"]:
        if max(part["us"], part["baseline_us"]) >= least:
            rows.append(_row(part["name"], part))
        if part["name"] == "computing":
            changes = data["operators"] or data["kernels"]
            rows += [_row(f"  {short(each['name'])}", each) for each in changes[:MOST_ROWS]]
    if data["layers"]:
        rows.append(["computing, by module", "", "", ""])
        rows += [_row(f"  {short_path(each['name'])}", each) for each in data["layers"][:MOST_ROWS]]
    yield from table(rows)


def _row(name: str, change: Data) -> list[str]:
    before, now, more = (duration(change[key]) for key in ("baseline_us", "us", "change_us"))
    return [name, before, now, "+" * (change["change_us"] >= 0) + more]


def exit_code(data: Data) -> int:
    return {"slower": 1, "inconclusive": 3}.get(data.get("against", data)["status"], 0)
