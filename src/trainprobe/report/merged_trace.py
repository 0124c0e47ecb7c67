"""One Chrome trace for all ranks. Each writes a part, and the parts are joined."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainprobe.formats.profiles.lanes import around
from trainprobe.formats.profiles.trace_stream import MERGED_KEY
from trainprobe.numerics.intervals import innermost
from trainprobe.schema.profile import PYTHON, UNKNOWN, Capture, Table
from trainprobe.store.atomic import atomic_output

Wanted = Callable[[int], bool]

_EVENT_BYTES = 110  # beside its name
_FLOWS_PER_PART = 1 << 32  # ids stay below 2**53, so that a browser reads them exactly
_ROWS = 16  # of one lane, for events that overlap without nesting
# Readers take a time as a double, which since 1970 has steps of 250 ns and breaks the nesting.
_DAY_NS = 86_400 * 10**9
_TIME = re.compile(r'(?<=,"ts":)-?\d+\.\d{3}')
_CATEGORIES = {
    True: ("kernel", "communication", "copy"),
    False: ("operator", "scope", "runtime", "host", "python"),
}


def write_part(
    path: Path, capture: Capture, number: int, budget: int, steps: Wanted | None
) -> tuple[dict[int, str], int]:
    """Returns the names of its processes by pid, and how many events the budget left out."""
    kernels, host = _in_steps(capture, steps)
    texts = [json.dumps(text) for text in capture.texts.listed()]
    costs, count = _EVENT_BYTES + np.array(list(map(len, texts))), len(kernels) + len(host)
    budget -= 2 * _EVENT_BYTES * len(capture.lanes)
    # The shortest go first, and the host's before the device's.
    kernels, budget = _longest(kernels, costs[kernels["name"]], budget)
    budget -= 2 * _EVENT_BYTES * len(kernels)  # a flow from each launch, if host events still fit
    host, budget = _longest(host, costs[host["name"]], budget)
    processes = {
        name: 64 * number + index % 64 + 1
        for index, name in enumerate(dict.fromkeys(lane.process for lane in capture.lanes))
    }
    kernels, host = (
        _nested(kernels, np.zeros(len(kernels), bool)),
        _nested(host, host["kind"] == PYTHON),
    )
    used = np.unique(np.append(kernels["lane"], host["lane"])).tolist()
    lanes = {row: capture.lanes[row // _ROWS] for row in used}
    places = {
        row: f'"pid":{processes[lane.process]},"tid":{row + 1}' for row, lane in lanes.items()
    }
    starts = np.append(kernels["start"], host["start"])
    base = int(starts.min()) // _DAY_NS * _DAY_NS if len(starts) else 0
    with atomic_output(path) as scratch, scratch.open("w") as file:
        file.write(f"{base}\n")
        for lane in used:
            name = json.dumps(lanes[lane].thread + " (overlapping)" * bool(lane % _ROWS))
            file.write(
                f',\n{{"ph":"M","name":"thread_name",{places[lane]},"args":{{"name":{name}}}}}'
            )
        for spans in host, kernels:
            categories = _CATEGORIES[spans is kernels]
            file.writelines(
                f',\n{{"ph":"X","cat":"{categories[kind]}","name":{texts[name]},{places[lane]},'
                f'"ts":{_us(start - base)},"dur":{_us(end - start)}}}'
                for start, end, name, lane, kind in spans[
                    ["start", "end", "name", "lane", "kind"]
                ].tolist()
            )
        flows = _flows(capture, kernels, host, max(budget, 0) // (2 * _EVENT_BYTES))
        for flow, (name, start, source, end, target) in enumerate(
            flows, number * _FLOWS_PER_PART + 1
        ):
            shared = f'"cat":{name},"name":{name},"id":{flow}'
            file.write(f',\n{{"ph":"s",{shared},{places[source]},"ts":{_us(start - base)}}}')
            file.write(f',\n{{"ph":"f","bp":"e",{shared},{places[target]},"ts":{_us(end - base)}}}')
    names = {processes[lane.process]: lane.process for lane in lanes.values()}
    return names, count - len(kernels) - len(host)


def join_parts(path: Path, parts: Sequence[tuple[Path, int, dict[int, str]]]) -> None:
    """Each part comes with its rank and its processes."""
    base = min(_base_of(part) for part, _, _ in parts)
    with atomic_output(path) as scratch, scratch.open("w") as file:
        file.write(f'{{"{MERGED_KEY}":true,"baseTimeNanoseconds":{base},')
        file.write('"displayTimeUnit":"ns","traceEvents":[\n')
        file.write('{"ph":"M","name":"trace","pid":0,"args":{}}')
        for part, rank, processes in parts:
            for pid, name in processes.items():
                named = {
                    "process_name": {"name": f"rank {rank}: {name}"},
                    "process_sort_index": {"sort_index": 64 * rank + pid % 64},
                }
                file.writelines(
                    ",\n" + json.dumps({"ph": "M", "name": key, "pid": pid, "args": args})
                    for key, args in named.items()
                )
            with part.open() as events:
                if later := int(events.readline()) - base:
                    file.writelines(_shifted(line, later) for line in events)
                else:
                    shutil.copyfileobj(events, file)
        file.write("\n]}\n")


def _base_of(part: Path) -> int:
    """A part's first line has the time that its events count from."""
    with part.open() as file:
        return int(file.readline())


def _shifted(event: str, nanoseconds: int) -> str:
    return _TIME.sub(lambda time: _us(int(time[0].replace(".", "")) + nanoseconds), event)


def _us(nanoseconds: int) -> str:
    return f"{'-' * (nanoseconds < 0)}{abs(nanoseconds) // 1000}.{abs(nanoseconds) % 1000:03d}"


def _in_steps(capture: Capture, steps: Wanted | None) -> tuple[Table, Table]:
    kernels, host = capture.kernels, capture.host
    if steps is None:
        return kernels, host
    chosen = [
        step for step in np.unique(kernels["step"]).tolist() if step != UNKNOWN and steps(step)
    ]
    marks = np.array([mark[1:3] for mark in capture.marks if steps(mark.step)], np.int64)
    starts, ends = marks.reshape(-1, 2).T
    is_inside = innermost(starts, ends, host["start"]) != UNKNOWN
    return kernels[np.isin(kernels["step"], chosen)], host[is_inside]


def _longest(spans: Table, costs: np.ndarray, budget: int) -> tuple[Table, int]:
    order = np.argsort(spans["start"] - spans["end"], kind="stable")
    kept = np.sort(order[: np.searchsorted(costs[order].cumsum(), budget, "right")])
    return spans[kept], budget - int(costs[kept].sum())


def _nested(spans: Table, gives_way: np.ndarray) -> Table:
    """With rows for lanes, so that each row's events nest. Perfetto drops those that do not."""
    order = np.lexsort((-spans["end"], spans["start"], spans["lane"]))
    spans, gives_way = spans[order], gives_way[order]
    spans["lane"] *= _ROWS
    moved = np.arange(len(spans))
    for _ in range(_ROWS - 1):
        moved = moved[_crossing(spans[moved], gives_way[moved].tolist())]
        spans["lane"][moved] += 1
    return spans


def _crossing(spans: Table, gives_way: list[bool]) -> list[int]:
    """Of two that cross, the later one, unless the earlier one gives way.

    A scope begins inside Python's call of `__enter__`, and should keep its operators below it.
    """
    starts, ends, lanes = (spans[key].tolist() for key in ("start", "end", "lane"))
    found: list[int] = []
    stack: list[int] = []
    for at, (start, end, lane) in enumerate(zip(starts, ends, lanes, strict=True)):
        while stack and (lanes[stack[-1]] != lane or ends[stack[-1]] <= start):
            stack.pop()
        while stack and ends[stack[-1]] < end and gives_way[stack[-1]] > gives_way[at]:
            found.append(stack.pop())
        (found if stack and ends[stack[-1]] < end else stack).append(at)
    return sorted(found)


def _flows(capture: Capture, kernels: Table, host: Table, room: int) -> Iterator[tuple[Any, ...]]:
    """Only those whose ends lie in events that were kept. `room` is for those between threads."""

    def is_on_host(times: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        return np.asarray(around(host, times, lanes * _ROWS) != UNKNOWN)

    launched = kernels[is_on_host(kernels["launch"], kernels["launch_lane"])]
    launched["launch_lane"] *= _ROWS
    yield from (
        ('"launch"', *ends)
        for ends in launched[["launch", "launch_lane", "start", "lane"]].tolist()
    )
    flows, texts = capture.flows, capture.texts.listed()
    flows = flows[
        is_on_host(flows["from"], flows["from_lane"]) & is_on_host(flows["to"], flows["to_lane"])
    ]
    for key in "from_lane", "to_lane":
        flows[key] *= _ROWS
    yield from ((json.dumps(texts[name][:24]), *ends) for name, *ends in flows[:room].tolist())
