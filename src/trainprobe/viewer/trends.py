"""Monitored runs, as tables of series by step."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.trend.survey import windows
from trainprobe.report import trend
from trainprobe.schema import history
from trainprobe.schema.history import STATISTICS, History, Key, RankHistory
from trainprobe.viewer.pictures import as_base64
from trainprobe.viewer.subject import Data, summary_of

_COLUMNS = 400  # longer stretches are pooled, each column keeping its extreme
_CLOSE_UPS = 3  # incidents around which a file has every step
_VALUE = STATISTICS.index("mean")  # where a metric's value is
_UNSHOWN = (
    *(history.SIGNS, history.ROUNDOFF, history.NOT_REQUIRED),
    *(history.REPLICATED, history.DATA_GROUP, history.DISCARDED),
)
Steps = NDArray[np.int64]


class Trends:
    """A subject. Its tables hold the suspect first, and then the reference."""

    def __init__(self, runs: list[History], data: Data) -> None:
        self._runs = runs[::-1]
        ranks = self._runs[0].ranks
        self._steps = np.unique(np.concatenate([own.steps for own in ranks.values()]))
        keys = (s.key for own in ranks.values() for s in own.series if s.key.metric not in _UNSHOWN)
        self._groups = sorted({(key.kind, key.metric) for key in keys}, key=_order)
        self._pooled = lru_cache(maxsize=4)(self._pool)
        marked = [each for each in (data["culprit"], *data["incidents"]) if each]
        self._ranks = list(
            dict.fromkeys([*(m["rank"] for m in marked if m["rank"] in ranks), *ranks])
        )
        self._stretches = [(0, max(len(self._steps) - 1, 0))]
        if len(self._steps) > _COLUMNS:
            self._stretches += dict.fromkeys(self._around(m["step"]) for m in marked[:_CLOSE_UPS])
        self.index: Data = {
            "view": "trends",
            "paths": [str(run.path) for run in runs],
            "summary": summary_of(trend.lines(data), trend.exit_code(data)),
            "culprit": data["culprit"],
            "incidents": data["incidents"],
            "distances": data.get("distances", []),
            "ranks": self._ranks,
            "groups": self._groups,
            "statistics": STATISTICS,
            "stretches": [
                self._steps[list(ends)].tolist() for ends in self._stretches if len(self._steps)
            ],
        }

    def answer(self, kind: str, numbers: tuple[int, ...]) -> Data:
        if kind != "table" or len(numbers) != 5:
            raise LookupError(kind)
        rank, first, last, group, statistic = numbers
        own = self._runs[0].ranks[rank]
        keys = [s.key for s in own.series if (s.key.kind, s.key.metric) == self._groups[group]]
        starts, tables = self._pooled(rank, first, last)
        chosen = []
        for run, table in zip(self._runs, tables, strict=True):
            series = run.ranks[rank].series if rank in run.ranks else []
            places = {each.key: number for number, each in enumerate(series)}
            chosen.append(as_base64(table[statistic][[places.get(key, -1) for key in keys]]))
        has_many = len({key.micro for key in keys}) > 1
        return {
            "steps": starts.tolist(),
            "names": [_name(k, has_many) for k in keys],
            "runs": chosen,
        }

    def keys(self) -> Iterator[str]:
        for statistics in ((0,), range(1, len(STATISTICS))):
            for rank in self._ranks:
                for first, last in self.index["stretches"]:
                    for group, (_, metric) in enumerate(self._groups):
                        # A metric has one value, which is listed along with the norms.
                        listed = (_VALUE,) * (0 in statistics) if metric else statistics
                        yield from (f"table/{rank}/{first}/{last}/{group}/{s}" for s in listed)

    def _around(self, step: int) -> tuple[int, int]:
        middle = int(np.searchsorted(self._steps, step))
        first = min(max(middle - _COLUMNS // 4, 0), len(self._steps) - _COLUMNS // 2)
        return first, first + _COLUMNS // 2 - 1

    def _pool(self, rank: int, first: int, last: int) -> tuple[Steps, list[NDArray[Any]]]:
        steps = self._steps[(self._steps >= first) & (self._steps <= last)]
        starts = steps[:: -(-len(steps) // _COLUMNS) or 1]
        return starts, [_pooled(run.ranks.get(rank), starts, last) for run in self._runs]


def _order(group: tuple[str, str]) -> tuple[bool, bool, int, str]:
    kind, metric = group
    place = history.KINDS.index(kind) if kind in history.KINDS else len(history.KINDS)
    return bool(metric), kind != history.GRADIENT, place, kind + metric


def _name(key: Key, has_micro_batches: bool) -> tuple[str, int | None]:
    return key.name, key.micro if has_micro_batches else None


def _pooled(own: RankHistory | None, starts: Steps, last: int) -> NDArray[Any]:
    """By statistic, series and column. A last, empty series stands for those that it lacks."""
    count = len(own.series) if own else 0
    table = np.full((len(STATISTICS), count + 1, len(starts)), np.nan)
    if own is None or not len(starts):
        return table
    for window in windows(own.steps[(own.steps >= starts[0]) & (own.steps <= last)], count):
        block = own.block(window[0], window[-1])
        places = np.searchsorted(starts, block.steps, "right") - 1
        columns, firsts = np.unique(places, return_index=True)
        is_bad, is_missing = block.rows["nonfinite"] > 0, block.rows["count"] == 0
        for part, name in zip(table[:, :count], STATISTICS, strict=True):
            values = np.where(is_missing, np.nan, block.rows[name].astype(np.float64))
            values[is_bad & (name != "nonfinite")] = np.inf
            low, high = (f.reduceat(values, firsts).T for f in (np.fmin, np.fmax))
            part[:, columns] = _extreme(_extreme(low, high, name), part[:, columns], name)
    return table


def _extreme(a: NDArray[Any], b: NDArray[Any], statistic: str) -> NDArray[Any]:
    """The smaller of minima, the larger of maxima, and of all else the further from 0."""
    takes_b = {"min": b < a, "max": b > a}.get(statistic, abs(b) > abs(a))
    return np.where((takes_b & (a != np.inf)) | np.isnan(a) | (b == np.inf), b, a)
