"""Writes one capture's derived files, in the vendor's forms and as Parquet."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainprobe.analysis.profile.calls import Calls
from trainprobe.analysis.profile.communication import (
    bandwidth,
    class_of,
    link_matrix,
    share,
    summed_transports,
)
from trainprobe.analysis.profile.kernels import launchers
from trainprobe.analysis.profile.ranks import RankProfile
from trainprobe.report.memory_database import write_memory_database
from trainprobe.report.tables import table_writer
from trainprobe.schema.profile import UNKNOWN, Capture, Collective, Transport
from trainprobe.store.atomic import write_text

FILE_NAMES = """
    step_trace_time.csv kernels.parquet communication.json communication_matrix.json flops.csv
    flops_summary.json operator_memory.csv memory_record.csv task_memory.db
""".split()
_STEP_TIMES = {
    "Computing": "computing_us",
    "Communication(Not Overlapped)": "exposed_communication_us",
    "Overlapped": "overlapped_us",
    "Communication": "communication_us",
    "Free": "free_us",
    "Stage": "stage_us",
    "Bubble": "bubble_us",
    "Communication(Not Overlapped and Exclude Receive)": "exposed_without_receives_us",
    "Preparing": "preparing_us",
}
_TRANSPORTS = ("RDMA", "HCCS", "PCIE", "SDMA", "SIO")
_LARGE_MEGABYTES = {"RDMA": 1.0}
_KINDS = ("compute", "communication", "copy")


def _write(path: Path, columns: Mapping[str, type], rows: Iterable[Sequence[Any]]) -> None:
    with table_writer(path, columns) as add_row:
        for row in rows:
            add_row(row)


def _write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1))


def write_step_times(folder: Path, ranks: Sequence[RankProfile], with_rank: bool) -> None:
    columns = {"Rank": int, "Device_id": int, "Step": int, **dict.fromkeys(_STEP_TIMES, float)}
    rows = [
        [r.rank, r.device, step.step, *(getattr(step, key) for key in _STEP_TIMES.values())]
        for r in ranks
        for step in r.steps or [r.total]
    ]
    first = int(not with_rank)
    _write(
        folder / "step_trace_time.csv",
        dict(list(columns.items())[first:]),
        (row[first:] for row in rows),
    )


def write_capture(folder: Path, capture: Capture, devices: Sequence[RankProfile]) -> None:
    """A file is written only where the capture has something for it."""
    write_step_times(folder, devices, with_rank=False)
    if len(capture.kernels):
        _write_kernels(folder, capture)
    if capture.collectives:
        _write_json(folder / "communication.json", _communication(capture.collectives))
    if matrix := _matrix(capture):
        _write_json(folder / "communication_matrix.json", matrix)
    if capture.kernels["cube"].any() or capture.kernels["vector"].any():
        _write_flops(folder, capture)
    _write_memory(folder, capture)
    if capture.memory_records is not None:
        write_memory_database(
            folder / "task_memory.db", capture.memory_records, capture.operator_names
        )


def _write_kernels(folder: Path, capture: Capture) -> None:
    texts, kernels = capture.texts.listed(), capture.kernels
    operators, scopes = launchers(Calls(capture), kernels)
    numbers = {"step": "step", "device": "device"} | {
        f"{name}_ns": name for name in ("start", "end", "launch")
    }
    names = {name: kernels[name] for name in ("name", "type", "unit")}
    names |= {"operator": operators, "scope": scopes}
    columns: dict[str, type] = {
        **dict.fromkeys(numbers, int),
        **dict.fromkeys(("kind", *names), str),
        **dict.fromkeys(("cube_flop", "vector_flop"), float),
    }
    values = [
        *(map(_known, kernels[name].tolist()) for name in numbers.values()),
        map(_KINDS.__getitem__, kernels["kind"].tolist()),
        *(map(texts.__getitem__, column.tolist()) for column in names.values()),
        *(kernels[name].tolist() for name in ("cube", "vector")),
    ]
    _write(folder / "kernels.parquet", columns, zip(*values, strict=True))


def _known(number: int) -> int | None:
    return None if number == UNKNOWN else number


def _step_key(step: int) -> str:
    return "step" if step == UNKNOWN else f"step{step}"


def _communication(collectives: Sequence[Collective]) -> dict[str, Any]:
    grouped: dict[str, dict[str, list[Collective]]] = defaultdict(
        lambda: {"p2p": [], "collective": []}
    )
    for each in collectives:
        grouped[_step_key(each.step)][class_of(each.type)].append(each)
    content: dict[str, Any] = {}
    for step, classes in grouped.items():
        content[step] = {name: {} for name in classes}
        for name, own in classes.items():
            for number, each in enumerate(own):
                key = f"{each.name}@{each.group}"
                is_unique = each.is_named_alike and key not in content[step][name]
                key = key if is_unique else f"{each.name}_{number}@{each.group}"
                content[step][name][key] = _blocks(
                    [each], {"Start Timestamp(us)": each.start / 1000}
                )
            if own:
                content[step][name]["Total Op Info"] = _blocks(own, {})
    return content


def _blocks(collectives: Sequence[Collective], times: dict[str, float]) -> dict[str, Any]:
    elapse = sum(each.end - each.start for each in collectives) / 1e6
    transit, wait, synchronisation = map(
        sum, zip(*(each.waits or (0, 0, 0) for each in collectives), strict=True)
    )
    named = {
        "Elapse": elapse,
        "Transit": transit,
        "Wait": wait,
        "Synchronization": synchronisation,
        "Idle": max(elapse - transit - wait, 0.0),
    }
    times |= {f"{name} Time(ms)": time for name, time in named.items()}
    times |= {
        "Wait Time Ratio": share(wait, transit),
        "Synchronization Time Ratio": share(synchronisation, transit),
    }
    transports = summed_transports(collectives)
    by_copy = [own for name, own in transports.items() if name != "RDMA"]
    transports["SDMA"] = Transport(
        sum(t.megabytes for t in by_copy), sum(t.milliseconds for t in by_copy)
    )
    rates = {}
    for name in _TRANSPORTS:
        own = transports.get(name, Transport())
        packets = sum(count for count, _ in own.sizes.values())
        large = sum(
            count
            for size, (count, _) in own.sizes.items()
            if size > _LARGE_MEGABYTES.get(name, 30.0)
        )
        rates[name] = {
            "Transit Size(MB)": own.megabytes,
            "Transit Time(ms)": own.milliseconds,
            "Bandwidth(GB/s)": bandwidth(own.megabytes, own.milliseconds),
            "Large Packet Ratio": round(large / packets, 4) if packets else 0,
            "Size Distribution": {str(size): list(entry) for size, entry in own.sizes.items()},
        }
    return {"Communication Time Info": times, "Communication Bandwidth Info": rates}


def _matrix(capture: Capture) -> dict[str, Any]:
    content: dict[str, Any] = defaultdict(
        lambda: {"p2p": defaultdict(dict), "collective": defaultdict(dict)}
    )
    for row in link_matrix(capture):
        transport, megabytes, milliseconds = row.link
        entry = {
            "Transport Type": transport,
            "Transit Size(MB)": megabytes,
            "Transit Time(ms)": milliseconds,
        }
        entry["Bandwidth(GB/s)"] = bandwidth(megabytes, milliseconds)
        if row.operation:
            entry["Op Name"] = row.operation
        operations = content[_step_key(row.step)][class_of(row.type)]
        operations[f"{row.type}-{row.pick}@{row.group}"][f"{row.source}-{row.target}"] = entry
    return content


def _write_flops(folder: Path, capture: Capture) -> None:
    kernels, texts = capture.kernels, capture.texts.listed()

    def work_and_rate(flop: float, nanoseconds: int) -> tuple[float, float]:
        return flop / 1e6, flop / nanoseconds if nanoseconds else 0.0

    names = [
        f"{what}(10^{power} {unit})"
        for unit in ("cube", "vector")
        for what, power in (("MFLOPs", 6), ("GFLOPS", 9))
    ]
    listed = kernels[["name", "start", "end", "cube", "vector"]].tolist()
    rows = (
        [texts[name], *work_and_rate(cube, b - a), *work_and_rate(vector, b - a)]
        for name, a, b, cube, vector in listed
    )
    _write(folder / "flops.csv", {"full_kernel_name": str, **dict.fromkeys(names, float)}, rows)
    time = int((kernels["end"] - kernels["start"]).sum())
    cube, vector = (work_and_rate(float(kernels[name].sum()), time) for name in ("cube", "vector"))
    _write_json(
        folder / "flops_summary.json",
        {
            "cube_FLOPs": cube[0],
            "vec_FLOPs": vector[0],
            "cube_FLOPS": cube[1],
            "vec_FLOPS": vector[1],
        },
    )


def _write_memory(folder: Path, capture: Capture) -> None:
    def exact(nanoseconds: int) -> str | None:
        """With a tab, as the vendor writes it, so that a spreadsheet keeps every digit."""
        return None if nanoseconds < 0 else f"{nanoseconds // 1000}.{nanoseconds % 1000:03d}\t"

    def lifetime(start: int, end: int) -> float | None:
        return None if UNKNOWN in (start, end) else (end - start) / 1000

    texts = capture.texts.listed()
    if len(capture.blocks):
        columns = {
            "Name": str,
            "Size(KB)": float,
            "Allocation Time(us)": str,
            "Release Time(us)": str,
            "Duration(us)": float,
        }
        _write(folder / "operator_memory.csv", columns, (
            [texts[name], size / 1024, exact(start), exact(end), lifetime(start, end)]
            for name, size, start, end, _ in capture.blocks.tolist()
        ))  # fmt: skip
    if capture.usage:
        columns = {
            "Component": str,
            "Timestamp(us)": str,
            "Total Allocated(MB)": float,
            "Total Reserved(MB)": float,
        }
        _write(folder / "memory_record.csv", columns, (
            [name, exact(time), *(None if size == UNKNOWN else size / 2**20 for size in sizes)]
            for name, usage in capture.usage.items() for time, *sizes in usage.tolist()
        ))  # fmt: skip
