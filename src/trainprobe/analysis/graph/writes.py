"""Follows one tensor's memory through views and writes in place."""

from collections.abc import Iterator

from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.readers import readers_of
from trainprobe.schema.records import NONE, VIEW

_MOST_VERSIONS = 64


def overwritten(graph: Graph, value: int) -> int:
    """What the memory held before, if the call that made `value` wrote it in place."""
    if (call := graph.producers[value]) == NONE or not graph.ops[call].signature.written:
        return NONE
    signature, record = graph.ops[call].signature, graph.calls[call]
    name = signature.outputs[record.outputs.index(value)]
    if name in signature.inputs:
        return record.inputs[signature.inputs.index(name)]
    # Results that the call returns come first, in the order of the written inputs.
    slots = [slot for slot in signature.written if signature.inputs[slot] not in signature.outputs]
    position = record.outputs.index(value)
    return record.inputs[slots[position]] if position < len(slots) else NONE


def versions(graph: Graph, value: int) -> Iterator[tuple[int, int]]:
    """Back through views, casts and writes: each value, with the call that overwrote it or NONE."""
    waiting, seen = [(value, NONE)], {value}
    for current, writer in waiting:
        yield current, writer
        maker, earlier = graph.producers[current], []
        if (old := overwritten(graph, current)) != NONE:
            earlier = [(old, maker)]
        elif maker == NONE:  # memory that several calls have written, of which the last counts
            sources = sorted(graph.values[current].sources, reverse=True)
            later = [writer, *(graph.producers[each] for each in sources)]
            earlier = list(zip(sources, later, strict=False))
        elif graph.ops[maker].is_copy:
            earlier = [(each, writer) for each in graph.parents(current)[:1]]
        if len(waiting) < _MOST_VERSIONS:
            waiting += [each for each in earlier if each[0] not in seen]
            seen.update(each for each, _ in earlier)


def writes_into(graph: Graph, value: int) -> list[int]:
    """The later calls that write into a value or a part of it, in order."""
    waiting, found = [value], set()
    for current in waiting:
        for call in readers_of(graph, current):
            signature, record = graph.ops[call].signature, graph.calls[call]
            if any(record.inputs[slot] == current for slot in signature.written):
                found.add(call)
            elif signature.traits & VIEW and len(waiting) < _MOST_VERSIONS:
                waiting += [each for each in record.outputs if each not in waiting]
    return sorted(found)
