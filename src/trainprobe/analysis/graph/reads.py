"""A step's dataflow from call to call."""

from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.records import NONE

_MOST_READS = 16  # a fused optimizer reads thousands of tensors
_HANDING_ON = (kinds.ENTER, kinds.EXIT, kinds.PARAMETER, kinds.BUFFER)


def has_every_operator(graph: Graph) -> bool:
    """Otherwise a call may read what another made, and no value shows it."""
    return bool(graph.by_kind[kinds.OPERATOR]) and not graph.step.is_dump


def reads_of(graph: Graph) -> list[list[int]]:
    """For each call, the calls that made what it reads. Views and copies are looked through."""
    makers: dict[int, tuple[int, ...]] = {}

    def made_by(value: int, depth: int = 0) -> tuple[int, ...]:
        if value not in makers and depth < _MOST_READS:
            record = graph.values[value]
            sources = record.sources or (record.same,) * (record.same != NONE)
            found = (
                call for source in sources[-_MOST_READS:] for call in made_by(source, depth + 1)
            )
            makers[value] = tuple(dict.fromkeys(found))[-_MOST_READS:]
        return makers.get(value, ())

    reads: list[list[int]] = []
    for index, (call, op) in enumerate(zip(graph.calls, graph.ops, strict=True)):
        found = tuple(dict.fromkeys(each for value in call.inputs for each in made_by(value)))
        reads.append([] if op.is_copy else list(found[:_MOST_READS]))
        for value in call.outputs:
            if not (op.is_copy and value in call.inputs):
                makers[value] = found[:_MOST_READS] if op.is_copy else (index,)
        if op.kind in _HANDING_ON:
            # An input that a module is handed goes on to others too, so it keeps its maker.
            for value in call.inputs:
                if op.kind == kinds.EXIT or not makers.get(value):
                    makers[value] = (index,)
    return reads
