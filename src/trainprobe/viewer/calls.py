"""One run's step as columns, with an entry for each call."""

from collections.abc import Iterable
from typing import Any

from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.arguments import show
from trainprobe.analysis.graph.culprits import call_name
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.reads import has_every_operator, reads_of
from trainprobe.capture.selection import operator_names
from trainprobe.numerics.statistics import has_sketch
from trainprobe.schema.records import NONE
from trainprobe.viewer.subject import Data, rounded

CHUNK = 1024  # calls whose tensors are loaded together


def call_columns(graph: Graph) -> Data:
    calls, tables = graph.calls, graph.step.tables
    signatures, signature_of = _renumbered(call.signature for call in calls)
    results = (call.outputs or call.inputs for call in calls)
    specs, spec_of = _renumbered(graph.values[v[0]].spec if v else NONE for v in results)
    names, name_of = _renumbered(call_name(graph, index) for index in range(len(calls)))
    return {
        "modules": [
            {"path": m.path, "name": m.name, "parent": m.parent, "type": m.class_name,
             "settings": _as_text(m.settings)}
            for m in tables.modules
        ],
        "places": [(p.caller, p.file, p.line, p.function, p.text) for p in tables.places],
        "signatures": [_signature(graph, index) for index in signatures],
        "shapes": ["" if index == NONE else _shape(graph, index) for index in specs],
        "names": names,
        "name": name_of,
        "signature": signature_of,
        "shape": spec_of,
        "phase": [int(call.phase) for call in calls],
        "module": [call.module for call in calls],
        "place": [call.place for call in calls],
        "forward": [call.forward for call in calls],
        "micro": _micro_batches(graph),
        "counted": list(graph.counted_calls),
        "countedKind": graph.counted_kind.name.lower(),
        "reads": reads_of(graph),
        "hasEveryOperator": has_every_operator(graph),
        "notes": [(note.call, note.text) for note in graph.step.notes],
    }  # fmt: skip


def tensors_in_chunk(graph: Graph, chunk: int) -> Data:
    calls = graph.calls[chunk * CHUNK : (chunk + 1) * CHUNK]
    values, _ = _renumbered(value for call in calls for value in (*call.inputs, *call.outputs))
    numbers = {value: number for number, value in enumerate(values)}
    specs, spec_of = _renumbered(graph.values[value].spec for value in values)
    return {
        "calls": [[[numbers[v] for v in vs] for vs in (c.inputs, c.outputs)] for c in calls],
        "specs": [_spec(graph, index) for index in specs],
        "values": [[spec, *_statistics(graph, v)] for v, spec in zip(values, spec_of, strict=True)],
    }


def _renumbered(items: Iterable[Any]) -> tuple[list[Any], list[int]]:
    """The distinct items, and each item's place among them."""
    numbers: dict[Any, int] = {}
    places = [numbers.setdefault(item, len(numbers)) for item in items]
    return list(numbers), places


def _as_text(settings: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        (name, show(value))
        for name, value in settings.items()
        if not (isinstance(value, dict) and "tensor" in value)
    ]


def _signature(graph: Graph, index: int) -> Data:
    signature = graph.step.tables.signatures[index]
    is_operator = signature.kind == kinds.OPERATOR
    names = operator_names(signature.name, signature.overload) if is_operator else []
    return {
        "kind": signature.kind.name.lower(),
        # What the options' patterns know an operator by, and a weight within its module.
        "operatorNames": list(dict.fromkeys(names)),
        "tensorName": signature.name if signature.kind in kinds.LISTINGS else None,
        "inputs": signature.inputs,
        "outputs": signature.outputs,
        "arguments": _as_text(signature.arguments),
    }


def _shape(graph: Graph, index: int) -> str:
    spec = graph.step.tables.specs[index]
    return f"{spec.dtype} [{', '.join(map(str, spec.shape))}]"


def _spec(graph: Graph, index: int) -> tuple[str, str]:
    spec = graph.step.tables.specs[index]
    strides = f"strides {list(spec.strides)}" * bool(spec.strides)
    more = filter(
        None, (spec.device * (spec.device != "unknown"), strides, spec.form, spec.placement)
    )
    return _shape(graph, index), ", ".join(more)


def _statistics(graph: Graph, value: int) -> list[Any]:
    if not graph.hashes[value]:
        return []
    found = graph.fingerprint(value)
    has_numbers = found.mean == found.mean  # otherwise the norm is a stand-in
    numbers = found.minimum, found.maximum, found.mean, found.norm if has_numbers else None
    # An integer may have more digits than a browser keeps.
    shown = [str(x) if isinstance(x, int) else rounded(x, 7) for x in numbers]
    counts: list[Any] = [found.zeros, found.nan, found.posinf, found.neginf]
    if graph.step.is_dump and not has_sketch(found):  # statistics do not tell how many
        counts = [count and "some" for count in counts]
    return shown + counts


def _micro_batches(graph: Graph) -> list[int]:
    """Each model's calls are counted. Weights and the update belong to none."""
    numbers: list[int] = []
    entered: dict[int, int] = {}
    current = 0
    for call, op in zip(graph.calls, graph.ops, strict=True):
        if op.kind == kinds.ENTER and call.phase == phases.INPUT:
            current = entered[call.module] = entered.get(call.module, -1) + 1
        elif call.phase == phases.BACKWARD and 0 <= call.forward < len(numbers):
            current = numbers[call.forward]
        is_shared = call.phase in (phases.PARAMETER, phases.OPTIMIZER)
        numbers.append(NONE if is_shared or op.kind == kinds.GRADIENT else current)
    return numbers
