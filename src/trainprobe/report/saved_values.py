"""The answer of `compare` for saved values: one screen, one JSON object, or a row for each."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.saved_values.comparison import ValuesOutcome
from trainprobe.analysis.saved_values.pairs import (
    DIVERGED,
    IDENTICAL,
    INCONCLUSIVE,
    TOKENS,
    ValuePair,
)
from trainprobe.report.verdict import printable
from trainprobe.schema.findings import Culprit

VALUE_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("key", "reference_key", "item"), str),
    **dict.fromkeys(("step", "rank", "micro_step"), int),
    **dict.fromkeys(("kind", "result", "reason", "reference_shape", "suspect_shape", "first"), str),
    **dict.fromkeys(("elements", "differing"), int),
    **dict.fromkeys(("relative_error", "max_abs_error", "mean_gap", "signed_gap", "kl"), float),
}
_SHOWN = 3


class ValuesReport:
    """`status` is the answer. Printed, it is the report of the command."""

    def __init__(self, outcome: ValuesOutcome) -> None:
        self._outcome = outcome
        self.status, self.values = outcome.status, outcome.values
        self.exit_code = {DIVERGED: 1, INCONCLUSIVE: 3}.get(self.status, 0)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. The culprit also has the fields that it has for whole runs."""
        result: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self._outcome))
        if pair := self._outcome.culprit:
            usual = Culprit(
                module="", phase="forward", op=_name(pair), file=None, line=None,
                step=pair.step, rank=pair.rank, reason=pair.reason, kind=pair.kind,
            )  # fmt: skip
            result["culprit"] = msgspec.to_builtins(usual) | result["culprit"]
        return result

    def rows(self) -> Iterator[list[Any]]:
        for pair in self.values:
            cells = [getattr(pair, column) for column in list(VALUE_COLUMNS)[:-3]]
            gaps = [pair.gap.mean_abs, pair.gap.mean, pair.gap.kl] if pair.gap else [None] * 3
            yield [str(list(cell)) if isinstance(cell, tuple) else cell for cell in cells] + gaps

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        outcome, status = self._outcome, self.status.upper()
        doubtful = [pair for pair in self.values if pair.result == INCONCLUSIVE]
        first = outcome.culprit or next(iter(doubtful), None)
        if first:
            yield f"{status}  {_place(first)}"
            yield f"  {_name(first)}: {first.reason}"
        elif outcome.gaps:
            yield f"{status}  {outcome.gaps[0]}"
        elif self.status == IDENTICAL:
            yield f"{status}  the saved values are equal"
        else:
            yield f"{status}  rounding explains every difference"
        diverged = [pair for pair in self.values if pair.result == DIVERGED]
        others = {pair.key: pair for pair in reversed(diverged) if first and pair.key != first.key}
        for pair in sorted(others.values(), key=lambda pair: pair.step)[:_SHOWN]:
            yield f"Also, from {_place(pair)}: {_name(pair)}: {pair.reason}"
        yield from self._log_probabilities()
        steps = counted(len({pair.step for pair in self.values}), "step")
        beyond = f"; {len(diverged):,} beyond rounding" * bool(diverged)
        yield f"Compared {counted(len(self.values), 'value')} in {steps}{beyond}."
        if first and first.kind == TOKENS and any(pair.gap for pair in self.values):
            yield "Log-probabilities after a differing token are those of another text."
        elif first and first.result == INCONCLUSIVE and first.first is not None:
            yield (
                "Two 16-bit engines can be that far apart, and so can a fault. Compute both in "
                "fp32 while recording, or state what you accept with --max-gap."
            )
        gaps = outcome.gaps[first is None :]
        yield from (f"Not checked: {gap}." for gap in gaps[:_SHOWN])
        if len(gaps) > _SHOWN:
            yield f"Not checked: {len(gaps) - _SHOWN:,} more, which --json lists."
        yield from (f"Note: {note}." for note in outcome.notes)

    def _log_probabilities(self) -> Iterator[str]:
        by_key = defaultdict(list)
        for pair in self.values:
            if pair.gap:
                by_key[pair.key].append((pair, pair.gap))
        for key, found in list(by_key.items())[:_SHOWN]:
            tokens = sum(gap.tokens for _, gap in found)
            mean_abs, mean, kl = (
                sum(getattr(gap, name) * gap.tokens for _, gap in found) / tokens
                for name in ("mean_abs", "mean", "kl")
            )
            pair, gap = max(found, key=lambda each: each[1].largest)
            against = f" against {pair.reference_key}" * (pair.reference_key != key)
            if gap.largest:
                yield (
                    f"Gap of {key}{against}: mean {mean_abs:.3g} (signed {mean:+.2g}, KL {kl:.2g}) "
                    f"over {counted(tokens, 'token')}"
                )
                yield f"  largest {gap.largest:.3g}, at {list(gap.largest_at)} in {_place(pair)}"


def _name(pair: ValuePair) -> str:
    return f"{pair.key}.{pair.item}" if pair.item else pair.key


def _place(pair: ValuePair) -> str:
    return f"step {pair.step}, rank {pair.rank}, micro-step {pair.micro_step}"
