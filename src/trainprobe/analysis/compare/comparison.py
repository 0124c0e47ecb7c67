"""Compares two whole runs: every rank, every step."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from trainprobe.analysis.compare.conclusion import conclude, mark_arrivals, sent_to
from trainprobe.analysis.compare.differences import Remote
from trainprobe.analysis.compare.excerpts import narrowed
from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.analysis.compare.rank_comparison import (
    AddRow,
    Keep,
    RankJob,
    RankResult,
    RankSummary,
    compare_rank,
)
from trainprobe.analysis.graph.completeness import gaps_between, notes_on
from trainprobe.analysis.layouts.across import compare_across, differ_in_layout
from trainprobe.analysis.ranks.collectives import Traffic
from trainprobe.formats.mapping import ModuleMapping
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.findings import Outcome
from trainprobe.schema.parallel import ParallelLayout
from trainprobe.schema.run import Run
from trainprobe.workers.executor import Executor, TaskRunner, runner_for_runs


@dataclass
class Options:
    mapping: ModuleMapping | None = None
    noise: list[Run] = field(default_factory=list)
    layouts: tuple[ParallelLayout | None, ParallelLayout | None] = (None, None)
    executor: Executor = field(default_factory=Executor)
    progress: Callable[[int, int], None] | None = None
    tables: list[AddRow] = field(default_factory=list)
    merged: list[Inquiry] | None = None  # receives the steps, if they are merged across layouts
    keep: Keep | None = None  # receives the steps of a job of one rank


def compare_runs(reference: Run, suspect: Run, options: Options) -> Outcome:
    reference, suspect = narrowed(reference, suspect)
    has_dump = reference.is_dump or suspect.is_dump
    if has_dump and any(options.layouts):
        raise TrainprobeError(
            "a dump cannot be merged across layouts. Record with `trainprobe run`."
        )
    with runner_for_runs(options.executor, reference, suspect) as runner:
        if any(options.layouts) or (not has_dump and differ_in_layout(reference, suspect)):
            if options.noise:
                raise TrainprobeError("noise runs cannot be used across layouts. Leave them out.")
            settings = options.layouts, options.mapping, options.tables, options.progress
            return compare_across((reference, suspect), runner, *settings, options.merged)
        return _compare_rank_by_rank(reference, suspect, options, runner)


def _compare_rank_by_rank(
    reference: Run, suspect: Run, options: Options, runner: TaskRunner
) -> Outcome:
    shared = sorted(reference.processes.keys() & suspect.processes.keys())
    for run in options.noise:
        if missing := [rank for rank in shared if rank not in run.processes]:
            raise TrainprobeError(
                f"the noise run {run.path} has no rank {missing[0]}. Record it like the suspect."
            )

    def job(rank: int, remote: Remote | None = None) -> RankJob:
        left, right, *noise = (
            r.processes[rank].unread() for r in (reference, suspect, *options.noise)
        )
        return RankJob(left, right, options.mapping, noise, remote)

    results: dict[int, RankResult] = {}
    traffic, paths = Traffic(), (set[str](), set[str]())
    for rank, summary in zip(
        shared, _summaries(map(job, shared), len(shared), options, runner), strict=True
    ):
        results[rank] = summary.result
        reference.statuses[rank], suspect.statuses[rank] = summary.statuses
        traffic.add(summary.parts)
        for known, more in zip(paths, summary.module_paths, strict=True):
            known |= more
    if options.mapping and shared:
        options.mapping.check(*paths)
    mark_arrivals(results)
    found = [each for result in results.values() for each in result.found]
    if found and all(each.arrived or each.after_arrival for each in found):
        # No rank began it, so it may be the senders' rounding. What followed was not judged.
        error = max(result.sent_error for result in results.values())
        handed = any(result.handed for result in results.values())
        again = [rank for rank, result in results.items() if result.found and not handed]
        jobs = (job(rank, Remote(error, frozenset(sent_to(rank, results)))) for rank in again)
        results |= {r: s.result for r, s in zip(again, runner.map(compare_rank, jobs), strict=True)}
        mark_arrivals(results)
    report = traffic.report(suspect)
    gaps = report.gaps + gaps_between(reference, suspect)
    lacks_ranks = len(shared) < suspect.world_size
    notes = notes_on(reference, suspect)
    return conclude(list(results.values()), gaps, notes, report.culprits, lacks_ranks)


def _summaries(
    jobs: Iterable[RankJob], count: int, options: Options, runner: TaskRunner
) -> Iterator[RankSummary]:
    """A table is written by this process, so its rows are made here."""
    if options.tables or (count == 1 and runner.is_local):
        by_step, keep = (options.progress, options.keep) if count == 1 else (None, None)
        summaries = (compare_rank(job, options.tables, by_step, keep) for job in jobs)
    else:
        summaries = (summary for summary in runner.map(compare_rank, jobs))
    for done, summary in enumerate(summaries, 1):
        if options.progress:
            options.progress(done, count)
        yield summary
