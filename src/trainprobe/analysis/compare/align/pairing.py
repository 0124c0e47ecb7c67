"""The result of the stage: each call's counterpart."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.records import NONE


@dataclass(frozen=True)
class Pairing:
    # By side, then by call: its counterpart, or NONE. Views and copies have none.
    partners: tuple[Sequence[int], Sequence[int]]
    modules: Mapping[int, int]  # the suspect's to the reference's
    # By side, then by module: the nearest one around it that both runs call, in the reference.
    homes: tuple[Mapping[int, int], Mapping[int, int]]
    extra_model_calls: tuple[int, int] = (0, 0)  # in which nothing at all has a counterpart
    # The suspect's calls whose pairing is a guess, which their inputs must bear out.
    tentative: frozenset[int] = frozenset()
    # The suspect's ENTER calls, or NONE, inside which the two runs' operators differ.
    rewritten: frozenset[int] = frozenset()
    swapped_activations: tuple[Pair, ...] = ()
    # Of the first weight that the runs update unequally often: its calls after each update.
    unequal_updates: tuple[Sequence[int], Sequence[int]] | None = None

    @cached_property
    def partner(self) -> Sequence[int]:
        """The reference's call for each of the suspect's."""
        return self.partners[1]

    def paired(self, calls: Iterable[int]) -> list[Pair]:
        """Those of the suspect's `calls` that have a counterpart, each with it."""
        return [(other, index) for index in calls if (other := self.partner[index]) != NONE]

    def settled(self, partners: tuple[Sequence[int], Sequence[int]]) -> "Pairing":
        """Without the guesses that proved wrong."""
        return replace(self, partners=partners, tentative=frozenset())


def is_one_line(graphs: tuple[Graph, Graph], calls: Pair) -> bool:
    """Whether two calls come from lines of the same text, as far as that is known."""
    places = [graph.calls[call].place for graph, call in zip(graphs, calls, strict=True)]
    if NONE in calls or NONE in places:
        return True
    return (
        graphs[0].step.tables.places[places[0]].text == graphs[1].step.tables.places[places[1]].text
    )


def extra_model_calls(graph: Graph, partner: Sequence[int]) -> int:
    calls, matched = graph.calls, set()
    models = [i for i in graph.by_kind[kinds.ENTER] if calls[i].phase == phases.INPUT]
    if all(partner[index] != NONE for index in models):
        return 0
    for index, other in enumerate(partner):
        while other != NONE and index != NONE and index not in matched:
            matched.add(index)
            index = calls[index].scope
    return sum(index not in matched for index in models)
