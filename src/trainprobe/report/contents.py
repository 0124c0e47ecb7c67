"""A run's contents as text."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from trainprobe.analysis.graph.arguments import show
from trainprobe.analysis.graph.completeness import spans
from trainprobe.analysis.graph.contents import Data
from trainprobe.report.verdict import printable
from trainprobe.schema.source_lines import location, without_site

_TREE_ROWS = 60  # deeper levels are folded away until the tree fits


def joined(lines: Iterable[str]) -> str:
    return "\n".join(printable(line).rstrip() for line in lines)


def strict(data: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(data, dict):
        return {str(key): strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [strict(item) for item in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


def overview(data: Data) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in data["versions"].items())
    yield f"{data['path']}: rank {spans(data['ranks'])}; step {spans(data['steps']) or 'none'}"
    options = ", ".join(f"{name}={value}" for name, value in data["options"].items())
    yield (
        f"Recorded with {versions}; {options}"
        if versions
        else f"Format: {data['options'].get('format', 'trainprobe')}"
    )
    yield from (f"Warning: {problem}." for problem in data["problems"])
    yield from (f"Note: {note}" for note in data["notes"])
    if "step" not in data:
        return
    counts = ", ".join(f"{count:,} {phase}" for phase, count in data["operators"].items())
    yield ""
    yield (
        f"Step {data['step']}, rank {data['rank']}. Operators: {counts or 'none'}. "
        f"Saved tensors: {data['saved_tensors']:,}."
    )
    rows, depth = data["tree"], max((row["depth"] for row in data["tree"]), default=0)
    while len(rows) > _TREE_ROWS and depth > 1:
        depth -= 1
        rows = [row for row in rows if row["depth"] <= depth]
    yield from table(
        [
            f"#{row['call']}",
            "  " * row["depth"] + (row["module"] or "(root)"),
            row["class"] + (f" x{row['calls']}" if row["calls"] > 1 else ""),
            _summary(row.get("output")),
        ]
        for row in rows
    )
    if len(rows) < len(data["tree"]):
        yield f"{len(data['tree']) - len(rows):,} deeper modules are folded: see --module."
    if "calls" in data:
        yield from calls(data)
        if more := sum(data["operators"].values()) - len(data["calls"]):
            yield f"{more:,} more calls follow: see --module '*'."
    yield from (f"#{saved['call']}  saved: {saved['name']}" for saved in data["saved_values"])


def calls(data: Data) -> Iterator[str]:
    yield from table(
        [
            f"#{call['call']}",
            "recompute" if call["recomputed"] else call["phase"],
            call["module"],
            call["op"] + " (failed)" * call["failed"],
            location(call["file"], call["line"]),
            _summary(call["result"]),
        ]
        for call in data["calls"]
    )


def one_call(data: Data) -> Iterator[str]:
    where = f"in {data['module'] or '(root)'}, step {data['step']}, {data['phase']}"
    yield f"#{data['call']} {data['op']} {where}"
    if data["forward"] is not None:
        yield f"  gradient of call #{data['forward']}"
    if data["error"]:
        yield f"  raised {data['error']}"
    yield from (f"  {name} = {show(value)}" for name, value in data["arguments"].items())
    for side in "inputs", "outputs":
        for value in data[side]:
            yield f"  {side[:-1]} {value['name']}: tensor {value['value']}"
            yield from (f"    {line}" for line in _details(value))
    for frame in data["stack"]:
        file = without_site(frame["file"])
        yield f"  at {file}:{frame['line']} in {frame['function']}: {frame['text']}"


def one_tensor(data: Data) -> Iterator[str]:
    yield f"tensor {data['value']} of step {data['step']}"
    yield from (f"  {line}" for line in _details(data))
    if data["read_by"]:
        yield "  read by " + ", ".join(f"#{call}" for call in data["read_by"][:20])
    if "first_elements" in data:
        yield "  begins " + ", ".join(map(show, data["first_elements"]))


def _summary(value: Data | None) -> str:
    if value is None:
        return ""
    text = f"{value['dtype']}{value['shape']}"
    if "norm" in value:
        text += f"  norm {value['norm']:.5g}"
        text += "".join(f"  {value[n]:,} {n}" for n in ("nan", "posinf", "neginf") if value[n])
    return text


def _details(value: Data) -> Iterator[str]:
    source = value["origin"] if value["producer"] is None else f"from call #{value['producer']}"
    facts = [f"{value['dtype']}{value['shape']}", f"strides {value['strides']}", value["device"]]
    facts += [value["form"], value["placement"]]
    facts += ["requires_grad" * value.get("requires_grad", False), source]
    yield ", ".join(filter(None, [*facts, "saved" * value["saved"]]))
    if "norm" in value:
        names = "min", "max", "mean", "norm", "zeros", "nan", "posinf", "neginf"
        shown = (n for n in names if value[n] or n in names[:4])
        yield "  ".join(
            f"{name} {show(value[name])}" for name in shown
        ) + f"  hash {value['hash']}" * bool(value["hash"])


def table(rows: Iterable[list[str]]) -> Iterator[str]:
    cells = list(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
