"""Monitored runs, as tables of series by step."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.trend import alerts, bounds
from trainprobe.analysis.trend.divergence import RankContrast
from trainprobe.analysis.trend.survey import windows
from trainprobe.report import trend
from trainprobe.schema import history
from trainprobe.schema.history import STATISTICS, History, Key, RankHistory
from trainprobe.viewer.pictures import as_base64
from trainprobe.viewer.subject import Data, summary_of

_COLUMNS = 400  # longer stretches are pooled, each column keeping its least and greatest value
_CLOSE_UPS = 3  # incidents around which a file has every step
_UNSHOWN = (
    *(history.SIGNS, history.ROUNDOFF, history.NOT_REQUIRED),
    *(history.REPLICATED, history.DATA_GROUP, history.DISCARDED),
)
_SIDES = ("suspect", "reference")
Steps = NDArray[np.int64]


class _Columns(NamedTuple):
    firsts: Steps  # the first step that each stands for
    lasts: Steps


class Trends:
    """A subject. Its tables hold the suspect first, and then the reference."""

    def __init__(
        self, runs: list[History], data: Data, contrasts: Mapping[int, RankContrast]
    ) -> None:
        self._runs, self._contrasts = runs[::-1], contrasts
        ranks = self._runs[0].ranks
        self._steps = np.unique(np.concatenate([own.steps for own in ranks.values()]))
        keys = (s.key for own in ranks.values() for s in own.series if s.key.metric not in _UNSHOWN)
        self._groups = sorted({(key.kind, key.metric) for key in keys}, key=_order)
        self._pooled = lru_cache(maxsize=4)(self._pool)
        culprit = data["culprit"] and self._placed(data["culprit"])
        incidents = [self._placed(each) for each in data["incidents"]]
        marked = self._marked = [each for each in (culprit, *incidents) if each]
        self._ranks = list(
            dict.fromkeys([*(m["rank"] for m in marked if m["rank"] in ranks), *ranks])
        )
        stretches = [(0, max(len(self._steps) - 1, 0))]
        if len(self._steps) > _COLUMNS:
            stretches += dict.fromkeys(self._around(m["step"]) for m in marked[:_CLOSE_UPS])
        self.index: Data = {
            "view": "trends",
            "paths": [str(run.path) for run in runs],
            "summary": summary_of(trend.lines(data), trend.exit_code(data)),
            "culprit": culprit,
            "incidents": incidents,
            "incidentCount": data["incident_count"],
            "ranks": self._ranks,
            "comparedRanks": [rank for rank, each in contrasts.items() if each.curve],
            "groups": [(*group, _is_number(group)) for group in self._groups],
            "statistics": STATISTICS,
            "stretches": [
                self._steps[list(ends)].tolist() for ends in stretches if len(self._steps)
            ],
        }

    def answer(self, kind: str, numbers: tuple[int, ...]) -> Data:
        if (kind, len(numbers)) == ("table", 5):
            return self._table(*numbers)
        if (kind, len(numbers)) == ("distances", 3) and self._contrasts[numbers[0]].curve:
            return self._distances(*numbers)
        raise LookupError(kind)

    def keys(self) -> Iterator[str]:
        """What the findings open on comes first for every rank, since a file may be full soon."""
        stretches = [f"{first}/{last}" for first, last in self.index["stretches"]]
        for rank, stretch in product(self.index["comparedRanks"], stretches):
            yield f"distances/{rank}/{stretch}"
        opening = [each["measure"] for each in self._marked if each["measure"] is not None] or [0]
        numbered = list(enumerate(self._groups))
        plain = [(n, STATISTICS.index("mean" if _is_number(g) else "norm")) for n, g in numbered]
        others = [
            (n, s) for n, g in numbered if not _is_number(g) for s in range(1, len(STATISTICS))
        ]
        first = [each for each in plain if each[0] in opening]
        for measures in first, [each for each in plain if each not in first], others:
            for rank, stretch, (group, statistic) in product(self._ranks, stretches, measures):
                yield f"table/{rank}/{stretch}/{group}/{statistic}"

    def _placed(self, finding: Data) -> Data:
        """With the measure and the row that show it. What only the close has read has none."""
        key = Key(finding["op"], finding["name"], finding["micro_batch"], finding["metric"])
        wanted = [key]
        if key.kind == history.WEIGHT and finding["kind"] in (alerts.FROZEN, "parting"):
            if finding.get("rule") != bounds.EXACT:  # it is about the change, unless about a NaN
                wanted.insert(0, key._replace(metric=history.UPDATE))
        own = self._runs[0].ranks.get(finding["rank"])
        known = {each.key for each in own.series} if own else set()
        found = next((each for each in wanted if each in known), None)
        if found is None or (group := (found.kind, found.metric)) not in self._groups:
            return finding | {"measure": None, "row": key.name}
        measure = self._groups.index(group)
        return finding | {"measure": measure, "row": self._rows(finding["rank"], measure)[found]}

    def _rows(self, rank: int, group: int) -> dict[Key, str]:
        series = self._runs[0].ranks[rank].series
        keys = [s.key for s in series if (s.key.kind, s.key.metric) == self._groups[group]]
        has_many = len({key.micro for key in keys}) > 1
        return {key: key.name + f" #{key.micro}" * bool(has_many and key.micro) for key in keys}

    def _table(self, rank: int, first: int, last: int, group: int, statistic: int) -> Data:
        rows, (columns, tables) = self._rows(rank, group), self._pooled(rank, first, last)
        chosen = []
        for run, table in zip(self._runs, tables, strict=True):
            series = run.ranks[rank].series if rank in run.ranks else []
            places = {each.key: number for number, each in enumerate(series)}
            chosen.append(table[:, statistic, [places.get(key, -1) for key in rows]])
        return _written(columns, list(rows.values()), chosen)

    def _distances(self, rank: int, first: int, last: int) -> Data:
        curve, columns = self._contrasts[rank].curve, self._columns(first, last)
        steps, values = (np.array(each) for each in zip(*curve, strict=True))
        values[np.isnan(values)] = np.inf
        table = np.full((2, 1, len(columns.firsts)), np.nan)
        if len(columns.firsts):
            is_inside = (steps >= columns.firsts[0]) & (steps <= last)
            _add(table, columns, steps[is_inside], values[is_inside, None])
        return _written(columns, ["distance"], [table]) | {"note": self._end(rank, int(steps[-1]))}

    def _end(self, rank: int, last: int) -> str:
        """Why the distances end before the steps do, if they do."""
        if last == self._steps[-1]:
            return ""
        why = "the runs have no later update in common"
        for name, run in zip(_SIDES, self._runs, strict=True):
            if run.ranks[rank].steps[-1] == last:
                why = f"the {name} has no later step"
        return f"The distances end at step {last:,}: {why}."

    def _around(self, step: int) -> tuple[int, int]:
        middle = int(np.searchsorted(self._steps, step))
        first = min(max(middle - _COLUMNS // 4, 0), len(self._steps) - _COLUMNS // 2)
        return first, first + _COLUMNS // 2 - 1

    def _columns(self, first: int, last: int) -> _Columns:
        steps = self._steps[(self._steps >= first) & (self._steps <= last)]
        width = -(-len(steps) // _COLUMNS) or 1
        starts = np.arange(0, len(steps), width)
        return _Columns(steps[starts], steps[np.minimum(starts + width, len(steps)) - 1])

    def _pool(self, rank: int, first: int, last: int) -> tuple[_Columns, list[NDArray[Any]]]:
        columns = self._columns(first, last)
        return columns, [_pooled(run.ranks.get(rank), columns) for run in self._runs]


def _is_number(group: tuple[str, str]) -> bool:
    return Key(group[0], "", 0, group[1]).is_number


def _order(group: tuple[str, str]) -> tuple[bool, bool, int, str]:
    kind, metric = group
    place = history.KINDS.index(kind) if kind in history.KINDS else len(history.KINDS)
    return bool(metric), kind != history.GRADIENT, place, kind + metric


def _written(columns: _Columns, names: list[str], tables: list[NDArray[Any]]) -> Data:
    """Where each column is one step, its least and its greatest value are written once."""
    is_pooled = bool((columns.firsts != columns.lasts).any())
    return {
        "firsts": columns.firsts.tolist(),
        "lasts": columns.lasts.tolist(),
        "names": names,
        "runs": [[as_base64(end) for end in table[not is_pooled :]] for table in tables],
    }


def _pooled(own: RankHistory | None, columns: _Columns) -> NDArray[Any]:
    """The least and the greatest values, by statistic, series and column.

    A last, empty series stands for those that it lacks.
    """
    count = len(own.series) if own else 0
    table = np.full((2, len(STATISTICS), count + 1, len(columns.firsts)), np.nan)
    if own is None or not len(columns.firsts):
        return table
    is_inside = (own.steps >= columns.firsts[0]) & (own.steps <= columns.lasts[-1])
    for window in windows(own.steps[is_inside], count):
        block = own.block(window[0], window[-1])
        is_bad, is_missing = block.rows["nonfinite"] > 0, block.rows["count"] == 0
        # A reference may have measured steps that lie between the columns.
        is_shown = block.steps <= columns.lasts[_places(columns, block.steps)]
        for number, name in enumerate(STATISTICS):
            values = np.where(is_missing, np.nan, block.rows[name].astype(np.float64))
            values[is_bad & (name != "nonfinite")] = np.inf
            _add(table[:, number, :count], columns, block.steps[is_shown], values[is_shown])
    return table


def _places(columns: _Columns, steps: Steps) -> Steps:
    return np.searchsorted(columns.firsts, steps, "right") - 1


def _add(table: NDArray[Any], columns: _Columns, steps: Steps, values: NDArray[Any]) -> None:
    """Takes values by step and series into the least and the greatest, by series and column."""
    places, starts = np.unique(_places(columns, steps), return_index=True)
    for end, choose in zip(table, (np.fmin, np.fmax), strict=True):
        end[:, places] = choose(choose.reduceat(values, starts).T, end[:, places])
