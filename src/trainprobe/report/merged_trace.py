"""One Chrome trace for all ranks. Each writes a part, and the parts are joined."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainprobe.formats.profiles.lanes import around
from trainprobe.formats.profiles.trace_stream import MERGED_KEY
from trainprobe.numerics.intervals import innermost
from trainprobe.schema.profile import UNKNOWN, Capture, Table
from trainprobe.store.atomic import atomic_output

Wanted = Callable[[int], bool]

_EVENT_BYTES = 110  # beside its name
_FLOWS_PER_PART = 1 << 32  # ids stay below 2**53, so that a browser reads them exactly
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
    places = [
        f'"pid":{processes[lane.process]},"tid":{index + 1}'
        for index, lane in enumerate(capture.lanes)
    ]
    used = np.unique(np.append(kernels["lane"], host["lane"])).tolist()
    with atomic_output(path) as scratch, scratch.open("w") as file:
        for lane in used:
            name = json.dumps(capture.lanes[lane].thread)
            file.write(
                f',\n{{"ph":"M","name":"thread_name",{places[lane]},"args":{{"name":{name}}}}}'
            )
        for spans in host, kernels:
            categories = _CATEGORIES[spans is kernels]
            file.writelines(
                f',\n{{"ph":"X","cat":"{categories[kind]}","name":{texts[name]},{places[lane]},'
                f'"ts":{_us(start)},"dur":{_us(end - start)}}}'
                for start, end, name, lane, kind in spans[
                    ["start", "end", "name", "lane", "kind"]
                ].tolist()
            )
        flows = _flows(capture, kernels, host, max(budget, 0) // (2 * _EVENT_BYTES))
        for flow, (name, start, source, end, target) in enumerate(
            flows, number * _FLOWS_PER_PART + 1
        ):
            shared = f'"cat":{name},"name":{name},"id":{flow}'
            file.write(f',\n{{"ph":"s",{shared},{places[source]},"ts":{_us(start)}}}')
            file.write(f',\n{{"ph":"f","bp":"e",{shared},{places[target]},"ts":{_us(end)}}}')
    names = {processes[capture.lanes[lane].process]: capture.lanes[lane].process for lane in used}
    return names, count - len(kernels) - len(host)


def join_parts(path: Path, parts: Sequence[tuple[Path, int, dict[int, str]]]) -> None:
    """Each part comes with its rank and its processes."""
    with atomic_output(path) as scratch, scratch.open("w") as file:
        file.write(f'{{"{MERGED_KEY}":true,"displayTimeUnit":"ns","traceEvents":[\n')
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
                shutil.copyfileobj(events, file)
        file.write("\n]}\n")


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


def _flows(capture: Capture, kernels: Table, host: Table, room: int) -> Iterator[tuple[Any, ...]]:
    """Only those whose ends lie in events that were kept. `room` is for those between threads."""

    def is_on_host(times: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        return np.asarray(around(host, times, lanes) != UNKNOWN)

    launched = kernels[is_on_host(kernels["launch"], kernels["launch_lane"])]
    yield from (
        ('"launch"', *ends)
        for ends in launched[["launch", "launch_lane", "start", "lane"]].tolist()
    )
    flows, texts = capture.flows, capture.texts.listed()
    flows = flows[
        is_on_host(flows["from"], flows["from_lane"]) & is_on_host(flows["to"], flows["to_lane"])
    ]
    yield from ((json.dumps(texts[name][:24]), *ends) for name, *ends in flows[:room].tolist())
