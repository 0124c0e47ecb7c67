"""The differences of two configurations, as text and as JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from trainprobe.analysis.graph.completeness import counted, spans
from trainprobe.report.verdict import printable
from trainprobe.schema.config import (
    ERROR,
    INCONCLUSIVE,
    PASS,
    UNCHECKED,
    WARNING,
    ConfigOutcome,
    Difference,
)
from trainprobe.schema.hidden import HIDDEN, without_digests

_PER_TOPIC = 6  # of each level
_MENTIONED = 3
_LABELS = {"model": "parameter counts"}  # nothing else of a model is compared under that name
_VALUE = 120
CONFIG_COLUMNS = ("level", "topic", "name", "A", "B", "remark", "ranks")


class ConfigReport:
    def __init__(self, outcome: ConfigOutcome, everything: bool = False) -> None:
        self.outcome, self._everything = outcome, everything

    @property
    def exit_code(self) -> int:
        return {ERROR: 1, WARNING: 0, PASS: 0}.get(self.outcome.status, 3)

    def to_dict(self) -> dict[str, Any]:
        result: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self.outcome))
        return result

    def rows(self) -> Iterator[list[Any]]:
        for each in self.outcome.differences:
            name = " / ".join(filter(None, (each.name, each.name_in_b)))
            yield [each.level, each.topic, name, each.a, each.b, each.remark, spans(each.ranks)]

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        outcome = self.outcome
        yield f"{outcome.status.upper()}  {_headline(outcome)}"
        ranks = {rank for each in outcome.differences for rank in each.ranks}
        shown: Counter[tuple[str, str]] = Counter()
        for each in outcome.differences:
            shown[each.level, each.topic] += 1
            if self._everything or shown[each.level, each.topic] <= _PER_TOPIC:
                where = f" (rank {spans(each.ranks)})" if ranks != {0} else ""
                yield f"  {each.level:<8}{each.topic:<16}{describe(each)}{where}"
        hidden = sum(max(count - _PER_TOPIC, 0) for count in shown.values())
        if hidden and not self._everything:
            yield f"  and {hidden:,} more, which `trainprobe diff-config --all` lists"
        for level, label in (PASS, "Pass"), (UNCHECKED, "Not checked"):
            if names := [_LABELS.get(x, x) for x, its in outcome.topics.items() if its == level]:
                yield f"{label}: {', '.join(names)}."
        yield from (f"Not checked: {gap}." for gap in outcome.gaps)
        yield from (f"Note: {note}." for note in outcome.notes)


def mention(differences: Sequence[Difference], has_culprit: bool) -> str:
    """For the notes of a comparison."""
    texts = [describe(each, ("the reference", "the suspect")) for each in differences[:_MENTIONED]]
    more = f", and {len(differences) - _MENTIONED:,} more" * (len(differences) > _MENTIONED)
    listed = "; ".join(texts) + more
    how = ", which may explain it" if has_culprit else " in what decides the rounding"
    return f"the configurations differ{how} ({listed}). `trainprobe diff-config` takes both runs"


def describe(difference: Difference, sides: tuple[str, str] = ("A", "B")) -> str:
    name = difference.name + (f" / {difference.name_in_b}" if difference.name_in_b else "")
    if difference.a is None and difference.b is None:
        return f"{name}: {difference.remark}"
    a, b = (_shortened(value) for value in (difference.a, difference.b))
    remark = f"; {difference.remark}" if difference.remark else ""
    if a == b and HIDDEN in a:
        remark = f"; the hidden text differs{remark}"
    return f"{name}: {a} in {sides[0]}, {b} in {sides[1]}{remark}"


def _shortened(value: str | None) -> str:
    if not value:
        return "not set" if value is None else "empty"
    value = without_digests(value)
    return value if len(value) <= _VALUE else value[: _VALUE - 3] + "..."


def _headline(outcome: ConfigOutcome) -> str:
    levels = Counter(each.level for each in outcome.differences)
    counts = " and ".join(counted(count, level) for level, count in levels.items())
    if outcome.status == INCONCLUSIVE and set(outcome.topics.values()) != {UNCHECKED}:
        return f"{counts or 'no difference'}, but not all could be checked"
    if counts:
        return counts
    if outcome.status == PASS:
        return "the configurations agree in what both have kept"
    return "the two sides have nothing that can be compared"
