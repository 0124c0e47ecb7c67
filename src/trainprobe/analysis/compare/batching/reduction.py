"""Reduces a step to what no batching changes: weights, summed gradients and their update."""

import copy
from bisect import bisect_left

from msgspec.structs import replace

from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.records import NONE, Origin, StepEnd
from trainprobe.schema.run import Step


def without_passes(graph: Graph) -> Step:
    """Its values keep their numbers, by which the next step refers to them."""
    step, kept = graph.step, []
    for index, (call, op) in enumerate(zip(graph.calls, graph.ops, strict=True)):
        if op.kind == kinds.OPERATOR:
            # The next batch is prepared in this phase too.
            is_update = call.phase == phases.OPTIMIZER and call.module == NONE
            values = (*call.inputs, *call.outputs)
            if is_update and (
                any(graph.from_model[each] for each in values)
                or (not graph.updates_by_hand and graph.in_optimizer(index))
            ):
                kept.append(index)
        elif op.kind in (*kinds.LISTINGS, kinds.OPTIMIZER):
            kept.append(index)
    reduced, numbers = copy.copy(step), set(kept)
    reduced.call_numbers, reduced.stored_columns = kept, None
    reduced.calls = [replace(step.calls[index], scope=NONE, forward=NONE) for index in kept]
    reduced.values = [
        record
        if maker == NONE or maker in numbers
        else replace(record, origin=Origin.UNRECORDED, sources=(), prior=NONE)
        for record, maker in zip(step.values, graph.producers, strict=True)
    ]
    reduced.updates = [
        replace(each, start=bisect_left(kept, each.start), end=bisect_left(kept, each.end))
        for each in step.updates
    ]
    reduced.notes = [replace(each, call=NONE) for each in step.notes]
    reduced.checks, reduced.transfers, reduced.shares, reduced.replicas = {}, [], [], []
    reduced.tokens, reduced.rows = [], []
    reduced.end = step.end or StepEnd()  # it only seemed to stop early, by its fewer model calls
    return reduced
