"""Kernels, memory and step times from the CSV files of torch_npu, MindSpore and msprof."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from trainprobe.formats.profiles.ascend_trace import type_in_name
from trainprobe.formats.profiles.csv_files import CsvFile
from trainprobe.formats.profiles.lanes import by_lane, numbering
from trainprobe.formats.profiles.shapes import inputs_of
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.profile import (
    BLOCK,
    COMMUNICATION,
    COMPUTE,
    KERNEL,
    UNKNOWN,
    USAGE,
    Capture,
    Inputs,
    Table,
)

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
    "shapes": ("Input Shapes",),
    "dtypes": ("Input Data Types",),
    "outputs": ("Output Shapes",),
    "cycles": ("aic_total_cycles",),
    "core time": ("aicore_time(us)",),
}
_BLOCKS = {
    "name": ("Name",),
    "size": ("Size(KB)",),
    "start": ("Allocation Time(us)",),
    "end": ("Release Time(us)",),
    "duration": ("Duration(us)",),
    "device": ("Device Type", "Device", "Device_id"),
}
_USAGE = {
    "component": ("Component",),
    "time": ("Timestamp(us)",),
    "allocated": ("Total Allocated(MB)", "Total Allocated(KB)"),
    "reserved": ("Total Reserved(MB)", "Total Reserved(KB)"),
    "device": ("Device Type", "Device", "Device_id"),
}
STEP_COLUMNS = {
    "computing": ("Computing",),
    "exposed": ("Communication(Not Overlapped)",),
    "communication": ("Communication",),
    "free": ("Free",),
    "step": ("Step",),
    "preparing": ("Preparing",),
    "device": ("Device_id",),
}
_STEP_PARTS = ("computing", "exposed", "communication", "free")
_MOST_PROBLEMS = 10
_CUBE_FLOP = 2 * 16**3  # a cube unit multiplies two 16 by 16 matrices in a cycle
_LONG_US = 20  # the table rounds times, which matters below this
# The units whose kernels have a count of each kind, where the capture has any.
_CUBES, _VECTORS = ("AI_CORE", "MIX_AIC"), ("AI_VECTOR_CORE", "MIX_AIV")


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


@lru_cache(4096)
def kernel_inputs(shapes: str, dtypes: str, outputs: str) -> Inputs:
    return inputs_of(shapes, dtypes, outputs=outputs)


def read_kernels(capture: Capture, paths: list[Path]) -> None:
    rows, lane_of, untimed, uncounted = [], numbering(capture), Counter[str](), 0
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
        place = _device(get("device", "")), file.number(get("step", ""))
        cube, vector = file.real(get("cube", "0")), file.real(get("vector", "0"))
        unit = get("unit", "").upper()
        uncounted += (cube is None and unit in _CUBES) or (vector is None and unit in _VECTORS)
        inputs = kernel_inputs(get("shapes", ""), get("dtypes", ""), get("outputs", ""))
        counts = cube or 0.0, vector or 0.0, capture.numbered(inputs), 0
        rows.append((*first, *place, UNKNOWN, UNKNOWN, *counts))
        if unit == "AI_CORE" and (time := file.real(get("core time", "")) or 0) > _LONG_US:
            rate = (file.real(get("cycles", "")) or 0) / time * 1e6  # of all its cores together
            capture.cube_flops = max(capture.cube_flops, rate * _CUBE_FLOP)
    capture.kernels = _on_devices(capture, np.array(rows, KERNEL), paths[0])
    _fill_steps(capture.kernels)
    capture.warnings += [
        f"{name} has no time for {count:,} of its kernels, which are left out"
        for name, count in untimed.items()
    ]
    if uncounted and (capture.kernels["cube"].any() or capture.kernels["vector"].any()):
        capture.other_warnings.append(
            f"{paths[0].name} has no FLOP count for {uncounted:,} of its kernels, "
            "so the rates are too low"
        )


def _device(text: str) -> int:
    """From `3` or `NPU:3`."""
    match = re.fullmatch(r"(?:\w+:)?(\d{1,9})(?:[.,]0*)?", text)
    return int(match[1]) if match else UNKNOWN


def _on_devices(capture: Capture, kernels: Table, path: Path) -> Table:
    """A kernel that names no device is on the only one, if there is only one."""
    is_unknown = kernels["device"] == UNKNOWN
    devices = np.unique(kernels["device"][~is_unknown])
    if len(devices) < 2:
        kernels["device"] = devices.max(initial=0)
    elif is_unknown.any():
        capture.warnings.append(
            f"{path.name} has no device for {is_unknown.sum():,} of its kernels, which are left out"
        )
        return np.compress(~is_unknown, kernels)
    return kernels


def _fill_steps(kernels: Table) -> None:
    """A kernel without a step, amid others that have one, is of the step that is running."""
    for rows in by_lane(kernels["device"]).values():
        rows = rows[np.argsort(kernels["start"][rows], kind="stable")]
        if len(known := np.flatnonzero(kernels["step"][rows] != UNKNOWN)):
            amid = np.arange(known[0], known[-1])
            latest = known[np.searchsorted(known, amid, "right") - 1]
            kernels["step"][rows[amid]] = kernels["step"][rows[latest]]


def read_blocks(capture: Capture, paths: list[Path]) -> None:
    rows = []
    for file, row in _rows(capture, paths, _BLOCKS, 3):
        start, end = file.time(row["start"]), file.time(row.get("end", ""))
        if end == UNKNOWN and start != UNKNOWN:
            duration = file.number(row.get("duration", ""), 1000)
            end = start + duration if duration > 0 else UNKNOWN
        size = None if file.real(row["size"]) is None else file.number(row["size"], 1024)
        rows.append((row["name"], size, start, end or UNKNOWN, _device(row.get("device", ""))))
    adopt_blocks(capture, rows, paths[0])


def adopt_blocks(capture: Capture, rows: Sequence[tuple[Any, ...]], path: Path) -> None:
    """Each row is as a BLOCK, but with a name, and with None for a missing size."""
    sized = [(capture.texts(n), abs(size), *rest) for n, size, *rest in rows if size is not None]
    capture.blocks = np.array(sized, BLOCK)
    if count := len(rows) - len(sized):
        capture.other_warnings.append(
            f"{path.name} has no size for {count:,} of its blocks, which are left out"
        )


def read_usage(capture: Capture, paths: list[Path]) -> None:
    rows = []
    for file, row in _rows(capture, paths, _USAGE, 4):
        sizes = (
            min(file.number(row[name], 1 << (20 if "MB" in file.headers[name] else 10)), 2**62)
            for name in ("allocated", "reserved")
        )
        place = row["component"], _device(row.get("device", ""))
        rows.append((*place, file.time(row["time"]), *sizes))
    adopt_usage(capture, rows, paths[0])


def adopt_usage(capture: Capture, rows: Sequence[tuple[Any, ...]], path: Path) -> None:
    """Each row has a component, a device and the fields of a USAGE, all UNKNOWN if missing."""
    grouped = defaultdict(list)
    has_devices = len({row[1] for row in rows} - {UNKNOWN}) > 1
    for component, device, *point in rows:
        grouped[component, device if has_devices else UNKNOWN].append(tuple(point))
    for (component, device), points in grouped.items():
        name = component if device == UNKNOWN else f"{component} NPU:{device}"
        usage = np.array(sorted(points, key=lambda point: point[0]), USAGE)
        # Some components never give what is allocated.
        key = "allocated" if (usage["allocated"] != UNKNOWN).any() else "reserved"
        is_whole = (usage["time"] != UNKNOWN) & (usage[key] != UNKNOWN)
        if is_whole.any():
            capture.usage[name], capture.usage_devices[name] = usage[is_whole], device
        if not is_whole.all():
            capture.lower_bounds.add(name)
            capture.other_warnings.append(
                f"{path.name} has no time or no total in {(~is_whole).sum():,} of its rows "
                f"for {name}, which are left out"
            )


def read_steps(capture: Capture, paths: list[Path]) -> None:
    rows = []
    for file, row in _rows(capture, paths, STEP_COLUMNS, len(_STEP_PARTS)):
        place = _device(row.pop("device", "")), file.number(row.pop("step", ""))
        rows.append((*place, {name: file.real(text) for name, text in row.items()}))
    adopt_steps(capture, rows, paths[0])


def adopt_steps(
    capture: Capture, rows: Sequence[tuple[int, int, Mapping[str, float | None]]], path: Path
) -> None:
    """Each row has a device, a step and its times. One that lacks a time is never read as 0."""
    devices, timed = {row[0] for row in rows}, set(capture.kernels["device"].tolist())
    # One device goes by its kernels' number, since not every file states it.
    only = min(timed or devices - {UNKNOWN} or {0})
    is_single = len(devices - {UNKNOWN}) < 2 and len(timed) < 2
    has_steps, problems = any(row[1] != UNKNOWN for row in rows), []
    given: dict[int, dict[int, dict[str, float]]] = {}
    for device, step, times in rows:
        device = only if is_single else device
        known = {name: time for name, time in times.items() if time is not None}
        lacks = [name for name in _STEP_PARTS if known.get(name, -1) < 0]
        lacks += ["step"] * (has_steps and step == UNKNOWN) + ["device"] * (device == UNKNOWN)
        row = "a row" if step == UNKNOWN else f"step {step}"
        if step in given.get(device, ()):
            if timed:
                return
            raise TrainprobeError(
                f"{path} has a step more than once, as for several ranks. "
                "Give the captures themselves."
            )
        if lacks and not (device in timed or (device == UNKNOWN and timed)):
            problems.append(f"{row} of {path.name} has no {STEP_COLUMNS[lacks[0]][0]}")
            continue
        given.setdefault(device, {})[step] = known
        is_first, is_shown = len(given[device]) == 1, device in timed and len(capture.host)
        if "preparing" in times.keys() - known.keys() and is_first and not is_shown:
            capture.warnings.append(
                f"{row} of {path.name} has no Preparing, so the time before its kernels is unknown"
            )
    if problems and not (given or timed):
        raise TrainprobeError(f"{problems[0]}, and no row of {path} is whole. Export it again.")
    capture.warnings += [f"{text}, and was left out" for text in problems[:_MOST_PROBLEMS]]
    capture.given_steps = given
