"""One run: its structure, and where a finding lies in it."""

from collections.abc import Sequence
from contextlib import suppress

from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.nonfinite.ranks import Progress, find_in_run
from trainprobe.analysis.nonfinite.search import Trail
from trainprobe.analysis.ranks.sets import mask_of, named
from trainprobe.report.verdict import Verdict
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.run import Run
from trainprobe.viewer.marks import run_marks
from trainprobe.viewer.steps import OpenStep, Steps
from trainprobe.viewer.subject import Data
from trainprobe.viewer.verdicts import source_around
from trainprobe.workers.executor import Executor

_MOST_TRAILS = 8


def searched(run: Run, progress: Progress | None, executor: Executor) -> tuple[Verdict, Steps]:
    trails: list[Trail] = []
    verdict = Verdict(find_in_run(run, progress, executor, trails))
    subject = one_run(run, verdict)
    subject.index["trails"] = _grouped(trails)
    return verdict, subject


def one_run(run: Run, verdict: Verdict) -> Steps:
    def open_step(rank: int, number: int) -> OpenStep:
        graph = Graph(run.step(rank, number), Catalogue())
        marks = run_marks(graph)
        for each in filter(None, (verdict.culprit, *verdict.further)):
            if (each.rank, each.step) == (rank, number):
                marks.blame(each.call)
        return OpenStep([graph], [marks])

    steps = {rank: run.status_of(rank).step_numbers for rank in run.processes}
    subject = Steps(verdict, [str(run.path)], steps, open_step)
    if (culprit := verdict.culprit) and culprit.step in steps.get(culprit.rank, ()):
        with suppress(TrainprobeError):  # the verdict stands without its source lines
            graph = subject.open(culprit.rank, culprit.step).graphs[0]
            subject.index["sources"] = [source_around(graph, culprit.call)]
    return subject


def _grouped(trails: Sequence[Trail]) -> list[Data]:
    """Ranks on which it takes the same way share a line."""
    alike: dict[object, list[Trail]] = {}
    for trail in trails:
        way = tuple((stop.step, stop.module, stop.phase) for stop in trail.stops)
        alike.setdefault((way, trail.target, trail.arrived), []).append(trail)
    return [
        {
            "ranks": named(mask_of(each.rank for each in (first, *others))),
            "rank": first.rank,
            "arrived": first.arrived,
            "stops": [stop._asdict() for stop in first.stops],
            "target": first.target,
        }
        for first, *others in list(alike.values())[:_MOST_TRAILS]
    ]
