"""What is known of the difference between two runs' values, and who is suspected of it."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum

from msgspec import Struct

from trainprobe.analysis.graph.selections import Overlap
from trainprobe.numerics.fingerprint import Fingerprint
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Phase

_MAX_LEADS = 6


class Site(Enum):
    """Where a suspicion arose."""

    RESULT = "a call's result, although its inputs agree"
    ROUTE = "between two compared values"
    FACT = "something exact: an argument, a flag, a missing weight"


@dataclass(slots=True, eq=False)
class Suspicion:
    """A difference that rounding does not explain. It is a cause only once it is confirmed:
    a refactoring also changes values, but they come to agree again."""

    site: Site
    calls: tuple[int, int]  # the reference's and the suspect's
    values: tuple[int, int] = (NONE, NONE)
    cause: Cause | None = None  # None: to be told from the values
    reason: str = ""
    blamed: int = NONE  # the suspect's call, where that is not `calls[1]`
    phase: Phase | None = None  # where that is not the blamed call's
    inherited: float | None = None
    measured: float | None = None
    bound: float | None = None
    agreeing_before: int = 0
    followers: int = 0
    confirmed: bool = False
    exact: bool = False  # integers or a mask's positions differ, which nothing cancels
    sized: bool = True  # its size is a distance, so rules can predict what should follow
    crossed: bool = False  # it has passed through code that differs, which may undo it
    undone: bool = False  # on some path, later code has made up for it
    escaped: bool = False  # it has left the module in which it arose
    behind: "tuple[Suspicion, ...]" = field(default=())  # those that its inputs carried


Leads = tuple[Suspicion, ...]


class Route(IntEnum):
    """How a value is connected to the last one that was compared. The loosest wins."""

    MEASURED = 0  # through views and casts at most
    SOURCE = 1  # it is data or a weight, equal up to a cast
    COMPUTED = 2  # through calls that have no counterpart
    OPAQUE = 3  # through calls that were not recorded
    UNKNOWN = 4  # nothing can be expected of it


class Difference(Struct, gc=False):
    """Relative L2 errors, measured or predicted."""

    actual: float
    explained: float  # what it would be if only rounding were at work
    route: Route = Route.MEASURED
    leads: Leads = ()
    tipped: bool = False  # it rests on a discrete choice that rounding made the other way
    broken: bool = False  # one side has NaN or Inf, and the other has none
    fresh: bool = False  # made from equal values, element by element: each errs by its size
    norm: float = 0.0  # what a measured error is relative to, in the suspect's units
    start: int = NONE  # the compared value that a route set out from
    length: int = 0  # computing calls on the route
    coarsest: float = 0.0  # the largest roundoff on the route
    coarse_call: int = NONE


EQUAL = Difference(0.0, 0.0)


def joined(first: Leads, second: Leads) -> Leads:
    if not first or first is second:
        return second
    if not second:
        return first
    return tuple(dict.fromkeys(first + second))[:_MAX_LEADS]


@dataclass(frozen=True)
class Remote:
    """What other ranks' comparisons say of the values that they sent."""

    error: float = 0.0  # the largest that they put down to rounding
    sent: frozenset[bytes] = frozenset()  # hashes of messages that they judged themselves


@dataclass(slots=True)
class History:
    """What one rank's earlier steps leave to the next."""

    remote: Remote = Remote()
    is_port: bool = False  # the runs are of two frameworks
    overlap: Overlap = field(default_factory=Overlap)
    last_step: int = -1
    # By side, then by value of the last step: what was known of it, and its fingerprint.
    values: tuple[list[Difference | None], list[Difference | None]] = ([], [])
    fingerprints: tuple[list[bytes], list[bytes]] = ([], [])
    gradient_error: float = 0.0  # the largest so far
    output_error: float = 0.0
    leaked_error: float = 0.0  # the largest in a value that Python has read
    leaked_ratios: list[float] = field(default_factory=list)
    first_weights: dict[str, Fingerprint] = field(default_factory=dict)  # the reference's
    causes: Leads = ()
    tipped: bool = False
    unseen_steps: bool = False  # the runs had the chance to drift in steps not compared
    is_in_doubt: bool = False  # a difference that could not be judged has reached the weights
    updates_differ: bool = False  # one run skipped an update, for a reason that is no fault
    choices_differed: bool = False
    roundoff: float = 0.0  # of the coarsest dtype so far
    weight_error: float = 0.0  # the largest so far
    # By side: the values of the weights that an optimizer updated in the last step, and the names
    # of the tensors that were written after that.
    updated: tuple[frozenset[int], ...] = (frozenset(), frozenset())
    written_later: tuple[frozenset[str], ...] = (frozenset(), frozenset())
    has_results: bool = False  # some were compared
    has_gradients: bool = False
    has_discarded_gradients: bool = False  # they overflowed, and a scaler skipped the update
    noisy_weights: set[str] = field(default_factory=set)  # rounding upsets their gradients
    update_size: float = 0.0  # of a typical element of a weight, the largest so far
