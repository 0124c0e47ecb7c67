"""A verdict: what analyses return to users, and its report."""

import shlex
from pathlib import Path
from typing import Any

import msgspec

from trainprobe.analysis.graph.completeness import counted
from trainprobe.report.notebook import notebook_html
from trainprobe.schema.findings import Culprit, Outcome
from trainprobe.schema.hidden import without_digests
from trainprobe.schema.source_lines import location

_FINDINGS = ("diverged", "faulty", "nonfinite", "inaccurate", "inconsistent")
_EXIT_CODES = {**dict.fromkeys(_FINDINGS, 1), "inconclusive": 3}
_SHORT_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}


class Verdict:
    """The answer to a question. Printed, or as a notebook cell's result, it is the report.

    It has no truth value, so write `assert verdict.passed, verdict`.

    Attributes:
        status: The report's first word, in lower case, such as "rounding" or "diverged".
        culprit: The first or worst finding as a `Culprit`, or None.
        further: The other findings, which do not follow from that one.
    """

    def __init__(self, outcome: Outcome, run: Path | None = None) -> None:
        self._outcome, self._run = outcome, run
        self.status: str = outcome.status
        self.culprit: Culprit | None = outcome.culprit
        self.further: tuple[Culprit, ...] = outcome.further

    @property
    def passed(self) -> bool:
        """True exactly when the command would exit with 0."""
        return exit_code(self) == 0

    def __bool__(self) -> bool:
        raise TypeError(
            f"a verdict has no truth value: this one is {self.status!r}. Use `verdict.passed`, "
            "as in `assert verdict.passed, verdict`."
        )

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        text = without_digests(msgspec.json.encode(self._outcome).decode())
        result: dict[str, Any] = msgspec.json.decode(text)
        return result

    def __str__(self) -> str:
        return "\n".join(map(printable, _lines(self._outcome, self._run)))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return notebook_html(str(self), exit_code(self))


def exit_code(verdict: Verdict) -> int:
    return _EXIT_CODES.get(verdict.status, 0)


def outcome_of(verdict: Verdict) -> Outcome:
    return verdict._outcome


def printable(text: str) -> str:
    """Names and source lines come from a file, and must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in without_digests(text))


def _lines(outcome: Outcome, run: Path | None) -> list[str]:
    culprit, status = outcome.culprit, outcome.status.upper()
    if culprit is None:
        return [f"{status}  {headline(outcome)}", coverage_line(outcome), *remarks(outcome)]
    lines = [f"{status}  {moment(culprit)}", *(f"  {line}" for line in finding(culprit))]
    lines += [coverage_line(outcome), remedy(culprit)]
    if culprit.call >= 0 and run is not None:
        where = f"--step {culprit.step} --rank {culprit.rank} --call {culprit.call}"
        lines.append(f"To see the call: trainprobe show {shlex.quote(str(run))} {where}")
    lines += saving_hint(outcome, culprit)
    for other in outcome.further:
        if outcome.question == "diagnose":
            lines.append(f"Also, in {moment(other)}:")
            lines += [f"  {line}" for line in (*finding(other), remedy(other))]
        else:
            where = f"{other.module or '(root)'}   {location(other.file, other.line)}"
            lines.append(f"Also, in {moment(other)}: {where}   {other.op}: {other.reason}")
    return lines + remarks(outcome)


def moment(culprit: Culprit) -> str:
    return f"step {culprit.step}, rank {culprit.rank}, {culprit.phase}"


def remedy(culprit: Culprit) -> str:
    return f"Cause: {culprit.kind}. {culprit.advice}"


def saving_hint(outcome: Outcome, culprit: Culprit) -> list[str]:
    runs = "both runs" if outcome.question == "compare" else "the run"
    hint = f"To see its tensors, record {runs} again with: {culprit.save_with}"
    return [hint] * bool(culprit.save_with)


def remarks(outcome: Outcome) -> list[str]:
    """What was left out, and the notes. Without a culprit, the first gap is the headline."""
    lines = [f"Not checked: {gap}." for gap in outcome.gaps[outcome.culprit is None :]]
    lines += [f"Not applied: {each}." for each in unapplied_rules(outcome)]
    return lines + [f"Note: {note}." for note in outcome.notes]


def unapplied_rules(outcome: Outcome) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in outcome.unapplied.items():
        by_reason.setdefault(reason, []).append(name)
    return [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]


def headline(outcome: Outcome) -> str:
    if outcome.gaps:
        return outcome.gaps[0]
    if outcome.question == "diagnose":
        return "none of the rules that could be applied finds a fault"
    if outcome.status == "rounding" and outcome.largest_error:
        return f"rounding explains every difference; outputs are {outcome.largest_error:.1e} apart"
    return {
        "identical": "the runs agree bit for bit",
        "rounding": "rounding explains every difference",
        "accurate": "every operator that can be checked is as accurate as its dtype allows",
        "consistent": "the ranks' collectives match, and their replicas are equal",
        "clean": "no NaN or Inf reaches a recorded loss, gradient, weight or state",
    }.get(outcome.status, "")


def finding(culprit: Culprit) -> list[str]:
    module = (f"model {culprit.model}: " if culprit.model else "") + (culprit.module or "(root)")
    where = "   ".join(filter(None, (module, location(culprit.file, culprit.line), culprit.source)))
    lines = [where, f"{culprit.op}: {culprit.reason}"]
    if culprit.error_out is not None:
        entering = "" if culprit.error_in is None else f"in {culprit.error_in:.1e} -> out "
        errors = f"error {entering}{culprit.error_out:.1e}"
        if culprit.bound:
            precision = _SHORT_TYPES.get(culprit.precision, culprit.precision)
            errors += f"; {f'{precision} rounding'.lstrip()} explains up to {culprit.bound:.1e}"
        lines.append(errors)
    lines += culprit.details
    if culprit.repeats:
        lines.append(f"the same in {culprit.repeats:,} more module{'s' * (culprit.repeats > 1)}")
    own = [frame for frame in culprit.stack if "-packages" not in frame]
    if own and own[0] != culprit.stack[0]:
        lines.append(f"called from {own[0]}")
    return lines


def coverage_line(outcome: Outcome) -> str:
    counts = outcome.coverage
    steps = counted(counts.steps, "step")
    if outcome.question == "ranks":
        return (
            f"Matched {counts.compared:,} of {counts.calls:,} collectives, and compared "
            f"{counts.replicas:,} replicated weights and gradients, in {steps}."
        )
    if outcome.question == "diagnose":
        rules = f"{len(outcome.applied)} of {len(outcome.applied) + len(outcome.unapplied)} rules"
        return f"Applied {rules} to {counts.compared:,} of {counts.calls:,} calls in {steps}."
    if outcome.question != "compare":
        return f"Checked {counts.compared:,} of {counts.calls:,} calls in {steps}."
    text = f"Compared {counts.compared:,} of {counts.calls:,} calls in {steps}"
    if counts.boundaries:
        others = f"{counts.boundaries:,} module inputs, outputs or gradients"
        text += f", and also {others}"
        if not counts.compared:
            text = f"Compared {others} in {steps}, in place of {counted(counts.calls, 'call')}"
    if counts.covered:
        text += f"; {counts.covered:,} more are covered by the values after them"
    if outcome.culprit is not None:
        verb = "agrees" if counts.agree_before == 1 else "agree"
        before = f"{counted(counts.agree_before, 'call')} before it {verb}."
        later = f"{counted(counts.follow, 'later difference')} follow{'s' * (counts.follow == 1)}"
        after = f" {later} from it." * bool(counts.follow)
        return f"{before}{after} {text}."
    if counts.unjudged:
        text += f"; {counts.unjudged:,} had inputs too far apart to be judged on their own"
    return text + "."
