"""What is known of the difference between two runs' values, and how large it may be."""

import math
from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct

from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import FLOOR
from trainprobe.schema.records import NONE

Pair = tuple[int, int]  # of calls or of values: the reference's and the suspect's
Key = tuple[bytes, bytes]  # the hashes of a pair of values, which all their copies share
Excesses = tuple[int, ...]  # indices into `Trace.excesses`

RUNS = "reference", "suspect"  # by side
EARLIER = 0  # the index of the excess that stands for the first cause in an earlier step
_MOST_EXCESSES = 6  # that one value carries; the oldest are kept


class Route(IntEnum):
    """How a value is connected to the last one that was compared. The loosest wins."""

    MEASURED = 0  # through views and casts at most
    SOURCE = 1  # it is data or a weight, equal up to a cast
    COMPUTED = 2  # through calls that have no counterpart
    OPAQUE = 3  # through calls that were not recorded
    UNKNOWN = 4  # nothing can be expected of it


class Difference(Struct, frozen=True, gc=False):
    """Relative L2 errors, measured or predicted."""

    actual: float
    explained: float  # what it would be if only rounding were at work
    norm: float = 0.0  # what a measured error is relative to, in the suspect's units
    route: Route = Route.MEASURED
    excesses: Excesses = ()  # upstream of it, or its own
    other_choice: bool = False  # rounding changed a top-k, argmax or comparison that it rests on
    nonfinite: bool = False  # one side has NaN or Inf, and the other has none
    elementwise: bool = False  # made from equal values, so each element errs by its own size
    start: int = NONE  # the compared value that a route set out from
    length: int = 0  # computing calls on the route
    coarsest: float = 0.0  # the largest roundoff on the route
    coarsest_call: int = NONE


EQUAL = Difference(0.0, 0.0)


def joined(first: Excesses, second: Excesses) -> Excesses:
    if not first or first is second:
        return second
    if not second:
        return first
    return tuple(dict.fromkeys(first + second))[:_MOST_EXCESSES]


class Bounded(Struct, frozen=True, gc=False):
    """Rounding explains a relative error below `limit`."""

    limit: float
    rule: str


class Unbounded(Struct, frozen=True, gc=False):
    """No error is too large. That clears nothing: see `explain/pass_rule.py`."""

    reason: str

    @property
    def limit(self) -> float:
        return math.inf


Bound = Bounded | Unbounded
EXACT = Bounded(0.0, "integers and shapes must be equal")


def bounded(error: float, rule: str) -> Bound:
    """With room for the sketches' own rounding."""
    return Bounded(error + FLOOR, rule) if error < math.inf else Unbounded(f"{rule} has no limit")


class KnownValues:
    """The difference of each value of one run. Only the `bound` stage writes to it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.differences: list[Difference | None] = [None] * len(graph.values)
        self.compared = bytearray(len(graph.values))  # measured, as opposed to predicted
        self.bases: dict[int, int] = {}
        # Of the compared values that have no entry in `differences`: see `bound/screen.py`.
        self.errors: Sequence[float] = ()
        self.norms: Sequence[float] = ()

    def of(self, value: int) -> Difference | None:
        known = self.differences[value]
        if known is None and self.compared[value]:
            error = self.errors[value]
            return Difference(error, error, self.norms[value]) if error else EQUAL
        return known

    def base(self, value: int) -> int:
        """For a view, the value whose error it shares."""
        return self.bases.get(value, value)
