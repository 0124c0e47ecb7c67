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
from trainprobe.viewer.step_axis import COLUMNS, MEASURED, Columns, StepAxis, Steps
from trainprobe.viewer.subject import Data, summary_of

_CLOSE_UPS = 3  # incidents around which a file has every step
_UNSHOWN = (
    *(history.SIGNS, history.ROUNDOFF, history.NOT_REQUIRED),
    *(history.REPLICATED, history.DATA_GROUP, history.DISCARDED),
)
_SIDES = ("suspect", "reference")


class _Pooled(NamedTuple):
    """The least and the greatest values of one run, by statistic, suspect's series and column."""

    table: NDArray[Any]
    states: list[int]


class Trends:
    """A subject. Its tables hold the suspect first, and then the reference."""

    def __init__(
        self, runs: list[History], data: Data, contrasts: Mapping[int, RankContrast]
    ) -> None:
        self._runs, self._contrasts = runs[::-1], contrasts
        ranks = self._runs[0].ranks
        steps = [[own.steps for own in run.ranks.values()] for run in self._runs]
        measured = [np.unique(np.concatenate(each)) for each in steps]
        self._steps, self._axis = measured[0], StepAxis(measured)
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
        if len(self._steps) > COLUMNS:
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
        rows, (columns, pooled) = self._rows(rank, group), self._pooled(rank, first, last)
        places = [n for n, s in enumerate(self._runs[0].ranks[rank].series) if s.key in rows]
        chosen = [_Pooled(table[:, statistic, places], states) for table, states in pooled]
        # A logged count, such as that of tokens, has more digits than a float32.
        written = _written(columns, chosen, _is_number(self._groups[group]))
        own, shared = written["runs"][:2], written["runs"][2:]
        names = list(rows.values())
        return written | {"names": names, "runs": own, "shared": shared * (shared != own)}

    def _distances(self, rank: int, first: int, last: int) -> Data:
        curve, columns = self._contrasts[rank].curve, self._axis.columns(first, last)
        steps, values = (np.array(each) for each in zip(*curve, strict=True))
        values[np.isnan(values)] = np.inf
        table, is_held = np.full((2, 1, len(columns.firsts)), np.nan), columns.hold(steps)
        columns.add(table, steps[is_held], values[is_held, None])
        is_broken = np.isinf(table[1, 0])
        return _written(columns, [_Pooled(table, columns.states(steps))]) | {
            "names": ["distance"],
            "note": self._end(rank, int(steps[-1])),
            "broken": self._whose_nan(rank, first, last, is_broken) if is_broken.any() else None,
        }

    def _whose_nan(self, rank: int, first: int, last: int, is_broken: Any) -> list[list[int]]:
        """By run, the columns in which its gradients leave no distance."""
        series = self._runs[0].ranks[rank].series
        places = [n for n, each in enumerate(series) if each.key.kind == history.GRADIENT]
        ours, theirs = (
            is_broken & np.isinf(each.table[1, 0, places]).any(axis=0)
            for each in self._pooled(rank, first, last)[1][2:]
        )
        return [np.flatnonzero(each).tolist() for each in (ours | (is_broken & ~theirs), theirs)]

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
        first = min(max(middle - COLUMNS // 4, 0), len(self._steps) - COLUMNS // 2)
        return first, first + COLUMNS // 2 - 1

    def _pool(self, rank: int, first: int, last: int) -> tuple[Columns, list[_Pooled]]:
        columns = self._axis.columns(first, last)
        return columns, _pooled([run.ranks.get(rank) for run in self._runs], columns)


def _is_number(group: tuple[str, str]) -> bool:
    return Key(group[0], "", 0, group[1]).is_number


def _order(group: tuple[str, str]) -> tuple[bool, bool, int, str]:
    kind, metric = group
    place = history.KINDS.index(kind) if kind in history.KINDS else len(history.KINDS)
    return bool(metric), kind != history.GRADIENT, place, kind + metric


def _written(columns: Columns, runs: list[_Pooled], is_precise: bool = False) -> Data:
    """Where each column is one step, its least and its greatest value are written once."""
    has_values = np.any([np.equal(each.states, MEASURED) for each in runs], axis=0)
    is_pooled = bool(((columns.firsts != columns.lasts) & has_values).any())
    return {
        "firsts": columns.firsts.tolist(),
        "lasts": columns.lasts.tolist(),
        "isPrecise": is_precise,
        "runs": [
            {"ends": [as_base64(x, is_precise) for x in table[not is_pooled :]], "states": states}
            for table, states in runs
        ],
    }


def _pooled(runs: list[RankHistory | None], columns: Columns) -> list[_Pooled]:
    """Each run's own values. Of two runs, then each one's in the steps where both have a value."""
    keys = [each.key for each in runs[0].series] if runs[0] else []
    steps = [own.steps if own else np.zeros(0, np.int64) for own in runs]
    every = np.unique(np.concatenate(steps))
    if len(runs) > 1:
        steps += [np.intersect1d(steps[0], steps[1])] * 2
    tables = np.full((len(steps), 2, len(STATISTICS), len(keys), len(columns.firsts)), np.nan)
    for window in windows(every[columns.hold(every)], len(keys) * len(runs)):
        rows = [_rows_at(own, keys, window) for own in runs]
        has = [each["count"] > 0 for each in rows]
        is_lopsided = not np.array_equal(has[0], has[-1])
        for number, name in enumerate(STATISTICS):
            for side, own in enumerate(rows):
                values = np.where(has[side], own[name].astype(np.float64), np.nan)
                values[(own["nonfinite"] > 0) & (name != "nonfinite")] = np.inf
                columns.add(tables[side, :, number], window, values)
                if len(runs) > 1:
                    shared = np.where(has[1 - side], values, np.nan) if is_lopsided else values
                    columns.add(tables[2 + side, :, number], window, shared)
    return [_Pooled(table, columns.states(own)) for table, own in zip(tables, steps, strict=True)]


def _rows_at(own: RankHistory | None, keys: list[Key], steps: Steps) -> NDArray[Any]:
    """By step and key. What was not measured has a count of 0."""
    rows = np.zeros((len(steps), len(keys)), history.ROW)
    if own and len(common := np.intersect1d(own.steps, steps, assume_unique=True)):
        places = {each.key: number for number, each in enumerate(own.series)}
        known = np.flatnonzero([key in places for key in keys])
        found = own.block(common[0], common[-1]).at(common).rows
        theirs = [places[keys[number]] for number in known]
        rows[np.searchsorted(steps, common)[:, None], known] = found[:, theirs]
    return rows
