"""The answer of `diff-weights`: one screen, one JSON object, or a row for each weight."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.weights.comparison import WeightsOutcome
from trainprobe.analysis.weights.judging import DIFFERENT, MISSING, SAME, UNCHECKED, Pair
from trainprobe.report.verdict import printable
from trainprobe.schema.numerals import cosine

WEIGHT_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("reference", "suspect", "result", "explained", "reason", "paired_by"), str),
    **dict.fromkeys(("reference_dtype", "suspect_dtype", "reference_shape", "suspect_shape"), str),
    **dict.fromkeys(("relative_error", "distance", "cosine", "max_abs_error"), float),
    **dict.fromkeys(("elements", "nonfinite"), int),
}
_SHOWN = {DIFFERENT: 4, MISSING: 4, UNCHECKED: 2}


class WeightsReport:
    """`status` is the answer. Printed, it is the report of the command."""

    def __init__(self, outcome: WeightsOutcome) -> None:
        self._outcome = outcome
        self.status, self.pairs = outcome.status, outcome.pairs
        self.exit_code = {"different": 1, "inconclusive": 3}.get(self.status, 0)
        self._counts = Counter(pair.result for pair in self.pairs)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        result: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self._outcome))
        culprit = result["pairs"][0] if self.status == "different" else None
        counts = {key: self._counts[key] for key in (SAME, *_SHOWN)}
        return {"status": self.status, "culprit": culprit, "counts": counts, **result}

    def rows(self) -> Iterator[list[Any]]:
        for pair in self.pairs:
            yield [_cell(getattr(pair, column)) for column in WEIGHT_COLUMNS]

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        counts = self._counts
        yield f"{self.status.upper()}  {self._headline()}"
        for result, most in _SHOWN.items():
            for pair in [pair for pair in self.pairs if pair.result == result][:most]:
                yield from _finding(pair)
            if counts[result] > most:
                yield f"  and {counts[result] - most:,} more {result}; --csv FILE lists all"
        yield from self._explained()
        elements, formats = sum(pair.elements for pair in self.pairs), self._outcome.formats
        yield (
            f"Compared {counts[SAME] + counts[DIFFERENT]:,} of {counted(len(self.pairs), 'weight')}"
            f", {counted(elements, 'element')} ({' against '.join(dict.fromkeys(formats))})."
        )
        for note in self._outcome.notes:
            yield f"Note: {note}."

    def _headline(self) -> str:
        words = {
            DIFFERENT: "with other values",
            MISSING: "on one side only",
            UNCHECKED: "unchecked",
        }
        found = [
            f"{self._counts[key]:,} {text}" for key, text in words.items() if self._counts[key]
        ]
        if found:
            return f"of {counted(len(self.pairs), 'weight')}: {', '.join(found)}"
        if self.status == "inconclusive":
            return "the weights that were read agree, but a folder holds more. Give each file"
        if self.status == "identical":
            return "every weight is equal"
        return "the same weights, stored in another way"

    def _explained(self) -> Iterator[str]:
        kinds: dict[str, list[Pair]] = {}
        for pair in self.pairs:
            for kind in pair.explained if pair.result == SAME else ():
                kinds.setdefault(kind, []).append(pair)
        for kind, pairs in kinds.items():
            first = pairs[0]
            example = f"{first.reference} -> {first.suspect}"
            if kind == "cast":
                example = f"{first.suspect}: {first.reference_dtype} -> {first.suspect_dtype}"
                example += f", {first.reason}" * (first.reference_dtype == first.suspect_dtype)
            elif kind == "fused":
                parts = [str(pair.reference) for pair in pairs if pair.suspect == first.suspect]
                example = f"{_joined(parts)} -> {first.suspect}"
            elif kind == "split":
                parts = [str(pair.suspect) for pair in pairs if pair.reference == first.reference]
                example = f"{first.reference} -> {_joined(parts)}"
            elif first.reference == first.suspect:
                example = str(first.suspect)
            yield f"{len(pairs):,} {kind}{', such as' if len(pairs) > 1 else ':'} {example}"


def _joined(names: list[str]) -> str:
    """The first in full, and the others without the path that all share."""
    paths = [name.split(".") for name in names]
    shared = next(
        (i for i, parts in enumerate(zip(*paths, strict=False)) if len(set(parts)) > 1), 0
    )
    shown = [names[0], *(".".join(path[shared:]) for path in paths[1:3])]
    return " + ".join(shown + ["..."] * (len(names) > 3))


def _finding(pair: Pair) -> Iterator[str]:
    name = pair.suspect or pair.reference
    if pair.reference and pair.reference != name:
        name = f"{name} (the reference's {pair.reference})"
    if pair.result != DIFFERENT:
        yield f"  {name}: {pair.reason}"
        return
    yield f"  {name}"
    figures = ""
    if pair.relative_error and pair.cosine is not None:
        figures = f"error {pair.relative_error:.1e}, cosine {cosine(pair.cosine)}; "
    yield f"    {figures}{pair.reason}"


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return ", ".join(value)
    return str(list(value)) if isinstance(value, tuple) else value
