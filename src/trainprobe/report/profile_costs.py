"""The parts of a profile's report that say what to change, and what costs the most."""

import textwrap
from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.graph.completeness import spans
from trainprobe.analysis.profile.account import OF_DEVICE, OTHER_RANKS
from trainprobe.report.contents import table
from trainprobe.schema.numerals import fixed, percent

Data = dict[str, Any]
MOST_ROWS = 5
_WIDTH = 100


def duration(microseconds: float) -> str:
    if abs(microseconds) >= 1e6:
        return f"{microseconds / 1e6:.2f} s"
    if abs(microseconds) >= 1000:
        return f"{microseconds / 1000:.1f} ms"
    if abs(microseconds) >= 10:
        return f"{microseconds:.0f} us"
    return f"{round(microseconds, 3) + 0.0:.2g} us"  # times are whole nanoseconds


def short(name: str) -> str:
    return name if len(name) <= 60 else name[:57] + "..."


def short_path(name: str) -> str:
    """Of a module or a file, whose end says the most."""
    return name if len(name) <= 60 else "..." + name[-57:]


def findings(data: Data) -> Iterator[str]:
    step = data["plain_step_us"] or data["step"]["time_us"]
    ranks = {rank["rank"] for rank in data["ranks"]}
    for number, each in enumerate(data["findings"][:MOST_ROWS], 1):
        some = f", on rank {spans(each['ranks'])}" * (set() < set(each["ranks"]) < ranks)
        some *= each["kind"] != "slow rank"
        cost = f"{duration(each['time_us'])} ({percent(each['time_us'] / step)})"
        yield f"{number}. {each['kind']}, {cost}: {each['where']}{some}"
        detail = each["detail"][:1].upper() + each["detail"][1:]
        yield from textwrap.wrap(
            f"{detail}. {each['advice']}",
            _WIDTH,
            initial_indent="   ",
            subsequent_indent="   ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    if (more := len(data["findings"]) - MOST_ROWS) > 0:
        yield f"{more} more; see --json."
    yield from findings_note(data)


def findings_note(data: Data) -> Iterator[str]:
    unknown = sum(part["time_us"] for part in data["account"] if part["kind"] == "unknown")
    if unknown > data["step"]["time_us"] / 10:
        yield f"The capture does not show why the device is idle for {duration(unknown)}."
    elif data["account"] and not data["findings"]:
        yield "Nothing was found in this capture that would gain 2% of a step."


def account_parts(data: Data) -> list[tuple[str, float]]:
    """The smallest are joined."""
    time = data["step"]["time_us"]
    large = [part for part in data["account"] if part["time_us"] >= time / 200]
    parts = [(part["kind"], part["time_us"]) for part in large]
    if parts and (rest := time - sum(own for _, own in parts)) >= max(time / 2000, 0.5):
        parts.append(("the rest", rest))
    return parts


def account_note(data: Data) -> Iterator[str]:
    """How its parts make up the verdict's."""
    step, kinds = data["step"], [kind for kind, _ in account_parts(data)]
    causes = [kind for kind in kinds if kind not in (*OF_DEVICE.values(), OTHER_RANKS, "the rest")]
    if data["bound_by"] and causes:
        yield f"The idle time, {duration(step['idle_us'])}, is listed by its causes."
    if OTHER_RANKS in kinds:
        exposed = duration(step["exposed_communication_us"])
        yield f"Communication that is not overlapped, {exposed}, includes {OTHER_RANKS}."


def account(data: Data) -> Iterator[str]:
    time = data["step"]["time_us"]
    rows = [[name, duration(own), percent(own / time)] for name, own in account_parts(data)]
    if len(rows) > 1:
        yield ""
        yield from table([["the time goes to", "in a step", "share"], *rows])
        yield from account_note(data)


def places(data: Data) -> Iterator[str]:
    for key, title in ("layers", "module"), ("sources", "source line"):
        rows = [
            [short_path(row["name"])]
            + [duration(row[name]) for name in ("forward_us", "backward_us", "idle_us")]
            for row in data[key][:MOST_ROWS]
        ]
        if rows:
            yield ""
            yield from table([[title, "forward", "backward", "idle"], *rows])


def roofline(data: Data) -> Iterator[str]:
    if not (found := data["roofline"]):
        return
    rows = [
        [
            short(f"{row['operator']} {row['shapes']}"),
            row["dtype"],
            duration(row["time_us"]),
            rate(row["tflops"]),
            rate(row["gb_per_s"]) if row["bytes"] else "-",
            "-" if row["bound"] is None else f"{percent(row['share_of_peak'])} ({row['bound']})",
        ]
        for row in found["operators"][:MOST_ROWS]
    ]
    yield ""
    yield from table([["call", "dtype", "in a step", "TFLOP/s", "GB/s", "of the peak"], *rows])
    yield from roofline_note(data)


def roofline_note(data: Data) -> Iterator[str]:
    if not (found := data["roofline"]):
        return
    done = f"A step does {fixed(found['flop'] / 1e9, 1)} GFLOP"
    if found["uncounted_us"] >= data["step"]["time_us"] / 200:
        yield f"{done}, and {duration(found['uncounted_us'])} of calls whose FLOPs do not show."
    elif (share := found["share_of_peak"]) is not None:
        yield f"{done}, at {rate(found['tflops'])} TFLOP/s: {percent(share)} of the peak."
    elif found["flop"]:
        yield f"{done}, at {rate(found['tflops'])} TFLOP/s. --peak-tflops gives its share."


def rate(number: float) -> str:
    return "-" if not number else f"{number:.3g}" if number < 100 else f"{number:,.0f}"


def notes(data: Data) -> Iterator[str]:
    time, plain = data["step"]["time_us"], data["plain_step_us"]
    if plain and time > 1.05 * plain:
        yield (
            f"Note: without the profiler a step would take {duration(plain)}, "
            "and the findings are for that."
        )
    if missing := data["missing"]:
        yield (
            f"Note: the capture lacks {', '.join(missing)}. Profile with "
            f"{', '.join(missing.values())}, or with `trainprobe run --profile`."
        )
