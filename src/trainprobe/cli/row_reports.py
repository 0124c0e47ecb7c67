"""Output of reports that hold a row for each thing they compared."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from trainprobe.cli.output import print_json, print_text


class RowReport(Protocol):
    exit_code: int

    def to_dict(self) -> dict[str, Any]: ...

    def rows(self) -> Iterator[list[Any]]: ...


def fill_tables(report: RowReport, tables: Iterable[Callable[[Any], None]]) -> None:
    for add_row in tables:
        for row in report.rows():
            add_row(row)


def print_report(report: RowReport, as_json: bool) -> int:
    """Returns the exit code."""
    if as_json:
        print_json(report.to_dict())
    else:
        print_text(str(report))
    return report.exit_code
