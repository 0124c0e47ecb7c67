"""Reads the vendor's CSV files by column name, with numbers and times that are exact."""

import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from trainprobe.formats.tables import MISSING, TableReader, folded
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.profile import UNKNOWN

_EXPORT_AGAIN = "Use the file as the profiler wrote it, or import its times as text."
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d+")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_LARGEST = 2**62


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
        self._table = TableReader(path, [x for names in columns.values() for x in names], remedy)
        self._times = self._rounded_times = 0
        self._has_read_comma, self._ambiguous = False, ""

    def __iter__(self) -> Iterator[dict[str, str]]:
        table, rows = self._table, iter(self._table)
        header = next(rows)
        places, wanted = {folded(name): index for index, name in enumerate(header)}, {}
        for number, (name, spellings) in enumerate(self._columns.items()):
            found = next((each for each in spellings if folded(each) in places), None)
            if found is not None:
                wanted[name], self.headers[name] = places[folded(found)], found
            elif number < self._required:
                raise TrainprobeError(f"{self.path} has no column {spellings[0]!r}. {self._remedy}")
        # A spreadsheet may leave empty cells out at the end of a row, but never a line's end.
        needed, width = max(list(wanted.values())[: self._required]) + 1, len(header)
        for row in rows:
            is_cut = len(row) < width and not (table.has_line_end and "\n" not in row[-1])
            if len(row) >= needed and not is_cut:
                yield {
                    name: row[index].strip() if index < len(row) else ""
                    for name, index in wanted.items()
                }
            else:
                self.warnings[:] = [
                    f"row {table.line} of {self.path.name} is cut short, and was left out"
                ]
        if self._times >= 8 and self._rounded_times == self._times:
            raise self._lost_digits("its times all end in 0")

    def number(self, text: str, scale: int = 1) -> int:
        """Exact, and rounded only after scaling. UNKNOWN for an empty cell."""
        return UNKNOWN if text.lower() in MISSING else round(self._decimal(text) * scale)

    def real(self, text: str) -> float | None:
        return None if text.lower() in MISSING else float(self._decimal(text))

    def time(self, text: str) -> int:
        """Microseconds since the epoch have 16 digits, and a spreadsheet keeps 15."""
        nanoseconds = self.number(text, 1000)
        mantissa, has_exponent, _ = text.lower().partition("e")
        digits = sum(map(str.isdecimal, mantissa)) if has_exponent else 0
        if has_exponent and nanoseconds > 10**12 and digits < len(str(nanoseconds // 1000)):
            raise self._lost_digits(f"row {self._table.line} has the time {text}")
        self._times += nanoseconds >= 10**18
        self._rounded_times += nanoseconds >= 10**18 and nanoseconds % 10_000 == 0
        return nanoseconds

    def _decimal(self, text: str) -> Decimal:
        if self._table.has_decimal_comma:
            self._refuse_thousands(text)
        try:
            value = Decimal(text)
        except ArithmeticError:
            value = _as_formatted(text, self._table.has_decimal_comma)
        if not value.is_finite() or value.copy_abs() >= _LARGEST // 1000:
            raise TrainprobeError(
                f"{self.path}, row {self._table.line}: {text[:40]!r} is not a usable number. "
                + _EXPORT_AGAIN
            )
        return value

    def _refuse_thousands(self, text: str) -> None:
        """Beside decimal commas, `4.000` may be four or four thousand."""
        self._has_read_comma |= bool(_DECIMAL_COMMA.fullmatch(text))
        if _THOUSANDS.fullmatch(text):
            self._ambiguous = f"row {self._table.line} has {text!r}"
        if self._has_read_comma and self._ambiguous:
            raise TrainprobeError(
                f"{self.path} has decimal commas, and {self._ambiguous}, whose point may group "
                f"thousands. {_EXPORT_AGAIN}"
            )

    def _lost_digits(self, evidence: str) -> TrainprobeError:
        return TrainprobeError(
            f"the timestamps in {self.path} have lost digits, as in a spreadsheet: {evidence}. "
            + _EXPORT_AGAIN
        )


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
