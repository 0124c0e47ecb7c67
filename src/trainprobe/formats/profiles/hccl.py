"""Works out an Ascend collective's waits, bandwidths and links from its sub-tasks."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from trainprobe.schema.profile import Collective, Link, Transport, collective_type

_NO_RANK = 4294967295
_TRANSPORTS = {"ON_CHIP": "LOCAL", "HCCS_SW": "HCCS", "ROCE": "RDMA", "STANDARD_ROCE": "RDMA"}
_TRANSPORTS |= {name: name for name in ("HCCS", "PCIE", "SIO")}
_GROUP_TAG = re.compile(r"__(\d{1,3})_\d+")
_BYTES = {"8": 1, "16": 2, "32": 4, "64": 8, "128": 16}


class SubTask(NamedTuple):
    start: int
    end: int
    plane: object
    name: str
    source: int
    target: int
    size: int
    link: str


def collective_named(
    name: str, start: int, end: int, count: int = 0, dtype: str = ""
) -> Collective:
    """Its name holds the last three digits of its group's hash."""
    name, _, group = name.partition("@")
    tag = _GROUP_TAG.search(name)
    size = count * _BYTES.get(re.sub(r"\D", "", dtype), 0)
    return Collective(
        name, collective_type(name), start, end, group or (tag[1] if tag else ""), size=size
    )


def add_sub_tasks(collective: Collective, tasks: Iterable[SubTask]) -> None:
    """`tasks` are sorted by plane and start. Waits are those of the first plane that sends."""
    planes: dict[object, list[SubTask]] = defaultdict(list)
    main = None
    for task in tasks:
        planes[task.plane].append(task)
        transport = _TRANSPORTS.get(task.link)
        if transport is None or task.size <= 0 or "notify" in task.name.lower():
            continue
        megabytes, milliseconds = task.size / 1e6, (task.end - task.start) / 1e6
        key = task.source, task.source if task.target == _NO_RANK else task.target
        before = collective.links.get(key, Link(transport, 0.0, 0.0))
        collective.links[key] = Link(
            transport, before.megabytes + megabytes, before.milliseconds + milliseconds
        )
        if transport != "LOCAL":
            main = task.plane if main is None else main
            total = collective.transports.setdefault(transport, Transport())
            total.megabytes += megabytes
            total.milliseconds += milliseconds
            count, time = total.sizes.get(megabytes, (0, 0.0))
            total.sizes[megabytes] = count + 1, time + milliseconds
    if not collective.links and not any(
        "wait" in t.name.lower() for p in planes.values() for t in p
    ):
        return  # level 0 does not say what its sub-tasks are
    transit = wait = synchronisation = 0.0
    for task in planes[main] if main is not None else max(planes.values(), key=len):
        if "wait" in task.name.lower():
            wait += (task.end - task.start) / 1e6
            synchronisation = synchronisation if transit else wait
        elif task.size > 0 and _TRANSPORTS.get(task.link, "LOCAL") != "LOCAL":
            transit += (task.end - task.start) / 1e6
    collective.waits = transit, wait, synchronisation
