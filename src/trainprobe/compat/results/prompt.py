"""The `parse` of msprobe 8: a prompt that converts, shows and compares tensors."""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from trainprobe.api.verdicts import compare
from trainprobe.compat.results.element_metrics import tensor_metrics
from trainprobe.compat.results.items import TENSOR
from trainprobe.compat.results.kernel_conversion import FORMATS, convert_kernels
from trainprobe.compat.results.kernel_tables import compare_kernels
from trainprobe.compat.results.opening import one_dump
from trainprobe.compat.results.reports import Claim
from trainprobe.compat.results.table import METRICS
from trainprobe.formats.cann.files import read_kernel_file
from trainprobe.formats.cann.folders import kernel_files
from trainprobe.formats.msprobe.entries import JsonEntries, read_stacks
from trainprobe.formats.tensor_files import read_tensor
from trainprobe.report.verdict import printable
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path
from trainprobe.store.atomic import atomic_output

_HELP = """\
dc -n PATH                    convert kernel dumps to .npy [-f FORMAT] [-out FOLDER]
cad -m FOLDER                 the same, into a folder for each kernel [-out FOLDER]
pt -n FILE                    show a tensor, or those of a kernel
pk -f DUMP -n NAME            show a dump's entries whose names begin so
cn -m FILE -g FILE            compare two tensors [-p COUNT] [-al ATOL] [-rl RTOL] [-s]
vc -m FOLDER -g FOLDER        compare two kernel dumps, or folders of tensors [-out FOLDER]
exit"""
_RESULTS = Path("parse_data")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TrainprobeError(f"{self.prog}: {message}. Type help.")


def prompt(lines: Iterable[str], say: Callable[[str], None], claim: Claim) -> None:
    """At a terminal a mistake is only reported. In a script it ends the command."""
    is_live = sys.stdin.isatty()
    if is_live:
        print(_HELP, end="\nParse >>> ", file=sys.stderr, flush=True)
    for line in lines:
        if line.strip() in ("exit", "quit", "exit()"):
            return
        try:
            if line.strip():
                say("\n".join(map(printable, _answer(line, claim).splitlines())))
        except TrainprobeError as error:
            if not is_live:
                raise
            print(f"trainprobe: {error}", file=sys.stderr)
        if is_live:
            print(end="Parse >>> ", file=sys.stderr, flush=True)


def _answer(line: str, claim: Claim) -> str:
    try:
        command, *words = shlex.split(line)
    except ValueError as error:
        raise TrainprobeError(f"cannot read {line.strip()!r}: {error}. Close the quote.") from None
    if command == "help":
        return _HELP
    if command not in ("dc", "cad", "pt", "pk", "cn", "vc"):
        raise TrainprobeError(f"there is no command {command!r}. Type help.")
    given = _parser(command).parse_args(words)
    if command == "dc":
        output = given.output or _RESULTS / "dump_convert"
        return str(convert_kernels(given.name, "npy", output, claim, given.format))
    if command == "cad":
        output = given.output or _RESULTS / "batch_dump_convert" / time.strftime("%Y%m%d%H%M%S")
        return str(convert_kernels(given.target, "npy", output, claim, by_kernel=True))
    if command == "pt":
        return _shown(given.name)
    if command == "pk":
        return _entries(one_dump(given.file), given.name)
    if command == "vc":
        return str(compare_kernels(given.reference, given.target, given.output, _RESULTS))
    verdict = compare(given.reference, given.target)
    return f"{_elements(given)}\n{verdict}"


def _parser(command: str) -> _Parser:
    parser = _Parser(prog=command, add_help=False, allow_abbrev=False)
    add = parser.add_argument
    if command in ("dc", "pt", "pk"):
        add("-n", "--name", type=str if command == "pk" else user_path, required=True)
    else:
        add("-m", "--my_dump_path", dest="target", type=user_path, required=True)
    if command in ("cn", "vc"):
        add("-g", "--golden_dump_path", dest="reference", type=user_path, required=True)
    if command in ("dc", "cad", "vc"):
        add("-out", "--output_path", dest="output", type=user_path)
        add("-cmp_path", "-asc", "--msaccucmp_path")  # of CANN's converter, which is not needed
    if command == "dc":
        add("-f", "--format", type=str.upper, choices=FORMATS, default="")
    if command == "pk":
        add("-f", "--file", type=user_path, required=True)
    if command == "cn":
        add("-p", "--print", dest="count", type=int, default=20)
        add("-al", "--atol", type=float, default=0.001)
        add("-rl", "--rtol", type=float, default=0.001)
        add("-s", "--save", action="store_true")
    return parser


def _shown(path: Path) -> str:
    if not (path.is_file() and kernel_files(path)):
        array = read_tensor(path)
        return f"{_described(array)}\n{array}"
    lines = []
    for each in read_kernel_file(path).tensors:
        stored = f"stored as {each.dtype}, {each.layout} {list(each.shape)}"
        lines.append(f"{each.name}: {_described(each.plain().array)}  ({stored})")
    return "\n".join(lines) or f"{path} holds no tensor"


@np.errstate(all="ignore")
def _described(array: NDArray[Any]) -> str:
    text = f"Shape: {list(array.shape)}  Dtype: {array.dtype.name}"
    if not array.size:
        return text
    values = np.abs(array) if array.dtype.kind == "c" else array.astype(np.float64)
    return f"{text}  Max: {values.max():.9g}  Min: {values.min():.9g}  Mean: {values.mean():.9g}"


def _entries(dump: Path, start: str) -> str:
    stacks, lines = read_stacks(dump.parent), []
    for name, entry in JsonEntries(dump, "data"):
        if name.startswith(start):
            lines += [name, json.dumps(entry, indent=1), *map(str, stacks.get(name, ()))]
    if not lines:
        raise TrainprobeError(f"no entry of {dump} begins with {start!r}. Check the name.")
    return "\n".join(lines)


@np.errstate(all="ignore")
def _elements(given: argparse.Namespace) -> str:
    paths = given.target, given.reference
    ours, theirs = map(read_tensor, paths)
    lines = [f"Left:  {_described(ours)}", f"Right: {_described(theirs)}"]
    if (
        ours.size != theirs.size
        or not ours.size
        or (ours.dtype.kind == "c") != (theirs.dtype.kind == "c")
    ):
        return "\n".join(lines)
    wide = np.complex128 if ours.dtype.kind == "c" else np.float64
    left, right = (each.astype(wide).reshape(-1) for each in (ours, theirs))
    bad = np.flatnonzero(~np.isclose(left, right, given.rtol, given.atol, equal_nan=True))
    lines += [
        f"  [{at}] {left[at]:.9g} against {right[at]:.9g}" for at in bad[: max(given.count, 0)]
    ]
    lines.append(
        f"AllClose: {not bad.size}  ErrorPer: {bad.size / left.size:.6g} "
        f"(rl={given.rtol:g}, al={given.atol:g})"
    )
    if metrics := tensor_metrics(left, right):
        lines.append("  ".join(f"{k}: {v}" for k, v in zip(METRICS[TENSOR], metrics, strict=True)))
    for path, values in zip(paths, (left, right), strict=True) if given.save else ():
        with atomic_output(path.with_name(f"{path.name}.txt")) as scratch:
            np.savetxt(scratch, values, "%.9g")
        lines.append(f"Wrote {path}.txt")
    return "\n".join(lines)
