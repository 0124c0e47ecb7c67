"""The parts of a forward entry that APIs and modules share."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainprobe.compat.dumping.dumper import BaseDumper
from trainprobe.compat.dumping.values import Entry
from trainprobe.compat.selection import Call

_MAX_DEPTH = 8


def begin_forward(
    dumper: BaseDumper, call: Call, args: Any, kwargs: Mapping[str, Any]
) -> Entry | None:
    entry = dumper.begin(call, "forward")
    if entry is not None and "input" in dumper.config.sides:
        item = f"{entry.name}.input"
        entry.fields["input_args"] = dumper.values.describe(args, item, entry)
        entry.fields["input_kwargs"] = dumper.values.keywords(kwargs, item, entry)
    return entry


def add_result(dumper: BaseDumper, entry: Entry, result: Any) -> None:
    if "output" in dumper.config.sides:
        results = result if isinstance(result, tuple) else (result,)
        entry.fields["output"] = dumper.values.describe(
            tuple(results), f"{entry.name}.output", entry
        )


def end_forward(dumper: BaseDumper, call: Call, entry: Entry | None) -> None:
    if entry is not None:
        is_recomputed = dumper.backward_pass() != -1 and dumper.thread.with_grad
        if is_recomputed or dumper.config.version == 8:
            entry.fields["is_recompute"] = is_recomputed
        dumper.complete(entry)
    dumper.selection.ends(call.name("forward"))


def is_failure(error: BaseException) -> bool:
    """Checkpointing ends a recomputation early by raising."""
    return type(error).__name__ != "_StopRecomputationError"


def differentiable(dumper: BaseDumper, value: Any, depth: int = 0) -> Iterator[Any]:
    if dumper.values.is_tensor(value):
        if dumper.takes_gradient(value):
            yield value
    elif isinstance(value, list | tuple | Mapping) and depth < _MAX_DEPTH:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from differentiable(dumper, item, depth + 1)
