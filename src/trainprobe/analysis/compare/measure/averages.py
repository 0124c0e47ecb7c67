"""Works out a moving average's decay from its calls, however they are spelled."""

from typing import NamedTuple

from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.compare.measure.update_rule import NotElementwiseError, Recomputation
from trainprobe.analysis.graph import phases
from trainprobe.analysis.graph.arguments import Changed
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import FLOOR
from trainprobe.schema.records import NONE

_LONGEST_CHAIN = 16


class _Blend(NamedTuple):
    old: float  # the share of the average itself
    new: float


def other_decay(graphs: tuple[Graph, Graph], values: Pair) -> str:
    """In words, if both values are blends of their old selves and a weight, in other shares."""
    theirs, ours = map(_blend, graphs, values)
    if theirs is None or ours is None:
        return ""
    close = max(
        FLOOR, *(graph.elements[v].roundoff for graph, v in zip(graphs, values, strict=True))
    )
    for name, there, here in zip(("its decay", "the weight's share"), theirs, ours, strict=True):
        if abs(here - there) > close:
            return Changed(name, there, here, 1.0).describe()
    return ""


def _blend(graph: Graph, value: int) -> _Blend | None:
    waiting, old, weights, size = [value], set(), set(), graph.elements[value].size
    for each in waiting:
        maker, parents = graph.producers[each], graph.parents(each)
        if each in graph.weight_values or graph.original(each) in graph.weight_values:
            weights.add(each)
        elif not parents and maker == NONE:
            old |= {each} if graph.elements[each].size == size else set()
        elif len(waiting) > _LONGEST_CHAIN or (maker != NONE and graph.calls[maker].module != NONE):
            return None
        elif maker == NONE or graph.calls[maker].phase != phases.BACKWARD or graph.updates_by_hand:
            waiting += [parent for parent in parents if parent not in waiting]
    if len(old) != 1 or not weights:
        return None

    def blended(own: float, weight: float) -> float:
        given = dict.fromkeys(old, own) | dict.fromkeys(weights, weight)
        return float(Recomputation(graph, 0, size, given).result(value))

    try:
        found = _Blend(blended(1.0, 0.0), blended(0.0, 1.0))
        is_linear = abs(blended(2.0, 3.0) - 2 * found.old - 3 * found.new) < FLOOR
    except NotElementwiseError:
        return None
    return found if is_linear else None
