"""Runs and comparisons as full tables, a row for each tensor of each call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from trainprobe.analysis.compare.explain.marks import CAUSE, marks_of
from trainprobe.analysis.compare.explain.report import StepReport
from trainprobe.analysis.compare.explain.wrappers import shown_partners
from trainprobe.analysis.graph.culprits import call_name
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.numerics.elements import ElementMetrics
from trainprobe.schema.findings import Culprit
from trainprobe.schema.records import NONE, Kind
from trainprobe.schema.run import Process, Run

_CALL = {"rank": int, "step": int, "call": int, "phase": str, "module": str, "op": str}
_CALL |= {"file": str, "line": int, "tensor": str}
_TENSOR = {"dtype": str, "shape": str, "min": float, "max": float, "mean": float, "norm": float}
_TENSOR |= {"nan": int, "posinf": int, "neginf": int}
_SHARES = ("within_0_1_percent", "within_0_5_percent")
_METRICS = ("cosine", "distance", "max_abs_error", "max_rel_error", *_SHARES, "max_ulp", "mean_ulp")

RUN_COLUMNS = {**_CALL, "side": str, "value": int, **_TENSOR, "hash": str, "arguments": str}
COMPARISON_COLUMNS = {
    **_CALL,
    **{"result": str, "error": float, "bound": float, **_TENSOR},
    **{"reference_call": int, "reference_module": str},
    **{f"reference_{name}": kind for name, kind in _TENSOR.items()},
    **dict.fromkeys(_METRICS, float),
}
Row = list[Any]


def run_rows(run: Run) -> Iterator[Row]:
    for rank, process in run.processes.items():
        process = process.unread()
        yield from process_rows(process)
        run.statuses[rank] = process.status


def process_rows(process: Process, results_only: bool = False) -> Iterator[Row]:
    catalogue = Catalogue()
    for number in process.step_numbers:
        graph = Graph(process.step(number), catalogue)
        for index, (call, op) in enumerate(zip(graph.calls, graph.ops, strict=True)):
            start, signature = _call(graph, index), op.signature
            sides = {
                "input": zip(signature.inputs, call.inputs, strict=True),
                "output": zip(signature.outputs, call.outputs, strict=True),
            }
            if not (call.inputs or call.outputs):
                yield [*start, *[None] * (len(_TENSOR) + 4), op.settings]
            for side, values in (
                {"": graph.results(index).items()} if results_only else sides
            ).items():
                for name, value in values:
                    digest = graph.hashes[value][::-1].hex() or None
                    yield [*start, name, side, value, *_tensor(graph, value), digest, op.settings]


class ComparisonTables:
    def __init__(self, tables: Sequence[Callable[[Row], None]]) -> None:
        self._tables, self._with_causes = tables, set[int]()

    def add_step(self, report: StepReport) -> None:
        self._with_causes.update([report.number] * bool(report.causes))
        for row in comparison_rows(report):
            self._add(row)

    def add_culprits(self, culprits: Iterable[Culprit | None]) -> None:
        """Those that no comparison of calls has found, such as between other batches."""
        for each in filter(None, culprits):
            if each.call != NONE and each.step not in self._with_causes:
                known = {name: getattr(each, name, None) for name in (*_CALL, "bound")}
                known |= {"result": CAUSE, "error": each.error_out}
                self._add([known.get(name) for name in COMPARISON_COLUMNS])

    def _add(self, row: Row) -> None:
        for add_row in self._tables:
            add_row(row)


def comparison_rows(report: StepReport) -> Iterator[Row]:
    """The results of each of the suspect's calls, then the calls that only the reference has."""
    trace, (reference, suspect) = report.trace, report.trace.graphs
    blank, no_metrics = [None] * len(_TENSOR), [None] * len(_METRICS)
    partners = shown_partners(trace)
    for index, marks in enumerate(marks_of(report)):
        other = partners[1][index]
        if other == NONE and suspect.ops[index].kind == Kind.STATE and index not in report.causes:
            continue  # the new weights stand for the state of another optimizer
        for name, a, b, result, error, bound, _ in marks:
            start = [
                *_call(suspect, index),
                name,
                result,
                error,
                bound,
                *(blank if b == NONE else _tensor(suspect, b)),
            ]
            if a == NONE:
                yield [*start, None, None, *blank, *no_metrics]
                continue
            metrics = trace.distances.saved.metrics(a, b)
            yield [
                *(*start, other, reference.step.module_path(other), *_tensor(reference, a)),
                *(_metrics(metrics) if metrics else no_metrics),
            ]
    for index, other in enumerate(partners[0]):
        is_lone = other == NONE and reference.ops[index].kind != Kind.STATE
        for name, a in reference.results(index).items() if is_lone else ():
            start = _call(reference, index)
            start[2], module = None, start[4]
            known = [index, module, *_tensor(reference, a)]
            yield [*start, name, "only in the reference", None, None, *blank, *known, *no_metrics]


def _metrics(found: ElementMetrics) -> Row:
    shown = _SHARES if found.nonfinite_mismatches else _METRICS
    return [getattr(found, name) if name in shown else None for name in _METRICS]


def _call(graph: Graph, index: int) -> Row:
    step, call = graph.step, graph.calls[index]
    place = None if call.place == NONE else step.tables.places[call.place]
    return [
        *(step.rank, step.number, step.call_numbers[index] if step.call_numbers else index),
        *(call.phase.label, step.module_path(index)),
        *(call_name(graph, index), place and place.file, place and place.line),
    ]


def _tensor(graph: Graph, value: int) -> Row:
    element = graph.elements[value]
    row: Row = [element.dtype, str(list(element.shape))]
    if not graph.hashes[value]:
        return row + [None] * (len(_TENSOR) - 2)
    found = graph.fingerprint(value)
    numbers = map(float, (found.minimum, found.maximum, found.mean, found.norm))
    return [*row, *numbers, found.nan, found.posinf, found.neginf]
