"""What one of msprobe's monitors asks of a step, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trainprobe.capture.options import Spans
from trainprobe.schema.history import Key

OPS = ("norm", "min", "max", "mean", "nans", "zeros")
Names = tuple[str, ...]
EVERYTHING: Names = ("*",)


@dataclass(frozen=True)
class Request:
    """Names are patterns, and may begin with a virtual stage: `0:decoder.layers.3`."""

    measures: frozenset[str] = frozenset()  # those of trainprobe's monitor
    targets: Names = ()  # parameters, or modules with all inside them; none stands for all
    forward: Names = ()
    backward: Names = ()
    linear: Names = ()
    attention: Names = ()
    is_batch_first: bool = False  # of queries and keys
    inputs_first: bool = False  # their rows precede those of inner modules
    with_stacks: bool = False
    earlier_moments: bool = False  # as they are before the update
    each_micro_batch: bool = False
    counts_nans: bool = False
    eps: Mapping[str, float] = field(default_factory=dict)  # for each kind whose zeros count


class Record(NamedTuple):
    key: Key
    stage: int
    name: str  # without the stage
    values: dict[str, float]  # none for a gradient that did not come
    shape: list[int] | None = None
    dtype: str = ""


@dataclass(frozen=True)
class Schedule:
    ranks: Spans
    start: int
    stop: int | None
    interval: int
    times: int
    per_file: int

    def wants(self, step: int, rank: int, collected: int) -> bool:
        is_inside = step >= self.start and (self.stop is None or step < self.stop)
        is_due = is_inside and (step - self.start) % self.interval == 0
        return is_due and rank in self.ranks and collected < self.times

    def span_of(self, step: int) -> str:
        """The steps of the file that holds this one."""
        first = step - (step - self.start) % (self.interval * self.per_file)
        return f"{first}-{first + (self.per_file - 1) * self.interval}"
