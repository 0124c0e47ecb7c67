"""What the stage returns, and how one cause is made to explain others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Phase

EARLY, LATE = (Phase.PARAMETER, Phase.INPUT, Phase.FORWARD), (Phase.BACKWARD, Phase.OPTIMIZER)


class Status(Enum):
    CONFIRMED = "a cause"
    VICTIM = "explained by another cause"
    DISMISSED = "no fault"
    UNDECIDED = "it cannot be judged, which rules out a pass"


@dataclass(frozen=True)
class Decision:
    candidate: Candidate
    phase: Phase
    status: Status
    reason: str
    victim_of: int = NONE  # the cause's place among the decisions, unless it is in an earlier step


Decisions = Sequence[Decision]


Change = tuple[int, Status, str, int]  # which decision, and its new status, reason and cause


Precedence = Callable[[Trace, Decisions], Iterable[Change]]


def causes_among(decisions: Decisions, *phases: Phase) -> dict[int, Candidate]:
    """An exception is left out, since it is reported whatever came before it."""
    return {
        index: each.candidate
        for index, each in enumerate(decisions)
        if each.status == Status.CONFIRMED and each.candidate.cause != Cause.RAISED
        if not phases or each.phase in phases
    }


def explains(cause: int, victims: Iterable[int], reason: str) -> Iterator[Change]:
    yield cause, Status.CONFIRMED, reason, NONE
    yield from ((each, Status.VICTIM, reason, cause) for each in victims if each != cause)
