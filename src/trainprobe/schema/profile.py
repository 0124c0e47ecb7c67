"""One rank's profile, whichever tool took it. Times are integer nanoseconds."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

UNKNOWN = -1
Table = NDArray[np.void]

COMPUTE, COMMUNICATION, COPY = range(3)  # kinds of work on a device
OPERATOR, SCOPE, RUNTIME, OTHER, PYTHON = range(5)  # kinds of span on the host

_SPAN = [("start", "i8"), ("end", "i8"), ("name", "i4"), ("lane", "i4"), ("kind", "i1")]
# `source` is the program's own frame that a span is, or whose stack it carries.
HOST = np.dtype([*_SPAN, ("inputs", "i4"), ("source", "i4")])
KERNEL = np.dtype(
    [
        *_SPAN,
        *(("type", "i4"), ("unit", "i4"), ("device", "i4"), ("step", "i8")),
        *(("launch", "i8"), ("launch_lane", "i4"), ("cube", "f8"), ("vector", "f8")),
        *(("inputs", "i4"), ("bytes", "f4")),  # of Ascend's kernels, and of copies
    ]
)
FLOW = np.dtype(
    [("name", "i4"), ("from", "i8"), ("from_lane", "i4"), ("to", "i8"), ("to_lane", "i4")]
)
BLOCK = np.dtype(  # its ends and its device may be UNKNOWN
    [("name", "i4"), ("size", "i8"), ("start", "i8"), ("end", "i8"), ("device", "i4")]
)
USAGE = np.dtype([("time", "i8"), ("allocated", "i8"), ("reserved", "i8")])
FREQUENCY = np.dtype([("time", "i8"), ("megahertz", "f8"), ("device", "i4")])
Shape = tuple[int, ...]
BACKWARD_FLOW = "fwdbwd"  # from an operator to its node in backward

# Longest first, so that reduce-scatter is not taken for a reduce.
_COLLECTIVES = sorted(
    "allreduce allgatherv allgather reducescatterv reducescatter alltoallvc alltoallv alltoall "
    "broadcast reduce gather scatter barrier batchsendrecv sendrecv send receive recv".split(),
    key=len,
    reverse=True,
)
RECEIVING = ("receive", "batchsendrecv", "sendrecv")


def collective_type(name: str) -> str:
    """From the operation's own name, without the scopes before it."""
    own = name.partition("@")[0].partition("(")[0].rpartition("/")[2]
    own = re.sub(r"[_\-\s]", "", own.lower())
    found = next((word for word in _COLLECTIVES if word in own), "other")
    return "receive" if found == "recv" else found


def is_point_to_point(kind: str) -> bool:
    return kind in ("send", *RECEIVING)


def blank(dtype: np.dtype[np.void], count: int = 0) -> Table:
    table = np.zeros(count, dtype)
    for name in {"step", "launch", "launch_lane"}.intersection(dtype.names or ()):
        table[name] = UNKNOWN
    return table


class Lane(NamedTuple):
    process: str
    thread: str


class Inputs(NamedTuple):
    """Of a call, by the position of its arguments."""

    shapes: tuple[Shape, ...] = ()
    dtypes: tuple[str, ...] = ()  # empty for what is no tensor
    elements: tuple[int, ...] = ()  # in memory
    scalars: tuple[str, ...] = ()  # as printed, where the capture has them
    outputs: tuple[Shape, ...] = ()  # only Ascend's kernels have them


class Link(NamedTuple):
    transport: str
    megabytes: float
    milliseconds: float


@dataclass
class Transport:
    megabytes: float = 0.0
    milliseconds: float = 0.0
    sizes: dict[float, tuple[int, float]] = field(default_factory=dict)  # MB to count and ms


@dataclass
class Collective:
    """One communication operation. Ranks in `links` are local to the group."""

    name: str
    type: str
    start: int
    end: int
    group: str = ""
    step: int = UNKNOWN
    size: int = 0  # bytes that the program passed
    waits: tuple[float, float, float] | None = None  # transit, wait and synchronisation, in ms
    transports: dict[str, Transport] = field(default_factory=dict)
    links: dict[tuple[int, int], Link] = field(default_factory=dict)
    is_named_alike: bool = True  # on every rank of its group


class MatrixRow(NamedTuple):
    step: int
    type: str
    pick: str
    group: str
    source: int
    target: int
    link: Link
    operation: str


class Mark(NamedTuple):
    step: int
    start: int
    end: int
    is_on_host: bool = True


class Texts:
    """Numbers the strings of a capture. 0 is the empty one."""

    def __init__(self) -> None:
        self.numbers = {"": 0}
        self.redacted: dict[int, str] = {}

    def __call__(self, text: str) -> int:
        return self.numbers.setdefault(text, len(self.numbers))

    def listed(self) -> list[str]:
        texts = list(self.numbers)
        for number, text in self.redacted.items():
            texts[number] = text
        return texts


@dataclass
class Capture:
    path: Path
    is_ascend: bool = True
    rank: int | None = None
    texts: Texts = field(default_factory=Texts)
    lanes: list[Lane] = field(default_factory=list)
    kernels: Table = field(default_factory=lambda: blank(KERNEL))
    host: Table = field(default_factory=lambda: blank(HOST))
    flows: Table = field(default_factory=lambda: blank(FLOW))  # from host to host
    inputs: dict[Inputs, int] = field(default_factory=lambda: {Inputs(): 0})  # to their numbers
    module_paths: dict[str, str] = field(default_factory=dict)  # by the profiler's names
    plain_step_us: float | None = None  # of steps that ran without the profiler
    python_slowdown: float = 1.0  # of the interpreter under the profiler, where it was measured
    device_names: dict[int, str] = field(default_factory=dict)
    cube_flops: float = 0.0  # the most that an NPU's cube units can do in 16 bits, if it shows
    frequencies: Table = field(default_factory=lambda: blank(FREQUENCY))  # of its AI cores
    marks: list[Mark] = field(default_factory=list)
    lost_steps: set[int] = field(default_factory=set)  # marked, but their kernels are missing
    collectives: list[Collective] = field(default_factory=list)
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)  # their global ranks
    blocks: Table = field(default_factory=lambda: blank(BLOCK))
    usage: dict[str, Table] = field(default_factory=dict)  # by component
    usage_devices: dict[str, int] = field(default_factory=dict)  # of those components that say
    lower_bounds: set[str] = field(default_factory=set)  # components that lack some totals
    memory_records: Table | None = None  # msprof's raw ones
    operator_names: dict[int, str] = field(default_factory=dict)  # by their hashes there
    # What the vendor derived, for devices whose events are missing: by device and step, in us.
    given_steps: dict[int, dict[int, dict[str, float]]] = field(default_factory=dict)
    given_matrix: list[MatrixRow] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Of figures other than times, so they rule out no comparison of steps.
    other_warnings: list[str] = field(default_factory=list)
    is_partial: bool = False  # some of its events are lost

    def numbered(self, inputs: Inputs) -> int:
        return self.inputs.setdefault(inputs, len(self.inputs))
