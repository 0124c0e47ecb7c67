"""Goes through a monitored run once, a window of steps at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from trainprobe.analysis.graph.completeness import spans
from trainprobe.analysis.trend.alerts import Alert, Incident, incidents
from trainprobe.analysis.trend.levels import Numbers
from trainprobe.analysis.trend.peers import STRETCH, Peers
from trainprobe.analysis.trend.watcher import Watcher
from trainprobe.schema.history import FLAT, History

_ROWS = 1 << 18  # in memory at a time
Progress = Callable[[int, int], None]


@dataclass
class Survey:
    incidents: list[Incident]
    steps: Numbers
    ranks: list[int]
    rows: int
    interval: int  # the usual distance between measured steps
    kinds: set[str]  # of the tensors that were measured in a step
    has_close: bool  # every rank has looked at its persistent tensors at the end
    notes: list[str]
    has_update: bool  # that no scaler skipped
    diverged_at_close: list[str]  # weights whose replicas differ, after steps that nobody measured


def windows(steps: Numbers, width: int) -> Iterator[Numbers]:
    """`width` is the number of rows in a step."""
    length = STRETCH * max(_ROWS // max(width, 1) // STRETCH, 1)
    return (steps[at : at + length] for at in range(0, len(steps), length))


def survey(run: History, progress: Progress | None = None) -> Survey:
    steps = np.unique(np.concatenate([own.steps for own in run.ranks.values()]))
    watchers = {rank: Watcher(own.series, rank) for rank, own in run.ranks.items()}
    peers, rows, has_update = Peers(run), 0, False
    alerts: list[Alert] = []
    is_measured = {rank: np.zeros(len(own.series), bool) for rank, own in run.ranks.items()}
    for window in windows(steps, sum(len(own.series) for own in run.ranks.values())):
        blocks = {rank: own.block(window[0], window[-1]) for rank, own in run.ranks.items()}
        for rank, block in blocks.items():
            alerts += watchers[rank].feed(block)
            is_measured[rank] |= block.rows["count"].any(axis=0)
            has_update |= not block.skipped.all()
            rows += int(np.count_nonzero(block.rows["count"]))
        alerts += peers.feed(blocks)
        if progress:
            progress(int(np.searchsorted(steps, window[-1])) + 1, len(steps))
    for rank, watcher in watchers.items():
        alerts += watcher.finish(run.ranks[rank].closing)
    alerts += peers.never_synchronised()
    keys = (
        run.ranks[rank].series[column].key
        for rank, flags in is_measured.items()
        for column in np.flatnonzero(flags).tolist()
    )
    kinds = {key.kind for key in keys if not key.metric}
    notes = list(dict.fromkeys(text for each in watchers.values() for text in each.notes()))
    if any(s.key.name.startswith(FLAT) for own in run.ranks.values() for s in own.series):
        notes.append("the optimizer holds tensors outside the model, whose layers cannot be named")
    if len(run.ranks) < run.world_size and not run.missing_ranks:
        notes.append(f"only rank {spans(run.ranks)} of {run.world_size:,} was monitored")
    if alone := peers.unmatched():
        notes.append(f"rank {spans(alone)} shares its gradients with no other, so it has no peers")
    interval = int(np.median(np.diff(steps))) if len(steps) > 1 else 1
    has_close = all(own.closing for own in run.ranks.values())
    found = incidents(alerts, interval)
    ranks, diverged = list(run.ranks), peers.diverged_at_close()
    return Survey(
        found, steps, ranks, rows, interval, kinds, has_close, notes, has_update, diverged
    )
