"""Reads a result table again, also one that a spreadsheet has saved since."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

from trainprobe.formats.guards import expands_too_far
from trainprobe.formats.text import guess_encoding
from trainprobe.report.tables import as_text
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import open_plain

_MAX_CELL = 1 << 24
_MAX_COLUMNS = 16_384
_TITLE_ROWS = 20
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, ElementTree.ParseError, csv.Error),
    *(KeyError, IndexError, ValueError, EOFError, RuntimeError),
)


def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def read_rows(path: Path, first_column: str) -> Iterator[dict[str, str]]:
    """Each row by its `folded` column names. The header is the row that has `first_column`."""
    key, header = folded(first_column), list[str]()
    try:
        with open_plain(path) as file:
            is_book = zipfile.is_zipfile(file)
        rows = _xlsx_rows(path) if is_book else _csv_rows(path, key)
        for row in rows:
            if header and len(row) > header.index(key) and folded(row[header.index(key)]) != key:
                if row[header.index(key)].strip():
                    yield dict(
                        zip(header, [*map(str.strip, row), *[""] * len(header)], strict=False)
                    )
            elif key in (names := [folded(cell) for cell in row]):
                header = names
    except OSError as error:
        raise TrainprobeError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except _DAMAGE as error:
        raise TrainprobeError(f"{path} is damaged ({error}). Write it again.") from None
    if not header:
        raise TrainprobeError(f"{path} has no column {first_column!r}. Is it the right file?")


def _csv_rows(path: Path, key: str) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))  # stacks are long
    with path.open("rb") as raw:
        encoding = guess_encoding(raw.read(1 << 16))
        raw.seek(0)
        file = io.TextIOWrapper(raw, encoding, "replace", newline="")
        header = next((line for line in islice(file, _TITLE_ROWS) if key in folded(line)), "")
        file.seek(0)
        for row in csv.reader(
            file, delimiter=max(",;\t|", key=header.count), skipinitialspace=True
        ):
            yield [cell[1:] if cell and as_text(cell[1:]) == cell else cell for cell in row]


def _xlsx_rows(path: Path) -> Iterator[list[str]]:
    """Of the first sheet, and of those in which it goes on."""
    with zipfile.ZipFile(path) as book:
        texts = []
        if "xl/sharedStrings.xml" in book.namelist():
            texts = [_text(each) for each in _elements(book, "xl/sharedStrings.xml", "si")]
        titles = [each.get("name", "") for each in _elements(book, "xl/workbook.xml", "sheet")]
        for number, title in enumerate(titles, 1):
            if number > 1 and title != f"{titles[0]} ({number})":
                return
            for row in _elements(book, f"xl/worksheets/sheet{number}.xml", "row"):
                cells: list[str] = []
                for cell in row:
                    cells += [""] * (_column(cell.get("r", "")) - len(cells))
                    cells.append(_content(cell, texts))
                yield cells


def _elements(book: zipfile.ZipFile, member: str, tag: str) -> Iterator[ElementTree.Element]:
    sizes = book.getinfo(member)
    if sizes.compress_type > zipfile.ZIP_DEFLATED or expands_too_far(
        sizes.file_size, sizes.compress_size
    ):
        raise ValueError(f"{member} would unpack to {sizes.file_size:,} bytes")
    with book.open(member) as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag.endswith(f"}}{tag}"):
                yield element
                element.clear()


def _content(cell: ElementTree.Element, shared: list[str]) -> str:
    value, kind = cell.findtext("{*}v") or _text(cell), cell.get("t")
    if kind == "s":
        return shared[int(value)]
    return str(value == "1") if kind == "b" else value


def _text(element: ElementTree.Element) -> str:
    return "".join(part.text or "" for part in element.iterfind(".//{*}t"))


def _column(reference: str) -> int:
    number = 0
    for letter in reference.rstrip("0123456789")[:3]:
        number = number * 26 + ord(letter) - ord("A") + 1
    return min(number, _MAX_COLUMNS) - 1
