"""Pairs the two runs' updates of each weight."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle
from typing import NamedTuple

from trainprobe.analysis.compare.align.pairing import Pairing
from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.writes import writes_into
from trainprobe.schema.records import GRADIENT, NONE, WEIGHT, Update


class UpdatePair(NamedTuple):
    name: str  # of the suspect's weight
    listings: Pair  # calls that name the weight
    theirs: Update
    ours: Update

    @property
    def spans(self) -> tuple[range, range]:
        return range(self.theirs.start, self.theirs.end), range(self.ours.start, self.ours.end)


def paired_updates(graphs: tuple[Graph, Graph], pairing: Pairing) -> Iterator[UpdatePair]:
    """Of the weights that each run updates once."""
    reference, suspect = graphs
    theirs, ours = map(_by_weight, graphs)
    for call in suspect.by_kind[kinds.PARAMETER] if theirs and ours else ():
        if (other := pairing.partner[call]) != NONE:
            lefts = theirs.get((reference.calls[other].module, reference.ops[other].name), ())
            rights = ours.pop((suspect.calls[call].module, suspect.ops[call].name), ())
            if len(lefts) == len(rights) == 1:
                a, b = lefts[0].after[WEIGHT], rights[0].after[WEIGHT]
                if (a.size, len(a.elements)) == (b.size, len(b.elements)):
                    name = suspect.qualified_name(call)
                    yield UpdatePair(name, (other, call), lefts[0], rights[0])


def fused_updates(graphs: tuple[Graph, Graph], pairing: Pairing) -> Iterator[UpdatePair]:
    """Each weight that has no counterpart, with one of the same name under the same module. An
    elementwise rule treats a fused weight as it does its parts."""
    lone: list[dict[tuple[int, str], list[tuple[int, Update]]]] = [{}, {}]
    for side, graph in enumerate(graphs):
        listings = [call for call in graph.weights if pairing.partners[side][call] == NONE]
        updates = _by_weight(graph) if listings else {}
        for call in listings:
            module, name = graph.calls[call].module, graph.ops[call].name
            if len(found := updates.get((module, name), [])) == 1:
                key = pairing.homes[side][module], name.rpartition("_")[2]
                lone[side].setdefault(key, []).append((call, found[0]))
    for key, ours in lone[1].items():
        for (other, theirs), (call, own) in zip(cycle(lone[0].get(key, ())), ours):
            yield UpdatePair(graphs[1].qualified_name(call), (other, call), theirs, own)


def _by_weight(graph: Graph) -> dict[tuple[int, str], list[Update]]:
    found, is_by_hand = defaultdict(list), not graph.by_kind[kinds.OPTIMIZER]
    for each in graph.step.updates:
        before, after = each.before.get(WEIGHT), each.after.get(WEIGHT)
        if before and after and before.elements and len(before.elements) == len(after.elements):
            if not (is_by_hand and _gradient_changes(graph, each)):
                found[each.module, each.name].append(each)
    return found


def _gradient_changes(graph: Graph, update: Update) -> bool:
    """An update by hand has no marked start, so its sample may be from before the clipping."""
    gradient = update.before.get(GRADIENT)
    writes = writes_into(graph, gradient.value) if gradient and gradient.value != NONE else []
    return any(graph.ops[call].name != "zero" for call in writes if call >= update.start)


def unpaired_within(
    graphs: tuple[Graph, Graph], pairing: Pairing, spans: Sequence[tuple[range, range]]
) -> Pairing:
    """Without the pairs of the operators that lie in `spans` in either run."""
    partners = list(pairing.partners[0]), list(pairing.partners[1])
    for side, graph in enumerate(graphs):
        for call in chain.from_iterable({each[side] for each in spans}):
            if graph.ops[call].kind == kinds.OPERATOR and (other := partners[side][call]) != NONE:
                partners[side][call] = partners[1 - side][other] = NONE
    return replace(pairing, partners=partners)
