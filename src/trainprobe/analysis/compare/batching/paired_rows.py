"""Two sets of model calls, with their tokens and their edges paired."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import product

import numpy as np

from trainprobe.analysis.compare.batching import edge_pairs
from trainprobe.analysis.compare.batching.beams import with_nearer_beams
from trainprobe.analysis.compare.batching.edge_pairs import EdgePair
from trainprobe.analysis.compare.batching.edges import edges_of, holders_of
from trainprobe.analysis.compare.batching.hits import noun_of
from trainprobe.analysis.compare.batching.matching import Matching, TokenPairs, match
from trainprobe.analysis.compare.batching.sequences import Batches, Indices, Sequences, sequences_of
from trainprobe.analysis.compare.batching.unmatched import unmatched_tokens
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.columns import Mask
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.records import NONE
from trainprobe.schema.run import bare_path


class PairedRows:
    def __init__(self, graphs: tuple[Graph, Graph], batches: Sequence[Sequence[int]]) -> None:
        """`batches` are each side's indices into its step's `tokens`."""
        self.graphs = graphs
        self.sides, self.matching, self.missed = _best_reading(_in_streams(graphs, batches))
        self.decodes = any(own.is_continued.any() for own in self.sides)
        self.edges = [edges_of(g, own) for g, own in zip(graphs, self.sides, strict=True)]
        self.names_agree = edge_pairs.are_one_implementation(graphs, self.edges)
        self.noun = noun_of(self.sides[1])
        dtypes = [edge.dtype for own in self.edges for edge in own]
        self.dtype = max([*(graph.working_dtype for graph in graphs), *dtypes], key=roundoff)

    @cached_property
    def edge_pairs(self) -> list[EdgePair]:
        if self.names_agree:
            return edge_pairs.by_name(self.edges)
        guessed = self.matching.best(lambda pairs: 1.0 - pairs.is_sure, (False, False))
        guessed = guessed.where(self.is_kept(guessed))
        is_plain = guessed.is_only | guessed.is_sure
        guessed = guessed.where(is_plain) if is_plain.any() else guessed
        return edge_pairs.by_value(self.edges, guessed) if len(guessed) else []

    @cached_property
    def token_pairs(self) -> TokenPairs:
        has_more = len(self.missed[0]) > 0, len(self.missed[1]) > 0
        distance = partial(edge_pairs.distances, self.edge_pairs)
        return with_nearer_beams(self.sides, self.matching.best(distance, has_more), distance)

    def is_kept(self, pairs: TokenPairs) -> Mask:
        theirs, ours = (own.is_kept[x] for own, x in zip(self.sides, pairs.tokens, strict=True))
        return np.asarray(theirs & ours)


def _best_reading(
    sides: list[Batches],
) -> tuple[tuple[Sequences, Sequences], Matching, list[Indices]]:
    """Only the other run tells padding without a mask from a repeated token, a rejected draft from
    another request, and [time, batch] from [batch, time].
    The first reading that finds all sequences is taken."""
    readings = []
    for *flags, guesses in product((False, True), repeat=3):
        read = [each._replace(is_time_first=flag) for each, flag in zip(sides, flags, strict=True)]
        if any(x.positions for own in read if own.is_time_first for x in own.records.values()):
            continue
        own = sequences_of(read, guesses)
        matching = match(own)
        readings.append((own, matching, unmatched_tokens(own, matching)))
        if not any(map(len, readings[-1][2])):
            return readings[-1]
    return min(readings[1::-1], key=lambda each: sum(map(len, each[2])))


def _in_streams(graphs: tuple[Graph, Graph], batches: Sequence[Sequence[int]]) -> list[Batches]:
    """An encoder's tokens are not its decoder's, nor a policy's those of its frozen copy. Each is
    known by the first module with weights that is handed their rows."""
    names = []
    for graph, chosen in zip(graphs, batches, strict=True):
        holders, own = holders_of(graph) - {NONE}, dict[int, tuple[int, str]]()
        for rows in graph.step.rows:
            if rows.tokens not in own and graph.ops[rows.call].kind == kinds.ENTER:
                if (module := graph.calls[rows.call].module) in holders:
                    record = graph.step.tables.modules[module]
                    own[rows.tokens] = record.model, bare_path(record.path)
        names.append({index: own.get(index, (NONE, "")) for index in chosen})
    known = sorted(set(names[0].values()))
    is_alike = known == sorted(set(names[1].values()))
    return [
        Batches(
            {index: graph.step.tokens[index] for index in own},
            {index: known.index(name) if is_alike else 0 for index, name in own.items()},
        )
        for graph, own in zip(graphs, names, strict=True)
    ]
