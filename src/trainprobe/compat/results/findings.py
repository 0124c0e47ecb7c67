"""The files in which msprobe names a culprit. Here they name the engine's."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainprobe.api.verdicts import find_nonfinite
from trainprobe.compat.results.items import items_of
from trainprobe.compat.results.opening import open_dump
from trainprobe.compat.results.reports import Report, free_stamp, write_verdict
from trainprobe.compat.results.table import STATISTIC_COLUMNS
from trainprobe.formats.msprobe.entries import JsonEntries, read_parents, read_stacks
from trainprobe.formats.msprobe.folders import DumpFiles
from trainprobe.formats.msprobe.redaction import redact_entry
from trainprobe.report.verdict import Verdict, printable
from trainprobe.schema.findings import Culprit
from trainprobe.schema.hidden import without_digests
from trainprobe.store.atomic import write_text


def culprits_of(verdict: Verdict) -> list[Culprit]:
    return [verdict.culprit, *verdict.further] if verdict.culprit else []


def summary(verdict: Verdict) -> str:
    if (culprit := verdict.culprit) is None:
        return " ".join(str(verdict).partition("\n")[0].split()).replace(" ", ": ", 1) + "."
    return f"{verdict.status.upper()} at {culprit.op} (step {culprit.step}, rank {culprit.rank})."


def remarks_on(verdict: Verdict, step: int | None, rank: int | None) -> dict[str, str]:
    """For the table of one step and rank. None stands for the only one."""
    remarks = {"": summary(verdict)}
    for number, culprit in enumerate(culprits_of(verdict)):
        if step in (None, culprit.step) and rank in (None, culprit.rank) and culprit.op:
            role = "Further cause" if number else "Culprit"
            remarks.setdefault(culprit.op, f"{role} ({culprit.kind}): {culprit.reason}.")
    return remarks


def advice(verdict: Verdict, lines: Mapping[str, tuple[int, str]]) -> str:
    culprit = verdict.culprit
    line, item = lines.get(culprit.op if culprit else "", ("NA", "NA"))
    text = str(verdict)
    if verdict.status in ("identical", "rounding"):
        text = f"All data in comparison result meets the accuracy requirements.\n{text}"
    return f"Line: {line}\nSuspect Nodes: {printable(item)}\nExpert Advice: {text}\n"


def file_of(dump: DumpFiles, culprit: Culprit) -> Path | None:
    steps = (
        next(iter(dump.by_rank.values())) if dump.is_one_rank else dump.by_rank.get(culprit.rank)
    )
    return (
        next(iter(steps.values()))
        if steps and dump.is_one_step
        else (steps or {}).get(culprit.step)
    )


def _entry(file: Path | None, name: str) -> Any:
    entries = JsonEntries(file, "data") if file else ()
    found = (entry for key, entry in entries if key == name and isinstance(entry, dict))
    return redact_entry(name, next(found, {}))


def _stack(file: Path | None, name: str) -> list[str] | None:
    stacks = read_stacks(file.parent) if file else {}
    return stacks.get(name) or stacks.get(name.replace(".backward", ".forward"))


def _rank(dump: DumpFiles, culprit: Culprit) -> str:
    return f"rank_{next(iter(dump.by_rank)) if dump.is_one_rank else culprit.rank}"


def write_first_difference(folder: Path, verdict: Verdict, dump: DumpFiles, version: int) -> Path:
    found: dict[str, list[Any]] = {}
    if culprit := verdict.culprit:
        file = file_of(dump, culprit)
        sides: dict[str, dict[str, Any]] = {"input": {}, "output": {}}
        for item in items_of(culprit.op, _entry(file, culprit.op)):
            figures = dict(zip(STATISTIC_COLUMNS, item.statistics, strict=False))
            figures |= {"NPU MD5": item.checksum} if item.checksum else {}
            figures |= {"NPU P2POp peer": "None"} if version == 26 else {}
            sides["output" if item.is_output else "input"][culprit.op + item.key] = figures
        node = {"op_name": culprit.op, "data_info": sides, "stack_info": _stack(file, culprit.op)}
        found[_rank(dump, culprit)] = [node | {"trainprobe_verdict": str(verdict)}]
    return write_text(folder / f"diff_analyze_{time.time_ns()}.json", json.dumps(found, indent=1))


def analyze_nonfinite(path: Path, folder: Path) -> Report:
    """As in msprobe, there is no anomaly file if nothing is found."""
    dump, verdict = open_dump(path), find_nonfinite(path)
    written = [write_verdict(folder, free_stamp(folder), verdict)]
    found: dict[str, list[Any]] = {}
    for culprit in culprits_of(verdict):
        file = file_of(dump, culprit)
        parents, chain = read_parents(file.parent) if file else {}, [culprit.op]
        while (parent := parents.get(chain[0])) and parent not in chain:
            chain.insert(0, parent)
        node = {
            "op_name": culprit.op,
            "data_info": {k: v for k, v in _entry(file, culprit.op).items() if k != "is_recompute"},
            "construct_info": chain,
            "stack_info": _stack(file, culprit.op) or {},
            "trainprobe_verdict": str(verdict),
        }
        found.setdefault(_rank(dump, culprit), []).append(node)
    if found:
        name = f"anomaly_analyze_{time.time_ns()}.json"
        written.insert(0, write_text(folder / name, without_digests(json.dumps(found, indent=1))))
    return Report([verdict], written)
