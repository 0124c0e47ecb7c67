"""Kernels, memory and step times from the CSV files of torch_npu, MindSpore and msprof."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from trainprobe.formats.profiles.ascend_trace import type_in_name
from trainprobe.formats.profiles.csv_files import CsvFile
from trainprobe.formats.profiles.lanes import numbering
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.profile import BLOCK, COMMUNICATION, COMPUTE, KERNEL, UNKNOWN, USAGE, Capture

_KERNELS = {
    "name": ("Name", "Op Name"),
    "start": ("Start Time(us)", "Task Start Time(us)"),
    "duration": ("Duration(us)", "Task Duration(us)"),
    "type": ("Type", "OP Type"),
    "unit": ("Accelerator Core", "Task Type"),
    "step": ("Step Id", "Infer ID"),
    "device": ("Device_id",),
    "stream": ("Stream ID",),
    "cube": ("aic_cube_fops", "cube_fops"),
    "vector": ("aiv_vector_fops", "vector_fops"),
}
_BLOCKS = {
    "name": ("Name",),
    "size": ("Size(KB)",),
    "start": ("Allocation Time(us)",),
    "end": ("Release Time(us)",),
    "duration": ("Duration(us)",),
}
_USAGE = {
    "component": ("Component",),
    "time": ("Timestamp(us)",),
    "allocated": ("Total Allocated(MB)", "Total Allocated(KB)"),
    "reserved": ("Total Reserved(MB)", "Total Reserved(KB)"),
}
STEP_COLUMNS = {
    "computing": ("Computing",),
    "exposed": ("Communication(Not Overlapped)",),
    "communication": ("Communication",),
    "free": ("Free",),
    "step": ("Step",),
    "preparing": ("Preparing",),
}


def _rows(
    capture: Capture, paths: list[Path], columns: Mapping[str, Sequence[str]], required: int
) -> Iterator[tuple[CsvFile, dict[str, str]]]:
    for path in paths:
        file = CsvFile(path, columns, required)
        for row in file:
            yield file, row
        capture.warnings += file.warnings


def kernel_row(
    capture: Capture, start: int, end: int, name: str, kind: str, unit: str, lane: int
) -> tuple[int, ...]:
    """The first fields of a KERNEL."""
    text, unit = capture.texts, "" if unit == "N/A" else unit
    communicates = unit.upper() in ("HCCL", "COMMUNICATION") or (
        not unit and name.startswith("hcom")
    )
    kind = type_in_name(name) if kind in ("", "N/A") else kind
    work = COMMUNICATION if communicates else COMPUTE
    return start, end, text(name), lane, work, text(kind), text(unit)


def read_kernels(capture: Capture, paths: list[Path]) -> None:
    rows, lane_of, untimed = [], numbering(capture), Counter[str]()
    for file, row in _rows(capture, paths, _KERNELS, 3):
        get, start = row.get, file.time(row["start"])
        length = file.number(row["duration"], 1000)
        if start == UNKNOWN or length < 0:
            untimed[file.path.name] += 1
            continue
        stream = get("stream", "N/A")
        if stream.isdecimal():
            stream = f"Stream {stream}"
        else:
            stream = "Communication" if row["name"].startswith("hcom") else "Kernels"
        end, lane = start + length, lane_of("Ascend Hardware", stream)
        first = kernel_row(capture, start, end, row["name"], get("type", ""), get("unit", ""), lane)
        place = file.number(get("device", ""), missing=0) % 2**31, file.number(get("step", ""))
        flops = file.real(get("cube", "")), file.real(get("vector", ""))
        rows.append((*first, *place, UNKNOWN, UNKNOWN, *flops))
    capture.kernels = np.array(rows, KERNEL)
    capture.warnings += [
        f"{name} has no time for {count:,} of its kernels, which are left out"
        for name, count in untimed.items()
    ]


def read_blocks(capture: Capture, paths: list[Path]) -> None:
    rows = []
    for file, row in _rows(capture, paths, _BLOCKS, 3):
        start, end = file.time(row["start"]), file.time(row.get("end", ""))
        if "end" not in row and (duration := file.number(row.get("duration", ""), 1000, 0)):
            end = start + duration
        size = abs(file.number(row["size"], 1024, 0))
        rows.append((capture.texts(row["name"]), size, start, end or UNKNOWN))
    capture.blocks = np.array(rows, BLOCK)


def read_usage(capture: Capture, paths: list[Path]) -> None:
    rows = defaultdict(list)
    for file, row in _rows(capture, paths, _USAGE, 4):
        scale = 1 << (20 if "MB" in file.headers["allocated"] else 10)
        sizes = (min(file.number(row[name], scale), 2**62) for name in ("allocated", "reserved"))
        rows[row["component"]].append((file.time(row["time"]), *sizes))
    capture.usage = {
        name: np.array(sorted(own, key=lambda r: r[0]), USAGE) for name, own in rows.items()
    }


def read_steps(capture: Capture, paths: list[Path]) -> None:
    steps = {}
    for file, row in _rows(capture, paths, STEP_COLUMNS, 4):
        step = file.number(row.pop("step", ""))
        if step in steps:
            if len(capture.kernels):
                return
            raise TrainprobeError(
                f"{file.path} has a step more than once, as for several devices. "
                "Give the captures themselves."
            )
        steps[step] = {name: file.real(text) for name, text in row.items() if text}
    capture.given_steps = steps
