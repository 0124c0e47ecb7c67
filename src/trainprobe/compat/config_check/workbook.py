"""result.xlsx: msprobe's sheets and columns, and a last sheet with all that trainprobe found."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainprobe.analysis.config.samples import judge, pair_samples
from trainprobe.analysis.config.topics import draw_counts
from trainprobe.analysis.graph.completeness import spans
from trainprobe.compat.config_check.packing import dataset_tag, statistics_of
from trainprobe.formats.msprobe.config_packs import STATISTICS
from trainprobe.report.workbooks import PLAIN, RED, YELLOW, Row, write_xlsx
from trainprobe.schema.config import (
    ERROR,
    PASS,
    UNCHECKED,
    WARNING,
    ConfigOutcome,
    Configuration,
    Difference,
)
from trainprobe.schema.hidden import without_digests
from trainprobe.schema.setting_names import words_of

_TOPICS = {
    "env": "environment",
    "pip": "packages",
    "dataset": "batches",
    "weights": "weights",
    "hyperparameters": "hyperparameters",
    "random": "random calls",
}
_RELATIVE = ",".join(f"{name}_relative_diff" for name in STATISTICS)
_COLUMNS = {
    "summary": "filename,pass_check",
    "env": "bench_env_name,cmp_env_name,bench_value,cmp_value,level",
    "pip": "package,bench version,cmp version,level",
    "dataset": f"step,rank,tag,equal,{_RELATIVE}",
    "weights": f"step,rank,weight_name,equal,{_RELATIVE}",
    "hyperparameters": "file_name,bench_para,cmp_para,bench_value,cmp_value,matched_with,level",
    "random": "op,rank,bench_stack,cmp_stack,bench_count,cmp_count,check_result",
    "trainprobe": "topic,name,bench_value,cmp_value,remark,ranks,level",
}
_COLOURS: dict[object, int] = {ERROR: RED, WARNING: YELLOW}

Configurations = Mapping[int, Configuration]


def write_workbook(
    path: Path, bench: Configurations, other: Configurations, outcome: ConfigOutcome
) -> None:
    def found(topic: str) -> Iterator[Difference]:
        return (each for each in outcome.differences if each.topic == topic)

    levels = {sheet: outcome.topics[topic] for sheet, topic in _TOPICS.items()}
    checked = {sheet: level for sheet, level in levels.items() if level != UNCHECKED}
    rows: dict[str, list[Row]] = {
        "summary": [*checked.items(), ("trainprobe", outcome.status)],
        "env": [(d.name, d.name, d.a or "", d.b or "", d.level) for d in found("environment")],
        "pip": [(d.name, d.a or "", d.b or "", d.level) for d in found("packages")],
        "dataset": list(_tensor_rows(bench, other, "batches")),
        "weights": list(_tensor_rows(bench, other, "weights")),
        "hyperparameters": list(map(_hyperparameter_row, found("hyperparameters"))),
        "random": list(_random_rows(bench, other)),
        "trainprobe": [
            (d.topic, d.name, d.a or "", d.b or "", d.remark, spans(d.ranks), d.level)
            for d in outcome.differences
        ],
    }
    unchecked = [topic for topic, level in outcome.topics.items() if level == UNCHECKED]
    rows["trainprobe"] += [(topic, "", "", "", "", "", UNCHECKED) for topic in unchecked]
    rows["trainprobe"] += [("", "", "", "", gap, "", UNCHECKED) for gap in outcome.gaps]
    sheets = {
        name: (_COLUMNS[name].split(","), list(map(_shown, each)))
        for name, each in rows.items()
        if name in checked or name not in _TOPICS
    }
    write_xlsx(path, sheets)


def _shown(row: Row) -> tuple[Row, int]:
    cells = [without_digests(cell) if isinstance(cell, str) else cell for cell in row]
    return cells, _COLOURS.get(row[-1], PLAIN)


def _hyperparameter_row(found: Difference) -> Row:
    other, how = found.name_in_b or found.name, ""
    if found.a is not None and found.b is not None:
        how = "pure name" if words_of(other) == words_of(found.name) else "alias"
    names = (
        "Only in comparison" if found.a is None else found.name,
        "Only in benchmark" if found.b is None else other,
    )
    return found.source, *names, found.a or "", found.b or "", how, found.level


def _tensor_rows(bench: Configurations, other: Configurations, part: str) -> Iterator[Row]:
    for rank in sorted(bench.keys() & other.keys()):
        pairs = pair_samples(*(getattr(side[rank], part) or () for side in (bench, other)))[0]
        for a, b in sorted(pairs, key=lambda pair: (pair[0].call, pair[0].name)):
            left, right, verdict = statistics_of(a), statistics_of(b), judge(a, b)
            if left and right and verdict:
                name = dataset_tag(a) if part == "batches" else a.name
                changes = (_relative(left[key], right[key]) for key in STATISTICS)
                yield a.call, rank, name, str(verdict[0] == PASS), *changes


def _relative(bench: float, other: float) -> float:
    if bench == other:
        return 0.0
    return abs(bench - other) / bench if bench else math.inf  # signed by the bench, as in msprobe


def _random_rows(bench: Configurations, other: Configurations) -> Iterator[Row]:
    for rank in sorted(bench.keys() & other.keys()):
        calls = [side[rank].random_calls or {} for side in (bench, other)]
        left, right = map(draw_counts, calls)
        for name in left | right:
            stacks = ("\n\n".join("\n".join(p.stack) for p in c.get(name, ())) for c in calls)
            counts = left.get(name, 0), right.get(name, 0)
            yield name, rank, *stacks, *counts, str(counts[0] == counts[1])
