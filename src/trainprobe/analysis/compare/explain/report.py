"""The result of comparing one step: the only input of the verdict, the tables and the viewer."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from trainprobe.analysis.compare.attribute.decisions import Decision
from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.history import Passed
from trainprobe.schema.findings import Cause, Coverage, Culprit


@dataclass(frozen=True)
class Finding:
    culprit: Culprit
    shown: int  # the call at which it first showed: a mask made early in another form is harmless
    agreeing_before: int = 0
    followers: int = 0
    digest: bytes = b""  # of the suspect's value
    arrived: bool = False  # from another rank
    after_arrival: bool = False
    behind_collective: bool = False  # whose result could only be predicted

    @property
    def comes_last(self) -> bool:
        """It explains no other difference, so the steps after it are judged as if it were not."""
        return self.culprit.kind == Cause.LOST_UPDATES

    def order(self) -> tuple[bool, int, bool, bool, int, int]:
        culprit = self.culprit
        is_later = culprit.phase != "parameter"
        return self.comes_last, culprit.step, self.after_arrival, is_later, self.shown, culprit.rank

    def is_received(self, messages: set[bytes]) -> bool:
        """A message may have been received before the recording began: its bits still tell."""
        return self.arrived or (self.culprit.kind == Cause.INPUT and self.digest in messages)


@dataclass(frozen=True)
class Sent:
    """What differs in the values that a step gave to other ranks."""

    messages: Mapping[int, set[bytes]]  # their hashes, by destination
    error: float = 0.0  # the largest that rounding explains
    unconfirmed: Finding | None = None  # an excess whose effect only those ranks can show
    rounding: Mapping[Hashable, float] = field(default_factory=dict)  # as in `Remote`


@dataclass(frozen=True)
class StepReport:
    trace: Trace
    decisions: Sequence[Decision]
    findings: Sequence[Finding]  # the causes, in order
    # The suspect's calls that are causes. Past a limit, the repeats of one are not explained.
    causes: Mapping[int, Culprit | None]
    faulty: frozenset[int]  # the excesses that are causes or victims
    gaps: Sequence[str]  # each rules out a pass
    notes: Sequence[str]
    standing_note: str  # on all steps so far, so it replaces that of the step before
    coverage: Coverage
    differs: bool
    has_results: bool
    passed: Passed
    limit_of_state: float | None  # by the pass rule
    sent: Sent
    hints: Sequence[str] = ()  # notes that help only while no step has a cause

    @property
    def number(self) -> int:
        return self.trace.graphs[1].step.number

    @property
    def is_after_a_cause(self) -> bool:
        return self.trace.pair.history.has_cause
