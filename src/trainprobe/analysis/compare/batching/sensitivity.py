"""Where rounding may grow by more than usual: in attention, in a choice of experts, and in weights
that earlier updates have taken apart."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.compare.batching.edges import Edge, blocks_of, holders_of
from trainprobe.analysis.compare.batching.sequences import Indices
from trainprobe.analysis.compare.batching.sketches import NOT_FINITE, Errors
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import distance_between

_OF_SCORES, _ORDINARY, _MOST = 0.35, 4.0, 1.5
_FAR_OFF = 0.1
_IN_A_FUSED = 1.5  # the size of queries and keys, over that of the tensor which also holds values


class Drift(NamedTuple):
    overall: float = 0.0
    # By the suspect's module: the relative error of its matrices, and the absolute one of an
    # element of its vectors, which may have begun at zero.
    of_modules: Mapping[int, tuple[float, float]] = {}

    def at(self, graph: Graph, edge: Edge) -> float:
        is_exit = edge.name.kind == kinds.EXIT
        maker = edge.module if is_exit else graph.step.tables.modules[edge.module].parent
        relative, absolute = self.of_modules.get(maker, (0.0, 0.0))
        return max(relative, absolute and absolute / (_element_size(edge) or math.inf))


def drift_of(graphs: tuple[Graph, Graph], listings: list[tuple[int, int]]) -> Drift:
    """Whether it is more than rounding is for the comparison of the updates to say."""
    errors = squares = 0.0
    of_modules: dict[int, tuple[float, float]] = {}
    for calls in listings:
        values = [g.calls[call].inputs[0] for g, call in zip(graphs, calls, strict=True)]
        if not all(g.hashes[value] for g, value in zip(graphs, values, strict=True)):
            continue
        a, b = (g.fingerprint(value) for g, value in zip(graphs, values, strict=True))
        error, element = distance_between(a, b), graphs[1].elements[values[1]]
        if error < _FAR_OFF:
            errors, squares = errors + (error * a.norm) ** 2, squares + a.norm**2
        if error:
            module = graphs[1].calls[calls[1]].module
            relative, absolute = of_modules.get(module, (0.0, 0.0))
            if len(element.shape) > 1:
                relative = max(relative, min(error, _FAR_OFF))
            else:
                absolute = max(absolute, error * max(a.norm, b.norm) / math.sqrt(element.size))
            of_modules[module] = relative, absolute
    return Drift(math.sqrt(errors / squares) if squares else 0.0, of_modules)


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
