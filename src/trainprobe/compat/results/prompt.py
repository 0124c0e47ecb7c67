"""The `parse` of msprobe 8: a prompt that shows and compares .npy and .pt files."""

import argparse
import json
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from trainprobe.api.verdicts import compare
from trainprobe.compat.results.conversion import KERNEL_DUMPS
from trainprobe.compat.results.element_metrics import tensor_metrics
from trainprobe.compat.results.items import TENSOR
from trainprobe.compat.results.opening import one_dump
from trainprobe.compat.results.table import METRICS
from trainprobe.formats.msprobe.entries import JsonEntries, read_stacks
from trainprobe.formats.tensor_files import read_tensor
from trainprobe.report.verdict import printable
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path
from trainprobe.store.atomic import atomic_output

_HELP = """\
pt -n FILE                    show a tensor
pk -f DUMP -n NAME            show a dump's entries whose names begin so
cn -m FILE -g FILE            compare two tensors [-p COUNT] [-al ATOL] [-rl RTOL] [-s]
vc -m FOLDER -g FOLDER        compare two folders of tensors
exit"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TrainprobeError(f"{self.prog}: {message}. Type help.")


def prompt(lines: Iterable[str], say: Callable[[str], None]) -> None:
    """At a terminal a mistake is only reported. In a script it ends the command."""
    is_live = sys.stdin.isatty()
    if is_live:
        print(_HELP, end="\nParse >>> ", file=sys.stderr, flush=True)
    for line in lines:
        if line.strip() in ("exit", "quit", "exit()"):
            return
        try:
            if line.strip():
                say("\n".join(map(printable, _answer(line).splitlines())))
        except TrainprobeError as error:
            if not is_live:
                raise
            print(f"trainprobe: {error}", file=sys.stderr)
        if is_live:
            print(end="Parse >>> ", file=sys.stderr, flush=True)


def _answer(line: str) -> str:
    try:
        command, *words = shlex.split(line)
    except ValueError as error:
        raise TrainprobeError(f"cannot read {line.strip()!r}: {error}. Close the quote.") from None
    if command == "help":
        return _HELP
    if command in ("cad", "dc"):
        raise TrainprobeError(f"{command} is not supported. {KERNEL_DUMPS}")
    if command not in ("pt", "pk", "cn", "vc"):
        raise TrainprobeError(f"there is no command {command!r}. Type help.")
    parser = _Parser(prog=command, add_help=False, allow_abbrev=False)
    add = parser.add_argument
    if command in ("pt", "pk"):
        add("-n", "--name", required=True)
    else:
        add("-m", "--my_dump_path", dest="target", type=Path, required=True)
        add("-g", "--golden_dump_path", dest="reference", type=Path, required=True)
    if command == "pk":
        add("-f", "--file", type=Path, required=True)
    if command == "cn":
        add("-p", "--print", dest="count", type=int, default=20)
        add("-al", "--atol", type=float, default=0.001)
        add("-rl", "--rtol", type=float, default=0.001)
        add("-s", "--save", action="store_true")
    given = parser.parse_args(words)
    if command == "pt":
        array = read_tensor(user_path(given.name))
        return f"{_described(array)}\n{array}"
    if command == "pk":
        return _entries(one_dump(user_path(given.file)), given.name)
    verdict = str(compare(given.reference, given.target))
    return verdict if command == "vc" else f"{_elements(given)}\n{verdict}"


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
    paths = user_path(given.target), user_path(given.reference)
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
