"""Runs and comparisons as full tables, a row for each tensor of each call."""

from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.compare.aftermath import Aftermath, aftermath
from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.analysis.compare.results import (
    CAUSE,
    FOLLOWS,
    GRAVITY,
    NOT_COMPARED,
    ROUNDING,
    confirmed_calls,
    judged_results,
    results_of,
)
from trainprobe.analysis.graph.culprits import call_name
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.schema.records import NONE, Kind
from trainprobe.schema.run import Process, Run

_CALL = {"rank": int, "step": int, "call": int, "phase": str, "module": str, "op": str}
_CALL |= {"file": str, "line": int, "tensor": str}
_TENSOR = {"dtype": str, "shape": str, "min": float, "max": float, "mean": float, "norm": float}
_TENSOR |= {"nan": int, "posinf": int, "neginf": int}
_METRICS = ("cosine", "distance", "max_abs_error", "max_rel_error")
_METRICS += ("within_0_1_percent", "within_0_5_percent", "max_ulp", "mean_ulp")  # type: ignore[assignment]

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
        for index, (call, role) in enumerate(zip(graph.calls, graph.roles, strict=True)):
            start, signature = _call(graph, index), role.signature
            sides = {
                "input": zip(signature.inputs, call.inputs, strict=True),
                "output": zip(signature.outputs, call.outputs, strict=True),
            }
            if not (call.inputs or call.outputs):
                yield [*start, *[None] * (len(_TENSOR) + 4), role.settings]
            for side, values in (
                {"": results_of(graph, index).items()} if results_only else sides
            ).items():
                for name, value in values:
                    digest = graph.hashes[value][::-1].hex() or None
                    yield [*start, name, side, value, *_tensor(graph, value), digest, role.settings]


def comparison_rows(inquiry: Inquiry, is_after_a_cause: bool) -> Iterator[Row]:
    """The results of each of the suspect's calls, then the calls that only the reference has."""
    reference, suspect = inquiry.graphs
    causes = confirmed_calls(inquiry)
    behind = _aftermath(inquiry, causes, is_after_a_cause) if causes or is_after_a_cause else None
    blank, no_metrics = [None] * len(_TENSOR), [None] * len(_METRICS)
    for index, other in enumerate(inquiry.alignment.suspect.partner):
        if other == NONE and suspect.roles[index].kind == Kind.STATE:
            continue  # the new weights stand for the state of another optimizer
        for name, a, b, result, error, bound, _ in judged_results(inquiry, index, index in causes):
            if behind and behind.reached[index] and result == ROUNDING:
                result = FOLLOWS if (error or 0.0) > behind.limit else result
            start = [*_call(suspect, index), name, result, error, bound, *_tensor(suspect, b)]
            if a == NONE:
                yield [*start, None, None, *blank, *no_metrics]
                continue
            metrics = inquiry.saved.metrics(a, b)
            yield [
                *(*start, other, reference.step.module_path(other), *_tensor(reference, a)),
                *([getattr(metrics, name) for name in _METRICS] if metrics else no_metrics),
            ]
    for index, other in enumerate(inquiry.alignment.reference.partner):
        is_lone = other == NONE and reference.roles[index].kind != Kind.STATE
        for name, a in results_of(reference, index).items() if is_lone else ():
            start = _call(reference, index)
            start[2], module = None, start[4]
            known = [index, module, *_tensor(reference, a)]
            yield [*start, name, "only in the reference", None, None, *blank, *known, *no_metrics]


def _aftermath(inquiry: Inquiry, causes: set[int], is_after_a_cause: bool) -> Aftermath:
    states, bounds = [], []
    for index in range(len(inquiry.graphs[1].calls)):
        judged = judged_results(inquiry, index, index in causes)
        worst = max(judged, key=lambda each: GRAVITY.index(each.result), default=None)
        states.append(CAUSE if index in causes else worst.result if worst else NOT_COMPARED)
        bounds.append(worst.bound if worst else None)
    return aftermath(inquiry, states, bounds, is_after_a_cause)


def _call(graph: Graph, index: int) -> Row:
    step, call = graph.step, graph.calls[index]
    place = None if call.place == NONE else step.tables.places[call.place]
    return [
        *(step.rank, step.number, index, call.phase.label, step.module_path(index)),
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
