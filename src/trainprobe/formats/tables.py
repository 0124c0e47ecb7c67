"""Reads CSV files and workbooks row by row, also after a spreadsheet has saved them."""

import csv
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, TextIO

from trainprobe.formats.guards import expands_too_far
from trainprobe.formats.text import open_text
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import opened

EXCEL_ROWS = 1_048_576
MAX_LINE = 16 << 20  # a cell may hold a call stack
MISSING = ("", "n/a", "na", "nan", "none", "null", "#n/a", "-")  # in place of a number, lower case
# What makes a spreadsheet take a CSV field for a formula, in both widths.
FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20\ufe66\ufe62\ufe63\ufe6b")

_MOST_TITLES, _MOST_HEADER = 20, 1 << 16  # lines up to the header, and its characters
_DELIMITERS = ",;\t|"
_PADDING = re.compile(rf'(?<!\0)\0{{1,64}}(?=["{_DELIMITERS}])')  # of a fixed-width text
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf")


def folded(name: str) -> str:
    """Returns a column's name without case, blanks, dashes and underscores."""
    return re.sub(r"[\s_\ufeff-]+", "", name).casefold()


def cell_text(cell: str) -> str:
    """Strips blanks, and the apostrophe that keeps text from being a formula."""
    cell = cell.strip()
    return cell[1:] if cell[:1] == "'" and cell[1:].lstrip().startswith(FORMULA_STARTS) else cell


class TableReader:
    """Yields the header and then the rows, without titles, blank rows and repeated headers.

    The header is the line near the top that has most of `names`. `remedy` ends each error.
    """

    def __init__(
        self, path: Path, names: Collection[str], remedy: str, takes_workbooks: bool = False
    ) -> None:
        self.path, self.remedy = path, remedy
        self._names, self._takes_workbooks = set(map(folded, names)), takes_workbooks
        self.line = 1  # where the latest row begins
        self.has_decimal_comma = False
        self.has_line_end = True  # the last line read; False in a file that was cut short

    def __iter__(self) -> Iterator[list[str]]:
        rows = self._rows()
        yield (header := next(rows, []))
        first, names = header[:1], list(map(folded, header))
        for row in rows:
            if row[:1] == first and list(map(folded, row)) == names:
                continue
            if any(map(str.strip, row)):
                yield row

    def error(self, cause: object) -> TrainprobeError:
        return TrainprobeError(f"{self.path}, line {self.line}: {cause}. {self.remedy}")

    def _rows(self) -> Iterator[list[str]]:
        with opened(self.path) as file:
            if file.read(4).startswith(_WORKBOOK_STARTS):
                if not self._takes_workbooks:
                    raise TrainprobeError(f"{self.path} is a workbook. Save it as CSV.")
                yield from self._workbook_rows(file)
                return
        with open_text(self.path) as text:
            try:
                yield from self._csv_rows(text)
            except csv.Error as error:
                raise self.error(error) from None

    def _header_index(self, top: list[list[str]]) -> int:
        scores = [len(self._names & {folded(cell).strip('"') for cell in row}) for row in top]
        return scores.index(max(scores)) if top else 0

    def _csv_rows(self, file: TextIO) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        lines = _bounded_lines(file)
        top = list(islice(lines, _MOST_TITLES))
        split = [re.split(f"[{_DELIMITERS}]", line[:_MOST_HEADER]) for line in top]
        header, *top = top[(titles := self._header_index(split)) :] or [""]
        delimiter = max(_DELIMITERS, key=header.count)
        self.has_decimal_comma = delimiter != ","
        lines = self._noting_ends(chain([header[:_MOST_HEADER]], top, lines))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        self.line = titles + 1
        for row in reader:
            yield row
            self.line = titles + reader.line_num + 1

    def _noting_ends(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            self.has_line_end = line.endswith(("\n", "\r"))
            yield line

    def _workbook_rows(self, file: BinaryIO) -> Iterator[list[str]]:
        rows = _sheet_rows(file)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about styles and extensions, which are not read
                top = list(islice(rows, _MOST_TITLES))
            self.line = self._header_index(top)
            for row in chain(top[self.line :], rows):
                self.line += 1
                yield row
        except Exception as error:  # openpyxl raises whatever its parsers do
            raise TrainprobeError(
                f"{self.path} is damaged ({error!s:.200}). {self.remedy}"
            ) from None


def _bounded_lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise csv.Error(f"a line has over {MAX_LINE >> 20} million characters")
        # Other zeros are what a crash leaves of unwritten rows. Python 3.10's csv refuses them.
        yield _PADDING.sub("", line).replace("\0", "\ufffd") if "\0" in line else line


def _sheet_rows(file: BinaryIO) -> Iterator[list[str]]:
    """Yields the rows of the first sheet, and of those named `<first> (2)` and so on."""
    import openpyxl

    members = zipfile.ZipFile(file).infolist()
    unpacked = sum(member.file_size for member in members)
    if expands_too_far(unpacked, file.seek(0, 2)):
        raise ValueError(f"it would unpack to {unpacked:,} bytes")
    if any(member.compress_type > zipfile.ZIP_DEFLATED for member in members):
        raise ValueError("it is not compressed with deflate")
    sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    for number, sheet in enumerate(sheets, 1):
        if number > 1 and sheet.title != f"{sheets[0].title} ({number})":
            return
        sheet.reset_dimensions()  # or each row is padded to the size that the file claims
        for count, row in enumerate(sheet.iter_rows(values_only=True)):
            if count == EXCEL_ROWS:
                raise ValueError(f"a sheet has over {EXCEL_ROWS:,} rows")
            yield ["" if value is None else str(value) for value in row]


def read_records(path: Path, key_column: str) -> Iterator[dict[str, str]]:
    """Yields each row that has a value in `key_column`, by its `folded` column names."""
    rows = iter(TableReader(path, [key_column], "Write it again.", takes_workbooks=True))
    header, key = list(map(folded, next(rows))), folded(key_column)
    if key not in header:
        raise TrainprobeError(f"{path} has no column {key_column!r}. Is it the right file?")
    for row in rows:
        record = dict.fromkeys(header, "") | dict(zip(header, map(cell_text, row), strict=False))
        if record[key]:
            yield record
