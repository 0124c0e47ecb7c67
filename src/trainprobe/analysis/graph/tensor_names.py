"""Says in the user's words which tensor a value is."""

from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.dataflow import Graph, structural
from trainprobe.schema.records import NONE

_LISTED = (kinds.PARAMETER, kinds.BUFFER, kinds.GRADIENT, kinds.STATE)


@structural
def _listings(graph: Graph) -> dict[int, int]:
    calls = sorted((call for kind in _LISTED for call in graph.by_kind[kind]), reverse=True)
    return {graph.calls[call].inputs[0]: call for call in calls}


def listed_name(graph: Graph, value: int) -> str:
    """Of the weight, buffer or gradient that a value is, or is a view or a copy of. Else empty."""
    listings = _listings(graph)
    while value not in listings:
        maker, parents = graph.producers[value], graph.parents(value)
        if not parents or parents[0] >= value or (maker != NONE and not graph.ops[maker].is_copy):
            return ""
        value = parents[0]
    return name_of_listing(graph, listings[value])


def name_of_listing(graph: Graph, call: int) -> str:
    name = graph.qualified_name(call)
    return f"the gradient of {name}" if graph.ops[call].kind == kinds.GRADIENT else name


def tensor_name(graph: Graph, value: int) -> str:
    maker = graph.producers[graph.original(value)]
    is_gradient = maker != NONE and graph.calls[maker].phase == phases.BACKWARD
    is_gradient = is_gradient and not graph.calls[maker].flags
    return listed_name(graph, value) or ("a gradient" if is_gradient else "an activation")
