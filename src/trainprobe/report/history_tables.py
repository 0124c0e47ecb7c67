"""A monitor's rows for other tools: dictionaries, CSV, TensorBoard and SQLite."""

import csv
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainprobe.analysis.trend.survey import windows
from trainprobe.report.tables import as_text
from trainprobe.schema.history import STATISTICS, VALUE, Block, History, Key, Series
from trainprobe.store.databases import insert, new_database
from trainprobe.store.files import own_file

COLUMNS = ("step", "rank", *Key._fields, "value", *STATISTICS)
_SCHEMA = f"""
CREATE TABLE series (id INTEGER PRIMARY KEY, rank, {", ".join(Key._fields)}, shape, dtype);
CREATE TABLE measurements (series REFERENCES series, step, {", ".join(STATISTICS)});
CREATE TABLE incidents (position INTEGER PRIMARY KEY, step, rank, kind, name, reason);
CREATE VIEW readings AS SELECT step, rank, {", ".join(Key._fields)},
  iif(metric = '' AND kind != '{VALUE}', norm, mean) AS value, {", ".join(STATISTICS)}
  FROM measurements JOIN series ON id = series;
"""


def readings(series: Sequence[Series], block: Block, rank: int) -> list[dict[str, Any]]:
    """A tensor's `value` is its norm, and a logged one's its mean. A metric has no statistics."""
    turns, columns = np.nonzero(block.rows["count"])
    rows, found = block.rows[turns, columns][list(STATISTICS)].tolist(), []
    for step, column, row in zip(block.steps[turns].tolist(), columns.tolist(), rows, strict=True):
        each, statistics = series[column], dict(zip(STATISTICS, row, strict=True))
        found.append({"step": step, "rank": rank, **each.key._asdict()})
        found[-1]["value"] = statistics["mean" if each.key.is_number else "norm"]
        if not each.key.metric:
            found[-1] |= {**statistics, "shape": each.shape, "dtype": each.dtype}
    return found


class CsvLog:
    def __init__(self, path: Path, goes_on: bool) -> None:
        self._path = path
        if not (goes_on and path.is_file() and not path.is_symlink()):
            with open(path, "w", encoding="utf-8-sig", newline="", opener=own_file) as file:
                csv.writer(file).writerow(COLUMNS)

    def __call__(self, rows: list[dict[str, Any]]) -> None:
        with open(self._path, "a", encoding="utf-8", newline="", opener=own_file) as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerows([as_text(row.get(name)) for name in COLUMNS] for row in rows)


class TensorBoardLog:
    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def __call__(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            micro = f"/micro{row['micro']}" * bool(row["micro"])
            statistic = row["metric"] or ("mean" if row["kind"] == VALUE else "norm")
            tag = f"{row['kind']}.{statistic}/{row['name']}{micro}"
            value = math.nan if row.get("nonfinite") else row["value"]
            self._writer.add_scalar(tag, value, row["step"])


def write_database(path: Path, run: History, incidents: list[dict[str, Any]]) -> None:
    with new_database(path) as database:
        database.executescript(_SCHEMA)
        first = 0
        for rank, own in run.ranks.items():
            described = (
                (number, rank, *each.key, str(list(each.shape)), each.dtype)
                for number, each in enumerate(own.series, first)
            )
            insert(database, "series", 8, described)
            for window in windows(own.steps, len(own.series)):
                rows = _measurements(own.block(window[0], window[-1]), first)
                insert(database, "measurements", 8, rows)
            first += len(own.series)
        names = "step", "rank", "kind", "name", "reason"
        ranked = ((n, *map(each.get, names)) for n, each in enumerate(incidents, 1))
        insert(database, "incidents", 6, ranked)


def _measurements(block: Block, first: int) -> Iterator[tuple[Any, ...]]:
    turns, columns = np.nonzero(block.rows["count"])
    rows = block.rows[turns, columns]
    values = columns + first, block.steps[turns], *(rows[name] for name in STATISTICS)
    return zip(*(column.tolist() for column in values), strict=True)
