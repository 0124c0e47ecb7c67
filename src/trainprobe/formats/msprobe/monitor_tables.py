"""Reads the monitors' CSV files into typed tables, also after a spreadsheet has saved them.

A job leaves a small file for each step, so files with one header are parsed together.
"""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import polars as pl

from trainprobe.formats.msprobe.monitor_folders import PROBE, MonitorFile
from trainprobe.formats.text import read_text
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import read_bounded

_TEXTS = ("name", "scope", "shape", "dtype", "md5")
_WHOLE = ("vpp_stage", "step", "micro_step")
LABELS = (*_TEXTS, *_WHOLE)  # all other columns are numbers
# A spreadsheet takes the header `=0` for a formula, and saves its result.
_RENAMED = {"0": "=0", "module_name": "name", "param_name": "name"}
_PLAIN_HEADER = re.compile(
    rb"vpp_stage,(name,step|step,module_name)(,[a-z_][a-z0-9_]*){1,200}\r?\n"
)
_BATCH_BYTES, _MOST_BYTES, _TITLE_ROWS = 4 << 20, 4 << 30, 20
_EMPTY = ("", "na", "n/a", "#n/a", "none", "null", "-")
_UNESCAPED = re.compile(r"^'(?=\s*[=+\-@])")


class _Part(NamedTuple):
    file: MonitorFile
    columns: tuple[str, ...]
    body: bytes | memoryview  # plain CSV, in whole lines


def read_tables(
    files: Iterable[MonitorFile], problems: list[str]
) -> Iterator[tuple[str, pl.DataFrame]]:
    """Each table with its kind of file. Within a kind, rows keep their order."""
    by_kind: dict[str, list[MonitorFile]] = {}
    for file in files:
        by_kind.setdefault(file.kind, []).append(file)
    # One kind after the other, so that each batch finds the last one's memory, and in the cache.
    for kind, own in by_kind.items():
        parts, size = list[_Part](), 0
        for part in filter(None, (_load(file, problems) for file in own)):
            if parts and (parts[0].columns != part.columns or size > _BATCH_BYTES):
                yield kind, _parse(parts, problems)
                parts, size = [], 0
            parts.append(part)
            size += len(part.body)
        if parts:
            yield kind, _parse(parts, problems)


def _load(file: MonitorFile, problems: list[str]) -> _Part | None:
    raw = read_bounded(file.path, _MOST_BYTES)
    end = raw.find(b"\n") + 1
    # msprobe's own rows for collectives do not fit their header.
    if raw.endswith(b"\n") and b"'" not in raw and file.kind != "other":
        if columns := _plain_columns(raw[:end]):
            return _Part(file, columns, memoryview(raw)[end:])
    return _mended(file, problems)


@lru_cache(64)
def _plain_columns(header: bytes) -> tuple[str, ...]:
    """Empty unless the header is as a monitor writes it."""
    if not _PLAIN_HEADER.fullmatch(header := header.removeprefix(codecs.BOM_UTF8)):
        return ()
    columns = tuple(map(_column, header.decode().split(",")))
    return columns if len(set(columns)) == len(columns) else ()


def _parse(parts: list[_Part], problems: list[str]) -> pl.DataFrame:
    try:
        table = _typed(parts)
        if not any(table.null_count().row(0)):  # as from an empty line, or one that breaks off
            return table
    except pl.exceptions.PolarsError:
        pass
    again = (_mended(part.file, problems) for part in parts)
    tables = [_typed([part]) for part in again if part is not None]
    return pl.concat(tables, how="diagonal") if tables else _typed([parts[0]._replace(body=b"")])


def _typed(parts: list[_Part]) -> pl.DataFrame:
    types = dict.fromkeys(_TEXTS, pl.String()) | dict.fromkeys(_WHOLE, pl.Int64())
    schema = {name: types.get(name, pl.Float64()) for name in parts[0].columns}
    if not (body := b"".join(part.body for part in parts)):
        return pl.DataFrame(schema=schema)
    return pl.read_csv(body, has_header=False, schema=schema)


def _column(name: str) -> str:
    name = _UNESCAPED.sub("", name.strip())
    plain = re.sub(r"[\s-]+", "_", name.lower()) if name[:1].isalpha() else name
    return _RENAMED.get(plain, plain)


def _mended(file: MonitorFile, problems: list[str]) -> _Part | None:
    """The slow way, which takes what people save, or names the line that it cannot."""
    path, text = file.path, read_text(file.path, _MOST_BYTES)
    if not text.strip():
        problems.append(f"{path.name} is empty")
        return None
    delimiter, header = _header(path, text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    columns, out = [name for name in header if name], io.StringIO()
    if len(set(columns)) < len(columns):
        raise TrainprobeError(f"{path} has two columns of one name. Remove one.")
    added = [file.first_step] * ("step" not in columns)
    if added and file.kind != PROBE:
        raise TrainprobeError(f"{path} has no column step. Is it the right file?")
    writer, has_begun = csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC), False
    last_line = text.count("\n") + (not text.endswith("\n"))
    try:
        for row in reader:
            if list(map(_column, row)) == header:
                has_begun = True
            elif has_begun and any(cell.strip() for cell in row):
                if file.kind == "other" and not row[0].strip().lstrip("-").isdecimal():
                    continue
                if len(row) < header.index(columns[-1]) + 1 and reader.line_num == last_line:
                    problems.append(f"{path.name} breaks off in its last line")
                    continue
                writer.writerow([*_cells(header, row, delimiter), *added])
    except (ValueError, csv.Error) as error:
        raise TrainprobeError(
            f"{path}, line {reader.line_num}: {error}. Use the file as the monitor wrote it."
        ) from None
    if not has_begun:
        raise TrainprobeError(f"{path} has a damaged header. Use the file as the monitor wrote it.")
    return _Part(file, (*columns, *["step"] * len(added)), out.getvalue().encode())


def _header(path: Path, text: str) -> tuple[str, list[str]]:
    for line in text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS]:
        for delimiter in ",;\t|":
            start = line[:100_000].replace("\0", "")
            cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])
            if "name" in (header := list(map(_column, cells))) and len(header) > 1:
                return delimiter, header
    raise TrainprobeError(
        f"{path} has no column name, module_name or param_name. Is it the right file?"
    )


def _cells(header: list[str], row: list[str], delimiter: str) -> Iterator[str | float]:
    if len(row) < len(header) - header.count("") or any(map(str.strip, row[len(header) :])):
        raise ValueError(f"it has {len(row)} cells, and the header {len(header)}")
    for name, cell in zip(header, map(str.strip, row), strict=False):
        if name in _TEXTS:
            yield _UNESCAPED.sub("", cell)
        elif name:
            yield _number(name, cell, delimiter)


def _number(name: str, cell: str, delimiter: str) -> float:
    text = cell.lower().lstrip("'").replace("\u2212", "-")
    if delimiter != "," and "." not in text:
        text = text.replace(",", ".")
    try:
        number = float("nan" if text in _EMPTY else text)
        if name not in _WHOLE:
            return number
        if name != "step" and number != number:
            return 0
        if number.is_integer() and abs(number) < 1e15:
            return int(number)
    except ValueError:
        pass
    raise ValueError(
        f"{name[:80]} is {cell[:80]!r}, which is no {'whole ' * (name in _WHOLE)}number"
    )
