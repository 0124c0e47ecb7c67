"""Writes rows as CSV, xlsx or Parquet, in bounded memory. Text always stays text."""

import csv
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.hidden import without_digests
from trainprobe.store.atomic import atomic_output

EXCEL_ROWS = 1_048_576
EXCEL_CHARACTERS = 32_767
_PARQUET_BATCH = 50_000
# What makes a spreadsheet take a CSV field for a formula, in both widths.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20\ufe66\ufe62\ufe63\ufe6b")

Columns = Mapping[str, type]
AddRow = Callable[[Sequence[Any]], None]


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
        value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r")
    ):
        return f"'{value}"
    return value


@contextmanager
def _csv(path: Path, columns: Columns) -> Iterator[AddRow]:
    # Excel reads UTF-8 only when it has the mark. Quotes keep a `;` from starting a cell there.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(columns)
        yield lambda row: writer.writerow(map(as_text, row))


@contextmanager
def _xlsx(path: Path, columns: Columns) -> Iterator[AddRow]:
    import xlsxwriter

    with tempfile.TemporaryDirectory() as scratch:
        book = xlsxwriter.Workbook(
            path, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        )
        bold = book.add_format({"bold": True})

        def new_sheet() -> Any:
            sheet = book.add_worksheet(f"values {len(book.worksheets()) + 1}")
            sheet.freeze_panes(1, 0)
            sheet.set_column(0, len(columns) - 1, 14)
            sheet.write_row(0, 0, list(columns), bold)
            return sheet

        sheet, line = new_sheet(), 0

        def add_row(row: Sequence[Any]) -> None:
            nonlocal sheet, line
            if line == EXCEL_ROWS - 1:
                sheet, line = new_sheet(), 0
            line += 1
            for column, value in enumerate(row):
                if isinstance(value, int | float) and math.isfinite(value):
                    sheet.write_number(line, column, value)
                elif value is not None:
                    text = str(value)[:EXCEL_CHARACTERS]
                    # The library takes this form for markup of its own, and does not escape it.
                    sheet.write_string(line, column, f" {text}" if text.startswith("<r>") else text)

        yield add_row
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None


@contextmanager
def _parquet(path: Path, columns: Columns) -> Iterator[AddRow]:
    import polars

    types = {str: polars.String, int: polars.Int64, float: polars.Float64}
    schema = {name: types[kind] for name, kind in columns.items()}
    rows: list[Sequence[Any]] = []
    parts: list[Path] = []
    with tempfile.TemporaryDirectory() as scratch:

        def spill() -> None:
            parts.append(Path(scratch, f"{len(parts)}.parquet"))
            polars.DataFrame(rows, schema, orient="row").write_parquet(parts[-1])
            rows.clear()

        def add_row(row: Sequence[Any]) -> None:
            rows.append(row)
            if len(rows) == _PARQUET_BATCH:
                spill()

        yield add_row
        spill()
        with path.open("wb") as file:
            polars.scan_parquet(parts, glob=False).sink_parquet(file)
