"""Reads the vendor's CSV files by column name, also after a spreadsheet has saved them."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import IO

from trainprobe.formats.text import guess_encoding
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.profile import UNKNOWN
from trainprobe.store.files import opened

_MISSING = ("", "n/a", "na", "nan", "none", "null", "#n/a", "-")
_EXPORT_AGAIN = "Use the file as the profiler wrote it, or import its times as text."
_LARGEST = 2**62
_MOST_TITLES, _MOST_HEADER = 20, 1 << 16  # lines above the header, and its characters
MAX_LINE = 16 << 20  # a cell may hold a call stack


class CsvFile:
    """`columns` maps each wanted name to its spellings. The first `required` must be there."""

    def __init__(
        self,
        path: Path,
        columns: Mapping[str, Sequence[str]],
        required: int,
        remedy: str = _EXPORT_AGAIN,
    ) -> None:
        self.path, self._columns, self._required, self._remedy = path, columns, required, remedy
        self.headers: dict[str, str] = {}
        self.warnings: list[str] = []
        self._has_decimal_comma, self._has_line_end, self._line = False, True, 0
        self._times = self._rounded_times = 0

    def __iter__(self) -> Iterator[dict[str, str]]:
        with opened(self.path) as raw:
            encoding = guess_encoding(start := raw.read(_MOST_HEADER))
            if start.startswith((b"PK\x03\x04", b"\xd0\xcf")):
                raise TrainprobeError(f"{self.path} is a workbook. Save it as CSV.")
            raw.seek(0)
            with io.TextIOWrapper(raw, encoding, "replace", newline="") as file:
                try:
                    yield from self._rows(self._reader(self._lines(file)))
                except csv.Error as error:
                    raise TrainprobeError(
                        f"{self.path}, row {self._line + 1}: {error}. {self._remedy}"
                    ) from None
        if self._times >= 8 and self._rounded_times == self._times:
            raise self._lost_digits("its times all end in 0")

    def _lines(self, file: IO[str]) -> Iterator[str]:
        while line := file.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                raise csv.Error(f"a line has over {MAX_LINE >> 20} million characters")
            yield line.replace("\0", "")

    def _noting_ends(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            self._has_line_end = line.endswith(("\n", "\r"))
            yield line

    def _reader(self, lines: Iterator[str]) -> Iterator[list[str]]:
        """From the header on."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        top = list(islice(lines, _MOST_TITLES))
        self._line = max(range(len(top)), key=lambda n: self._likeness(top[n]), default=0)
        header, *top = top[self._line :] or [""]
        delimiter = max(",;\t", key=header.count)
        self._has_decimal_comma = delimiter != ","
        lines = self._noting_ends(chain([header[:_MOST_HEADER]], top, lines))
        return csv.reader(lines, delimiter=delimiter)

    def _likeness(self, line: str) -> int:
        """To the header, above which a spreadsheet may have a title or `sep=;`."""
        cells = {_plain(cell).strip('"') for cell in re.split(r"[,;\t]", line[:_MOST_HEADER])}
        return sum(_plain(name) in cells for names in self._columns.values() for name in names)

    def _rows(self, reader: Iterator[list[str]]) -> Iterator[dict[str, str]]:
        header = next(reader, [])
        self._line += 1
        places, wanted = {_plain(name): index for index, name in enumerate(header)}, {}
        for number, (name, spellings) in enumerate(self._columns.items()):
            found = next((each for each in spellings if _plain(each) in places), None)
            if found is not None:
                wanted[name], self.headers[name] = places[_plain(found)], found
            elif number < self._required:
                raise TrainprobeError(f"{self.path} has no column {spellings[0]!r}. {self._remedy}")
        # A spreadsheet may leave empty cells out at the end of a row, but never a line's end.
        needed, width = max(list(wanted.values())[: self._required]) + 1, len(header)
        for row in reader:
            self._line += 1
            is_cut = len(row) < width and not (self._has_line_end and "\n" not in "".join(row[-1:]))
            if len(row) >= needed and any(row) and not is_cut:
                yield {
                    name: row[index].strip() if index < len(row) else ""
                    for name, index in wanted.items()
                }
            elif any(map(str.strip, row)):
                self.warnings[:] = [
                    f"row {self._line} of {self.path.name} is cut short, and was left out"
                ]

    def number(self, text: str, scale: int = 1) -> int:
        """Exact, and rounded only after scaling. UNKNOWN for an empty cell."""
        return UNKNOWN if text.lower() in _MISSING else round(self._decimal(text) * scale)

    def real(self, text: str) -> float | None:
        return None if text.lower() in _MISSING else float(self._decimal(text))

    def time(self, text: str) -> int:
        """Microseconds since the epoch have 16 digits, and a spreadsheet keeps 15."""
        nanoseconds = self.number(text, 1000)
        mantissa, has_exponent, _ = text.lower().partition("e")
        digits = sum(map(str.isdecimal, mantissa)) if has_exponent else 0
        if has_exponent and nanoseconds > 10**12 and digits < len(str(nanoseconds // 1000)):
            raise self._lost_digits(f"row {self._line} has the time {text}")
        self._times += nanoseconds >= 10**18
        self._rounded_times += nanoseconds >= 10**18 and nanoseconds % 10_000 == 0
        return nanoseconds

    def _decimal(self, text: str) -> Decimal:
        try:
            value = Decimal(text)
        except ArithmeticError:
            value = _as_formatted(text, self._has_decimal_comma)
        if not value.is_finite() or value.copy_abs() >= _LARGEST // 1000:
            raise TrainprobeError(
                f"{self.path}, row {self._line}: {text[:40]!r} is not a usable number. "
                + _EXPORT_AGAIN
            )
        return value

    def _lost_digits(self, evidence: str) -> TrainprobeError:
        return TrainprobeError(
            f"the timestamps in {self.path} have lost digits, as in a spreadsheet: {evidence}. "
            + _EXPORT_AGAIN
        )


def _plain(name: str) -> str:
    return re.sub(r"[\s_\ufeff]", "", name.lower())


def _as_formatted(text: str, has_decimal_comma: bool) -> Decimal:
    text = re.sub(r"[\s'\"=]", "", text)
    is_grouped = re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d*)?", text) and (
        not has_decimal_comma or "." in text or text.count(",") > 1
    )
    if is_grouped:
        text = text.replace(",", "")
    elif "," in text:
        text = text.replace(".", "").replace(",", ".")
    try:
        return Decimal(text)
    except ArithmeticError:
        return Decimal("NaN")
