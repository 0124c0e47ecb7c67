"""Gathers a trace's events into compact tables. What they mean is decided once all are there."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from trainprobe.formats.profiles.frames import innermost_own
from trainprobe.formats.profiles.shapes import inputs_of
from trainprobe.formats.profiles.trace_stream import Batch, TraceStream
from trainprobe.numerics.intervals import Times
from trainprobe.schema.profile import FLOW, FREQUENCY, UNKNOWN, Capture, Lane, Mark, Table, blank

SPAN = np.dtype(
    [
        ("start", "i8"),
        ("end", "i8"),
        ("name", "i4"),
        ("lane", "i4"),
        ("cat", "i4"),
        ("link", "i8"),  # a correlation, or an operator's sequence number
        ("task", "i4"),
        ("inputs", "i4"),
        ("source", "i4"),
        ("bytes", "f4"),
    ]
)
_FLOW_END = np.dtype(
    [("id", "i8"), ("time", "i8"), ("name", "i4"), ("lane", "i4"), ("is_start", "?")]
)
MEMORY = np.dtype(
    [
        ("time", "i8"),
        ("lane", "i4"),
        ("address", "u8"),
        ("size", "i8"),
        ("allocated", "i8"),
        ("reserved", "i8"),
        ("device", "i4"),
    ]
)
DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime")
_CORRELATED = {*DEVICE_CATEGORIES, *LAUNCH_CATEGORIES, "Kernel", "Memcpy", "Memset", "Runtime"}
_OPERATORS = {"cpu_op", "Operator", "operator"}
_REPEATED_FLOWS = {"ac2g", "async_gpu", "async"}  # they say what `correlation` does
_STEP = "ProfilerStep#"
_KEYS = ("distributedInfo", "baseTimeNanoseconds", "deviceProperties", "trainprobe")
_NULL = msgspec.Raw(b"null")
_KEY = attrgetter("ph", "cat", "name", "pid", "tid")
_REPEATED, _NO_SPAN, _PLAIN, _OPERATES, _CORRELATES, _COMMUNICATES, _DESCRIBED = range(7)  # roles
_MOST = 2**62
_Size = Annotated[int, msgspec.Meta(gt=-_MOST, lt=_MOST)]
_Device = Annotated[int, msgspec.Meta(gt=-(2**31), lt=2**31)]
T = TypeVar("T")


class _Launch(msgspec.Struct, gc=False):
    correlation: int = UNKNOWN
    bytes: float = 0.0


class _Operator(msgspec.Struct, gc=False):
    dims: msgspec.Raw = msgspec.field(name="Input Dims", default=_NULL)
    types: msgspec.Raw = msgspec.field(name="Input type", default=_NULL)
    values: msgspec.Raw = msgspec.field(name="Concrete Inputs", default=_NULL)
    strides: msgspec.Raw = msgspec.field(name="Input Strides", default=_NULL)
    stack: str = msgspec.field(name="Call stack", default="")
    sequence: int = msgspec.field(name="Sequence number", default=UNKNOWN)


class _Memory(msgspec.Struct, gc=False):
    size: _Size | None = msgspec.field(name="Bytes", default=None)
    address: int | None = msgspec.field(name="Addr", default=None)
    allocated: Any = msgspec.field(name="Total Allocated", default=None)
    reserved: Any = msgspec.field(name="Total Reserved", default=None)
    kind: Any = msgspec.field(name="Device Type", default=None)
    device: _Device | None = msgspec.field(name="Device Id", default=None)


def _decoded(events: list[Any], kind: type[T]) -> list[T]:
    """Their arguments, with the defaults for those that are damaged."""
    try:
        text = b"[%b]" % b",".join([event.args for event in events])
        return msgspec.json.decode(text, type=list[kind])  # type: ignore[valid-type]
    except (ValueError, RecursionError):
        if (half := len(events) // 2) == 0:
            return [kind()]
        return _decoded(events[:half], kind) + _decoded(events[half:], kind)


def _bounded(numbers: list[Any]) -> list[Any]:
    if numbers and not -(2**63) < min(numbers) <= max(numbers) < 2**63:
        return [number if abs(number) < 2**63 else UNKNOWN for number in numbers]
    return numbers


class TraceEvents:
    def __init__(self, capture: Capture) -> None:
        self._capture, self._text = capture, capture.texts
        self._lanes: dict[tuple[int | str, int | str], int] = {}
        self._names: dict[tuple[int | str, int | str | None], str] = {}  # of processes and threads
        # These grow in place. Many small arrays, joined at the end, would take twice the memory.
        self._tables = {kind: bytearray() for kind in (SPAN, _FLOW_END, MEMORY)}
        self._count = 0
        self._inputs: dict[bytes, int] = {}  # by their text
        self._frequencies: list[tuple[int, float, int]] = []
        self.arguments: dict[int, dict[str, Any]] = {}  # of communication, by span
        self.labels: dict[int | str, str] = {}  # of processes
        self.keys: dict[str, Any] = {}

    def read(self, paths: list[Path]) -> None:
        for path in paths:
            stream = TraceStream(path)
            for batch in stream:
                self._add(batch)
            self._capture.warnings += stream.warnings
            self.keys = {name: stream.key(name) for name in _KEYS}
        self.spans, self._ends, self.memory = (
            np.frombuffer(table, kind) for kind, table in self._tables.items()
        )
        self.frequencies = np.array(self._frequencies, FREQUENCY)  # with lanes for devices
        base, self.base = self.keys.get("baseTimeNanoseconds"), 0
        if isinstance(base, int) and 0 < base < 2**61 and self.spans["start"].max(initial=0) < base:
            for times in (
                self.spans["start"],
                self.spans["end"],
                self._ends["time"],
                self.memory["time"],
            ):
                times += base
            self.base = base
        self.pids, self.tids = [pid for pid, _ in self._lanes], [tid for _, tid in self._lanes]
        self._capture.lanes += [
            Lane(
                self._names.get((pid, None), f"process {pid}"),
                self._names.get((pid, tid), f"thread {tid}"),
            )
            for pid, tid in self._lanes
        ]

    def of_category(self, *names: str) -> Any:
        numbers = [
            number
            for text, number in self._text.numbers.items()
            if len(text) < 32 and text.lower() in names
        ]
        return np.isin(self.spans["cat"], numbers)

    def named(self, fits: Callable[[str], object]) -> Any:
        return np.array([bool(fits(text)) for text in self._text.numbers])[self.spans["name"]]

    def marks(self) -> list[Mark]:
        steps = {
            number: text[len(_STEP) :]
            for text, number in self._text.numbers.items()
            if text.startswith(_STEP)
        }
        chosen = self.spans[
            np.isin(self.spans["name"], list(steps)) & ~self.of_category("gpu_user_annotation")
        ]
        listed = chosen[["name", "start", "end"]].tolist()
        return [
            Mark(int(steps[name]), start, end)
            for name, start, end in listed
            if steps[name].isdecimal() and len(steps[name]) < 18
        ]

    def flows(self) -> Table:
        """An end may have no partner, and an id may come back in a later file."""
        ends = self._ends[
            np.lexsort(
                (self._ends["time"], ~self._ends["is_start"], self._ends["id"], self._ends["name"])
            )
        ]
        starts = np.maximum.accumulate(np.where(ends["is_start"], np.arange(len(ends)), 0))
        first = ends[starts]
        paired = (
            ~ends["is_start"]
            & first["is_start"]
            & (first["id"] == ends["id"])
            & (first["name"] == ends["name"])
        )
        flows = blank(FLOW, int(paired.sum()))
        flows["name"] = ends["name"][paired]
        flows["from"], flows["from_lane"] = first["time"][paired], first["lane"][paired]
        flows["to"], flows["to_lane"] = ends["time"][paired], ends["lane"][paired]
        return flows

    def _add(self, batch: Batch) -> None:
        events, starts, ends = batch
        # Most events of a batch have the name and the place of another, so each is looked at once.
        keys = list(map(_KEY, events))
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        alike = np.fromiter(map(numbers.__getitem__, keys), np.int32, len(keys))
        table = np.array([self._described(*key) for key in numbers], np.int32).reshape(-1, 4)
        roles, chosen = table[alike, 0], np.flatnonzero(table[alike, 0] >= _PLAIN)
        spans = np.zeros(len(chosen), SPAN)
        spans["start"], spans["end"], spans["link"] = starts[chosen], ends[chosen], UNKNOWN
        spans["name"], spans["cat"], spans["lane"] = table[alike[chosen], 1:].T

        def of_role(*wanted: int) -> tuple[Times, list[Any]]:
            rows = np.flatnonzero(np.isin(roles[chosen], wanted))
            return rows, [events[n] for n in chosen[rows].tolist()]

        rows, launches = of_role(_CORRELATES, _COMMUNICATES)
        given = _decoded(launches, _Launch)
        spans["link"][rows] = _bounded([each.correlation for each in given])
        spans["bytes"][rows] = _bounded([each.bytes for each in given])
        self._add_operators(spans, *of_role(_OPERATES))
        for row, event in zip(*of_role(_COMMUNICATES, _DESCRIBED), strict=True):
            arguments, index = _arguments(event.args), self._count + int(row)
            if "Task Type" in arguments:
                spans["task"][row] = self._text(str(arguments["Task Type"]) or "Other")
            elif "link type" in arguments:
                self.arguments[index] = {key: arguments.get(key) for key in _OF_TASKS}
            elif event.cat or "count" in arguments:
                self.arguments[index] = arguments
        self._tables[SPAN] += spans.tobytes()
        self._count += len(spans)
        others = np.flatnonzero(roles == _NO_SPAN)
        self._add_others(
            zip([events[n] for n in others.tolist()], starts[others].tolist(), strict=True)
        )

    def _described(
        self, phase: str, cat: str, name: str, pid: int | str, tid: int | str
    ) -> tuple[int, int, int, int]:
        """An event's role, and a span's numbers."""
        if phase != "X":
            return _REPEATED if cat in _REPEATED_FLOWS else _NO_SPAN, 0, 0, 0
        if cat in _CORRELATED:
            role = _COMMUNICATES if "ccl" in name else _CORRELATES
        elif not cat or name.startswith("gloo:"):
            role = _DESCRIBED
        else:
            role = _OPERATES if cat in _OPERATORS else _PLAIN
        lane = self._lanes.setdefault((pid, tid), len(self._lanes))
        return role, self._text(name), self._text(cat), lane

    def _add_operators(self, spans: Table, rows: Times, events: list[Any]) -> None:
        given = _decoded(events, _Operator)
        spans["link"][rows] = _bounded([each.sequence for each in given])
        spans["inputs"][rows] = [
            0 if each.dims is _NULL else self._numbered(each) for each in given
        ]
        spans["source"][rows] = [
            self._text(innermost_own(each.stack.split(";"))) if each.stack else 0 for each in given
        ]

    def _numbered(self, given: _Operator) -> int:
        text = b",".join((given.dims, given.types, given.values, given.strides))
        if (number := self._inputs.get(text)) is None:
            try:
                number = self._capture.numbered(inputs_of(*msgspec.json.decode(b"[%b]" % text)))
            except (ValueError, RecursionError):
                number = 0
            self._inputs[text] = number
        return number

    def _add_others(self, events: Iterable[tuple[Any, int]]) -> None:
        flows, memory, lanes = [], [], self._lanes
        for event, time in events:
            if event.name == "[memory]":
                memory.append((event, time))
            elif event.ph in ("s", "f"):
                number = (
                    event.id
                    if isinstance(event.id, int) and abs(event.id) < 2**63
                    else hash(event.id)
                )
                lane = lanes.setdefault((event.pid, event.tid), len(lanes))
                flows.append((number, time, self._text(event.cat), lane, event.ph == "s"))
            elif event.ph == "M" and event.name in ("process_name", "thread_name"):
                key = event.pid, event.tid if event.name == "thread_name" else None
                self._names[key] = str(_arguments(event.args).get("name", ""))
            elif event.ph == "M" and event.name == "process_labels":
                self.labels[event.pid] = str(_arguments(event.args).get("labels", ""))
            elif event.ph == "C" and event.name == "AI Core Freq":
                value = _arguments(event.args).get("MHz")
                if isinstance(value, int | float) and 0 < value < 1e6:
                    lane = lanes.setdefault((event.pid, event.tid), len(lanes))
                    self._frequencies.append((time, value, lane))
        self._tables[_FLOW_END] += np.array(flows, _FLOW_END).tobytes()
        self._add_memory(memory)

    def _add_memory(self, events: list[tuple[Any, int]]) -> None:
        """Without an address, a release is paired with an allocation of its size."""
        rows, lanes = [], self._lanes
        changes = _decoded([event for event, _ in events], _Memory)
        for (event, time), (size, address, allocated, reserved, kind, device) in zip(
            events, map(msgspec.structs.astuple, changes), strict=True
        ):
            if size is not None:
                key = event.pid, str(event.tid)  # as older traces give it for spans
                lane = lanes.setdefault(key if key in lanes else (event.pid, event.tid), len(lanes))
                address = abs(size) if address is None else address % 2**64
                allocated = allocated if type(allocated) is int and allocated < _MOST else UNKNOWN
                reserved = reserved if type(reserved) is int and reserved < _MOST else UNKNOWN
                device = -(kind == 0) if device is None else device
                rows.append(
                    (time, lane, address, size, max(allocated, -1), max(reserved, -1), device)
                )
        self._tables[MEMORY] += np.array(rows, MEMORY).tobytes()


_OF_TASKS = ("src rank", "dst rank", "size(Byte)", "link type", "transport type")


def _arguments(raw: msgspec.Raw) -> dict[str, Any]:
    try:
        arguments = msgspec.json.decode(raw)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def look_up(keys: Times, wanted: Times) -> Times:
    """Where each of `wanted` is among `keys`, or UNKNOWN."""
    if not len(keys):
        return np.full(len(wanted), UNKNOWN)
    order = np.argsort(keys, kind="stable")
    found = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where(keys[found] == wanted, found, UNKNOWN)


def as_table(spans: Table, rows: Times, dtype: np.dtype[np.void], kinds: Any) -> Table:
    table = blank(dtype, len(rows))
    for name in set(dtype.names or ()).intersection(SPAN.names or ()):
        table[name] = spans[name][rows]
    table["kind"] = kinds
    return table
