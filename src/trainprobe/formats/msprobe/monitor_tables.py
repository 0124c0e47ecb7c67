"""Reads the monitors' CSV files into typed columns.

A job leaves a small file for each step, so files that are as a monitor wrote them are parsed
together. Any other file is read row by row.
"""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats.msprobe.monitor_folders import PROBE, MonitorFile
from trainprobe.formats.tables import MISSING, TableReader, cell_text
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import read_bounded

Columns = dict[str, NDArray[Any]]  # of one length; always with `step` and `name`

_TEXTS = ("name", "scope", "shape", "dtype", "md5")
_WHOLE = ("vpp_stage", "step", "micro_step")
LABELS = (*_TEXTS, *_WHOLE)  # all other columns are floats
# A spreadsheet takes the header `=0` for a formula, and saves its result.
_RENAMED = {"0": "=0", "module_name": "name", "param_name": "name"}
_NAMES = ("name", "module_name", "param_name")
_PLAIN_HEADER = re.compile(
    rb"(?:\xef\xbb\xbf)?(vpp_stage,(name,step|step,module_name)(,[a-z_][a-z0-9_]*){1,200})\r?\n"
)
_BATCH_BYTES, _MOST_BYTES, _BATCH_ROWS = 4 << 20, 4 << 30, 8192
_REMEDY = "Use the file as the monitor wrote it."


def read_tables(files: Iterable[MonitorFile], problems: list[str]) -> Iterator[tuple[str, Columns]]:
    """Yields tables that have rows, each with its kind of file. Within a kind, rows keep order."""
    by_kind: dict[str, list[MonitorFile]] = {}
    for file in files:
        by_kind.setdefault(file.kind, []).append(file)
    # One kind after the other, so that each batch finds the last one's memory, and in the cache.
    for kind, own in by_kind.items():
        for names, batch, body in _batches(own):
            if names and (table := _parse_plain(names, body)):
                yield kind, table
            else:
                tables = (_parse_rows(file, problems) for file in batch)
                yield from ((kind, table) for table in tables if table)


def typed_columns(names: Iterable[str], rows: Iterable[Iterable[Any]]) -> Columns:
    """Turns rows into columns of the dtypes that their names have. None becomes NaN."""
    return {
        name: np.array(values, object if name in _TEXTS else np.int64 if name in _WHOLE else float)
        for name, values in zip(names, zip(*rows, strict=True), strict=False)
    }


def with_call_numbers(table: Columns) -> Columns:
    """Adds `micro_step` to a table of V2, which does not number the calls of one step."""
    seen: Counter[tuple[Any, ...]] = Counter()
    numbers = []
    for key in zip(*(table[name].tolist() for name in ("step", "name", "scope")), strict=True):
        numbers.append(seen[key])
        seen[key] += 1
    return table | {"micro_step": np.array(numbers, np.int64)}


def distinct_rows(columns: Iterable[NDArray[Any]]) -> tuple[list[tuple[Any, ...]], NDArray[Any]]:
    """Returns the distinct rows in order of appearance, and each row's index among them."""
    numbers: dict[tuple[Any, ...], int] = {}
    rows = zip(*(column.tolist() for column in columns), strict=True)
    places = [numbers.setdefault(row, len(numbers)) for row in rows]
    return list(numbers), np.array(places, np.int32)


def _batches(
    files: list[MonitorFile],
) -> Iterator[tuple[tuple[str, ...], list[MonitorFile], bytes]]:
    """Yields neighbours with one header: its names (none unless plain), them, and their rows."""
    names, batch, bodies, size = tuple[str, ...](), list[MonitorFile](), list[memoryview](), 0
    for file in files:
        raw = read_bounded(file.path, _MOST_BYTES)
        end = raw.find(b"\n") + 1
        # msprobe's own rows for collectives do not fit their header.
        is_plain = raw.endswith(b"\n") and b"'" not in raw and file.kind != "other"
        own = _plain_names(raw[:end]) if is_plain else ()
        if batch and (own != names or size > _BATCH_BYTES):
            yield names, batch, b"".join(bodies)
            batch, bodies, size = [], [], 0
        names, size = own, size + len(raw)
        batch.append(file)
        if own:
            bodies.append(memoryview(raw)[end:])
    if batch:
        yield names, batch, b"".join(bodies)


@lru_cache(64)
def _plain_names(header: bytes) -> tuple[str, ...]:
    if not (match := _PLAIN_HEADER.fullmatch(header)):
        return ()
    names = tuple(map(_column, match[1].decode().split(",")))
    return names if len(set(names)) == len(names) else ()


def _parse_plain(names: tuple[str, ...], body: bytes) -> Columns | None:
    """Returns None unless there are rows, and each cell is UTF-8 and has a value of its type."""
    from arro3 import core
    from arro3 import io as arrow_io

    if b"\0" in body:  # Arrow aborts the process if an error's message has one
        return None
    text = core.DataType.dictionary(core.DataType.int32(), core.DataType.string())
    types = dict.fromkeys(_TEXTS, text) | dict.fromkeys(_WHOLE, core.DataType.int64())
    schema = core.Schema([core.Field(n, types.get(n, core.DataType.float64())) for n in names])
    try:
        reader = arrow_io.read_csv(
            io.BytesIO(body), schema, has_header=False, batch_size=_BATCH_ROWS
        )
        batches = list(reader)
    except Exception:  # it raises nothing more specific
        return None
    if not batches or any(column.null_count for batch in batches for column in batch.columns):
        return None

    def values(column: Any) -> Any:
        if column.type != text:
            return column.to_numpy()
        words = np.array(core.dictionary_dictionary(column).to_pylist(), object)
        return words[core.dictionary_indices(column).to_numpy()]

    table = {name: np.concatenate([values(b.column(name)) for b in batches]) for name in names}
    # A quote that is never closed swallows the rows after it.
    return table if len(table["step"]) == body.count(b"\n") else None


def _column(name: str) -> str:
    name = cell_text(name)
    plain = re.sub(r"[\s-]+", "_", name.lower()) if name[:1].isalpha() else name
    return _RENAMED.get(plain, plain)


def _parse_rows(file: MonitorFile, problems: list[str]) -> Columns:
    """Takes what people save, or names the line that it cannot. Empty if there are no rows."""
    path, reader = file.path, TableReader(file.path, _NAMES, _REMEDY)
    rows = iter(reader)
    header = list(map(_column, next(rows)))
    names = [name for name in header if name]
    if "name" not in names or len(header) < 2:
        if not names and not next(rows, None):
            problems.append(f"{path.name} is empty")
            return {}
        raise TrainprobeError(
            f"{path} has no column name, module_name or param_name. Is it the right file?"
        )
    if len(set(names)) < len(names):
        raise TrainprobeError(f"{path} has two columns of one name. Remove one.")
    added = [file.first_step] * ("step" not in names)
    if added and file.kind != PROBE:
        raise TrainprobeError(f"{path} has no column step. Is it the right file?")
    width, parsed = header.index(names[-1]) + 1, []
    for row in rows:
        if file.kind == "other" and not row[0].strip().lstrip("-").isdecimal():
            continue
        if len(row) < width or any(map(str.strip, row[len(header) :])):
            misfit = reader.error(f"it has {len(row)} cells, and the header {len(header)}")
            if len(row) >= width or next(rows, None):
                raise misfit
            problems.append(f"{path.name} breaks off in its last line")
            break
        cells = zip(header, map(cell_text, row), strict=False)
        parsed.append([*(_value(name, cell, reader) for name, cell in cells if name), *added])
    return typed_columns([*names, *["step"] * len(added)], parsed)


def _value(name: str, cell: str, reader: TableReader) -> str | float:
    if name in _TEXTS:
        return cell
    text = cell.lower().lstrip("'").replace("\u2212", "-")
    if reader.has_decimal_comma and "." not in text:
        text = text.replace(",", ".")
    try:
        number = float("nan" if text in MISSING else text)
        if name not in _WHOLE:
            return number
        if name != "step" and number != number:
            return 0
        if number.is_integer() and abs(number) < 1e15:
            return int(number)
    except ValueError:
        pass
    whole = "whole " * (name in _WHOLE)
    raise reader.error(f"{name[:80]} is {cell[:80]!r}, which is no {whole}number")
