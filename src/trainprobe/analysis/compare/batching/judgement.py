"""What one way of comparing two differently batched steps has come to."""

from dataclasses import dataclass, field
from typing import NamedTuple

from trainprobe.analysis.compare.batching.matching import TokenPairs
from trainprobe.analysis.compare.batching.paired_rows import PairedRows
from trainprobe.analysis.compare.batching.row_sweep import Swept
from trainprobe.schema.findings import Culprit

IN_LOCKSTEP = "record the reference with save_lockstep=1 and the suspect with lockstep=REFERENCE"


class Followed(NamedTuple):
    """The tokens that were followed through the modules, and what became of them."""

    rows: PairedRows
    pairs: TokenPairs
    swept: Swept


@dataclass
class Judgement:
    culprit: Culprit | None = None
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    compared: set[int] = field(default_factory=set)  # the suspect's calls
    agreeing: int = 0  # how many of them come before the culprit
    error: float = 0.0  # the usual one, of what agreed
    followed: Followed | None = None

    @property
    def agrees(self) -> bool:
        return self.culprit is None and not self.gaps
