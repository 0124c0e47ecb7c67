"""Checks one run's ranks against each other: their collectives and their replicas."""

from collections.abc import Callable

from trainprobe.analysis.graph.completeness import gaps_of, notes_on
from trainprobe.analysis.ranks.collectives import CollectiveMatcher
from trainprobe.analysis.ranks.parts import Part, parts_of
from trainprobe.analysis.ranks.replicas import Holdings, Replicas, holdings_of
from trainprobe.schema.findings import Coverage, Outcome
from trainprobe.schema.run import Process, Run, Status
from trainprobe.workers.executor import Executor, runner_for_runs


def _summarise(process: Process) -> tuple[Status, list[Part], list[Holdings]]:
    process, parts, holdings = process.unread(), [], []
    for step in map(process.step, process.step_numbers):
        parts += parts_of(step)
        holdings.append(holdings_of(step))
    return process.status, parts, holdings


def check_ranks(
    run: Run, executor: Executor, progress: Callable[[int, int], None] | None = None
) -> Outcome:
    matcher, replicas = CollectiveMatcher(), Replicas()
    with runner_for_runs(executor, run) as runner:
        summaries = runner.map(_summarise, (p.unread() for p in run.processes.values()))
        for done, (status, parts, holdings) in enumerate(summaries, 1):
            run.statuses[status.header.rank] = status
            matcher.add(parts)
            replicas.add(status.header.rank, holdings)
            if progress:
                progress(done, len(run.processes))
    report = matcher.report(run)
    culprits = sorted(
        [*report.culprits, *replicas.culprits(run)], key=lambda c: (c.step, c.phase != "parameter")
    )
    gaps, notes = report.gaps + gaps_of(run, "the run"), notes_on(run) + replicas.notes
    if len(run.processes) < 2:
        gaps.append("the run has no two ranks to compare")
    elif not (report.matched or replicas.checked):
        gaps.append("the ranks have no collective and no replica in common")
    elif not replicas.checked:
        notes.append("no weight is known to be a replica, so only collectives were checked")
    steps = {number for status in run.statuses.values() for number in status.step_numbers}
    return Outcome(
        status="inconsistent" if culprits else "inconclusive" if gaps else "consistent",
        question="ranks",
        culprit=culprits[0] if culprits else None,
        further=tuple(culprits[1:]),
        gaps=tuple(gaps),
        notes=tuple(notes),
        coverage=Coverage(
            steps=len(steps), calls=report.total, compared=report.matched, replicas=replicas.checked
        ),
    )
