"""How commands print: results on stdout, progress on stderr."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainprobe.report.verdict import Verdict

_TABLES = ("csv", "xlsx", "parquet")
_COLOURS = {0: 32, 1: 31, 3: 33}  # by exit code


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, and no more")


def add_worker_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--workers", type=int, metavar="N", help="processes to spread the ranks over (one a core)")
    add("--scheduler", metavar="ADDRESS", help="spread the ranks over this Dask cluster instead")


def add_table_options(parser: argparse.ArgumentParser, contents: str) -> None:
    for kind in _TABLES:
        parser.add_argument(f"--{kind}", metavar="FILE", help=f"write {contents} as {kind}")


@contextmanager
def open_tables(
    options: argparse.Namespace, columns: Mapping[str, type]
) -> Iterator[list[Callable[[Any], None]]]:
    from pathlib import Path

    from trainprobe.report.tables import table_writer

    with ExitStack() as files:
        paths = {kind: Path(path) for kind in _TABLES if (path := getattr(options, kind))}
        yield [files.enter_context(table_writer(p, columns, kind)) for kind, p in paths.items()]


def print_json(data: Any) -> None:
    print(json.dumps(data, allow_nan=False))


def print_text(text: str) -> None:
    # A console that cannot show a module's name must still show the rest.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def print_verdict(verdict: "Verdict", as_json: bool) -> int:
    """Returns the exit code."""
    from trainprobe.report.verdict import exit_code

    code, text = exit_code(verdict), str(verdict)
    if as_json:
        print_json(verdict.to_dict())
    elif sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        status, _, rest = text.partition(" ")
        print_text(f"\x1b[1;{_COLOURS[code]}m{status}\x1b[0m {rest}")
    else:
        print_text(text)
    return code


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
