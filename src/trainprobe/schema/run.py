"""A run as analyses see it, whatever it was read from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from trainprobe.schema.columns import Columns, columns_of
from trainprobe.schema.records import (
    NONE,
    Call,
    Check,
    Header,
    Kind,
    Note,
    Rows,
    SavedTensor,
    Share,
    Signature,
    Spec,
    StackFrame,
    StepEnd,
    Tables,
    Tokens,
    Transfer,
    Update,
    Value,
)

# The attribute under which DDP, FSDP, torch.compile and checkpointing keep what they wrap.
WRAPPER_NAMES = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def bare_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPER_NAMES)


def spellings(path: str) -> list[str]:
    """What patterns know a path by: itself, and without its wrappers, from the outermost on.

    What a wrapper keeps has no other spelling, since that would be the wrapper's own path.
    """
    found, parts = [path], path.split(".")
    while parts[-1] not in WRAPPER_NAMES and not WRAPPER_NAMES.isdisjoint(parts):
        parts.remove(next(part for part in parts if part in WRAPPER_NAMES))
        found.append(".".join(parts))
    return found


@dataclass
class Step:
    number: int
    rank: int
    tables: Tables
    load: Callable[[SavedTensor], NDArray[Any]]
    values: list[Value] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    tensors: dict[int, SavedTensor] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    checks: dict[int, Check] = field(default_factory=dict)
    transfers: list[Transfer] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)
    replicas: list[tuple[int, int]] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    tokens: list[Tokens] = field(default_factory=list)
    rows: list[Rows] = field(default_factory=list)
    lockstep: dict[str, int] = field(default_factory=dict)
    end: StepEnd | None = None  # None: the step was cut short
    # Of another tool: its operators are calls of the framework's functions, not all of them seen.
    is_dump: bool = False
    labels: list[str] = field(default_factory=list)  # that tool's name for each call
    call_numbers: list[int] = field(default_factory=list)  # in the run, if calls were left out
    is_flat: bool = False  # its calls are to be paired without regard to their modules
    # The same calls and values, if they were read from a run's file. Then none of them changes.
    stored_columns: Columns | None = field(default=None, compare=False, repr=False)

    def columns(self) -> Columns:
        return self.stored_columns or columns_of(self.calls, self.values)

    def signature(self, call: int) -> Signature:
        return self.tables.signatures[self.calls[call].signature]

    def spec(self, value: int) -> Spec:
        return self.tables.specs[self.values[value].spec]

    def size(self, value: int) -> int:
        return math.prod(self.spec(value).shape)

    def module_path(self, call: int) -> str:
        module = self.calls[call].module
        return "" if module == NONE else self.tables.modules[module].path

    def stack(self, call: int) -> list[StackFrame]:
        """Innermost first."""
        frames, index = [], self.calls[call].place
        while index != NONE:
            frames.append(self.tables.places[index])
            index = frames[-1].caller
        return frames

    def saved(self, value: int) -> SavedTensor | None:
        return self.tensors.get(value) or self.tensors.get(self.values[value].same)

    def tensor(self, value: int) -> NDArray[Any] | None:
        """The full contents of a value, if they were saved."""
        saved = self.saved(value)
        return None if saved is None else self.load(saved).reshape(self.spec(value).shape)

    def producers(self) -> list[int]:
        """For each value, the call that computed it."""
        producers: list[int] = self.columns().producers().tolist()
        return producers

    def is_root_call(self, call: int) -> bool:
        """Whether this enters or leaves a model, as opposed to one of its inner modules."""
        record, kind = self.calls[call], self.signature(call).kind
        if kind == Kind.EXIT:
            record = self.calls[record.scope]
        return kind in (Kind.ENTER, Kind.EXIT) and record.scope == NONE and not record.flags


@dataclass(frozen=True)
class Status:
    """How much one rank recorded. Damage shows only once its steps have been read."""

    header: Header
    step_numbers: list[int]
    problem: str  # why it is incomplete; empty if it is whole
    notes: Sequence[Note] = ()
    has_ended: bool = True  # by itself, as opposed to killed or still running


class Process(Protocol):
    """What one rank recorded. Until it is read it is small, and can be sent to a worker."""

    path: Path
    header: Header

    @property
    def status(self) -> Status: ...

    @property
    def problem(self) -> str: ...

    @property
    def notes(self) -> Sequence[Note]: ...

    @property
    def tables(self) -> Tables: ...

    @property
    def step_numbers(self) -> list[int]: ...

    @property
    def size(self) -> int:
        """In bytes, as a measure of the work to read it."""

    def step(self, number: int) -> Step: ...

    def unread(self) -> "Process":
        """A twin, whose memory is freed when it is dropped."""


@dataclass(frozen=True)
class Run:
    path: Path
    processes: Mapping[int, Process]
    problems: tuple[str, ...] = ()  # of the run as a whole, such as a missing rank
    # Reported by whoever has read a rank's steps, so that it need not be opened here.
    statuses: dict[int, Status] = field(default_factory=dict)

    @property
    def is_dump(self) -> bool:
        return any(
            "format" in process.header.options for process in list(self.processes.values())[:1]
        )

    @property
    def world_size(self) -> int:
        return next((process.header.world_size for process in self.processes.values()), 1)

    def status_of(self, rank: int) -> Status:
        return self.statuses.get(rank) or self.processes[rank].status

    def step(self, rank: int, number: int) -> Step:
        return self.processes[rank].unread().step(number)


def nothing_saved(saved: SavedTensor) -> NDArray[Any]:
    """The `load` of a step that lists no tensors."""
    raise LookupError("this step has no saved tensors")
