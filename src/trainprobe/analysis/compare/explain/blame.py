"""What an explanation of a difference returns."""

from dataclasses import dataclass

from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Phase, StackFrame

Placed = tuple[int, Cause, str]  # the suspect's call, the kind of cause, the reason


@dataclass(frozen=True)
class Blame:
    call: int  # the suspect's
    cause: Cause
    reason: str
    details: tuple[str, ...] = ()
    advice: str = ""  # where that of the kind would not help
    reference_call: int = NONE  # whose line to show beside it
    phase: Phase | None = None  # where that is not the call's
    line: StackFrame | None = None  # where the mistake lies further out than the call's own
    is_earlier: bool = False  # the call is one of the step before
