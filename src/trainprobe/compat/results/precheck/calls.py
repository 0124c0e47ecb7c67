"""A dump's API calls, and what the command and its worker processes say about them."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainprobe.compat.results.items import items_of
from trainprobe.formats.msprobe.entries import JsonEntries
from trainprobe.formats.msprobe.names import BACKWARD, FORWARD, parse_name
from trainprobe.replay.jobs import Job
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE, Check

PASS, WARNING, ERROR, SKIP = "pass", "warning", "error", "SKIP"
RESULTS = ("passed", "exempt", "unchecked", "failed")  # of a check, the worst last
_STATUSES = {"passed": PASS, "failed": ERROR}


@dataclass
class ApiCall:
    name: str  # such as `Functional.softmax.0`
    api: str
    dump: Path
    forward: dict[str, Any]
    backward: dict[str, Any] | None = None

    @property
    def directions(self) -> tuple[str, ...]:
        return (FORWARD, BACKWARD) if self.backward else (FORWARD,)

    @property
    def file_name(self) -> str:
        """A name from a dump must not lead to another folder."""
        return re.sub(r"[^\w.]|^\.", "_", self.name, flags=re.ASCII)[:150]

    def likeness(self) -> Hashable:
        """Equal for calls that differ only in their tensors' values."""
        items = items_of(self.name, self.forward)
        described = ((i.key, i.dtype, i.shape, i.is_scalar and str(i.statistics)) for i in items)
        return self.api, self.directions, *described


@dataclass(frozen=True)
class Way:
    """How a worker is to run a call."""

    device: str = "0"  # a name, or the number of whichever accelerator there is
    imports: tuple[str, ...] = ()
    seed: int = 1234
    saved_inputs: bool | None = None  # None: where the dump has them
    keep: Path | None = None  # the folder for the recordings and tensors of failed calls
    keep_all: bool = False


@dataclass
class Output:
    """One result on the device, beside the same from the CPU in the next higher precision."""

    index: int
    bench_dtype: str
    dtype: str
    shape: tuple[int, ...]
    metrics: dict[str, float]
    is_finite: bool
    bench_is_finite: bool
    bench_peak: float


@dataclass
class Half:
    """The forward or the backward pass of a call. `check` is that of its worst operator."""

    check: Check
    operator: str = ""
    dtype: str = ""
    job: Job | None = None
    outputs: list[Output] = field(default_factory=list)
    remark: str = ""

    @property
    def status(self) -> str:
        return _STATUSES.get(self.check.result, SKIP)


@dataclass
class Replayed:
    call: str
    halves: dict[str, Half]
    device: str = ""
    is_generated: bool = False


def skipped(call: ApiCall, reason: str, result: str = "unchecked") -> Replayed:
    check = Check(NONE, result, reason=reason)
    return Replayed(call.name, {direction: Half(check) for direction in call.directions})


def read_calls(file: Path) -> tuple[list[ApiCall], str]:
    """The calls, and why the file ended early."""
    entries, calls = JsonEntries(file, "data"), dict[str, ApiCall]()
    for text, entry in entries:
        name = parse_name(text)
        if name.is_module or not isinstance(entry, dict):
            continue
        short = text.removesuffix(f".{name.direction}")
        if name.direction == FORWARD:
            calls[short] = ApiCall(short, name.name, file, entry)
        elif name.direction == BACKWARD and short in calls:
            calls[short].backward = entry
    if (framework := str(entries.header.get("framework"))).lower().startswith("mind"):
        raise TrainprobeError(
            f"{file} is a dump of {framework}, whose calls cannot be run again here. "
            "Check it with msprobe."
        )
    if not calls:
        raise TrainprobeError(
            f"{file} holds no forward call of an API. Dump with the level L1 or mix."
        )
    return list(calls.values()), entries.problem


def tensors_in(value: Any) -> Iterator[dict[str, Any] | None]:
    """The tensors and the nulls of a dumped value, in their order."""
    if value is None or (isinstance(value, dict) and "shape" in value and "dtype" in value):
        yield value
    elif isinstance(value, list):
        for inner in value:
            yield from tensors_in(inner)
