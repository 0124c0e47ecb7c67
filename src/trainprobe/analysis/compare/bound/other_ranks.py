"""Takes the rounding errors that go into a collective to the ranks that get its result."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from trainprobe.analysis.compare.differences import KnownValues
from trainprobe.analysis.compare.history import Remote
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.schema.records import Transfer


def rounding_sent(sides: Sequence[KnownValues]) -> dict[Hashable, float]:
    """The squared distances that rounding explains in what this rank gives to each collective."""
    squares: dict[Hashable, float] = {}
    for side, values in enumerate(sides):
        graph = values.graph
        for key, transfer, sent, _ in _parts(graph, side):
            ranks = len(graph.step.tables.groups[transfer.group].ranks)
            share = 1 / ranks if transfer.reduction == "avg" and ranks else 1.0
            for value in sent:
                known, size = values.of(value), graph.statistics(value)
                if known and known.explained and size and graph.elements[value].is_float:
                    error = share * known.explained * size[0]
                    squares[key] = squares.get(key, 0.0) + error * error
    return squares


@heuristic
def rounding_received(graph: Graph, side: int, remote: Remote) -> dict[int, float]:
    """A rank's own error says little of a sum over ranks: another may have crossed a kink, or hold
    all of a gradient. Returns the relative error of each value that a collective has brought."""
    errors = {}
    for key, _, _, received in _parts(graph, side) if remote.rounding else ():
        for value in received if key in remote.rounding else ():
            if (size := graph.statistics(value)) and size[0]:
                errors[value] = min(math.sqrt(remote.rounding[key]) / size[0], 1.0)
    return errors


def _parts(
    graph: Graph, side: int
) -> Iterator[tuple[Hashable, Transfer, Sequence[int], Sequence[int]]]:
    """What is sent and what is made of it, under a key that all ranks of the group share."""
    step, counts = graph.step, Counter[int]()
    for transfer in step.transfers:
        if transfer.pattern in ("send", "recv"):  # the rest of the group does not count them
            continue
        group, sent, received = step.tables.groups[transfer.group], transfer.sent, transfer.received
        key = side, step.number, group.name, min(group.ranks, default=0), counts[transfer.group]
        counts[transfer.group] += 1
        if transfer.pattern == "all_reduce" and len(sent) == len(received):
            for index, (given, summed) in enumerate(zip(sent, received, strict=True)):
                yield (*key, index), transfer, (given,), (summed,)
        else:
            yield key, transfer, sent, received
