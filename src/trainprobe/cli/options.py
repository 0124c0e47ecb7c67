"""The options that several commands take. Each is declared here, once."""

import argparse
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from trainprobe.cli import values
from trainprobe.schema.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.workers.executor import Executor

Declaration = dict[str, Any]  # keywords of add_argument
Options = argparse._ActionsContainer  # a parser, or a group in it

TABLES = ("--csv", "--xlsx", "--parquet")
PAIRING = ("--noise", "--mapping", "--layout", "--reference-layout")
REPLAY = ("--device", "--import", "--include", "--exclude", "--perturb", "--timeout")


def switch(text: str) -> Declaration:
    return {"action": "store_true", "help": text}


def one(metavar: str, read: Callable[[str], object], text: str) -> Declaration:
    return {"metavar": metavar, "type": read, "help": text}


def several(metavar: str, read: Callable[[str], object], text: str) -> Declaration:
    """It can be repeated, and then all count."""
    return one(metavar, read, text) | {"action": "append"}


def patterns(text: str) -> Declaration:
    return several("PATTERNS", str, text)


def ranges(text: str) -> Declaration:
    return several("RANGES", values.numbers, f"{text}: 3, 4-6, 10- or 0,4-6")


def _perturbations() -> tuple[str, ...]:
    from trainprobe.replay.jobs import PERTURBATIONS

    return (*PERTURBATIONS, "all")


SHARED: dict[str, Declaration] = {
    "--out": one("PATH", values.output, "where to write"),
    "--overwrite": switch("replace what is already there, unless it is an input"),
    "--resume": switch("go on from what is already there"),
    "--json": switch("print one JSON object, and nothing else"),
    "--html": one("FILE", values.output, "write a page that opens offline"),
    "--csv": one("FILE", values.output, "write the table as CSV"),
    "--xlsx": one("FILE", values.output, "write the table as a workbook"),
    "--parquet": one("FILE", values.output, "write the table as Parquet"),
    "--workers": one("N", values.count, "work in at most N processes"),
    "--scheduler": one("ADDRESS", values.name, "work on this Dask cluster instead"),
    "--against": one("PATH", values.path, "the reference to compare with"),
    "--step": one("N", values.number, "look in this step (default: the first recorded)"),
    "--rank": one("N", values.number, "look on this rank (default: the first recorded)"),
    "--call": one("N", values.number, "one call, by the number that `show` and verdicts give"),
    "--noise": several("RUN", values.path, "a healthy run to calibrate the bounds from"),
    "--mapping": one("FILE", values.path, "YAML or JSON: the suspect's names to the reference's"),
    "--layout": one(
        "LAYOUT", values.layout, "how the job is spread: a file, or sizes such as tensor=2,data=4"
    ),
    "--reference-layout": one("LAYOUT", values.layout, "the same for the reference"),
    "--device": one("DEVICE", values.device, "compute on this device"),
    "--import": several(
        "MODULE", values.importable, "a module or .py file with operators, references or a device"
    )
    | {"dest": "imports"},
    "--include": patterns("replay only operators and modules that match"),
    "--exclude": patterns("leave out operators and modules that match"),
    "--perturb": several(
        "MODES",
        values.Words(_perturbations, is_list=True),
        "also try any of precision, noise, bit, swap, repeat and cpu, or all",
    ),
    "--timeout": one("SECONDS", values.seconds, "give up on a call after so long (default: 600)")
    | {"default": 600.0},
}
_SHORT = {"--out": ("-o",)}


def add_shared(parser: Options, *flags: str, detail: str = "") -> None:
    """`detail` follows the help, and says what is particular to this command."""
    for flag in flags:
        declared: Declaration = SHARED[flag] | {"help": f"{SHARED[flag]['help']} {detail}".rstrip()}
        parser.add_argument(*_SHORT.get(flag, ()), flag, **declared)


def add_own(parser: Options, declarations: dict[str, Declaration]) -> None:
    for flag, declared in declarations.items():
        parser.add_argument(flag, **declared)


def add_input(parser: Options, name: str, text: str, nargs: str | None = None) -> None:
    parser.add_argument(name, metavar=name.upper(), type=values.path, nargs=nargs, help=text)


def add_executor(parser: Options) -> None:
    either = parser.add_mutually_exclusive_group()
    add_shared(either, "--workers", detail="(default: one a core, for large inputs)")
    add_shared(either, "--scheduler")


def add_reports(parser: argparse.ArgumentParser, row: str = "") -> Options:
    """With `row`, the command has a table, which holds a row for each of those."""
    group = parser.add_argument_group("reports", row and f"The table has a row for each {row}.")
    add_shared(group, "--json", "--html", *TABLES * bool(row), "--overwrite")
    return group


def executor_of(options: argparse.Namespace) -> "Executor":
    from trainprobe.workers.executor import Executor

    return Executor(options.workers, options.scheduler)


def keyword_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def given(options: argparse.Namespace, flags: Iterable[str]) -> dict[str, Any]:
    """Those of `flags` that were given, with their values."""
    found = {flag: getattr(options, keyword_of(flag)) for flag in flags}
    return {flag: v for flag, v in found.items() if v is not None and v is not False}


def refuse(options: argparse.Namespace, flags: Iterable[str], reason: str) -> None:
    """An option that would do nothing is an error. `reason` goes on from the flag."""
    for flag in given(options, flags):
        raise TrainprobeError(f"{flag} {reason}.")
