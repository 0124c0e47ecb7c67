"""Finds a rank that is unlike its peers: the ranks that train the same weights on other data."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np

from trainprobe.analysis.graph.completeness import spans
from trainprobe.analysis.trend.alerts import DRIFT, REPLICAS, Alert
from trainprobe.analysis.trend.levels import columns_of, levels_of, median
from trainprobe.schema import history
from trainprobe.schema.history import (
    DATA_GROUP,
    GRADIENT,
    VALUE,
    WEIGHT,
    Block,
    History,
    Key,
    Series,
)

Ranks = tuple[int, ...]
STRETCH, _SHORTEST = 32, 8  # steps over which a drift must hold
_APART, _DEVIATIONS = math.log(2), 6  # six median deviations are four standard ones
_FALLEN = math.log(100)
_OWN_KINDS = (history.ACTIVATION, history.ACTIVATION_GRADIENT, history.LOCAL_GRADIENT)
_ROUNDED = 1e-2  # of a norm in 16 bits
_LEAST_ROUNDED_NORM = 1e-3  # below it, statistics with six decimals are equal by chance


class Peers:
    def __init__(self, run: History) -> None:
        self._run = run
        self._columns = {
            rank: {each.key: number for number, each in enumerate(own.series)}
            for rank, own in run.ranks.items()
        }
        self._replicas: dict[Ranks, list[str]] | None = None
        self._teams: set[Ranks] = set()
        self._only_declared: set[tuple[str, Ranks]] = set()  # replicas that were never equal
        self._starts: dict[Ranks, Any] = {}
        self._told: set[tuple[str, Ranks | int]] = set()

    def unmatched(self) -> list[int]:
        """The ranks that were compared with no other."""
        matched = {rank for team in (*self._teams, *(self._replicas or ())) for rank in team}
        return sorted(self._run.ranks.keys() - matched) if len(self._run.ranks) > 1 else []

    def never_synchronised(self) -> Iterator[Alert]:
        """A model that is wrapped for replicas, whose very first gradients are its own."""
        run, mark = self._run, Key(history.VALUE, "", 0, history.REPLICATED)
        is_whole = len(run.ranks) == run.world_size and not run.modules
        for rank in self.unmatched() if is_whole and self._replicas is not None else ():
            own = run.ranks[rank]
            if mark in self._columns[rank] and len(columns := columns_of(own.series, GRADIENT)):
                reason = "the model is wrapped in DDP, but no other rank has its gradients"
                yield Alert(REPLICAS, int(own.steps[0]), rank, own.series[columns[0]].key, reason)

    def diverged_at_close(self) -> list[str]:
        """One rank may have loaded or merged weights after the training, so this is no alert."""
        diverged = []
        for ranks, names in (self._replicas or {}).items():
            sides = [self._run.ranks[rank] for rank in ranks]
            closings = [s.closing for s in sides if s.closing and s.closing.step > s.steps[-1]]
            tables = [
                {s.key: (s, row["hash"]) for s, row in zip(c.series, c.block.rows[0], strict=True)}
                for c in closings
            ]
            for name in names:
                found = {table[key] for table in tables if (key := Key(WEIGHT, name)) in table}
                diverged += [name] * (len(found) > 1 and len({series for series, _ in found}) == 1)
        return diverged

    def feed(self, blocks: Mapping[int, Block]) -> Iterator[Alert]:
        if len(blocks) < 2:
            return
        if self._replicas is None:
            self._find_peers(blocks)
        with np.errstate(all="ignore"):
            for ranks, names in (self._replicas or {}).items():
                if (REPLICAS, ranks) not in self._told:
                    keys = [Key(kind, name) for kind in (GRADIENT, WEIGHT) for name in names]
                    keys = [key for key in keys if not self._is_shard(ranks[0], key)]
                    yield from self._parting(ranks, *self._stack(blocks, ranks, keys))
            for ranks in sorted(self._teams):
                series = self._run.ranks[ranks[0]].series
                keys = [series[column].key for column in columns_of(series, *_OWN_KINDS)]
                keys = [key for key in keys if not self._are_other_experts(ranks, key)]
                yield from self._drifting(ranks, *self._stack(blocks, ranks, keys))

    def _find_peers(self, blocks: Mapping[int, Block]) -> None:
        """Ranks whose first reduced gradients are equal hold replicas of that parameter."""
        holders: dict[tuple[str, int], list[int]] = defaultdict(list)
        shards: dict[int, frozenset[str]] = {}
        least = 0.0 if self._run.is_exact else _LEAST_ROUNDED_NORM
        for rank, block in blocks.items():
            series = self._run.ranks[rank].series
            columns = columns_of(series, GRADIENT)
            rows = block.rows[:, columns][~block.skipped]
            is_telling = (rows["norm"] > least) & (rows["nonfinite"] == 0)
            for place in np.flatnonzero(is_telling.any(axis=0)).tolist():
                first = rows["hash"][is_telling[:, place].argmax(), place]
                holders[series[columns[place]].key.name, int(first)].append(rank)
            if len(columns) and all(series[column].is_shard for column in columns):
                shards[rank] = frozenset(series[column].key.name for column in columns)
        if not holders:
            return
        counts = Counter(tuple(ranks) for ranks in holders.values() if len(ranks) > 1)
        usual: dict[int, Ranks] = {}
        for ranks, _ in counts.most_common():
            usual |= {rank: ranks for rank in ranks if rank not in usual}
        self._replicas = defaultdict(list)
        for (name, _), own in holders.items():
            if len(own) > 1:  # all but one of the usual ranks: that one is wrong from the start
                is_short = len(own) + 1 == len(usual[own[0]]) and set(own) < set(usual[own[0]])
                self._replicas[usual[own[0]] if is_short else tuple(own)].append(name)
        self._teams = {*usual.values(), *_sharing(shards)}
        self._take_declared(blocks, self._replicas)

    def _take_declared(self, blocks: Mapping[int, Block], replicas: dict[Ranks, list[str]]) -> None:
        """Tensor and context ranks share weights too, but see other parts of the work."""
        holders, teams, mark = defaultdict(list), defaultdict(list), Key(VALUE, "", 0, DATA_GROUP)
        for rank, block in sorted(blocks.items()):
            for each in self._run.ranks[rank].series:
                if each.first_replica >= 0:
                    holders[each.key.name, each.first_replica].append(rank)
            rows = block.rows[:, self._columns[rank][mark]] if mark in self._columns[rank] else ()
            for first in [row["mean"] for row in rows if row["count"]][:1]:
                teams[first].append(rank)
        for (name, _), ranks in holders.items():
            if len(ranks) > 1 and name not in replicas.setdefault(tuple(ranks), []):
                replicas[tuple(ranks)].append(name)
                self._only_declared.add((name, tuple(ranks)))
        if teams:
            self._teams = {tuple(ranks) for ranks in teams.values() if len(ranks) > 1}

    def _series(self, rank: int, key: Key) -> Series:
        column = self._columns[rank].get(key)
        return Series(key) if column is None else self._run.ranks[rank].series[column]

    def _is_shard(self, rank: int, key: Key) -> bool:
        """Of a weight that is whole on the rank."""
        weight = self._series(rank, Key(WEIGHT, key.name))
        return weight.first_replica >= 0 and self._series(rank, key).is_shard

    def _are_other_experts(self, ranks: Ranks, key: Key) -> bool:
        return len({self._series(rank, Key(WEIGHT, key.name)).first_replica for rank in ranks}) > 1

    def _stack(
        self, blocks: Mapping[int, Block], ranks: Ranks, keys: list[Key]
    ) -> tuple[Any, list[Key], Any]:
        """The steps and keys that all have, and their rows by rank, step and key."""
        keys = [key for key in keys if all(key in self._columns[rank] for rank in ranks)]
        steps = reduce(np.intersect1d, (blocks[r].steps[~blocks[r].skipped] for r in ranks))
        rows = np.empty((len(ranks), len(steps), len(keys)), history.ROW)
        for own, rank in zip(rows, ranks, strict=True):  # `take` copies whole rows, not fields
            columns = np.array([self._columns[rank][key] for key in keys], np.int64)
            np.take(blocks[rank].at(steps).rows, columns, 1, own, "clip")
        return steps, keys, rows

    def _parting(self, ranks: Ranks, steps: Any, keys: list[Key], rows: Any) -> Iterator[Alert]:
        hashes = rows["hash"]
        differs = (hashes != hashes[0]).any(axis=0) & (rows["count"] > 0).all(axis=0)
        is_loose = [(key.name, ranks) in self._only_declared for key in keys]
        if any(is_loose):  # each tensor rank computes such a gradient itself, in its own order
            norms = rows["norm"]
            differs &= ~(np.ptp(norms, axis=0) <= _ROUNDED * norms[0]) | np.logical_not(is_loose)
        if not differs.any():
            return
        at, column = np.unravel_index(differs.argmax(), differs.shape)
        _, groups, sizes = np.unique(hashes[:, at, column], False, True, True)
        rarest = np.flatnonzero(sizes[groups] == sizes.min())
        norms = rows["norm"][:, :, column]
        moved = np.nan_to_num(np.abs(norms[:, at] - norms[:, max(at - 1, 0)]), nan=np.inf)
        odd = ranks[rarest[moved[rarest].argmax()]]
        others = spans(rank for rank in ranks if rank != odd)
        reason = f"it differs from its replicas on rank {others}"
        if len(rarest) == len(ranks):
            reason += "; no ranks agree, and this one moved most"
        self._told.add((REPLICAS, ranks))
        count = int(differs[at].sum())
        yield Alert(REPLICAS, int(steps[at]), odd, keys[column], reason, count=count)

    def _drifting(self, ranks: Ranks, steps: Any, keys: list[Key], rows: Any) -> Iterator[Alert]:
        if not keys or len(steps) < _SHORTEST:
            return
        levels = levels_of(rows)
        levels[~np.isfinite(levels)] = np.nan
        start = self._starts.setdefault(ranks, median(median(levels[:, :_SHORTEST])))
        others = levels[::-1] if len(ranks) == 2 else median(levels)[None]
        gaps = np.moveaxis(levels - others, 1, 0)
        for at in range(0, len(steps) - _SHORTEST + 1, STRETCH):
            stretch = gaps[at : at + STRETCH]
            gap = median(stretch)
            margin = np.maximum(_APART, _DEVIATIONS * median(np.abs(stretch - gap)))
            is_apart = (np.abs(gap) > margin) & (np.isfinite(stretch).sum(axis=0) >= _SHORTEST)
            if len(ranks) == 2:
                # Each is as far from the other. Take the larger, unless the smaller has collapsed.
                moved = median(np.moveaxis(levels[:, at : at + STRETCH], 1, 0)) - start
                moved = np.where(moved.min(axis=0) < -_FALLEN, -moved, moved) * is_apart
                is_apart[np.nansum(moved, axis=1).argmin()] = False
            for place in np.flatnonzero(is_apart.any(axis=1)).tolist():
                if (DRIFT, ranks[place]) in self._told:
                    continue
                self._told.update(
                    (DRIFT, r) for r in (ranks if len(ranks) == 2 else [ranks[place]])
                )
                sizes = np.where(is_apart[place], np.abs(gap[place]), 0)
                column = int(np.argmax(sizes >= 0.8 * sizes.max()))
                size = float(gap[place, column])
                shares = (gaps[: at + STRETCH, place] / gap[place])[:, is_apart[place]]
                step = int(steps[_onset(median(shares.T))])
                peers = spans(rank for rank in ranks if rank != ranks[place])
                reason = f"its norm stays at {math.exp(size):.3g} times that on rank {peers}"
                reason += "; with only two ranks, either may be the faulty one" * (len(ranks) == 2)
                count = int(is_apart[place].sum())
                yield Alert(DRIFT, step, ranks[place], keys[column], reason, abs(size), 0, count)


def _sharing(shards: Mapping[int, frozenset[str]]) -> list[Ranks]:
    """Ranks with shards of the same parameters. A small one leaves the last ranks without."""
    teams: dict[frozenset[str], list[int]] = {}
    for rank, names in sorted(shards.items(), key=lambda item: -len(item[1])):
        teams.setdefault(next((known for known in teams if names <= known), names), []).append(rank)
    return [tuple(sorted(ranks)) for ranks in teams.values() if len(ranks) > 1]


def _onset(shares: Any) -> int:
    """From where the gap has a third of its size. One batch that hides it must not count."""
    votes = np.nan_to_num(np.clip(shares, 0, 1) - 1 / 3)
    return int(np.cumsum(votes[::-1])[::-1].argmax())
