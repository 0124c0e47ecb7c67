"""Two runs, compared call by call."""

from contextlib import suppress

from trainprobe.analysis.compare.explain.report import StepReport
from trainprobe.analysis.compare.job import Comparison, Options
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.api.verdicts import compare_runs, verdict_of
from trainprobe.report.verdict import Verdict
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE
from trainprobe.schema.run import Run
from trainprobe.viewer.marks import comparison_marks, unpaired_marks
from trainprobe.viewer.steps import FILE_CALLS, OpenStep, Steps
from trainprobe.viewer.verdicts import source_around

_MERGED = 0  # the rank under which merged layouts are shown


def compared(reference: Run, suspect: Run, options: Options) -> tuple[Verdict, Steps]:
    kept = _Kept()
    options.keep = kept.add
    comparison = compare_runs(reference, suspect, options)
    verdict = verdict_of(comparison.outcome, reference, suspect)
    runs = comparison.runs or (reference, suspect)
    return verdict, _Comparison(verdict, comparison, runs, options, kept).subject()


class _Kept:
    """Steps as the verdict compared them: as many as a file holds, and the first with a cause."""

    def __init__(self) -> None:
        self.steps: dict[int, StepReport] = {}
        self._calls, self._has_cause = 0, False

    def add(self, report: StepReport) -> None:
        is_first_cause = not self._has_cause and bool(report.causes)
        if is_first_cause or self._calls < FILE_CALLS:
            self.steps[report.number] = report
            self._calls += len(report.trace.graphs[1].calls)
            self._has_cause |= is_first_cause


class _Comparison:
    def __init__(
        self,
        verdict: Verdict,
        comparison: Comparison,
        runs: tuple[Run, Run],
        options: Options,
        kept: _Kept,
    ) -> None:
        self._verdict, self._runs, self._options = verdict, runs, options
        self._kept = kept.steps  # none if the job has several ranks
        self._culprits = [each for each in (verdict.culprit, *verdict.further) if each]
        self._merged = {} if comparison.reports else kept.steps
        self._reports = comparison.reports
        # A step is judged from those before it, so going forward on a rank is the cheap way.
        self._at, self._following = (NONE, NONE), iter(list[StepReport]())

    def subject(self) -> Steps:
        paths, mapping = [str(run.path) for run in self._runs], self._options.mapping
        subject = Steps(self._verdict, paths, self._shared_steps(), self._open)
        subject.index["isMerged"] = bool(self._merged)
        subject.index["mapping"] = list(mapping.entries.items()) if mapping else []
        if self._culprits:
            with suppress(TrainprobeError):  # the verdict stands without its source lines
                self._add_sources(subject)
        if self._merged:  # the culprit's rank and call are those of the job
            for culprit in subject.index["culprits"]:
                culprit |= {"rank": _MERGED, "call": self._first_merged_cause(culprit["step"])}
            subject.index["start"] = (
                _MERGED,
                max(self._merged) if self._culprits else min(self._merged),
            )
        return subject

    def _shared_steps(self) -> dict[int, list[int]]:
        reference, suspect = self._runs
        if self._merged or reference.world_size != suspect.world_size:
            return {_MERGED: list(self._merged)}
        return {
            rank: sorted(
                set.intersection(*(set(r.status_of(rank).step_numbers) for r in self._runs))
            )
            for rank in sorted(reference.processes.keys() & suspect.processes.keys())
        }

    def _add_sources(self, subject: Steps) -> None:
        culprit, suspect = self._culprits[0], self._runs[1]
        if culprit.call == NONE or culprit.rank not in suspect.processes:
            return
        if self._merged:
            graph = Graph(suspect.step(culprit.rank, culprit.step), Catalogue())
            subject.index["sources"] = [source_around(graph, culprit.call)]
        else:
            step = subject.open(culprit.rank, culprit.step)
            calls = culprit.call, step.marks[0].partner[culprit.call]
            subject.index["sources"] = list(map(source_around, step.graphs, calls))

    def _first_merged_cause(self, number: int) -> int:
        report = self._merged.get(number)
        return min(report.causes, default=NONE) if report else NONE

    def _open(self, rank: int, number: int) -> OpenStep:
        report = self._kept.get(number) or self._report(rank, number)
        if report is None or report.trace.pair.evidence.is_rebatched:
            return self._uncompared(rank, number)
        theirs, ours = comparison_marks(report)
        wrappers = _wrapper_pairs(report)
        theirs.hide_edges(report.trace.graphs[0], set(wrappers.values()))
        ours.hide_edges(report.trace.graphs[1], set(wrappers))
        return OpenStep(
            report.trace.graphs[::-1], (ours, theirs), {**report.trace.pairing.modules, **wrappers}
        )

    def _uncompared(self, rank: int, number: int) -> OpenStep:
        """Models that seem unrelated are those whose modules most need pairing by hand."""
        reference, suspect = (Graph(run.step(rank, number), Catalogue()) for run in self._runs)
        marks = unpaired_marks(suspect, False), unpaired_marks(reference, True)
        for culprit in (x for x in self._culprits if (x.rank, x.step) == (rank, number)):
            marks[0].blame(culprit.call, culprit)
        return OpenStep((suspect, reference), marks)

    def _report(self, rank: int, number: int) -> StepReport | None:
        if self._at[0] != rank or self._at[1] >= number:
            self._following = self._reports(rank) if self._reports else iter(())
        self._at = NONE, NONE
        for report in self._following:
            if report.number == number:
                self._at = rank, number
                return report
        return None


def _wrapper_pairs(report: StepReport) -> dict[int, int]:
    """Modules such as DDP, which the comparison looks through."""
    theirs, ours = (graph.step.tables.modules for graph in report.trace.graphs)
    pairs = dict(report.trace.pairing.modules)
    taken = {NONE, *pairs.values()}
    for own, other in report.trace.pairing.modules.items():
        while NONE not in (own, other):
            own, other = ours[own].parent, theirs[other].parent
            if own == NONE or own in pairs or other in taken:
                break
            if ours[own].class_name == theirs[other].class_name:
                pairs[own] = other
                taken.add(other)
    return {own: other for own, other in pairs.items() if own not in report.trace.pairing.modules}
