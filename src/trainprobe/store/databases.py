"""SQLite files that appear whole or not at all."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from trainprobe.store.atomic import atomic_output

APPLICATION_ID = int.from_bytes(b"trpr", "big")  # in the header, where it says who wrote the file


@contextmanager
def new_database(path: Path) -> Iterator[sqlite3.Connection]:
    with atomic_output(path) as scratch:
        try:
            with closing(sqlite3.connect(scratch)) as database, database:
                database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                yield database
        except sqlite3.Error as error:  # how it reports a full disk
            raise OSError(str(error)) from error


def insert(
    database: sqlite3.Connection, table: str, width: int, rows: Iterable[Sequence[object]]
) -> None:
    """A row replaces an earlier one with the same key."""
    database.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * width)})", rows)
