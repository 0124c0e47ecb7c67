"""Two runs, compared call by call."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from trainprobe.analysis.compare.align.modules import ModulePairs
from trainprobe.analysis.compare.batching.edge_marks import edge_marks
from trainprobe.analysis.compare.batching.judgement import Judgement
from trainprobe.analysis.compare.batching.steps import judge_batches
from trainprobe.analysis.compare.explain.report import StepReport
from trainprobe.analysis.compare.explain.wrappers import wrapper_pairs
from trainprobe.analysis.compare.job import Comparison, Options
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.api.verdicts import compare_runs, verdict_of
from trainprobe.report.verdict import Verdict
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE
from trainprobe.schema.run import Run
from trainprobe.viewer.culprits import source_around
from trainprobe.viewer.findings import culprits_of, own_source
from trainprobe.viewer.marks import Marks, comparison_marks, rebatched_marks, unpaired_marks
from trainprobe.viewer.steps import FILE_CALLS, OpenStep, Steps
from trainprobe.viewer.subject import Data
from trainprobe.viewer.tokens import between_runs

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
        self._culprits = culprits_of(verdict)
        self._merged = {} if comparison.reports else kept.steps
        self._reports = comparison.reports
        # A step is judged from those before it, so going forward on a rank is the cheap way.
        self._at, self._following = (NONE, NONE), iter(list[StepReport]())
        self._ahead: StepReport | None = None

    def subject(self) -> Steps:
        paths, mapping = [str(run.path) for run in self._runs], self._options.mapping
        subject = Steps(self._verdict, paths, self._shared_steps(), self._open)
        subject.index["isMerged"] = bool(self._merged)
        subject.index["mapping"] = list(mapping.entries.items()) if mapping else []
        if self._culprits:
            with suppress(TrainprobeError):  # the verdict stands without its source lines
                subject.index["culprits"][0]["sources"] = self._sources(subject)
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

    def _sources(self, subject: Steps) -> list[Data | None]:
        """Of the first culprit. Each other one may cost a comparison of its rank."""
        culprit, suspect = self._culprits[0], self._runs[1]
        if culprit.call == NONE or culprit.rank not in suspect.processes:
            return []
        if self._merged:
            return [
                own_source(Graph(suspect.step(culprit.rank, culprit.step), Catalogue()), culprit)
            ]
        step = subject.open(culprit.rank, culprit.step)
        if (own := own_source(step.graphs[0], culprit)) is None:
            return []
        return [own, source_around(step.graphs[1], step.marks[0].partner[culprit.call])]

    def _first_merged_cause(self, number: int) -> int:
        report = self._merged.get(number)
        return min(report.causes, default=NONE) if report else NONE

    def _open(self, rank: int, number: int) -> OpenStep:
        report = self._kept.get(number) or self._report(rank, number)
        if report and not report.trace.pair.evidence.is_rebatched:
            trace = report.trace
            step = _paired(trace.graphs, comparison_marks(report), trace.pairing.modules)
            if self._merged:
                return step
        else:
            step, report = self._without_paired_calls(rank, number, report), None
        # As in a table, a finding that no comparison of calls has made is added from the verdict.
        for culprit in () if report and report.causes else self._culprits:
            if (culprit.rank, culprit.step) == (rank, number):
                step.marks[0].blame(culprit.call, culprit)
        return step

    def _without_paired_calls(self, rank: int, number: int, report: StepReport | None) -> OpenStep:
        reference, suspect = (Graph(run.step(rank, number), Catalogue()) for run in self._runs)
        graphs = reference, suspect
        modules = ModulePairs(*graphs, self._options.mapping).to_reference
        modules.pop(NONE)
        rebatched = judge_batches(graphs, modules, all(graph.step.end for graph in graphs))
        if rebatched is None:  # models that seem unrelated most need pairing by hand
            marks = unpaired_marks(suspect, False), unpaired_marks(reference, True)
            return OpenStep((suspect, reference), marks)
        is_after_a_cause = any(each.step < number for each in self._culprits)
        edges = edge_marks(rebatched.judgement, is_after_a_cause)
        both = rebatched_marks(graphs, edges, None if self._merged else report)
        return _paired(graphs, both, modules, rebatched.judgement)

    def _report(self, rank: int, number: int) -> StepReport | None:
        """None for a step whose calls were not paired."""
        if self._at[0] != rank or self._at[1] >= number:
            self._following, self._ahead = self._reports(rank) if self._reports else iter(()), None
        self._at = NONE, NONE  # in case a step cannot be read
        if self._ahead is None or self._ahead.number < number:
            self._ahead = next((each for each in self._following if each.number >= number), None)
        self._at = rank, number
        return self._ahead if self._ahead and self._ahead.number == number else None


def _paired(
    graphs: tuple[Graph, Graph],
    marks: tuple[Marks, Marks],
    modules: Mapping[int, int],
    judgement: Judgement | None = None,
) -> OpenStep:
    """The reference comes first. Only steps that were batched differently have a judgement."""
    has_rows = all(graph.step.tokens for graph in graphs)
    tokens = partial(between_runs, graphs, judgement) if has_rows else None
    pairs = {**modules, **wrapper_pairs(graphs, modules)}
    return OpenStep(graphs[::-1], marks[::-1], pairs, tokens, is_rebatched=judgement is not None)
