"""Counts the results of checks by operator, and decides the status of a whole check."""

from collections import Counter
from collections.abc import Sequence

from trainprobe.analysis.graph.completeness import counted
from trainprobe.schema.findings import Coverage, Culprit, Outcome
from trainprobe.schema.names import abridged
from trainprobe.schema.records import Check

MOST_CULPRITS = 6
_MOST_REMARKS = 12  # of gaps, and of notes


class CheckCounts:
    def __init__(self) -> None:
        self.coverage = Coverage()
        self.judged: Counter[str] = Counter()
        self.failed: Counter[str] = Counter()
        self._left_out: dict[tuple[str, str], Counter[str]] = {}
        self._generated = 0

    def add(self, name: str, check: Check, is_generated: bool, calls: int = 1) -> None:
        self.coverage.calls += calls
        if check.result in ("passed", "failed"):
            self.coverage.compared += calls
            self.judged[name] += calls
            self._generated += calls * is_generated
        else:
            self._left_out.setdefault((check.result, check.reason), Counter())[name] += calls
        if check.result == "failed":
            self.failed[name] += calls

    def gaps(self) -> list[str]:
        """Returns a line for each reason why calls were not checked, the most frequent first."""
        return self._left_out_lines(are_exempt=False)

    def notes(self, remedy_for_generated: str) -> list[str]:
        notes = [f"unchecked, as no check can apply: {x}" for x in self._left_out_lines(True)]
        if self._generated:
            notes.append(
                f"{counted(self._generated, 'call')} had generated inputs, so faults that need "
                f"the real values are not seen: {remedy_for_generated}"
            )
        return notes

    def outcome(
        self, culprits: Sequence[Culprit], gaps: Sequence[str], notes: Sequence[str]
    ) -> Outcome:
        return Outcome(
            status="inaccurate" if culprits else "inconclusive" if gaps else "accurate",
            question="check",
            culprit=culprits[0] if culprits else None,
            further=tuple(culprits[1:]),
            gaps=tuple(gaps[:_MOST_REMARKS]),
            notes=tuple(notes[:_MOST_REMARKS]),
            coverage=self.coverage,
        )

    def _left_out_lines(self, are_exempt: bool) -> list[str]:
        groups = sorted(self._left_out.items(), key=lambda group: -group[1].total())
        return [
            f"{calls_of(names)}: {reason}"
            for (result, reason), names in groups
            if (result == "exempt") == are_exempt
        ]


def most_frequent(names: Counter[str]) -> str:
    return abridged([name for name, _ in names.most_common()], 3)


def calls_of(names: Counter[str]) -> str:
    return f"{counted(names.total(), 'call')} of {most_frequent(names)}"
