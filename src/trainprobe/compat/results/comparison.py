"""msprobe's `compare`: asks the engine for the verdict, then writes a table for each rank."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trainprobe.analysis.compare.two_engines import Tensor, compare_engines
from trainprobe.api.verdicts import compare
from trainprobe.compat.results import findings
from trainprobe.compat.results.items import CHECKSUM, STATISTICS, Dump
from trainprobe.compat.results.opening import open_dump
from trainprobe.compat.results.pairing import Pairing, PairingByValue
from trainprobe.compat.results.reports import Report, free_stamp, write_verdict
from trainprobe.compat.results.table import VERDICT, Table
from trainprobe.formats.msprobe.entries import read_stack_file, read_stacks, without_collection
from trainprobe.formats.msprobe.folders import DumpFiles
from trainprobe.formats.msprobe.mappings import Mappings
from trainprobe.formats.runs import open_run
from trainprobe.report.tables import write_csv
from trainprobe.report.verdict import Verdict
from trainprobe.report.workbooks import PLAIN, write_xlsx
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.atomic import atomic_output, write_text
from trainprobe.store.files import output_folder


@dataclass
class Request:
    target: Path
    reference: Path
    output: Path
    version: int
    xlsx: bool = False
    highlight: bool = False
    advisor: bool = False
    fuzzy: bool = False
    first_difference: bool = False
    by_value: bool = False  # two engines, whose modules have other names and shapes
    mappings: Mappings = field(default_factory=Mappings)
    stack_file: Path | None = None
    ranks: Callable[[int], bool] | None = None
    steps: Callable[[int], bool] | None = None
    progress: Callable[[int, int], None] | None = None


class _Pair(NamedTuple):
    step: int | None  # None where the path chose it
    rank: int | None
    target: Path
    reference: Path


def compare_dumps(request: Request) -> Report:
    target, reference = map(open_dump, (request.target, request.reference))
    report = Report()
    pairs = _pairs(request, target, reference, report.notes)
    if request.stack_file and len(pairs) > 1:
        raise TrainprobeError(
            f"{request.stack_file} holds the stacks of one rank, and {request.target} several "
            "dumps. Leave the stack path out: each rank's stack.json is found beside its dump."
        )
    # A verdict covers the dumps as a whole, unless only some of their parts were asked for.
    scopes: dict[tuple[Path, Path], list[_Pair]] = {}
    for pair in pairs:
        scope = request.target, request.reference
        if request.ranks or request.by_value:
            scope = pair.target, pair.reference
        elif request.steps and not target.is_one_step:
            scope = pair.target.parent.parent, pair.reference.parent.parent
        scopes.setdefault(scope, []).append(pair)
    for (ours, theirs), within in scopes.items():
        _compare_scope(request, ours, theirs, within, report)
    report.notes += request.mappings.unused()
    return report


def moved_modules(request: Request) -> dict[str, str]:
    """What msprobe's mappings and its fuzzy matching make of the modules, by the first pair."""
    target, reference = map(open_dump, (request.target, request.reference))
    pair = _pairs(request, target, reference, [])[0]
    options = request.version, request.fuzzy, request.mappings
    return Pairing(Dump(pair.target), Dump(pair.reference), *options).moved_modules()


def _pairs(request: Request, ours: DumpFiles, theirs: DumpFiles, notes: list[str]) -> list[_Pair]:
    pairs, lacking = [], []
    for rank, steps in ours.by_rank.items():
        their_steps = theirs.by_rank.get(rank, {})
        if ours.is_one_rank and theirs.is_one_rank:
            (their_steps,) = theirs.by_rank.values()
        for step, file in steps.items():
            if (request.ranks and not request.ranks(rank)) or (
                request.steps and not request.steps(step)
            ):
                continue
            other = their_steps.get(step)
            if ours.is_one_step and theirs.is_one_step:
                other = next(iter(their_steps.values()), None)
            if other is None:
                lacking.append(f"step {step}, rank {rank}")
            else:
                numbers = None if ours.is_one_step else step, None if ours.is_one_rank else rank
                pairs.append(_Pair(*numbers, file, other))
    if not pairs:
        chosen = " among those chosen" * bool(request.ranks or request.steps)
        raise TrainprobeError(
            f"{request.target} and {request.reference} have no step and rank in common{chosen}. "
            "To compare different ones, give the two dump.json files."
        )
    if lacking:
        more = f", and {len(lacking) - 1:,} more" * (len(lacking) > 1)
        notes.append(f"no table for {lacking[0]}{more}: {request.reference} lacks it")
    return pairs


def _compare_scope(
    request: Request, ours: Path, theirs: Path, pairs: list[_Pair], report: Report
) -> None:
    if request.by_value:
        outcome, tensors = compare_engines(open_run(theirs), open_run(ours))
        items = {_item(own): _item(other) for own, other in tensors.items()}
        verdict, dumps = Verdict(outcome, ours), (Dump(ours), Dump(theirs))
        pairings: list[Pairing] = [PairingByValue(*dumps, request.version, items)]
    else:
        options = request.version, request.fuzzy, request.mappings
        pairings = [Pairing(Dump(pair.target), Dump(pair.reference), *options) for pair in pairs]
        moved = {path: other for each in pairings for path, other in each.moved_modules().items()}
        verdict = compare(theirs, ours, mapping=moved or None)
    stamp = free_stamp(request.output)
    for done, (pair, pairing) in enumerate(zip(pairs, pairings, strict=True), 1):
        with without_collection():
            report.files += _write_table(request, pair, pairing, verdict, stamp)
        dumps = pairing.target, pairing.reference
        report.notes += [f"{dump.path.parent}: {dump.problem}" for dump in dumps if dump.problem]
        if request.progress:
            request.progress(done, len(pairs))
    if request.first_difference:
        dump = open_dump(ours)
        report.files.append(
            findings.write_first_difference(request.output, verdict, dump, request.version)
        )
    report.files.append(write_verdict(request.output, stamp, verdict))
    report.verdicts.append(verdict)


def _item(tensor: Tensor) -> str:
    """As msprobe names it: `out[1]` is `.output.1`."""
    name = "out[0]" if tensor.name == "out" else tensor.name
    key = re.sub(r"\[(\d+)\]", r".\1", name)
    is_output = key.startswith("out.")
    return tensor.entry + (
        f".output{key[3:]}" if is_output else f".input.{key.removeprefix('args.')}"
    )


def _write_table(
    request: Request, pair: _Pair, pairing: Pairing, verdict: Verdict, stamp: str
) -> list[Path]:
    (mode, is_debug), (their_mode, _) = pairing.target.contents(), pairing.reference.contents()
    mode = mode if mode == their_mode else STATISTICS
    remarks = findings.remarks_on(verdict, pair.step, pair.rank)
    given = request.stack_file
    stacks = read_stack_file(given) if given else read_stacks(pair.target.parent)
    table = Table(pairing, mode, request.version, request.highlight, stacks, remarks)
    folder = output_folder(request.output, *[f"step{pair.step}"] * (pair.step is not None))
    ending = f"_{stamp}" if pair.rank is None else f"_rank{pair.rank}_{stamp}"
    stem = f"{'debug_' * is_debug}compare_result{ending}"
    if request.first_difference and pair.rank is not None:
        return [_write_entries(folder / f"{stem}.json", table, mode)]
    path = folder / f"{stem}.{'xlsx' if request.xlsx else 'csv'}"
    if request.xlsx:
        lines = [([line], PLAIN) for line in str(verdict).splitlines()]
        book = {"Sheet": (table.columns, table.rows()), "trainprobe": ([VERDICT], lines)}
        write_xlsx(path, book)
    else:
        write_csv(path, table.columns, (row for row, _ in table.rows()))
    if not request.advisor:
        return [path]
    advice = findings.advice(verdict, table.lines)
    return [path, write_text(folder / f"advisor{ending}.txt", advice)]


def _write_entries(path: Path, table: Table, mode: str) -> Path:
    """`is_same` follows msprobe: no checksum differs, and no statistic by more than half."""
    with atomic_output(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.write("{")
        for number, (name, rows) in enumerate(table.entries()):
            items = [dict(zip(table.columns, row, strict=True)) for row, _ in rows]
            if mode == CHECKSUM:
                is_same = all(item["NPU MD5"] == item["BENCH MD5"] for item in items)
            else:
                errors = (v for item in items for k, v in item.items() if k.endswith("RelativeErr"))
                is_same = not any(map(_exceeds_half, errors))
            entry = json.dumps({"is_same": is_same, "op_items": items})
            file.write(f"{',' * bool(number)}\n{json.dumps(name)}: {entry}")
        file.write("\n}\n")
    return path


def _exceeds_half(error: str | float) -> bool:
    if isinstance(error, str):
        return error == "inf" or (error.endswith("%") and float(error[:-1]) > 50)
    return error > 0.5
