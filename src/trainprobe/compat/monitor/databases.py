"""The SQLite files of msprobe 8 (`csv2db`) and 26 (`data2db`)."""

import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainprobe.compat.config_section import Section, read_json_object
from trainprobe.compat.monitor import sources
from trainprobe.compat.monitor.sources import TARGET, PathLike, Table
from trainprobe.compat.results.reports import Claim
from trainprobe.formats.msprobe.folders import find_dump
from trainprobe.formats.msprobe.monitor_tables import Columns, distinct_rows
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.databases import insert, new_database

_SHARED = """
CREATE TABLE monitoring_targets (target_id INTEGER PRIMARY KEY, target_name TEXT NOT NULL,
  vpp_stage INTEGER NOT NULL, micro_step INTEGER NOT NULL);
CREATE TABLE monitoring_metrics (metric_id INTEGER PRIMARY KEY, metric_name TEXT NOT NULL);
"""
_OF_8 = """
CREATE TABLE metric_stats (metric_id INTEGER, stat_name TEXT, PRIMARY KEY (metric_id, stat_name));
CREATE TABLE global_stats (stat_name TEXT PRIMARY KEY, stat_value INTEGER NOT NULL);
"""
_OF_26 = """
CREATE TABLE monitoring_tags (tag_id INTEGER PRIMARY KEY, tag_name TEXT NOT NULL,
  category TEXT NOT NULL, metric_id INTEGER NOT NULL);
CREATE TABLE tag_target_mapping (tag_id INTEGER, target_id INTEGER,
  PRIMARY KEY (tag_id, target_id));
"""
_LAYER = re.compile(r"(?:^|(?<=\.))(?!(?:in|out)put\.)[^.\d][^.]*\.\d+(?=\.|$)")


@dataclass
class CSV2DBConfig:
    """What `csv2db` converts. Files are parsed in one process, whatever `process_num` says."""

    monitor_path: PathLike
    time_start: str | None = None
    time_end: str | None = None
    process_num: int = 1
    data_type_list: Sequence[str] | None = None
    step_partition: int = 500
    output_dirpath: PathLike | None = None


class _Database:
    def __init__(self, connection: sqlite3.Connection, renaming: Mapping[str, str]) -> None:
        self.connection, self._renaming = connection, renaming
        self.targets: dict[tuple[object, ...], int] = {}
        self.metrics: dict[str, int] = {}
        self.statistics: dict[str, dict[str, None]] = {}  # of each metric
        self.members: dict[int, set[int]] = {}  # the targets of each metric
        self.limits: dict[str, int] = {}
        self._columns: dict[str, set[str]] = {}

    def numbered(self, table: Table) -> Columns:
        """The rows by rank, step, target_id and metric_id."""
        metric = self.metrics.setdefault(table.kind, len(self.metrics) + 1)
        self.statistics.setdefault(table.kind, {}).update(dict.fromkeys(table.statistics))
        distinct, places = distinct_rows(table.rows[name] for name in TARGET)
        keys = [(self._renamed(name), *rest) for name, *rest in distinct]
        if len(set(keys)) < len(keys):
            raise TrainprobeError("--mapping gives two targets one name. Keep them apart.")
        numbers = [self.targets.setdefault(key, len(self.targets) + 1) for key in keys]
        self.members.setdefault(metric, set()).update(numbers)
        steps = table.rows["step"]
        for name, pick, value in (
            ("min_step", min, int(steps.min())),
            ("max_step", max, int(steps.max())),
            ("max_rank", max, table.rank),
        ):
            self.limits[name] = pick(self.limits.get(name, value), value)
        ids = {
            "rank": np.full(len(steps), table.rank),
            "step": steps,
            "target_id": np.array(numbers)[places],
            "metric_id": np.full(len(steps), metric),
        }
        if taken := ids.keys() & table.statistics:
            raise TrainprobeError(f"a {table.kind} file has a column {min(taken)}. Rename it.")
        return ids | {name: table.rows[name] for name in table.statistics}

    def store(self, name: str, rows: Columns) -> None:
        """A later start replaces an earlier one's rows."""
        keys = [n for n in ("rank", "step", "target_id", "metric_id") if n in rows]
        if name not in self._columns:
            self._columns[name] = set(keys)
            columns = "".join(f"{key} INTEGER NOT NULL, " for key in keys)
            self.connection.execute(
                f"CREATE TABLE {name} ({columns}PRIMARY KEY ({', '.join(keys)})) WITHOUT ROWID"
            )
        for column in (n for n in rows if n not in self._columns[name]):
            self._columns[name].add(column)
            self.connection.execute(f"ALTER TABLE {name} ADD COLUMN {_quoted(column)} REAL")
        values = zip(*(column.tolist() for column in rows.values()), strict=True)
        self.insert(f"{name} ({', '.join(map(_quoted, rows))})", len(rows), values)

    def insert(self, table: str, width: int, rows: Iterable[Sequence[object]]) -> None:
        insert(self.connection, table, width, rows)

    def _renamed(self, name: str) -> str:
        for old, new in self._renaming.items():
            name = name.replace(old, new)
        return name


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""').replace("\0", "") + '"'


@contextmanager
def _database(path: Path, schema: str, renaming: Mapping[str, str]) -> Iterator[_Database]:
    with new_database(path) as connection:
        connection.executescript(_SHARED + schema)
        yield (database := _Database(connection, renaming))
        targets = ((number, *key) for key, number in database.targets.items())
        database.insert("monitoring_targets", 4, targets)
        database.insert("monitoring_metrics", 2, ((n, k) for k, n in database.metrics.items()))


def csv2db(config: CSV2DBConfig) -> Path:
    """Write `monitor_metrics.db`, with a table for each kind and stretch of steps."""
    size = Section(vars(config), "CSV2DBConfig").at_least("step_partition", 1, 500)
    chosen = config.time_start, config.time_end, config.data_type_list
    path = sources.given_or_stamped(config.output_dirpath, "csv2db") / "monitor_metrics.db"
    with _database(path, _OF_8, {}) as database:
        for table in sources.monitor_tables(config.monitor_path, *chosen):
            rows, metric = database.numbered(table), database.metrics[table.kind]
            del rows["metric_id"]
            starts = rows["step"] // size * size
            for first in np.unique(starts).tolist():
                own = sources.rows_where(rows, starts == first)
                database.store(_quoted(f"metric_{metric}_step_{first}_{first + size - 1}"), own)
        used = ((database.metrics[k], n) for k, names in database.statistics.items() for n in names)
        database.insert("metric_stats", 2, used)
        database.insert(
            "global_stats", 2, [*database.limits.items(), ("step_partition_size", size)]
        )
    return path


def data2db(data: Path, folder: Path, form: str, mapping: Path | None, claim: Claim) -> Path:
    """Write `monitor_data.trend.db` or `dump_data.trend.db`. `form` is auto, dump or monitor."""
    dump = find_dump(data) if form != "monitor" else None
    if form == "dump" and dump is None:
        raise TrainprobeError(f"{data} holds no dump. Give a folder with step*/rank*/dump.json.")
    claim(path := folder / f"{'dump' if dump else 'monitor'}_data.trend.db")
    tables = sources.dump_tables(dump) if dump else sources.monitor_tables(data)
    with _database(path, _OF_26, _read_mapping(mapping) if mapping else {}) as database:
        for table in tables:
            database.store("trend_data", database.numbered(table))
        if not database.metrics:
            raise TrainprobeError(f"{data} has no statistics. Dump with the task statistics.")
        summary = database.limits | {k: ",".join(v) for k, v in database.statistics.items()}
        columns = (f"{_quoted(k)} {'INTEGER' if k in database.limits else 'TEXT'}" for k in summary)
        database.connection.execute(f"CREATE TABLE global_stats ({', '.join(columns)})")
        database.insert("global_stats", len(summary), [list(summary.values())])
        _add_tags(database)
    return path


def _read_mapping(path: Path) -> dict[str, str]:
    given = read_json_object(path).as_spelled
    if not all(old and isinstance(new, str) for old, new in given.items()):
        raise TrainprobeError(f'{path} must map text to text, as in {{"layers.": "blocks."}}.')
    return given


def _add_tags(database: _Database) -> None:
    """The words and layers in each name, by which TensorBoard's trend page filters."""
    names = {number: str(key[0]) for key, number in database.targets.items()}
    tags: dict[tuple[object, ...], int] = {}
    for metric, targets in database.members.items():
        for target in sorted(targets):
            words = [(w, "module") for w in names[target].split(".") if w and not w.isdecimal()]
            own = words + [(layer, "layer") for layer in _LAYER.findall(names[target])]
            numbers = [tags.setdefault((*tag, metric), len(tags) + 1) for tag in own]
            database.insert("tag_target_mapping", 2, ((number, target) for number in numbers))
    database.insert("monitoring_tags", 4, ((number, *tag) for tag, number in tags.items()))
