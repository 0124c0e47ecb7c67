"""Writes decoded memory records as msprof's three SQLite tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainprobe.formats.profiles.blocks import pair
from trainprobe.schema.profile import UNKNOWN, Table
from trainprobe.store.databases import insert, new_database

_BATCH = 100_000
_RAW = {
    "operator": "operator",
    "addr": "address",
    "size": "size",
    "timestamp": "count",
    "thread_id": "thread",
    "total_allocate_memory": "allocated",
    "total_reserve_memory": "reserved",
    "level": "level",
    "type": "type",
    "device_type": "device",
}
_PAIRS = (
    "operator, size, allocation_time, release_time, duration, allocation_total_allocated, "
    "allocation_total_reserved, release_total_allocated, release_total_reserved, device_type, name"
)
_USAGE = (
    "CREATE TABLE NpuOpMemRec AS SELECT 'GE' AS component, timestamp, total_reserve_memory, "
    "total_allocate_memory, device_type FROM NpuOpMemRaw ORDER BY rowid"
)


def write_memory_database(path: Path, records: Table, names: dict[int, str]) -> None:
    tables = {
        "NpuOpMemRaw": (", ".join(_RAW), _raw_rows(records)),
        "NpuOpMem": (_PAIRS, _pair_rows(records, names)),
    }
    with new_database(path) as database:
        for name, (columns, rows) in tables.items():
            database.execute(f"CREATE TABLE {name} ({columns})")
            insert(database, name, len(columns.split()), rows)
        database.execute(_USAGE)


def _column(records: Table, field: str) -> list[Any]:
    """Hashes and addresses are text, since SQLite's integers are signed."""
    if field in ("operator", "address"):
        return list(map(str, records[field].tolist()))
    if field == "device":
        return [f"NPU:{number}" for number in records[field].tolist()]
    numbers: list[int] = records[field].astype(np.int64).tolist()
    return numbers


def _raw_rows(records: Table) -> Iterator[tuple[Any, ...]]:
    for at in range(0, len(records), _BATCH):
        batch = records[at : at + _BATCH]
        yield from zip(*(_column(batch, field) for field in _RAW.values()), strict=True)


def _pair_rows(records: Table, names: dict[int, str]) -> Iterator[tuple[Any, ...]]:
    keys = [records[key] for key in ("address", "operator", "device")]
    allocations, releases = pair(records["size"], keys)
    for at in range(0, len(allocations), _BATCH):
        begun, ended = records[allocations[at : at + _BATCH]], records[releases[at : at + _BATCH]]
        is_kept = releases[at : at + _BATCH] == UNKNOWN
        ended[is_kept] = 0
        yield from zip(
            *(_column(begun, field) for field in ("operator", "size", "count")),
            _column(ended, "count"),
            np.where(is_kept, 0, ended["count"] - begun["count"]).astype(np.int64).tolist(),
            *(_column(own, field) for own in (begun, ended) for field in ("allocated", "reserved")),
            _column(begun, "device"),
            [names.get(operator, "") for operator in begun["operator"].tolist()],
            strict=True,
        )
