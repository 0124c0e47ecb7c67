"""Counterparts for wrappers such as DDP. The comparison looks through them; tables show them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.records import NONE


def wrapper_pairs(graphs: tuple[Graph, Graph], modules: Mapping[int, int]) -> dict[int, int]:
    """The reference's wrapper for each of the suspect's, if it is of the same class."""
    theirs, ours = (graph.step.tables.modules for graph in graphs)
    pairs = dict(modules)
    taken = {NONE, *pairs.values()}
    for own, other in modules.items():
        while NONE not in (own, other):
            own, other = ours[own].parent, theirs[other].parent
            if own == NONE or own in pairs or other in taken:
                break
            if ours[own].class_name == theirs[other].class_name:
                pairs[own] = other
                taken.add(other)
    return {own: other for own, other in pairs.items() if own not in modules}


def shown_partners(trace: Trace) -> tuple[list[int], list[int]]:
    """Those of the reference's calls and of the suspect's, with the wrappers' edges paired too."""
    partners = list(trace.pairing.partners[0]), list(trace.pairing.partners[1])
    if wrappers := wrapper_pairs(trace.graphs, trace.pairing.modules):
        theirs = _edges(trace.graphs[0], partners[0], {each: each for each in wrappers.values()})
        for key, calls in _edges(trace.graphs[1], partners[1], wrappers).items():
            for other, own in zip(theirs.get(key, ()), calls, strict=False):
                partners[0][other], partners[1][own] = own, other
    return partners


def _edges(graph: Graph, partner: list[int], wrappers: dict[int, int]) -> dict[Hashable, list[int]]:
    """The wrappers' unpaired calls, under keys that are alike in both runs."""
    found = defaultdict[Hashable, list[int]](list)
    for index, (call, op) in enumerate(zip(graph.calls, graph.ops, strict=True)):
        if call.module in wrappers and op.kind != kinds.OPERATOR and partner[index] == NONE:
            found[wrappers[call.module], op.kind, call.phase, op.name].append(index)
    return found
