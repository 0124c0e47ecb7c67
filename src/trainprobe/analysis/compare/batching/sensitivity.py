"""Where rounding may grow by more than usual: in attention, and in a choice of experts."""

from collections import defaultdict

import numpy as np

from trainprobe.analysis.compare.batching.edges import Edge, blocks_of, holders_of
from trainprobe.analysis.compare.batching.sequences import Indices
from trainprobe.analysis.compare.batching.sketches import NOT_FINITE, Errors
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph

_OF_SCORES, _ORDINARY, _MOST = 0.35, 4.0, 1.5
_IN_A_FUSED = 1.5  # the size of queries and keys, over that of the tensor which also holds values


def attention_gains(graph: Graph, edges: list[Edge]) -> dict[Edge, float]:
    """A relative error in queries and keys is an absolute one in their scores, as large as their
    elements' product. Any code that follows a block's projections may be attention."""
    modules, found = graph.step.tables.modules, {}
    blocks, holders = blocks_of(graph), holders_of(graph)
    sizes: dict[int, list[float]] = defaultdict(list)  # of what each block's layers have returned
    for edge in edges:
        is_exit, module = edge.name.kind == kinds.EXIT, edge.module
        owner = module if is_exit and module in blocks else modules[module].parent
        if is_exit and module in holders and module not in blocks:
            sizes[owner].append(_element_size(edge))
        elif edge.name.kind != kinds.OPERATOR and (largest := sorted(sizes[owner][-4:])[-2:]):
            product = largest[0] * largest[-1] * _IN_A_FUSED ** (2 * (len(largest) == 1))
            # Large ones share a direction, and so make scores that are larger still.
            found[edge] = product * min(_OF_SCORES * max(product / _ORDINARY, 1.0), _MOST)
    return found


def _element_size(edge: Edge) -> float:
    norms = np.linalg.norm(edge.parts[0][2].astype(np.float64), axis=1)
    norms = norms[norms < NOT_FINITE]
    return float(np.median(norms)) / edge.name.width**0.5 if len(norms) else 0.0


def choice_margins(edges: list[Edge], tokens: Indices) -> dict[Edge, Errors]:
    """For each edge after a choice: the least margin in the latest module that has made any."""
    found: dict[Edge, Errors] = {}
    least, module = None, None
    for edge in edges:
        if edge.name.kind == kinds.OPERATOR:
            own = edge.rows_of(tokens)[:, 0]
            least = np.fmin(least, own) if least is not None and edge.module == module else own
            module = edge.module
        if least is not None:
            found[edge] = least
    return found
