"""Compares two runs of one layout: every rank, every step."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from msgspec import structs

from trainprobe.analysis.compare.conclusion import conclude, mark_arrivals, sent_to
from trainprobe.analysis.compare.explain.report import Finding, StepReport
from trainprobe.analysis.compare.history import Remote
from trainprobe.analysis.compare.rank import (
    RankJob,
    RankResult,
    RankSummary,
    Receive,
    compare_rank,
    rank_reports,
)
from trainprobe.analysis.graph.completeness import gaps_between, notes_on
from trainprobe.analysis.ranks.collectives import CollectiveMatcher
from trainprobe.analysis.ranks.seeds import with_seeds_of_ranks
from trainprobe.formats.mapping import ModuleMapping
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.findings import Outcome
from trainprobe.schema.parallel import ParallelLayout
from trainprobe.schema.records import NONE
from trainprobe.schema.run import Run
from trainprobe.workers.executor import Executor, TaskRunner


@dataclass
class Options:
    mapping: ModuleMapping | None = None
    noise: list[Run] = field(default_factory=list)
    layouts: tuple[ParallelLayout | None, ParallelLayout | None] = (None, None)
    is_resumed: bool = False  # one run goes on from a checkpoint of the other
    executor: Executor = field(default_factory=Executor)
    progress: Callable[[int, int], None] | None = None
    receive: Receive | None = None  # gets the report of every step of every rank
    keep: Receive | None = None  # gets only those that are made anyway, with no second pass

    def receiver(self) -> Receive | None:
        receivers = [each for each in (self.receive, self.keep) if each]

        def to_all(report: StepReport) -> None:
            for receive in receivers:
                receive(report)

        return to_all if receivers else None


@dataclass(frozen=True)
class Comparison:
    outcome: Outcome
    # Compares a rank again, for its reports. None if the ranks were merged across layouts.
    reports: Callable[[int], Iterator[StepReport]] | None = None
    runs: tuple[Run, Run] | None = None  # under the numbers of steps that were compared
    has_trainer: bool = False


def compare_rank_by_rank(
    reference: Run, suspect: Run, options: Options, runner: TaskRunner
) -> Comparison:
    shared = sorted(reference.processes.keys() & suspect.processes.keys())
    for run in options.noise:
        if missing := [rank for rank in shared if rank not in run.processes]:
            raise TrainprobeError(
                f"the noise run {run.path} has no rank {missing[0]}. Record it like the suspect."
            )
    remotes: dict[int, Remote] = {}

    def job(rank: int) -> RankJob:
        left, right, *noise = (
            r.processes[rank].unread() for r in (reference, suspect, *options.noise)
        )
        return RankJob(left, right, options.mapping, noise, remotes.get(rank), options.is_resumed)

    # With other ranks, only the verdict on all of them settles which calls are causes.
    is_alone = len(shared) == 1 and suspect.world_size == 1
    receive = options.receiver() if is_alone else None
    results: dict[int, RankResult] = {}
    traffic, paths = CollectiveMatcher(), (set[str](), set[str]())
    summaries = _summaries(map(job, shared), len(shared), options, receive, runner)
    for rank, summary in zip(shared, summaries, strict=True):
        results[rank] = summary.result
        reference.statuses[rank], suspect.statuses[rank] = summary.statuses
        traffic.add(summary.parts)
        for known, more in zip(paths, summary.module_paths, strict=True):
            known |= more
    if options.mapping and shared:
        options.mapping.check(*paths)
    mark_arrivals(results)
    for again in _second_looks(results, remotes):
        remotes |= again
        for rank, summary in zip(again, runner.map(compare_rank, map(job, again)), strict=True):
            results[rank] = summary.result
        mark_arrivals(results)
    of_the_job, notes = traffic.report(suspect), notes_on(reference, suspect)
    gaps, lacks_ranks = (
        of_the_job.gaps + gaps_between(reference, suspect),
        len(shared) < suspect.world_size,
    )
    outcome = conclude(list(results.values()), gaps, notes, of_the_job.culprits, lacks_ranks)
    if outcome.culprit:
        culprit = with_seeds_of_ranks(outcome.culprit, reference, suspect)
        outcome = structs.replace(outcome, culprit=culprit)

    def reports(rank: int) -> Iterator[StepReport]:
        messages = sent_to(rank, results)
        return (_in_the_job(each, outcome, messages) for each in rank_reports(job(rank)))

    for rank in shared if options.receive and not is_alone else ():
        for report in reports(rank):
            assert options.receive
            options.receive(report)
    return Comparison(outcome, reports, has_trainer=any(x.has_trainer for x in results.values()))


def _second_looks(
    results: dict[int, RankResult], remotes: dict[int, Remote]
) -> Iterator[dict[int, Remote]]:
    """The ranks to compare again, with what the others know. The caller updates both arguments.

    A rank judges little after its first finding, so clearing that may bring up one in a later step.
    """
    has_asked_senders, last_step = False, NONE
    while True:
        first = min((f for r in results.values() for f in r.found), key=Finding.order, default=None)
        if not has_asked_senders and (again := _what_senders_explain(results, remotes)):
            has_asked_senders = True
            yield again
        elif first and first.behind_collective and first.culprit.step > last_step:
            last_step = first.culprit.step
            yield _what_all_have_rounded(results, remotes)
        else:
            return


def _what_all_have_rounded(
    results: dict[int, RankResult], remotes: dict[int, Remote]
) -> dict[int, Remote]:
    squares: dict[Hashable, float] = {}
    for result in results.values():
        for key, square in result.rounding.items():
            squares[key] = squares.get(key, 0.0) + square
    reached = (rank for rank, result in results.items() if result.found and len(results) > 1)
    return {rank: replace(remotes.get(rank, Remote()), rounding=squares) for rank in reached}


def _what_senders_explain(
    results: dict[int, RankResult], remotes: dict[int, Remote]
) -> dict[int, Remote]:
    """If no rank began a difference, it may be the senders' rounding. The ranks that it reached
    have judged nothing after it, and are compared again."""
    found = [each for result in results.values() for each in result.found]
    if not all(each.arrived or each.after_arrival for each in found):
        return {}
    if any(result.unconfirmed for result in results.values()):
        return {}
    error = max((result.sent_error for result in results.values()), default=0.0)
    reached = (rank for rank, result in results.items() if result.found)
    return {
        rank: replace(
            remotes.get(rank, Remote()), error=error, sent=frozenset(sent_to(rank, results))
        )
        for rank in reached
    }


def _in_the_job(report: StepReport, outcome: Outcome, messages: set[bytes]) -> StepReport:
    """What another rank has sent is no cause, and what only all ranks together show is one."""
    step = report.trace.graphs[1].step
    received = {each.culprit.call for each in report.findings if each.is_received(messages)}
    causes = {call: each for call, each in report.causes.items() if call not in received}
    numbers = step.call_numbers or range(len(step.calls))  # other batches leave only some calls
    for culprit in filter(None, (outcome.culprit, *outcome.further)):
        if (culprit.rank, culprit.step) == (step.rank, step.number) and culprit.call in numbers:
            causes[numbers.index(culprit.call)] = culprit
    return replace(report, causes=causes if outcome.culprit else {})


def _summaries(
    jobs: Iterable[RankJob],
    count: int,
    options: Options,
    receive: Receive | None,
    runner: TaskRunner,
) -> Iterator[RankSummary]:
    summaries: Iterable[RankSummary]
    if receive or (count == 1 and runner.is_local):
        summaries = (compare_rank(job, receive, options.progress) for job in jobs)
    else:
        summaries = runner.map(compare_rank, jobs)
    for done, summary in enumerate(summaries, 1):
        if options.progress:
            options.progress(done, count)
        yield summary
