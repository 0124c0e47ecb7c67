"""What one way of comparing two differently batched steps has come to."""

from dataclasses import dataclass, field

from trainprobe.schema.findings import Culprit

IN_LOCKSTEP = "record the reference with save_lockstep=1 and the suspect with lockstep=REFERENCE"


@dataclass
class Judgement:
    culprit: Culprit | None = None
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    compared: int = 0  # calls
    error: float = 0.0  # the usual one, of what agreed

    @property
    def agrees(self) -> bool:
        return self.culprit is None and not self.gaps
