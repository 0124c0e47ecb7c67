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
        second = again.get(identity(index), index) if again else index
        own, other = graph.ops[index].signature, graph.ops[second].signature
        # Megatron switches gradients on again for some calls of the first pass.
        is_tracked = own.traits & GRAD_ENABLED and own.requires_grad == other.requires_grad
        return index if is_tracked else second

    return find
