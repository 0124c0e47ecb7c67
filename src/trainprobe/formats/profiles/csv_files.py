"""Reads the vendor's CSV files by column name, also after a spreadsheet has saved them."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path

from trainprobe.formats.text import guess_encoding
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.profile import UNKNOWN

_MISSING = ("", "n/a", "nan", "none", "#n/a")
_EXPORT_AGAIN = "Use the file as the profiler wrote it, or import its times as text."
_LARGEST = 2**62
_MOST_TITLES = 20  # lines above the header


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
        self._has_decimal_comma, self._line = False, 0
        self._times = self._rounded_times = 0

    def __iter__(self) -> Iterator[dict[str, str]]:
        try:
            with self.path.open("rb") as raw:
                encoding = guess_encoding(start := raw.read(1 << 16))
            if start.startswith((b"PK\x03\x04", b"\xd0\xcf")):
                raise TrainprobeError(f"{self.path} is a workbook. Save it as CSV.")
            with self.path.open(encoding=encoding, errors="replace", newline="") as file:
                lines = (line.replace("\0", "") for line in file)
                top = list(islice(lines, _MOST_TITLES))
                self._line = max(range(len(top)), key=lambda n: self._likeness(top[n]), default=0)
                top = top[self._line :] or [""]
                delimiter = max(",;\t", key=top[0].count)
                self._has_decimal_comma = delimiter != ","
                yield from self._rows(csv.reader(chain(top, lines), delimiter=delimiter))
        except OSError as error:
            raise TrainprobeError(
                f"cannot read {self.path}: {error.strerror}. Check the path."
            ) from None
        except csv.Error as error:
            raise TrainprobeError(
                f"{self.path}, row {self._line}: {error}. {self._remedy}"
            ) from None
        if self._times >= 8 and self._rounded_times == self._times:
            raise self._lost_digits("its times all end in 0")

    def _likeness(self, line: str) -> int:
        """To the header, above which a spreadsheet may have a title or `sep=;`."""
        cells = {_plain(cell).strip('"') for cell in re.split(r"[,;\t]", line)}
        return sum(_plain(name) in cells for names in self._columns.values() for name in names)

    def _rows(self, reader: Iterator[list[str]]) -> Iterator[dict[str, str]]:
        csv.field_size_limit(max(csv.field_size_limit(), 16 << 20))  # call stacks
        header = next(reader, [])
        self._line += 1
        places, wanted = {_plain(name): index for index, name in enumerate(header)}, {}
        for number, (name, spellings) in enumerate(self._columns.items()):
            found = next((each for each in spellings if _plain(each) in places), None)
            if found is not None:
                wanted[name], self.headers[name] = places[_plain(found)], found
            elif number < self._required:
                raise TrainprobeError(f"{self.path} has no column {spellings[0]!r}. {self._remedy}")
        needed = max(list(wanted.values())[: self._required])
        for row in reader:
            self._line += 1
            if len(row) > needed and any(row):
                yield {
                    name: row[index].strip() if index < len(row) else ""
                    for name, index in wanted.items()
                }
            elif any(map(str.strip, row)):
                self.warnings[:] = [
                    f"row {self._line} of {self.path.name} is cut short, and was left out"
                ]

    def number(self, text: str, scale: int = 1, missing: int = UNKNOWN) -> int:
        """Exact, and rounded only after scaling."""
        return missing if text.lower() in _MISSING else round(self._decimal(text) * scale)

    def real(self, text: str) -> float:
        return 0.0 if text.lower() in _MISSING else float(self._decimal(text))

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
        if not value.is_finite() or abs(value) >= _LARGEST // 1000:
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
