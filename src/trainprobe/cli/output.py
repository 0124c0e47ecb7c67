"""How commands answer: results on stdout and in tables, progress on stderr."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from trainprobe.cli.options import TABLES, given, keyword_of
from trainprobe.schema.hidden import without_digests

if TYPE_CHECKING:
    from trainprobe.report.verdict import Verdict

_COLOURS = {0: 32, 1: 31, 3: 33}  # by exit code


@contextmanager
def open_tables(
    options: argparse.Namespace, columns: Mapping[str, type]
) -> Iterator[list[Callable[[Any], None]]]:
    """For each table that was asked for, a function that adds a row."""
    from trainprobe.report.tables import table_writer

    with ExitStack() as files:
        yield [
            files.enter_context(table_writer(path, columns, keyword_of(flag)))
            for flag, path in given(options, TABLES).items()
        ]


def print_json(data: Any) -> None:
    print(without_digests(json.dumps(data, allow_nan=False)))


def print_text(text: str) -> None:
    # A console that cannot show a module's name must still show the rest.
    encoding = sys.stdout.encoding or "utf-8"
    print(without_digests(text).encode(encoding, "backslashreplace").decode(encoding))


def print_answer(options: argparse.Namespace, data: Any, text: str, code: int | None = None) -> int:
    """Returns the exit code. With one, `text` is a report, and begins with its status."""
    if options.json:
        print_json(data)
    elif code is not None and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        status, gap, rest = text.partition("  ")
        print_text(f"\x1b[1;{_COLOURS[code]}m{status}\x1b[0m{gap}{rest}")
    else:
        print_text(text)
    return code or 0


def print_verdict(options: argparse.Namespace, verdict: "Verdict") -> int:
    """Returns the exit code."""
    from trainprobe.report.verdict import exit_code

    return print_answer(options, verdict.to_dict(), str(verdict), exit_code(verdict))


def print_aside(text: str) -> None:
    print(f"trainprobe: {text}", file=sys.stderr)


class Progress:
    """Silent for quick work. In a log, a line every ten seconds."""

    def __init__(self, what: str) -> None:
        self._what, self._live = what, sys.stderr.isatty()
        self._next = time.monotonic() + 2

    def __call__(self, done: int, total: int) -> None:
        if done >= total and self._live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        elif done < total and time.monotonic() >= self._next:
            self._next = time.monotonic() + (0.2 if self._live else 10)
            end = "\r" if self._live else "\n"
            print(f"{self._what}: {done:,} of {total:,}", end=end, file=sys.stderr, flush=True)
