"""Explains a batch that differs because the suspect has written into the data that it keeps."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.graph.culprits import call_name, source_line
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.records import NONE, VIEW, Origin, Phase


def details_on_reused_batch(trace: Trace, candidate: Candidate) -> list[str]:
    """A batch is loaded as the step before it ends. Only its shape links it to a write there, so
    this is a hint, and does not move the blame."""
    last, value = trace.pair.history.last, candidate.values[1]
    if not last or trace.pair.after_unseen_steps or value == NONE:
        return []
    if trace.graphs[1].values[value].origin != Origin.CARRIED:
        return []
    shape = trace.graphs[1].elements[value].shape
    theirs, ours = (_write_into_kept_data(side.graph, shape) for side in last.values)
    if ours == NONE or theirs != NONE:
        return []
    graph = last.values[1].graph
    return [
        f"{call_name(graph, ours)}{source_line(graph, ours)} writes into an earlier tensor of its "
        "shape, and the reference does not: stored data may need a clone()"
    ]


def _write_into_kept_data(graph: Graph, shape: tuple[int, ...]) -> int:
    for index in graph.calls_where(lambda op: op.signature.written and not op.is_copy):
        call = graph.calls[index]
        if call.phase == Phase.OPTIMIZER and not graph.in_optimizer(index):
            target = _base(graph, call.inputs[graph.ops[index].signature.written[0]])
            is_kept = graph.values[target].origin == Origin.CARRIED or graph.from_data[target]
            if is_kept and not graph.from_model[target] and graph.elements[target].shape == shape:
                return index
    return NONE


def _base(graph: Graph, value: int) -> int:
    while (call := graph.producers[value]) != NONE and graph.ops[call].signature.traits & VIEW:
        value = graph.calls[call].inputs[0]
    return value
