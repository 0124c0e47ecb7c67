"""Matches the collectives of all ranks, and finds those that went wrong."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from trainprobe.analysis.graph.completeness import is_filtered
from trainprobe.analysis.graph.culprits import call_name, culprit_at, source_line
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.graph.readers import readers_of
from trainprobe.analysis.ranks.collective_totals import MatchedCollective
from trainprobe.analysis.ranks.parts import DIRECT, GroupKey, Part
from trainprobe.analysis.ranks.sets import Where, lowest, mask_of, named, odd_and_usual, ranks_in
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import NONE
from trainprobe.schema.run import Run
from trainprobe.schema.source_lines import location

_MOST_TROUBLES = 4


class Trouble(NamedTuple):
    where: Where  # a call that shows it
    reason: str
    rank: int  # the one at fault, which may have made no call
    is_certain: bool = True  # False: killing a healthy job leaves the same traces
    is_result: bool = False  # the calls match, and one gave something wrong


class Report(NamedTuple):
    culprits: list[Culprit]
    gaps: list[str]
    matched: int
    total: int


class _Channel:
    """Messages from one rank to another, under one tag."""

    def __init__(self) -> None:
        self.sent: list[tuple[bytes, str]] = []  # hash and form
        self.received: list[tuple[bytes, str, Where]] = []


class CollectiveMatcher:
    def __init__(self) -> None:
        self._groups: dict[GroupKey, list[MatchedCollective]] = defaultdict(list)
        self._turns: Counter[tuple[GroupKey, int]] = Counter()
        self._channels: dict[tuple[GroupKey, int, int, int], _Channel] = defaultdict(_Channel)
        self._last: dict[int, Part] = {}
        self._recorded = 0

    def add(self, parts: Iterable[Part]) -> None:
        for part in parts:
            rank, form = part.where.rank, part.form
            self._last[rank] = part
            if form.pattern not in DIRECT:
                collectives, turn = self._groups[part.group], self._turns[part.group, rank]
                self._turns[part.group, rank] += 1
                if turn == len(collectives):
                    collectives.append(MatchedCollective())
                collectives[turn].add(part)
            elif form.pattern == "send":
                digest = b"".join(raw[:8] for raw in part.sent)
                self._channels[part.group, rank, form.root, part.tag].sent.append(
                    (digest, form.elements)
                )
            else:
                digest = b"".join(raw[:8] for raw in part.received)
                channel = self._channels[part.group, form.root, rank, part.tag]
                channel.received.append((digest, form.elements, part.where))

    def report(self, run: Run) -> Report:
        self._recorded = mask_of(run.processes)
        troubles = [*self._mismatches(run)]
        if not troubles and not is_filtered(run):
            troubles = [*self._absences(run)]
        troubles += self._wrong_results(run)
        troubles.sort(key=lambda trouble: (not trouble.is_certain, trouble.where))
        culprits, gaps = [], []
        for where, reason, rank, is_certain, is_result in troubles[:_MOST_TROUBLES]:
            culprit = culprit_at(run, *where, Cause.COLLECTIVE, reason, blamed_rank=rank)
            if is_certain:
                culprits.append(_if_not_waited_for(run, culprit) if is_result else culprit)
            else:
                gaps.append(as_gap(culprit))
        sizes = [
            (g.mask, m.present) for g, collectives in self._groups.items() for m in collectives
        ]
        counts = [(len(c.sent), len(c.received)) for c in self._channels.values()]
        matched = sum(mask == present for mask, present in sizes) + sum(map(min, counts))
        return Report(culprits, gaps, matched, len(sizes) + sum(map(max, counts)))

    def _is_in_step(self, group: GroupKey) -> bool:
        """Ranks' recordings may begin and end at different calls, so counting needs support."""
        members = group.mask & self._recorded
        return all(
            m.present == members and len(m.sites) == len({form[:3] for form in m.forms}) == 1
            for m in self._groups[group]
        )

    def _mismatches(self, run: Run) -> Iterator[Trouble]:
        for group, collectives in self._groups.items():
            mixed = next(
                (collective for collective in collectives if len(collective.forms) > 1), None
            )
            if mixed is None:
                continue
            statuses = [run.status_of(rank) for rank in ranks_in(mixed.present)]
            has_failed = any(s.problem and "steps" not in s.header.options for s in statuses)
            if mixed.is_confirmed or self._is_in_step(group) or has_failed:
                camps = {camp.mask: camp.first for camp in mixed.forms.values()}
                odd, usual = odd_and_usual(camps)
                reason = (
                    f"{camps[odd].form} on {named(odd)} meets {camps[usual].form} on {named(usual)}"
                )
                yield Trouble(camps[odd].where, reason, lowest(odd))

    def _absences(self, run: Run) -> Iterator[Trouble]:
        """Ranks that wait for one that never came."""
        stuck = mask_of(rank for rank in run.processes if run.status_of(rank).problem)
        recorded, waits = self._recorded, []
        for group, collectives in self._groups.items() if stuck else ():
            for collective in reversed(collectives):
                absent, waiting = (
                    group.mask & recorded & ~collective.present,
                    collective.present & stuck,
                )
                if not absent or collective.served:
                    break
                if waiting:
                    part = next(iter(collective.forms.values())).first
                    waits.append((part.where, str(part.form), waiting, absent))
        for (_, source, rank, _), channel in self._channels.items() if stuck else ():
            if len(channel.received) > len(channel.sent) and source != NONE:
                digest, elements, where = channel.received[-1]
                if not digest and stuck >> rank & 1 and recorded >> source & 1:
                    waits.append((where, f"recv({elements})", 1 << rank, 1 << source))
        everyone_waiting = 0
        for _, _, waiting, _ in waits:
            everyone_waiting |= waiting
        # A rank that is itself waiting for another is a victim, unless all are: a deadlock.
        roots = [wait for wait in waits if wait[3] & ~everyone_waiting]
        for where, form, waiting, absent in sorted(roots or waits)[: 1 if roots else 2]:
            rank = lowest(absent & ~everyone_waiting or absent)
            status, last = run.status_of(rank), self._last.get(rank)
            fate = status.problem or "its recording ended"
            if not roots:
                fate = f"it waits in {last and last.form}, a deadlock"
            elif last is not None:
                fate += f", after {last.form} in step {last.where.step}"
            reason = f"{named(absent)} never arrived at {form}, where {named(waiting)} waited"
            reason += f" (rank {rank}: {fate})"
            is_selected = "steps" in status.header.options and not status.problem
            if not (is_selected and where.step not in status.step_numbers):
                yield Trouble(where, reason, rank, status.has_ended or not roots)

    def _wrong_results(self, run: Run) -> Iterator[Trouble]:
        for group, collectives in self._groups.items():
            in_step = self._is_in_step(group)
            for collective in collectives:
                if (in_step or collective.is_confirmed) and (
                    wrong := collective.wrong_result(group.mask)
                ):
                    yield Trouble(*wrong, wrong[0].rank, is_result=True)
                    break
        for (_, source, rank, _), channel in self._channels.items():
            if not channel.received:  # its rank may not have been recorded
                continue
            # Either end of a recording may cut a message off, so only a whole series is judged.
            options = run.processes[rank].header.options
            is_whole = len(channel.sent) == len(channel.received) and "steps" not in options
            if (
                is_whole
                and all(digest or not form for digest, form in channel.sent)
                and not is_filtered(run)
            ):
                sent = Counter(digest for digest, _ in channel.sent)
                for (digest, elements, where), (_, given) in zip(
                    channel.received, channel.sent, strict=True
                ):
                    if digest and digest not in sent:
                        other = f": {elements} for {given}" * (elements != given)
                        yield Trouble(where, f"this is not what rank {source} sent{other}", rank)
                        break


def _if_not_waited_for(run: Run, culprit: Culprit) -> Culprit:
    """An asynchronous result is recorded when it is first used, finished or not."""
    graph = Graph(run.step(culprit.rank, culprit.step), Catalogue())
    if graph.ops[culprit.call].signature.arguments.get("async_op") is not True:
        return culprit
    readers = (c for value in graph.calls[culprit.call].outputs for c in readers_of(graph, value))
    if (reader := min(readers, default=NONE)) == NONE:
        return culprit
    used = f"{call_name(graph, reader)}{source_line(graph, reader)}"
    return replace(
        culprit,
        details=(f"it is asynchronous, and {used} is the first to use its result",),
        advice="Call wait() on its handle before anything reads or writes the tensor.",
    )


def as_gap(culprit: Culprit) -> str:
    where = f" ({location(culprit.file, culprit.line)})" if culprit.file else ""
    return f"in step {culprit.step}{where}, {culprit.reason}"
