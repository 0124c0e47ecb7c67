"""What the events of a torch.profiler trace mean."""

import re
import statistics
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from trainprobe.formats.profiles.blocks import blocks_of
from trainprobe.formats.profiles.collective_kernels import collective_of
from trainprobe.formats.profiles.frames import own_frame
from trainprobe.formats.profiles.lanes import around, by_lane, names_around
from trainprobe.formats.profiles.trace_events import (
    DEVICE_CATEGORIES,
    LAUNCH_CATEGORIES,
    TraceEvents,
    as_table,
    look_up,
)
from trainprobe.numerics.intervals import innermost
from trainprobe.schema.profile import (
    BACKWARD_FLOW,
    COMMUNICATION,
    COMPUTE,
    COPY,
    FLOW,
    HOST,
    KERNEL,
    OPERATOR,
    OTHER,
    PYTHON,
    RUNTIME,
    SCOPE,
    UNKNOWN,
    USAGE,
    Capture,
    Collective,
    Lane,
    Table,
    blank,
    collective_type,
)

_UNCLOSED_NS = 100_000  # a shorter one misleads nobody
_BYTES = {"double": 8, "long": 8, "float": 4, "int": 4, "half": 2, "bfloat16": 2, "short": 2}


def is_annotation(name: str) -> bool:
    """Older traces and Ascend's list annotations among the operators, which have a namespace."""
    return "::" not in name and not name.startswith(("aclnn", "Hccl", "empty_tensor"))


def add_host(capture: Capture, events: TraceEvents, is_runtime: Any) -> None:
    """The same for Ascend's traces, which have the same categories."""
    spans, named = events.spans, events.named
    is_operator = events.of_category("cpu_op", "operator")
    is_marked = events.of_category("user_annotation")
    is_scope = is_marked | named(lambda name: name.startswith("nn.Module"))
    if not is_marked.any() and (is_operator & named(lambda name: "::" in name)).any():
        is_scope |= is_operator & named(is_annotation)
    is_step = named(lambda name: name.startswith("ProfilerStep#"))
    is_line = events.of_category("source_line")
    is_python = is_line | events.of_category("python_function", "gc")
    kinds = np.select(
        [is_step, is_scope, is_operator, is_runtime, is_python],
        np.array([OTHER, SCOPE, OPERATOR, RUNTIME, PYTHON], np.int8),
        OTHER,
    )
    is_kept = is_operator | is_scope | is_runtime | events.of_category("enqueue", "dequeue")
    # A line has the very span of the call that it makes, and must come before it.
    chosen = np.append(np.flatnonzero(is_line), np.flatnonzero((is_kept | is_python) & ~is_line))
    capture.host, capture.marks = as_table(spans, chosen, HOST, kinds[chosen]), events.marks()
    name_sources(capture)
    _drop_unclosed(capture)


def _drop_unclosed(capture: Capture) -> None:
    """The profiler misses the end of a built-in call that raises. It then outlasts its caller."""
    host, texts = capture.host, capture.texts.listed()
    rows = np.flatnonzero((host["kind"] == PYTHON) & (host["end"] - host["start"] > _UNCLOSED_NS))
    is_built_in = np.array([text.startswith("<built-in") for text in texts])
    starts = host["start"][rows]
    is_call = np.isin(starts, starts[is_built_in[host["name"][rows]]])  # or its source line
    calls = host[rows := rows[is_call]]
    frames = host[(host["kind"] == PYTHON) & ~np.isin(host["start"], calls["start"])]
    frames = frames[~is_built_in[frames["name"]]]
    callers = around(frames, calls["start"], calls["lane"])
    is_unclosed = calls["end"] > np.append(frames["end"], 2**62)[callers] + 1000
    if is_unclosed.any():
        capture.host = np.delete(host, rows[is_unclosed])


def name_sources(capture: Capture) -> None:
    frames, texts = capture.host["kind"] == PYTHON, capture.texts.listed()
    names, inverse = np.unique(capture.host["name"][frames], return_inverse=True)
    own = [own_frame(texts[name]) for name in names.tolist()]
    # An operator's stack may have whole paths, where frames have them from `sys.path` on.
    files, sources = {frame.rpartition("(")[0] for frame in own}, capture.host["source"]
    shortened = np.arange(len(texts), dtype=np.int32)
    for source in np.unique(sources).tolist():
        parts = texts[source].split("/")
        ends = ("/".join(parts[n:]) for n in range(len(parts)))
        known = (end for end in ends if end.rpartition("(")[0] in files)
        shortened[source] = capture.texts(next(known, texts[source]))
    sources[:] = shortened[sources]
    sources[frames] = np.array(list(map(capture.texts, own)), np.int32)[inverse]


def add_own_notes(capture: Capture, notes: Any) -> None:
    """What `trainprobe run --profile` adds to a trace."""
    if not isinstance(notes, dict):
        return
    if isinstance(paths := notes.get("modules"), dict):
        capture.module_paths = {name: str(path) for name, path in paths.items()}
    with suppress(ValueError, TypeError):
        if 1 < (factor := float(notes.get("python_slowdown", 1))) < 10:
            capture.python_slowdown = factor
    if isinstance(times := notes.get("plain_step_us"), list):
        with suppress(ValueError, TypeError):
            capture.plain_step_us = statistics.median(t for t in map(float, times) if 0 < t < 1e12)


def _backward_flows(capture: Capture, events: TraceEvents) -> Table:
    """Older traces have no flows. A node is made by the last operator with its sequence number."""
    spans = events.spans[events.of_category("cpu_op", "operator") & (events.spans["link"] >= 0)]
    spans = spans[np.argsort(-spans["start"], kind="stable")]
    is_node = np.array(["Backward" in text for text in capture.texts.numbers])[spans["name"]]
    nodes, operators = spans[is_node], spans[~is_node]
    found = look_up(operators["link"], nodes["link"])
    nodes, operators = nodes[found != UNKNOWN], operators[found[found != UNKNOWN]]
    flows = blank(FLOW, len(nodes))
    flows["name"] = capture.texts(BACKWARD_FLOW)
    flows["from"], flows["from_lane"] = operators["start"], operators["lane"]
    flows["to"], flows["to_lane"] = nodes["start"], nodes["lane"]
    return flows[flows["from"] < flows["to"]]


def interpret_kineto(capture: Capture, events: TraceEvents) -> None:
    spans, texts = events.spans, capture.texts.listed()
    capture.is_ascend, capture.flows = False, events.flows()
    if not (capture.flows["name"] == capture.texts(BACKWARD_FLOW)).any():
        capture.flows = np.append(capture.flows, _backward_flows(capture, events))
    is_launch = events.of_category(*LAUNCH_CATEGORIES)
    add_host(capture, events, is_launch)
    chosen = np.flatnonzero(events.of_category(*DEVICE_CATEGORIES))
    # CUPTI gives zeros for a kernel whose times it has lost.
    is_lost = (spans["start"][chosen] == events.base) & (spans["end"][chosen] == events.base)
    if is_lost.any():
        capture.warnings.append(f"{is_lost.sum():,} of its kernels have no time, and are left out")
        chosen = chosen[~is_lost]
    names, inverse = np.unique(spans["name"][chosen], return_inverse=True)
    collective_kinds = {name: collective_of(texts[name]) for name in names.tolist()}
    communicates = np.array(list(map(bool, collective_kinds.values())), bool)[inverse]
    kinds = np.where(
        events.of_category("kernel")[chosen], np.where(communicates, COMMUNICATION, COMPUTE), COPY
    )
    kernels = capture.kernels = as_table(spans, chosen, KERNEL, kinds)
    types = np.array([capture.texts(_function(texts[name])) for name in names], int)
    kernels["type"] = types[inverse]
    pids = np.array(
        [pid if isinstance(pid, int) and 0 <= pid < 2**31 else 0 for pid in events.pids], int
    )
    kernels["device"] = pids[kernels["lane"]]
    for lane in np.unique(kernels["lane"]):
        capture.lanes[lane] = Lane(
            f"GPU {pids[lane]}", capture.lanes[lane].thread.replace("thread", "stream").strip()
        )
    launches = np.flatnonzero(is_launch & (spans["link"] != UNKNOWN))
    found = look_up(spans["link"][launches], spans["link"][chosen])
    if len(launches):  # those with lower numbers were launched before the capture began
        links = spans["link"][chosen]
        is_earlier = (links != UNKNOWN) & (links < spans["link"][launches].min())
        kernels["launch"][is_earlier] = (
            min(capture.host["start"].min(), spans["start"][chosen].min(initial=2**62)) - 2
        )
    launches = launches[found[known := found != UNKNOWN]]
    kernels["launch"][known] = spans["start"][launches]
    kernels["launch_lane"][known] = spans["lane"][launches]
    properties = events.keys.get("deviceProperties")
    for device in properties if isinstance(properties, list) else ():
        if isinstance(device, dict) and isinstance(device.get("id"), int):
            capture.device_names[device["id"]] = str(device.get("name", ""))[:200]
    if isinstance(information := events.keys.get("distributedInfo"), dict):
        _add_rank(capture, information)
    _add_collectives(capture, events, chosen, collective_kinds)
    _add_memory(capture, events)


def _add_rank(capture: Capture, information: dict[str, Any]) -> None:
    rank, groups = str(information.get("rank")), information.get("pg_config")
    if rank.isdecimal() and len(rank) < 8:
        capture.rank = int(rank)
    for group in groups if isinstance(groups, list) else ():
        if isinstance(group, dict) and isinstance(ranks := group.get("ranks"), list):
            members = tuple(member for member in ranks if isinstance(member, int))
            capture.groups[str(group.get("pg_name"))] = members


def _function(name: str) -> str:
    """`void at::native::softmax<float>(...)` is of the type `softmax`."""
    name = re.sub(r"\(anonymous namespace\)|cutlass::Kernel2?<", "", name[:4000])
    name = re.sub(r"\)\s*[<>]=?\s*\(", ")(", name)  # a comparison in a template's argument
    bare, depth = "", 0
    for part in re.split(r"([<>(])", name):
        if depth == 0 and part in ("(", ">"):
            break
        depth += {"<": 1, ">": -1}.get(part, 0)
        bare += part if depth == 0 and part != ">" else ""
    # A return type may come first. A copy's name has spaces, but no namespace.
    has_type = name.startswith("void ") or "::" in bare
    return (re.split(r"::|\s", bare.strip())[-1] if has_type else bare.strip()) or name


def _add_collectives(
    capture: Capture, events: TraceEvents, spans: Any, collective_kinds: dict[int, str]
) -> None:
    texts, kernels, host = capture.texts.listed(), capture.kernels, capture.host
    # A SendRecv kernel also serves all-to-all. The annotation around its launch tells.
    notes = host[
        np.isin(host["name"], [n for n, text in enumerate(texts) if text.startswith("nccl:")])
    ]
    chosen = np.flatnonzero(kernels["kind"] == COMMUNICATION)
    noted = innermost(notes["start"], notes["end"], kernels["launch"][chosen])
    said = [
        str(events.arguments.get(int(spans[index]), {}).get("Collective name") or "")
        or (texts[notes["name"][note]] if note != UNKNOWN else "")
        for index, note in zip(chosen.tolist(), noted.tolist(), strict=True)
    ]
    if not any(said) and "sendrecv" in collective_kinds.values():
        capture.other_warnings.append(
            "its SendRecv kernels are taken for a pipeline's, and may be all-to-alls. "
            "ProfilerActivity.CPU would tell"
        )
    kinds = _collective_types(kernels[chosen], said, collective_kinds)
    for index, kind in zip(chosen.tolist(), kinds, strict=True):
        kernel, given = kernels[index], events.arguments.get(int(spans[index]), {})
        name = texts[kernel["name"]].replace("(anonymous namespace)::", "").partition("(")[0]
        counts = [given.get(key) for key in ("In msg nelems", "Out msg nelems")]
        count = max((n for n in counts if isinstance(n, int)), default=0)
        size = count * _BYTES.get(str(given.get("dtype")).lower(), 1)
        group = str(given.get("Process Group Name", capture.lanes[kernel["lane"]].thread))
        start, end = int(kernel["start"]), int(kernel["end"])
        collective = Collective(name, kind, start, end, group, size=size, is_named_alike=False)
        capture.collectives.append(collective)
    on_host = host[
        np.isin(host["name"], [n for n, text in enumerate(texts) if text.startswith("gloo:")])
    ]
    for name, start, end in on_host[["name", "start", "end"]].tolist():
        capture.collectives.append(
            Collective(
                texts[name], collective_type(texts[name]), start, end, "gloo", is_named_alike=False
            )
        )


def _collective_types(kernels: Table, said: list[str], by_name: dict[int, str]) -> list[str]:
    """A kernel that was launched before the capture has no annotation. It is then taken to do
    what its namesakes on its stream do, if they all do the same."""
    places = kernels[["name", "lane"]].tolist()
    told = [collective_type(text) if text else "" for text in said]
    usual = defaultdict[tuple[int, int], set[str]](set)
    for (name, lane), kind in zip(places, told, strict=True):
        usual[name, lane] |= {by_name[name] if kind == "other" else kind} - {""}
    kinds = []
    for (name, lane), kind in zip(places, told, strict=True):
        if not kind and len(usual[name, lane]) == 1:
            (kind,) = usual[name, lane]
        kinds.append(by_name[name] if kind in ("", "other") else kind)
    return kinds


def _add_memory(capture: Capture, events: TraceEvents) -> None:
    records = events.memory[np.argsort(events.memory["time"], kind="stable")]
    for device, rows in by_lane(records["device"]).items():
        name, sizes = "CPU" if device < 0 else f"GPU {device}", records["size"][rows]
        usage = records[rows][["time", "allocated", "reserved"]].astype(USAGE)
        if (usage["allocated"] == UNKNOWN).any() or usage["allocated"].max() < sizes.max():
            # What is released was there before, so the sum of the changes is a lower bound.
            changes = sizes.cumsum()
            least = changes - min(changes.min(), 0)
            usage["allocated"] = np.maximum(usage["allocated"], least)
            capture.lower_bounds.add(name)
        capture.usage[name], capture.usage_devices[name] = usage, device
    if (records["device"] >= 0).any():
        records = records[records["device"] >= 0]
    operators = capture.host[capture.host["kind"] == OPERATOR]
    names = names_around(operators, records["time"], records["lane"])
    capture.blocks = blocks_of(
        names, records["size"], records["time"], records["address"], records["device"]
    )
