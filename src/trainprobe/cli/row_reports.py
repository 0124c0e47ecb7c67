"""Output of reports that hold a row for each thing they compared."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from trainprobe.cli.output import print_json, print_text
from trainprobe.cli.pages import hand_over, wants_page


class RowReport(Protocol):
    @property
    def exit_code(self) -> int: ...

    def to_dict(self) -> dict[str, Any]: ...

    def rows(self) -> Iterator[list[Any]]: ...


def fill_tables(report: RowReport, tables: Iterable[Callable[[Any], None]]) -> None:
    for add_row in tables:
        for row in report.rows():
            add_row(row)


def show_report(
    options: argparse.Namespace, paths: Iterable[object], report: RowReport, columns: Iterable[str]
) -> None:
    if wants_page(options):
        from trainprobe.viewer.reports import Report

        hand_over(options, Report(paths, str(report), report.exit_code, columns, report.rows()))


def print_report(report: RowReport, as_json: bool) -> int:
    """Returns the exit code."""
    if as_json:
        print_json(report.to_dict())
    else:
        print_text(str(report))
    return report.exit_code
