"""Searches each rank of a run for NaN and Inf, and follows them back through the collectives."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from trainprobe.analysis.compare.conclusion import spread_line
from trainprobe.analysis.graph.completeness import gaps_of, notes_on
from trainprobe.analysis.nonfinite.search import NonfiniteSearch, Trail
from trainprobe.analysis.ranks.collectives import CollectiveMatcher, as_gap
from trainprobe.analysis.ranks.parts import Part, parts_of
from trainprobe.analysis.ranks.sets import mask_of, named
from trainprobe.schema.findings import Cause, Coverage, Culprit, Outcome
from trainprobe.schema.run import Process, Run, Status
from trainprobe.workers.executor import Executor, runner_for_runs

Progress = Callable[[int, int], None]


@dataclass
class _Searched:
    status: Status
    coverage: Coverage
    culprit: Culprit | None
    arrived: bool
    digest: bytes  # of the culprit's value
    handed: list[tuple[Culprit, bytes]]
    unreadable: int
    skipped: int
    parts: list[Part]
    trails: list[tuple[Culprit, Trail]]


def _search_rank(process: Process, progress: Progress | None = None) -> _Searched:
    process, coverage, parts = process.unread(), Coverage(), []
    search, culprit = NonfiniteSearch(coverage), None
    for done, step in enumerate(map(process.step, process.step_numbers), 1):
        parts += parts_of(step)
        if culprit := search.add(step):
            break
        if progress:
            progress(done, len(process.step_numbers))
    origin = search.origin
    return _Searched(
        process.status,
        coverage,
        culprit or search.finish(),
        search.arrived,
        origin.graph.hashes[origin.value] if origin else b"",
        list(search.handed),
        search.unreadable,
        search.skipped_steps,
        parts,
        list(search.trails),
    )


def find_in_run(
    run: Run,
    progress: Progress | None = None,
    executor: Executor | None = None,
    trails: list[Trail] | None = None,
) -> Outcome:
    """`trails` receives the culprit's way, then its way through each rank that it reaches."""
    coverage, matcher, ranks = Coverage(), CollectiveMatcher(), []
    with runner_for_runs(executor or Executor(), run) as runner:
        processes = [process.unread() for process in run.processes.values()]
        is_alone = len(processes) == 1 and runner.is_local
        for found in (
            [_search_rank(processes[0], progress)]
            if is_alone
            else runner.map(_search_rank, processes)
        ):
            run.statuses[found.status.header.rank] = found.status
            coverage.add(found.coverage)
            matcher.add(found.parts)
            ranks.append(found)
            found.parts = []
            if progress:
                progress(len(ranks), len(processes))
    culprits, gaps, notes = _origins(ranks), gaps_of(run, "the run"), notes_on(run)
    if not gaps and (any(rank.unreadable for rank in ranks) or not coverage.compared):
        gaps.append("outputs, losses or gradients were not recorded, or without their values")
    for process in list(run.processes.values())[:1]:
        if not {"forward", "backward"} & set(process.header.options.get("phases", ["forward"])):
            gaps.append("the run holds no loss and no gradient. Record forward and backward")
    if not culprits:
        # An event's step may have been dropped before it proved harmful.
        gaps += [n.text for rank in ranks for n in rank.status.notes if n.topic == "event"]
        report = matcher.report(run)
        gaps[:0] = [*map(as_gap, report.culprits), *report.gaps]
    elif trails is not None:
        trails += _trails(ranks, culprits[0])
    if skipped := max((rank.skipped for rank in ranks), default=0):
        notes.append(f"gradients overflowed in {skipped:,} steps, whose updates were skipped")
    return Outcome(
        status="nonfinite" if culprits else "inconclusive" if gaps else "clean",
        question="nan",
        culprit=culprits[0] if culprits else None,
        further=tuple(culprits[1:4]),
        gaps=tuple(gaps),
        notes=tuple(notes),
        coverage=coverage,
    )


def _trails(ranks: list[_Searched], origin: Culprit) -> list[Trail]:
    """On its own rank, the way to the harm is preferred to the way out."""
    found: list[Trail] = []
    for rank in ranks:
        if rank.status.header.rank == origin.rank:
            own = (t for c, t in rank.trails if (c.step, c.call) == (origin.step, origin.call))
            found[:0] = list(own)[-1:]
        elif rank.culprit is not None and rank.culprit.step <= origin.step + 1:
            found += [trail for culprit, trail in rank.trails if culprit == rank.culprit][-1:]
    return found


def _origins(ranks: list[_Searched]) -> list[Culprit]:
    def order(culprit: Culprit) -> tuple[int, int, int]:
        return culprit.step, culprit.call, culprit.rank

    sent = {digest for rank in ranks for _, digest in rank.handed}
    own: list[Culprit] = []
    victims: list[Culprit] = []
    for rank in ranks:
        if rank.culprit is not None:
            was_sent = rank.culprit.kind == Cause.INPUT and rank.digest in sent
            was_sent &= all(digest != rank.digest for _, digest in rank.handed)
            (victims if rank.arrived or was_sent else own).append(rank.culprit)
    victims.sort(key=order)
    if victims and not any(culprit.step <= victims[0].step for culprit in own):
        # Harmless at its origin, it did its harm elsewhere. A message may wait for a step.
        steps = [(victims[0].step,), (victims[0].step + 1, victims[0].step - 1)]
        handed = ([c for rank in ranks for c, _ in rank.handed if c.step in near] for near in steps)
        own += next(filter(None, handed), [])
    if not own:
        if victims and victims[0].kind == Cause.UNRECORDED:
            reason = f"{victims[0].reason}, or overflow in the reduction: no recorded rank sent any"
            advice = "Record all ranks. If these are all, reduce in a dtype with more range."
            return [replace(victims[0], reason=reason, advice=advice)]
        return victims[:1]
    own.sort(key=order)
    own = [culprit for culprit in own if culprit.step == own[0].step]
    first, details = own[0], list(own[0].details)
    sharing = mask_of(
        c.rank for c in own if (c.file, c.line, c.module) == (first.file, first.line, first.module)
    )
    if others := sharing & ~(1 << first.rank):
        details.append(f"the same on {named(others)}")
    if victims := [victim for victim in victims if not sharing >> victim.rank & 1]:
        details.append(spread_line(victims))
    return [replace(first, details=tuple(details)), *(c for c in own if not sharing >> c.rank & 1)]
