"""One run: its structure, and where its findings lie in it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial

from trainprobe.analysis.compare.batching.edge_marks import edge_marks
from trainprobe.analysis.compare.batching.rollouts import Rollouts
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.nonfinite.ranks import Progress, find_in_run
from trainprobe.analysis.nonfinite.search import Trail
from trainprobe.analysis.ranks.sets import mask_of, named
from trainprobe.report.verdict import Verdict, outcome_of
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.run import Run
from trainprobe.viewer.findings import culprits_of, own_source
from trainprobe.viewer.marks import run_marks
from trainprobe.viewer.steps import OpenStep, Steps
from trainprobe.viewer.subject import Data
from trainprobe.viewer.tokens import has_rollout, within_run
from trainprobe.workers.executor import Executor


def searched(run: Run, progress: Progress | None, executor: Executor) -> tuple[Verdict, Steps]:
    trails: list[Trail] = []
    verdict = Verdict(find_in_run(run, progress, executor, trails), run.path)
    return verdict, one_run(run, verdict, trails)


def one_run(run: Run, verdict: Verdict, trails: Sequence[Trail] = ()) -> Steps:
    culprits, ways = culprits_of(verdict), _grouped(trails)
    causes = [(each.rank, each.step, each.call) for each in culprits]
    # A verdict names one rank of those on which a NaN arises in the same place.
    causes += [(x.rank, x.stops[0].step, x.stops[0].call) for x in trails if x.is_origin]

    @lru_cache(maxsize=2)
    def graph_of(rank: int, number: int) -> Graph:
        return Graph(run.step(rank, number), Catalogue())

    def open_step(rank: int, number: int) -> OpenStep:
        graph = graph_of(rank, number)
        marks, is_rollout = run_marks(graph), has_rollout(graph)
        is_judged = is_rollout and outcome_of(verdict).question == "compare"
        if judgement := Rollouts().add(graph) if is_judged else None:
            marks.add_victims(edge_marks(judgement, is_after_a_cause=False))
        for call in (cause[2] for cause in causes if cause[:2] == (rank, number)):
            marks.blame(call)
        tokens = partial(within_run, graph, judgement) if is_rollout else None
        return OpenStep([graph], [marks], token_map=tokens)

    steps = {rank: run.status_of(rank).step_numbers for rank in run.processes}
    on_the_way = [(way["rank"], stop["step"]) for way in ways for stop in way["stops"]]
    subject = Steps(verdict, [str(run.path)], steps, open_step, on_the_way)
    subject.index["trails"] = ways
    for culprit, shown in zip(culprits, subject.index["culprits"], strict=True):
        if culprit.step in steps.get(culprit.rank, ()):
            with suppress(TrainprobeError):  # the verdict stands without its source lines
                shown["sources"] = [own_source(graph_of(culprit.rank, culprit.step), culprit)]
    return subject


def _grouped(trails: Sequence[Trail]) -> list[Data]:
    """Ranks on which it takes the same way share an entry. The origins come first."""
    alike: dict[object, list[Trail]] = {}
    for trail in trails:
        way = tuple(stop._replace(call=0) for stop in trail.stops)
        alike.setdefault((way, trail.target, trail.is_origin), []).append(trail)
    return [
        {
            "name": named(mask_of(each.rank for each in group)),
            "ranks": [each.rank for each in group],
            "rank": group[0].rank,  # whose calls the stops are
            "isOrigin": group[0].is_origin,
            "stops": [stop._asdict() for stop in group[0].stops],
            "target": group[0].target,
        }
        for group in alike.values()
    ]
