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
    """`trails` receives the way from each origin, then that through each rank which is reached."""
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
    origins, victims = _origins(ranks)
    culprits, gaps, notes = _by_place(origins, victims), gaps_of(run, "the run"), notes_on(run)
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
        trails += _trails(ranks, origins, victims)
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


def _trails(ranks: list[_Searched], origins: list[Culprit], victims: list[Culprit]) -> list[Trail]:
    """On an origin's own rank, the way to the harm is preferred to the way out."""
    by_rank, found = {rank.status.header.rank: rank for rank in ranks}, dict[int, Trail]()
    reached = [each for each in victims if each.step <= origins[0].step + 1]
    for number, culprit in enumerate([*origins, *reached]):
        known, at = by_rank[culprit.rank].trails, (culprit.step, culprit.call)
        for trail in [trail for each, trail in known if (each.step, each.call) == at][-1:]:
            found.setdefault(culprit.rank, trail._replace(is_origin=number < len(origins)))
    return list(found.values())


def _origins(ranks: list[_Searched]) -> tuple[list[Culprit], list[Culprit]]:
    """Where it arises in the first step that has one, and where it arrives on other ranks."""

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
    if not own and victims:
        first, *victims = victims
        if first.kind == Cause.UNRECORDED:
            reason = f"{first.reason}, or overflow in the reduction: no recorded rank sent any"
            advice = "Record all ranks. If these are all, reduce in a dtype with more range."
            first = replace(first, reason=reason, advice=advice)
        own = [first]
    own.sort(key=order)
    return [culprit for culprit in own if culprit.step == own[0].step], victims


def _by_place(origins: list[Culprit], victims: list[Culprit]) -> list[Culprit]:
    """One culprit for each line and module, which names the other ranks that share it."""
    places: dict[object, list[Culprit]] = {}
    for each in origins:
        places.setdefault((each.file, each.line, each.module), []).append(each)
    with_origin, found = {each.rank for each in origins}, list[Culprit]()
    for first, *others in places.values():
        details = list(first.details)
        if sharing := mask_of(each.rank for each in others if each.rank != first.rank):
            details.append(f"the same on {named(sharing)}")
        if not found and (reached := [x for x in victims if x.rank not in with_origin]):
            details.append(spread_line(reached))
        found.append(replace(first, details=tuple(details)))
    return found
