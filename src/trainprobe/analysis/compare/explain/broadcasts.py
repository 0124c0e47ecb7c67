"""Explains operands that broadcast to a shape larger than both, in the suspect alone."""

import math

from trainprobe.analysis.compare.bound.trace import Site, Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.explain.blame import Blame
from trainprobe.analysis.compare.explain.routes import calls_behind
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Phase

Shape = tuple[int, ...]


def blown_up(trace: Trace, candidate: Candidate) -> Blame | None:
    found = []
    for side, graph in enumerate(trace.graphs):
        calls = (
            []
            if candidate.site == Site.RESULT
            else calls_behind(trace, side, candidate.values[side])
        )
        calls = [call for call in (*calls, candidate.calls[side]) if call != NONE]
        found.append([(call, shapes) for call in calls if (shapes := _outer(graph, call))])
    sizes = {math.prod(shapes[-1]) for _, shapes in found[0]}
    for call, shapes in found[1]:
        if math.prod(shapes[-1]) not in sizes:
            left, right, both = (list(each) for each in shapes)
            reason = f"broadcasts {left} and {right} to {both}, which the reference does not"
            return Blame(call, Cause.BROADCAST, reason, reference_call=trace.pairing.partner[call])
    return None


def _outer(graph: Graph, call: int) -> tuple[Shape, Shape, Shape] | None:
    """The shapes of two operands that have as many elements, and of what they broadcast to."""
    op, record = graph.ops[call], graph.calls[call]
    if op.name == "copy" and len(record.inputs) == 2 and record.phase == Phase.FORWARD:
        target, source = (graph.elements[value] for value in record.inputs)
        is_spread = source.size < target.size and graph.from_data[record.inputs[1]]
        return (source.shape, target.shape, target.shape) if is_spread else None
    if op.is_copy or op.factors or record.phase != Phase.FORWARD or len(op.read) < 2:
        return None
    values = [record.inputs[slot] for slot in op.read]
    left, right = (graph.elements[_unexpanded(graph, v)].shape for v in values[-2:])
    width = max(len(left), len(right))
    padded = [(1,) * (width - len(shape)) + shape for shape in (left, right)]
    if math.prod(left) != math.prod(right) or padded[0] == padded[1]:
        return None
    both = tuple(map(max, *padded))
    seen = (graph.elements[value].shape for value in (*values, *record.outputs))
    return (left, right, both) if both in seen and math.prod(both) > math.prod(left) else None


def _unexpanded(graph: Graph, value: int) -> int:
    """A loss function expands its arguments before its operator sees them."""
    maker = graph.producers[value]
    return graph.parents(value)[0] if maker != NONE and graph.ops[maker].name == "expand" else value
