"""What the events of an Ascend trace mean. Lanes are known by their names, never by number."""

import re
from bisect import bisect_right
from collections import defaultdict
from typing import Any

import numpy as np

from trainprobe.formats.profiles.hccl import SubTask, add_sub_tasks, collective_named
from trainprobe.formats.profiles.kineto import add_host
from trainprobe.formats.profiles.trace_events import TraceEvents, as_table, look_up
from trainprobe.schema.profile import COMMUNICATION, COMPUTE, KERNEL, UNKNOWN, Capture, Mark, Table

_COMPUTING = ("AI_", "MIX_", "DSA", "FFTS", "KERNEL_")
_LAUNCHES = ("HostToDevice", "async_npu", "mindspore_to_npu")  # the later, the nearer the program
_GRAPH_NODE = re.compile(r"-op\d+$")
_OTHER_PROCESSES, _AI_CPU, _COLLECTIVES = 8000, 9000, 10000  # their numbers in MindSpore's timeline
_SUMMARY_THREADS = ("100000", "100001", "100003")  # steps, scopes, and operators on the host
_MINDSPORE_COLLECTIVES = (
    *("AllReduce", "AllGather", "ReduceScatter", "AlltoAll", "Broadcast", "Send", "Receive"),
)


def is_ascend(capture: Capture, events: TraceEvents) -> bool:
    processes = {lane.process for lane in capture.lanes}
    return bool(events.spans["task"].any() or processes & {"Ascend Hardware", "HCCL", "CANN"})


def type_in_name(name: str) -> str:
    """`aclnnAdd_AddAiCore_Add`, `Default/network/Add-op12` and `Add12` have the type `Add`."""
    own = re.sub(r"(?<![V\d])[_\d]+$", "", name.rpartition("/")[2].partition("-op")[0])
    return own.rpartition("_")[2] or name


def interpret_ascend(capture: Capture, events: TraceEvents) -> None:
    spans, texts, lanes = events.spans, capture.texts.listed(), capture.lanes

    def on_lanes(chosen: list[bool]) -> Any:
        return np.array(chosen, bool)[spans["lane"]] & (spans["cat"] == 0)

    add_host(capture, events, on_lanes([lane.process == "CANN" for lane in lanes]))
    for name, start, end in spans[events.of_category("iteration time")][
        ["name", "start", "end"]
    ].tolist():
        number = texts[name].rpartition(" ")[2]
        if (
            number.isdecimal()
            and len(number) < 18
            and not any(mark.is_on_host for mark in capture.marks[:1])
        ):
            capture.marks.append(Mark(int(number), start, end, is_on_host=False))
    computes = np.array([text.startswith(_COMPUTING) for text in texts])[spans["task"]]
    # Waits and copies are written in capitals, where a trace calls every task "Other".
    is_other = np.array([text == "Other" for text in texts])[spans["task"]]
    is_idle = np.array([text.isupper() or text.startswith(("Notify", "Write V")) for text in texts])
    computes |= is_other & ~is_idle[spans["name"]]
    is_whole = on_lanes(
        ["Communication" in n.thread and n.process != "Overlap Analysis" for n in lanes]
    )
    chosen = np.flatnonzero((computes & (spans["cat"] == 0)) | is_whole)
    # A folder's files may overlap.
    devices = _devices_of_lanes(capture, events)
    marks = np.rec.fromarrays(
        [
            *(spans[name][chosen] for name in ("start", "end", "name")),
            devices[spans["lane"][chosen]],
        ]
    )
    chosen = chosen[np.sort(np.unique(marks, return_index=True)[1])]
    kernels = as_table(spans, chosen, KERNEL, np.where(is_whole[chosen], COMMUNICATION, COMPUTE))
    kernels["unit"], kernels["device"] = spans["task"][chosen], devices[kernels["lane"]]
    _add_types(capture, kernels)
    capture.frequencies = events.frequencies
    capture.frequencies["device"] = devices[events.frequencies["device"]]
    if not len(capture.kernels):  # a table of kernels says more of each
        capture.kernels = kernels
    _add_launches(capture, events.flows())
    _add_collectives(capture, events, chosen[is_whole[chosen]])


def is_mindspore_timeline(events: TraceEvents) -> bool:
    """Before 2.3 it had no categories, and named its kernels as the graph does."""
    return not (events.spans["cat"].any() or events.spans["task"].any()) and bool(
        events.named(_GRAPH_NODE.search).any()
    )


def interpret_mindspore_timeline(capture: Capture, events: TraceEvents) -> None:
    """A process that is a device has its number. The others show the same time again, by scope."""
    pids = np.array([p if isinstance(p, int) and 0 <= p < 2**31 else 0 for p in events.pids])
    pids, is_node = pids[events.spans["lane"]], events.named(_GRAPH_NODE.search)
    is_repeated = np.array([str(tid) in _SUMMARY_THREADS for tid in events.tids])
    on_device = (pids < _OTHER_PROCESSES) | np.isin(pids, (_AI_CPU, _COLLECTIVES))
    chosen = np.flatnonzero(is_node & on_device & ~is_repeated[events.spans["lane"]])
    communicates = events.named(lambda name: type_in_name(name).startswith(_MINDSPORE_COLLECTIVES))
    kinds = np.where(communicates[chosen], COMMUNICATION, COMPUTE)
    kernels = capture.kernels = as_table(events.spans, chosen, KERNEL, kinds)
    pids = pids[chosen]
    kernels["device"] = np.where(pids < _OTHER_PROCESSES, pids, pids.min(initial=_AI_CPU) % _AI_CPU)
    kernels["unit"][pids == _AI_CPU] = capture.texts("AI_CPU")
    _add_types(capture, kernels)


def _add_types(capture: Capture, kernels: Table) -> None:
    names, inverse = np.unique(kernels["name"], return_inverse=True)
    texts = capture.texts.listed()
    types = np.array([capture.texts(type_in_name(texts[name])) for name in names], int)
    kernels["type"] = types[inverse]


def _devices_of_lanes(capture: Capture, events: TraceEvents) -> Any:
    """With several devices, each has its own processes, labelled as `NPU 1`.

    An export that labels them all `NPU` has the device in the lowest five bits of the number.
    """
    pids = zip(events.pids, capture.lanes, strict=False)
    if len({pid for pid, lane in pids if lane.process == "Ascend Hardware"}) < 2:
        return np.zeros(len(events.pids), int)

    def device(pid: int | str) -> int:
        if label := re.fullmatch(r"NPU (\d{1,6})", events.labels.get(pid, "")):
            return int(label[1])
        return pid % 32 if isinstance(pid, int) and pid >= 1024 else 0

    return np.array(list(map(device, events.pids)), int)


def _add_launches(capture: Capture, flows: Table) -> None:
    kernels, numbers = capture.kernels, [capture.texts(name) for name in _LAUNCHES]
    for number in numbers:
        own = flows[flows["name"] == number]
        found = look_up(own["to"], kernels["start"])
        known = found != UNKNOWN
        kernels["launch"][known] = own["from"][found[known]]
        kernels["launch_lane"][known] = own["from_lane"][found[known]]
    on_host = np.unique(capture.host["lane"])
    capture.flows = flows[~np.isin(flows["name"], numbers) & np.isin(flows["to_lane"], on_host)]


def _add_collectives(capture: Capture, events: TraceEvents, whole: Any) -> None:
    texts, spans = capture.texts.listed(), events.spans
    order = sorted(whole.tolist(), key=lambda index: spans["start"][index])
    collectives, starts = [], spans["start"][order].tolist()
    for index in order:
        given = events.arguments.get(index, {})
        name, start, end = spans[["name", "start", "end"]][index].tolist()
        count, dtype = _whole_number(given.get("count")), str(given.get("data_type"))
        collectives.append(collective_named(texts[name], start, end, count, dtype))
    tasks = defaultdict(list)
    for index, given in events.arguments.items():
        if "link type" in given:
            start, end, name, lane = spans[["start", "end", "name", "lane"]][index].tolist()
            latest = bisect_right(starts, start) - 1
            around = [
                n for n in range(latest, max(latest - 16, -1), -1) if start <= collectives[n].end
            ]
            if around:
                # Groups run side by side. Each has its planes right after its own lane.
                owner = min(
                    around, key=lambda n: _lanes_apart(events, int(spans["lane"][order[n]]), lane)
                )
                source, target, size = (
                    _whole_number(given[key]) for key in ("src rank", "dst rank", "size(Byte)")
                )
                plane, link = events.tids[lane], str(given["link type"])
                tasks[owner].append(
                    SubTask(start, end, plane, texts[name], source, target, size, link)
                )
    for number, own in tasks.items():
        add_sub_tasks(
            collectives[number],
            sorted(set(own), key=lambda task: (str(task.plane).zfill(12), task.start)),
        )
    capture.collectives = collectives


def _lanes_apart(events: TraceEvents, group: int, plane: int) -> float:
    a, b = events.tids[group], events.tids[plane]
    return b - a if isinstance(a, int) and isinstance(b, int) and a < b else float("inf")


def _whole_number(value: Any) -> int:
    try:
        return int(float(value))
    except (TypeError, ValueError, OverflowError):
        return 0
