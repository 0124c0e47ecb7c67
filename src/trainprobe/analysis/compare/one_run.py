"""Compares a run with itself: what it generates, with what it trains on."""

from trainprobe.analysis.compare.batching.rollouts import Rollouts
from trainprobe.analysis.compare.conclusion import conclude
from trainprobe.analysis.compare.rank import RankComparison
from trainprobe.analysis.graph.completeness import gaps_of, notes_on, spans
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.graph.garbage import collection_paused
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.findings import Outcome
from trainprobe.schema.run import Run


@collection_paused()
def compare_rollouts(run: Run) -> Outcome:
    if not all(each.header.options.get("per_token") for each in run.processes.values()):
        raise TrainprobeError(
            f"{run.path} has no rows of tokens, so it cannot be compared with itself. Give a "
            "second run, or record it with per_token=True (--per-token)."
        )
    results, skipped = [], set[int]()
    for rank, process in ((rank, each.unread()) for rank, each in run.processes.items()):
        comparison = RankComparison((process.header, process.header))
        rollouts, catalogue = Rollouts(), Catalogue()
        for number in process.step_numbers:
            graph = Graph(process.step(number), catalogue)
            if (judgement := rollouts.add(graph)) is None:
                skipped.add(number)
            elif not comparison.result.found:
                comparison.result.coverage.steps += 1
                comparison.add_judgement(graph, judgement)
        run.statuses[rank] = process.status
        results.append(comparison.result)
    gaps, notes = gaps_of(run, "the run"), notes_on(run)
    if not any(each.compared_values for each in results):
        gaps.append(
            "no step has both a rollout and a pass over its whole sequences. Record the generation "
            "and the training in one step, or as two runs"
        )
    elif skipped:
        notes.append(f"step {spans(skipped)} has no rollout with its training, and was left out")
    return conclude(results, gaps, notes)
