"""What the options that two runs were recorded with keep a comparison from seeing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainprobe.schema.records import Phase

FILTERS = ("modules", "operators", "scope", "phases", "values", "tokens")
_PARTS = ("modules", "scope", "phases")  # the other options leave every module's edges in


@dataclass(frozen=True)
class Overlap:
    # A gap, if one run may lack a call or a weight only because it was not selected.
    lopsided: str = ""
    left_out: frozenset[Phase] = frozenset()  # of either run
    is_partial: bool = False  # either run leaves out calls or values

    def hidden_before(self, phase: Phase) -> Phase | None:
        """The first pass whose rounding reaches `phase` without having been recorded."""
        passes = (Phase.FORWARD, Phase.BACKWARD)
        return next((each for each in passes if each < phase and each in self.left_out), None)


def overlap_of(reference: Mapping[str, Any], suspect: Mapping[str, Any]) -> Overlap:
    """From the options in their headers."""
    chosen = [options["phases"] for options in (reference, suspect) if options.get("phases")]
    left_out = frozenset(p for p in Phase if any(p.label not in labels for labels in chosen))
    is_partial = any(name in options for name in FILTERS for options in (reference, suspect))
    for name in _PARTS:
        theirs, ours = (", ".join(sorted(o.get(name, ()))) or "all" for o in (reference, suspect))
        if theirs != ours:
            gap = (
                f"the runs hold different parts ({name}: {theirs} in the reference, {ours} in the "
                "suspect). Record both with the same options"
            )
            return Overlap(gap, left_out, is_partial)
    return Overlap("", left_out, is_partial)
