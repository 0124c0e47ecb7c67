"""The vendor's communication.json and communication_matrix.json, nested by step or flat."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from trainprobe.formats.profiles.hccl import collective_named
from trainprobe.formats.text import read_text
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.profile import (
    UNKNOWN,
    Capture,
    Collective,
    Link,
    MatrixRow,
    Transport,
    collective_type,
)

MAX_BYTES = 512 << 20
_PICK = re.compile(r"(.*)-(top1|middle|bottom[123]|total)")
_ERRORS = (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError)


def step_number(text: object) -> int:
    digits = str(text).removeprefix("step")
    return int(digits) if digits.isdecimal() and len(digits) < 18 else UNKNOWN


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, MAX_BYTES), parse_float=Decimal)
    except (ValueError, RecursionError) as error:
        raise TrainprobeError(f"{path} is not valid JSON ({error}). Export it again.") from None


def _operations(path: Path) -> Iterator[tuple[int, str, Any]]:
    for key, value in read_json(path).items():
        if key.startswith("step"):
            for entries in value.values():
                yield from ((step_number(key), name, entry) for name, entry in entries.items())
        else:
            yield UNKNOWN, key, value


def _nanoseconds(time: Any, scale: int) -> int:
    if not abs(scaled := Decimal(time) * scale) < 2**62:  # rounding 1e999999 takes a minute
        raise ValueError("a time is out of range")
    return round(scaled)


def read_collectives(capture: Capture, paths: list[Path]) -> None:
    found = []
    try:
        for step, name, entry in (each for path in paths for each in _operations(path)):
            times = entry.get("Communication Time Info", {})
            if name.startswith("Total") or "Start Timestamp(us)" not in times:
                continue
            start = _nanoseconds(times["Start Timestamp(us)"], 1000)
            collective = collective_named(
                name, start, start + _nanoseconds(times["Elapse Time(ms)"], 10**6)
            )
            waits = [times.get(f"{key} Time(ms)") for key in ("Transit", "Wait", "Synchronization")]
            collective.step = step
            if None not in waits:
                collective.waits = float(waits[0]), float(waits[1]), float(waits[2])
            for transport, given in entry.get("Communication Bandwidth Info", {}).items():
                if given.get("Transit Size(MB)"):
                    sizes = {
                        float(size): (int(n), float(ms))
                        for size, (n, ms) in given.get("Size Distribution", {}).items()
                    }
                    collective.transports[transport] = Transport(
                        float(given["Transit Size(MB)"]), float(given["Transit Time(ms)"]), sizes
                    )
            found.append(collective)
    except _ERRORS as error:
        raise _unusable(paths[0], error) from None
    adopt_collectives(capture, found)


def adopt_collectives(capture: Capture, given: list[Collective]) -> None:
    """The vendor's details go to the operations that events show, whose times are exact."""
    waiting: dict[str, list[Collective]] = {}
    for collective in sorted(capture.collectives, key=lambda each: -each.start):
        waiting.setdefault(collective.name, []).append(collective)
    for collective in sorted(given, key=lambda each: each.start):
        if len(collective.transports) > 1:
            collective.transports.pop("SDMA", None)  # it repeats the bytes of the others
        if not 0 <= collective.start <= collective.end < 2**62:
            continue
        if waiting.get(collective.name):
            own = waiting[collective.name].pop()
            own.group = collective.group
            own.waits, own.transports = collective.waits, collective.transports
        else:
            capture.collectives.append(collective)


def read_matrix(capture: Capture, paths: list[Path]) -> None:
    rows = []
    try:
        for step, key, links in (each for path in paths for each in _operations(path)):
            for ends, given in links.items() if not key.startswith("Total") else ():
                link = Link(
                    str(given["Transport Type"]),
                    float(given["Transit Size(MB)"]),
                    float(given["Transit Time(ms)"]),
                )
                source, target = map(int, ends.split("-"))
                operation = str(given.get("Op Name") or given.get("op_name") or "")
                name, _, group = key.partition("@")
                rows.append(MatrixRow(step, name, "", group, source, target, link, operation))
    except _ERRORS as error:
        raise _unusable(paths[0], error) from None
    adopt_matrix(capture, rows)


def adopt_matrix(capture: Capture, rows: list[MatrixRow]) -> None:
    """`type` holds the vendor's key. The operations' names put right the types it misnames."""
    by_name = {(each.step, each.name): each for each in capture.collectives}
    by_name |= {(UNKNOWN, each.name): each for each in capture.collectives}
    types = {}
    for row in rows:
        if (match := _PICK.fullmatch(row.type)) and row.operation:
            types[match[1], row.group] = collective_type(row.operation)
    for row in rows:
        if match := _PICK.fullmatch(row.type):
            kind = types.get((match[1], row.group)) or collective_type(match[1])
            capture.given_matrix.append(row._replace(type=kind, pick=match[2]))
        elif collective := by_name.get((row.step, row.type)) or by_name.get((UNKNOWN, row.type)):
            collective.links[row.source, row.target] = row.link


def _unusable(path: Path, error: Exception) -> TrainprobeError:
    return TrainprobeError(
        f"{path} is not as the profiler writes it ({type(error).__name__}: {error!s:.200}). "
        "Export it again."
    )
