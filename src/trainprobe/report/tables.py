"""Writes rows as CSV, xlsx or Parquet, in bounded memory. Text always stays text."""

import csv
import io
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

import msgspec
import numpy as np

from trainprobe.formats.tables import FORMULA_STARTS
from trainprobe.report.workbooks import Row, Sheet, escape_unprintable, open_workbook
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.hidden import without_digests
from trainprobe.store.atomic import atomic_output

Columns = Mapping[str, type]
AddRow = Callable[[Row], None]

_ROW_GROUP = 100_000  # of Parquet, which holds one in memory


@contextmanager
def table_writer(path: Path, columns: Columns, kind: str | None = None) -> Iterator[AddRow]:
    """The file appears when the block ends. Without `kind`, the file's ending decides."""
    writers = {"csv": _csv, "xlsx": _xlsx, "parquet": _parquet}
    writer = writers.get(kind or path.suffix.lower().lstrip("."))
    if writer is None:
        raise TrainprobeError(f"{path}: cannot tell the format. End it in .parquet, .csv or .xlsx.")
    if path.is_dir():
        raise TrainprobeError(f"{path} is a folder. Give a file's name.")
    with atomic_output(path) as scratch, writer(scratch, columns) as add_row:
        yield lambda row: add_row([without_digests(x) if type(x) is str else x for x in row])


def as_text(value: Any) -> Any:
    if isinstance(value, str) and (
        value.lstrip().startswith(FORMULA_STARTS) or value[:1] in ("\t", "\r")
    ):
        return f"'{value}"
    return value


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Writes a table with a header as msprobe's, which has no quotes."""
    with atomic_output(path) as scratch, _open_csv(scratch) as file:
        csv.writer(file).writerow(columns)
        _csv_writer(file).writerows(map(_csv_cells, rows))


def csv_lines(rows: Iterable[Row]) -> bytes:
    """Returns rows that can be appended to a file of `write_csv`."""
    _csv_writer(text := io.StringIO()).writerows(map(_csv_cells, rows))
    return text.getvalue().encode()


def _open_csv(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8-sig", newline="")  # Excel needs the mark to read UTF-8


def _csv_writer(file: TextIO) -> Any:
    return csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)  # or a `;` may start a cell in Excel


def _csv_cells(row: Row) -> Row:
    return [_csv_text(cell) if isinstance(cell, str) else cell for cell in row]


@lru_cache(1024)  # most cells repeat a dtype, a shape or a result
def _csv_text(text: str) -> Any:
    return as_text(escape_unprintable(text))


@contextmanager
def _csv(path: Path, columns: Columns) -> Iterator[AddRow]:
    with _open_csv(path) as file:
        writer = _csv_writer(file)
        writer.writerow(columns)
        yield lambda row: writer.writerow(_csv_cells(row))


@contextmanager
def _xlsx(path: Path, columns: Columns) -> Iterator[AddRow]:
    with open_workbook(path) as book:
        yield Sheet(book, "values {}".format, list(columns)).add_row


@contextmanager
def _parquet(path: Path, columns: Columns) -> Iterator[AddRow]:
    from arro3.core import DataType, Field, Schema
    from arro3.io import read_json, write_parquet

    types = {str: DataType.string(), int: DataType.int64(), float: DataType.float64()}
    schema = Schema([Field(name, types[kind]) for name, kind in columns.items()])
    encode = msgspec.json.Encoder().encode
    # The writer pulls its rows from a reader, so they wait in a file of JSON lines.
    with tempfile.TemporaryFile() as lines:

        def add_row(row: Row) -> None:
            lines.write(encode(dict(zip(columns, map(_json_cell, row), strict=True))) + b"\n")

        yield add_row
        lines.seek(0)
        with path.open("wb") as file:
            try:
                rows = read_json(lines, schema)
                write_parquet(rows, file, compression="zstd(3)", max_row_group_size=_ROW_GROUP)
            except Exception as error:  # how it reports a full disk
                raise OSError(str(error)) from error


def _json_cell(value: Any) -> Any:
    """JSON has no NaN or Inf, but Arrow reads a number from text."""
    value = value.item() if isinstance(value, np.generic) else value
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
