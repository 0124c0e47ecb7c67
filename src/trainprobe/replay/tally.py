"""Adds up the checks of a run's calls into one verdict."""

import shlex
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from trainprobe.analysis.compare.rows import Row
from trainprobe.analysis.graph.completeness import counted, gaps_of, notes_on
from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.capture import frameworks
from trainprobe.replay.counts import MOST_CULPRITS, CheckCounts, calls_of, most_frequent
from trainprobe.replay.examination import REPEAT
from trainprobe.replay.jobs import Reply
from trainprobe.replay.recorded import GENERATED, SAVED
from trainprobe.replay.survey import Entry
from trainprobe.schema.findings import Cause, Culprit, Outcome
from trainprobe.schema.run import Run

REAL = "real"
CHECK_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("rank", "step", "call", "equal_calls"), int),
    **dict.fromkeys(("phase", "module", "operator", "dtype", "shape", "device", "inputs"), str),
    **dict.fromkeys(("result", "standard"), str),
    **dict.fromkeys(("error", "bound"), float),
    "reason": str,
}
_EVIDENCE = {
    REAL: "checked while the training ran",
    SAVED: "checked on its saved inputs",
    GENERATED: "replayed on inputs generated to fit the recorded ones",
}


class Tally:
    def __init__(self, run: Run, tables: list[Callable[[Row], None]]) -> None:
        self._run, self._tables = run, tables
        self._counts = CheckCounts()
        self._failures: dict[str, tuple[Entry, Reply]] = {}  # each operator's first
        self._varying: Counter[str] = Counter()
        self._not_replayed: dict[str, Counter[str]] = {}
        self.gaps: list[str] = []
        self.notes: list[str] = []
        self.unseen_kernels: Counter[str] = Counter()
        self.has_patterns = False  # of --include or --exclude

    def add(self, entry: Entry, reply: Reply) -> None:
        check, name = reply.check, entry.operator
        self._counts.add(name, check, reply.inputs == GENERATED, entry.count)
        if check.result == "failed":
            if name not in self._failures or entry.job < self._failures[name][0].job:
                self._failures[name] = entry, reply
        elif check.standard == REPEAT:
            self._varying[name] += entry.count
        for add_row in self._tables:
            add_row(_row(entry, reply))

    def not_replayed(self, entry: Entry, reason: str) -> None:
        """It passed online, and what was asked beyond that could not be done."""
        self._not_replayed.setdefault(reason, Counter())[entry.operator] += entry.count

    def outcome(self, steps: int) -> Outcome:
        self._counts.coverage.steps = steps
        gaps, notes = gaps_of(self._run, "the run"), [*self.notes, *notes_on(self._run)]
        processes = self._run.processes.values()
        if any(note.topic == "compiled" for process in processes for note in process.notes):
            gaps.append("the operators inside compiled code: record an eager run to check them")
        if self.unseen_kernels:
            gaps.append(
                f"{counted(self.unseen_kernels.total(), 'result')} of kernels that bypass the "
                f"dispatcher, as Triton's do, in {most_frequent(self.unseen_kernels)}: "
                "wrap them with torch.library.custom_op, and register a reference"
            )
        for framework in {frameworks.named(process.header.framework) for process in processes}:
            if hidden := framework.hidden_kernels:
                notes.append(f"not checked, since {framework.title} hides their kernels: {hidden}")
        failures = sorted(self._failures.values(), key=lambda pair: pair[0].job)
        if rest := [entry.operator for entry, _ in failures[MOST_CULPRITS:]]:
            notes.insert(0, f"{', '.join(rest)} failed too: --csv lists every call")
        for reason, names in self._not_replayed.items():
            notes.append(
                f"{calls_of(names)} passed online, but could not be checked again: {reason}"
            )
        gaps += self._counts.gaps()
        notes += self._counts.notes("record with check=True")
        if not self._counts.coverage.compared and not gaps:
            remedy = "" if self._counts.coverage.calls else ". Record with depth='operators'"
            gap = f"the run holds no operator that can be checked{remedy}"
            gaps.append("the patterns leave no operator to check" if self.has_patterns else gap)
        gaps += self.gaps
        if self._varying:
            notes.append(
                f"{most_frequent(self._varying)} may differ from run to run, within rounding"
            )
        culprits = [self._culprit(*pair) for pair in failures[:MOST_CULPRITS]]
        return self._counts.outcome(culprits, gaps, notes)

    def _culprit(self, entry: Entry, reply: Reply) -> Culprit:
        job, check = entry.job, reply.check
        graph = Graph(self._run.processes[job.rank].step(job.step), Catalogue())
        failed, judged = self._counts.failed[entry.operator], self._counts.judged[entry.operator]
        details = (
            f"{entry.dtype} {list(entry.shape)} on {reply.device}, {_EVIDENCE[reply.inputs]}",
            f"{failed:,} of {counted(judged, 'call')} of this operator failed "
            f"(standard: {check.standard})",
        )
        culprit = make_culprit(
            graph,
            job.call,
            Cause.OPERATOR,
            check.reason,
            error_out=check.error,
            bound=check.bound or None,
            precision=entry.dtype,
            details=details,
        )
        command = f"trainprobe repro {shlex.quote(str(self._run.path))}"
        return replace(culprit, advice=f"`{command}` writes a script that shows it.")


def _row(entry: Entry, reply: Reply) -> Row:
    job, check = entry.job, reply.check
    return [
        *(job.rank, job.step, job.call, entry.count),
        *(entry.phase, entry.module, entry.operator, entry.dtype, str(list(entry.shape))),
        *(reply.device, reply.inputs, check.result, check.standard),
        *(check.error, check.bound or None, check.reason),
    ]
