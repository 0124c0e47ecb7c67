"""Finds the call that a checkpoint makes again in backward."""

from collections.abc import Callable, Hashable

import numpy as np

from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.records import GRAD_ENABLED, RECOMPUTED


def pass_with_gradients(graph: Graph) -> Callable[[int], int]:
    """A reentrant checkpoint's first pass runs without gradients. The function returned gives the
    second pass of such a call, and any other call itself."""

    def identity(index: int) -> Hashable:
        call, op = graph.calls[index], graph.ops[index]
        return op.kind, op.name, *(graph.hashes[value] for value in (*call.inputs, *call.outputs))

    recomputed = np.flatnonzero(graph.columns.flags & RECOMPUTED).tolist()
    again = {identity(index): index for index in recomputed}

    def find(index: int) -> int:
        is_tracked = not again or graph.ops[index].signature.traits & GRAD_ENABLED
        return index if is_tracked else again.get(identity(index), index)

    return find
