"""Gives a step of another tool's dump the rows that `per_token` would have recorded."""

import numpy as np

from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.rows import fit_of, mixed, sketch_array
from trainprobe.schema.records import FITS, NONE, ROW_SKETCH, Rows, Tokens


def add_rows(graph: Graph, has_tensors: bool) -> None:
    """Without tensors, a model call is one token, whose rows are its edges' statistics."""
    step, opener = graph.step, NONE
    edges = graph.calls_where(lambda op: op.kind in (kinds.ENTER, kinds.EXIT))
    edges = [
        i for i in edges if graph.calls[i].phase == phases.FORWARD and not graph.calls[i].flags
    ]
    for number, call in enumerate(edges):
        record, is_entry = graph.calls[call], graph.ops[call].kind == kinds.ENTER
        if (
            is_entry
            and opener in (NONE, record.module)
            and _embeds(graph, edges[number : number + 2])
        ):
            opener = record.module
            around = [each for each in edges[max(number - 2, 0) : number + 6] if each != call]
            step.tokens.append(_tokens(graph, call, around, has_tensors))
        floats = [slot for slot, v in enumerate(record.inputs) if graph.elements[v].is_float]
        for slot in floats[: 1 if is_entry else 2] if step.tokens else ():
            if rows := _rows(graph, call, slot, has_tensors):
                step.rows.append(rows)


def _embeds(graph: Graph, calls: list[int]) -> bool:
    firsts = [graph.elements[v] for call in calls for v in graph.calls[call].inputs[:1]]
    if len(firsts) < 2 or graph.ops[calls[1]].kind != kinds.EXIT:
        return False
    return not firsts[0].is_float and len(firsts[0].shape) in (1, 2) and firsts[1].is_float


def _tokens(graph: Graph, call: int, around: list[int], has_tensors: bool) -> Tokens:
    record, step = graph.calls[call], graph.step
    ids = step.tensor(record.inputs[0]) if has_tensors else None
    if ids is None:
        return Tokens(call, record.module, 1, 1, 0, bytes(4))
    positions = padding = b""
    for other in around:
        for name, value in zip(
            graph.ops[other].signature.inputs, graph.calls[other].inputs, strict=True
        ):
            if graph.elements[value].is_float or graph.elements[value].size != ids.size:
                continue
            if (found := step.tensor(value)) is None or np.array_equal(found.ravel(), ids.ravel()):
                continue
            if "mask" in name:
                padding = padding or (found == 0).tobytes()
            elif "label" not in name:
                positions = positions or found.astype("<i4").tobytes()
    rows, columns = (1, *ids.shape)[-2:]
    contents = mixed(ids.ravel()).astype("<u4").tobytes()
    return Tokens(call, record.module, rows, columns, 0, contents, False, positions, padding)


def _rows(graph: Graph, call: int, slot: int, has_tensors: bool) -> Rows | None:
    step, value = graph.step, graph.calls[call].inputs[slot]
    element, tokens, index = graph.elements[value], step.tokens[-1], len(step.tokens) - 1
    if not has_tensors:
        if not (graph.hashes[value] and element.size > 1):
            return None
        own, sketch = graph.fingerprint(value), np.zeros(ROW_SKETCH, "<f4")
        size = own.norm / element.size**0.5
        sketch[:4] = own.minimum, own.maximum, 30 * own.mean, 10 * size  # about equally telling
        return Rows(call, slot, index, element.dtype, element.size, 1, FITS, sketch.tobytes())
    found = fit_of(element.shape, tokens.rows, tokens.columns, of_samples=False)
    if found is None or (array := step.tensor(value)) is None:
        return None
    width, sketches = element.size // found.count, sketch_array(array, found)
    return Rows(call, slot, index, element.dtype, width, found.count, found.kind, sketches)
