"""Output of reports that hold a row for each thing they compared."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

from trainprobe.cli.output import open_tables, print_answer
from trainprobe.cli.pages import hand_over, wants_page


class RowReport(Protocol):
    @property
    def exit_code(self) -> int: ...

    def to_dict(self) -> dict[str, Any]: ...

    def rows(self) -> Iterator[list[Any]]: ...


def present(
    options: argparse.Namespace,
    paths: Iterable[object],
    columns: Mapping[str, type],
    make_report: Callable[[], RowReport],
) -> int:
    """Returns the exit code. A table that cannot be written is refused before the work."""
    with open_tables(options, columns) as tables:
        report = make_report()
        for add_row in tables:
            for row in report.rows():
                add_row(row)
    if wants_page(options):
        from trainprobe.viewer.reports import Report

        hand_over(options, Report(paths, str(report), report.exit_code, columns, report.rows()))
    return print_answer(options, report.to_dict(), str(report), report.exit_code)
