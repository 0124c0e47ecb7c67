"""Writes result tables of millions of cells as CSV or xlsx. Text always stays text.

The csv module and XlsxWriter take microseconds for each cell. Here a batch of rows is encoded as
JSON in one call, and those bytes are turned into CSV or XML as a whole.
"""

import csv
import html
import io
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import msgspec

from trainprobe.report.tables import EXCEL_CHARACTERS, EXCEL_ROWS, as_text
from trainprobe.store.atomic import atomic_output

PLAIN, RED, YELLOW = 0, 1, 2  # positions among the workbook's cell styles
Row = Sequence[str | int | float]
ColouredRow = tuple[Row, int]

_BATCH = 500
_SHEET_BYTES = 1_500_000_000  # 2 GiB would need ZIP64, which not every Excel reads
_encode = msgspec.json.Encoder().encode_lines
# Whatever could begin a formula, also after blanks or in full width.
_SUSPECT_START = re.compile(rb'"[-=+@ \\\xc2\xe1-\xe3\xef]')
# For XML, the commas and line ends between cells are masked in turn.
_UNMASKED_TEXT = bytes.maketrans(b"\0\1\2\3,\n", b'\\"\n,\5\6')
_UNPRINTABLE = re.compile("[\0-\x09\x0b-\x1f\ud800-\udfff\ufffe\uffff]")

_MAIN = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_PACKAGE = "http://schemas.openxmlformats.org/package/2006"
_DOCUMENT = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_MEDIA = "application/vnd.openxmlformats-officedocument.spreadsheetml"
_SHEET_START = (
    f'<worksheet xmlns="{_MAIN}"><sheetViews><sheetView workbookViewId="0">'
    '<pane ySplit="1" topLeftCell="A2" state="frozen"/></sheetView></sheetViews><cols>'
    '<col min="1" max="1" width="56" customWidth="1"/>'
    '<col min="2" max="40" width="16" customWidth="1"/></cols><sheetData>'
).encode()
_FILL = '<fill><patternFill patternType="solid"><fgColor rgb="{}"/></patternFill></fill>'
_STYLES = (
    f'<styleSheet xmlns="{_MAIN}"><fonts><font><sz val="11"/><name val="Calibri"/></font></fonts>'
    '<fills><fill><patternFill patternType="none"/></fill>'
    '<fill><patternFill patternType="gray125"/></fill>'
    f"{_FILL.format('FFFF0000')}{_FILL.format('FFFFFF00')}</fills>"
    "<borders><border/></borders><cellStyleXfs><xf/></cellStyleXfs><cellXfs>"
    '<xf/><xf fillId="2" applyFill="1"/><xf fillId="3" applyFill="1"/></cellXfs>'
    '<cellStyles><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles></styleSheet>'
)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    with atomic_output(path) as scratch, scratch.open("wb") as file:
        # Excel reads UTF-8 only when it has the mark.
        file.write(b"\xef\xbb\xbf" + ",".join(columns).encode() + b"\r\n")
        for batch in _batches(rows):
            file.write(csv_lines(batch))


def csv_lines(rows: Sequence[Row]) -> bytes:
    data = _as_json(rows)
    if data is not None and not _SUSPECT_START.search(data):
        data = b"\r\n".join([line[1:-1] for line in data.split(b"\n")])
        return data.replace(b"\1", b'""').replace(b"\0", b"\\").replace(b"\2", b"\n")
    if len(rows) > 8:
        return b"".join(map(csv_lines, _batches(rows, len(rows) // 8)))
    text = io.StringIO()
    cells = ([as_text(_printable(c)) if isinstance(c, str) else c for c in row] for row in rows)
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(cells)
    return text.getvalue().encode()


def _as_json(rows: Sequence[Row]) -> bytes | None:
    """A line for each row. None if a cell is not finite, or holds an unusual character."""
    try:
        data = _encode(rows)
    except UnicodeError:
        return None
    # One byte is found many times as fast as two, so it is looked for first.
    if b"null" in data or (b"\xef" in data and b"\xef\xbf" in data):
        return None
    data = _masked(data)
    return None if b"\\" in data or (b"\2" in data and b'"\2' in data) else data


def _masked(data: bytes) -> bytes:
    """JSON's usual escapes as control bytes, which it never holds otherwise."""
    for escape, mask in (b"\\\\", b"\0"), (b'\\"', b"\1"), (b"\\n", b"\2"):
        if b"\\" in data:
            data = mask.join(data.split(escape))  # faster than `replace`, which searches twice
    return data


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _batches(rows: Iterable[Any], size: int = _BATCH) -> Iterator[list[Any]]:
    remaining = iter(rows)
    while batch := list(islice(remaining, size)):
        yield batch


def write_xlsx(
    path: Path, sheets: Mapping[str, tuple[Sequence[str], Iterable[ColouredRow]]]
) -> None:
    """A sheet that reaches Excel's limit goes on in another."""
    titles: list[str] = []
    with (
        atomic_output(path) as scratch,
        zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book,
    ):
        for title, (columns, rows) in sheets.items():
            remaining, part = iter(rows), 1
            while (first := list(islice(remaining, 1))) or part == 1:
                titles.append(title if part == 1 else f"{title} ({part})")
                member = f"xl/worksheets/sheet{len(titles)}.xml"
                with book.open(member, "w") as file:
                    _write_sheet(file, columns, chain(first, islice(remaining, EXCEL_ROWS - 2)))
                part += 1
        for member, text in _workbook_parts(titles).items():
            book.writestr(member, text)


def _write_sheet(file: IO[bytes], columns: Row, rows: Iterable[ColouredRow]) -> None:
    size = file.write(_SHEET_START + _xml_rows([columns], PLAIN))
    for batch in _batches(rows):
        for colour, alike in groupby(batch, itemgetter(1)):
            size += file.write(_xml_rows([row for row, _ in alike], colour))
        if size > _SHEET_BYTES:
            break
    file.write(b"</sheetData></worksheet>")


def _xml_rows(rows: Sequence[Row], colour: int) -> bytes:
    data = _as_json(rows)
    if data is None or max(map(len, data.split(b"\n"))) > EXCEL_CHARACTERS:
        data = _masked(_encode([[_for_excel(cell) for cell in row] for row in rows]))
    # Only the commas between cells may remain. No space follows those.
    data = data.replace(b", ", b"\3 ")
    if data.count(b",") > sum(map(len, rows)) - len(rows):
        pieces = data.split(b'"')
        pieces[1::2] = [text.replace(b",", b"\3") for text in pieces[1::2]]
        data = b'"'.join(pieces)
    data = data.replace(b"&", b"&amp;").replace(b"<", b"&lt;").replace(b">", b"&gt;")
    # A line's end becomes a cell of its own, and then the seam between two rows.
    data = b",%b," % data[1:-2].replace(b"]\n[", b",\n,")
    start, end = b'<c s="%d"' % colour if colour else b"<c", b"</v></c>"
    data = data.replace(b'",', b",").replace(b',"', b"\4").translate(_UNMASKED_TEXT)
    data = data.replace(b"\4", end + start + b' t="str"><v>').replace(b"\5", end + start + b"><v>")
    data = data.replace(start + b"><v>\6" + end, b"</row><row>")
    return b"<row>%b</row>" % data[len(end) : -len(start + b"><v>")]


def _for_excel(cell: Any) -> Any:
    if isinstance(cell, int) or (isinstance(cell, float) and math.isfinite(cell)):
        return cell
    return _printable(str(cell))[:EXCEL_CHARACTERS]


def _workbook_parts(titles: list[str]) -> dict[str, str]:
    numbers = range(1, len(titles) + 1)
    kinds = {f"worksheets/sheet{n}.xml": "worksheet" for n in numbers} | {"styles.xml": "styles"}
    overrides = "".join(
        f'<Override PartName="/xl/{part}" ContentType="{_MEDIA}.{kind}+xml"/>'
        for part, kind in {**kinds, "workbook.xml": "sheet.main"}.items()
    )
    sheets = "".join(
        f'<sheet name="{html.escape(title[:31])}" sheetId="{n}" r:id="rId{n}"/>'
        for n, title in enumerate(titles, 1)
    )
    return {
        "[Content_Types].xml": f'<Types xmlns="{_PACKAGE}/content-types"><Default Extension="rels"'
        f' ContentType="application/vnd.openxmlformats-package.relationships+xml"/>{overrides}'
        "</Types>",
        "_rels/.rels": _relationships({"xl/workbook.xml": "officeDocument"}),
        "xl/workbook.xml": f'<workbook xmlns="{_MAIN}" xmlns:r="{_DOCUMENT}">'
        f"<bookViews><workbookView/></bookViews><sheets>{sheets}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": _relationships(kinds),
        "xl/styles.xml": _STYLES,
    }


def _relationships(kinds: dict[str, str]) -> str:
    links = "".join(
        f'<Relationship Id="rId{n}" Type="{_DOCUMENT}/{kind}" Target="{part}"/>'
        for n, (part, kind) in enumerate(kinds.items(), 1)
    )
    return f'<Relationships xmlns="{_PACKAGE}/relationships">{links}</Relationships>'
