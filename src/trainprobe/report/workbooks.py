"""Writes xlsx workbooks row by row, in bounded memory. Text always stays text."""

import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from trainprobe.formats.tables import EXCEL_ROWS
from trainprobe.store.atomic import atomic_output

PLAIN, RED, YELLOW = 0, 1, 2  # a row's background
Row = Sequence[Any]
ColouredRow = tuple[Row, int]

_EXCEL_CHARACTERS, _TITLE_CHARACTERS = 32_767, 31
_COLUMN_WIDTH, _NAME_WIDTH = 16, 56
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def escape_unprintable(text: str) -> str:
    """Spells out the characters that XML or UTF-8 cannot hold, as in `\\x00`."""
    return text if text.isprintable() else _UNPRINTABLE.sub(lambda m: ascii(m[0])[1:-1], text)


@contextmanager
def open_workbook(path: Path) -> Iterator[Any]:
    """Yields an XlsxWriter workbook for `Sheet`, and writes it when the block succeeds."""
    import xlsxwriter

    with tempfile.TemporaryDirectory() as scratch:
        book = xlsxwriter.Workbook(
            path, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        )
        yield book
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None


class Sheet:
    """A table that goes on in another sheet at Excel's limit. `title` names its parts, from 1."""

    def __init__(
        self,
        book: Any,
        title: Callable[[int], str],
        columns: Sequence[str],
        first_width: int = _COLUMN_WIDTH,
    ) -> None:
        self._book, self._title, self._columns, self._first_width = (
            book,
            title,
            columns,
            first_width,
        )
        fills = (book.add_format({"bg_color": colour}) for colour in ("#FF0000", "#FFFF00"))
        self._formats, self._bold = [None, *fills], book.add_format({"bold": True})
        self._parts = 0
        self._start_part()

    def add_row(self, row: Row, colour: int = PLAIN) -> None:
        if self._line == EXCEL_ROWS:
            self._start_part()
        self._write(row, self._formats[colour])

    def _start_part(self) -> None:
        self._parts, self._line = self._parts + 1, 0
        self._sheet = self._book.add_worksheet(self._title(self._parts)[:_TITLE_CHARACTERS])
        self._sheet.freeze_panes(1, 0)
        self._sheet.set_column(0, 0, self._first_width)
        self._sheet.set_column(1, max(len(self._columns) - 1, 1), _COLUMN_WIDTH)
        self._write(self._columns, self._bold)

    def _write(self, row: Row, style: Any) -> None:
        sheet, line = self._sheet, self._line
        for column, value in enumerate(row):
            if isinstance(value, int | float) and math.isfinite(value):
                sheet.write_number(line, column, value, style)
            elif value is None or value == "":
                sheet.write_blank(line, column, None, style)
            else:
                text = escape_unprintable(str(value))[: _EXCEL_CHARACTERS - 1]
                # The library takes this form for markup of its own, and does not escape it.
                is_markup = text.startswith("<r>") and text.endswith("</r>")
                sheet.write_string(line, column, f" {text}" if is_markup else text, style)
        self._line += 1


def write_xlsx(
    path: Path, sheets: Mapping[str, tuple[Sequence[str], Iterable[ColouredRow]]]
) -> None:
    """Writes sheets whose first column holds names. A full one goes on in `<title> (2)`."""
    with atomic_output(path) as scratch, open_workbook(scratch) as book:
        for title, (columns, rows) in sheets.items():
            sheet = Sheet(book, partial(_part_title, title), columns, _NAME_WIDTH)
            for row, colour in rows:
                sheet.add_row(row, colour)


def _part_title(title: str, part: int) -> str:
    return title if part == 1 else f"{title} ({part})"
