"""One metric of every result, with a column for each rank."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare.rank import RankJob, rank_reports
from trainprobe.analysis.compare.rows import (
    COMPARISON_COLUMNS,
    RUN_COLUMNS,
    Row,
    comparison_rows,
    process_rows,
)
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.run import Process, Run
from trainprobe.workers.executor import Executor, runner_for_runs

_KEYS = ("step", "phase", "module", "op", "tensor")
_COUNTS = ("nan", "posinf", "neginf")
OWN_METRICS = (*(name for name, kind in RUN_COLUMNS.items() if kind is float), *_COUNTS)
METRICS = (*(name for name, kind in COMPARISON_COLUMNS.items() if kind is float), *_COUNTS)


def table_columns(run: Run) -> dict[str, type]:
    keys = {name: RUN_COLUMNS[name] for name in _KEYS}
    return {**keys, "occurrence": int, **{f"rank {rank}": float for rank in run.processes}}


def rank_table(run: Run, reference: Run | None, metric: str, executor: Executor) -> Iterator[Row]:
    """Calls are matched by module, name and occurrence, since their numbers may differ."""
    if reference is None and metric not in OWN_METRICS:
        raise TrainprobeError(f"the metric {metric} needs a second run. Give it with --against.")
    if reference is not None and not run.processes.keys() <= reference.processes.keys():
        raise TrainprobeError(f"{reference.path} lacks ranks of {run.path}. Record both alike.")
    jobs = (
        (p.unread(), reference.processes[r].unread() if reference else None, metric)
        for r, p in run.processes.items()
    )
    rows: dict[Any, NDArray[np.float64]] = {}
    with runner_for_runs(executor, run) as runner:
        for column, cells in enumerate(runner.map(_column, jobs)):
            for key, value in cells.items():
                if key not in rows:
                    rows[key] = np.full(len(run.processes), np.nan)
                rows[key][column] = value
    for key in sorted(rows, key=lambda key: key[0]):
        yield [*key, *(None if math.isnan(x) else x for x in rows[key].tolist())]


def _column(job: tuple[Process, Process | None, str]) -> dict[Hashable, float]:
    process, reference, metric = job
    names = list(RUN_COLUMNS if reference is None else COMPARISON_COLUMNS)
    keys, wanted = [names.index(name) for name in _KEYS], names.index(metric)
    seen: Counter[Hashable] = Counter()
    cells: dict[Hashable, float] = {}

    def add(row: Row) -> None:
        key = tuple(row[index] for index in keys)
        seen[key] += 1
        if row[wanted] is not None:
            cells[(*key, seen[key] - 1)] = row[wanted]

    if reference is None:
        for row in process_rows(process.unread(), results_only=True):
            add(row)
    else:
        for report in rank_reports(RankJob(reference, process)):
            for row in comparison_rows(report):
                add(row)
    return cells
