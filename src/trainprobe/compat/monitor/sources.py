"""What the converters read: the rows of a monitor's files or of a dump, in one form."""

import os
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainprobe.compat.config_section import Section
from trainprobe.compat.results.items import Dump
from trainprobe.formats.msprobe.folders import DumpFiles
from trainprobe.formats.msprobe.monitor_folders import between, find_starts, stamp_of
from trainprobe.formats.msprobe.monitor_tables import (
    LABELS,
    Columns,
    read_tables,
    typed_columns,
    with_call_numbers,
)
from trainprobe.formats.msprobe.names import parse_name
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.schema.paths import user_path

PathLike = str | os.PathLike[str]
TARGET = ("name", "vpp_stage", "micro_step")
_KINDS = (
    "actv actv_grad exp_avg exp_avg_sq grad_unreduced grad_reduced param_origin param_updated "
    "linear_hook attention_hook other cc"
).split()
_DUMPED = ("max", "min", "mean", "norm")


class Table(NamedTuple):
    rank: int
    kind: str
    rows: Columns  # `step`, TARGET and the statistics
    has_micro_steps: bool = True

    @property
    def statistics(self) -> list[str]:
        return [name for name in self.rows if name not in LABELS]


def given_or_stamped(given: PathLike | None, word: str) -> Path:
    return user_path(given or f"{stamp_of(datetime.now())}-{word}")


def monitor_tables(
    path: PathLike,
    first: str | None = None,
    last: str | None = None,
    kinds: Sequence[str] | None = None,
) -> Iterator[Table]:
    """The oldest start first. Raises if there is no row."""
    starts = between(find_starts(user_path(path)), first, last)
    known = dict.fromkeys([*_KINDS, *(file.kind for start in starts for file in start.files)])
    wanted = Section({"data_type_list": kinds}, str(path)).choices("data_type_list", tuple(known))
    is_empty = True
    for start in starts:
        problems: list[str] = []
        files = [file for file in start.files if not wanted or file.kind in wanted]
        for kind, rows in read_tables(files, problems):
            for table in _tables(start.rank, kind, rows):
                is_empty = False
                yield table
        for problem in problems:
            warn(f"{start.folder}: {problem}")
    if is_empty:
        chosen = " of that time and type" * bool(first or last or wanted)
        raise TrainprobeError(f"{path} has no rows of a monitor{chosen}. Give its output folder.")


def _tables(rank: int, kind: str, rows: Columns) -> Iterator[Table]:
    has_micro_steps = "micro_step" in rows
    rows = rows | {name: np.zeros_like(rows["step"]) for name in TARGET if name not in rows}
    if "scope" not in rows:
        yield Table(rank, kind, rows, has_micro_steps)
        return
    rows = with_call_numbers(rows)
    for scope in dict.fromkeys(rows["scope"]):
        yield Table(rank, scope, rows_where(rows, rows["scope"] == scope))


def rows_where(rows: Columns, chosen: Any) -> Columns:
    return {name: values[chosen] for name, values in rows.items()}


def dump_tables(files: DumpFiles) -> Iterator[Table]:
    """A call's number is its micro step."""
    for rank, steps in files.by_rank.items():
        for step, path in steps.items():
            dump, found = Dump(path), dict[str, list[Any]]()
            for entry, items in dump:
                call = parse_name(entry)
                parts = entry.partition(".")[0], call.name, call.class_name
                stem = ".".join(parts) if call.is_module else call.name
                for item in items:
                    values = [_number(value) for value in item.statistics]
                    if not item.is_scalar and any(value is not None for value in values):
                        row = step, stem + item.key, 0, int(call.number[:15] or 0), *values
                        found.setdefault(call.direction, []).append(row)
            if dump.problem:
                warn(f"{path.parent}: {dump.problem}")
            for kind, rows in found.items():
                yield Table(rank, kind, typed_columns(("step", *TARGET, *_DUMPED), rows))


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
