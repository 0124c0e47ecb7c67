"""The size and the direction of each weight's update in the two runs, from its sketches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.compare.explain.result_errors import Errors
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.fingerprint_tables import Floats, row_norms, table_of
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.columns import Ints

_FEWEST_UPDATED = 4  # with fewer elements, one that rounding turns round decides
_BATCH = 4096


class Updates(NamedTuple):
    sizes: Sequence[float]  # for each weight: of one element, in the run that moved it further
    typical_size: float
    # Of the updates that differ, and are large enough to show through their weights' rounding:
    names: list[str]
    ratios: Floats  # of the larger to the smaller
    cosines: Floats


def updates_of(graphs: tuple[Graph, Graph], weights: Errors) -> Updates:
    sizes, names, ratios, cosines = np.zeros(len(weights)), [], [np.zeros(0)], [np.zeros(0)]
    started = [
        (i, *w.start, *w.values, error != 0) for i, (error, w) in enumerate(weights) if w.start
    ]
    if not any(error for error, _ in weights):
        started = []
    for first in range(0, len(started), _BATCH):
        places, *values, differ = np.array(started[first : first + _BATCH]).T
        a, b = _Moves(graphs[0], values[0], values[2]), _Moves(graphs[1], values[1], values[3])
        sizes[places] = np.maximum(a.norms / a.root_sizes, b.norms / b.root_sizes)
        smaller, larger = np.minimum(a.norms, b.norms), np.maximum(a.norms, b.norms)
        shows = (differ != 0) & (a.buckets > 0) & (a.buckets == b.buckets)
        shows &= larger > SAFETY * np.maximum(a.hidden, b.hidden)
        shows &= (smaller == 0) | (a.buckets >= _FEWEST_UPDATED)
        with np.errstate(all="ignore"):
            dots = np.einsum("ij,ij->i", a.sketches, b.sketches) / (smaller * larger)
            ratios.append((larger / smaller)[shows])
        cosines.append(np.where(smaller > 0, dots, 0.0)[shows])
        names += [weights[index][1].name for index in places[shows].tolist()]
    typical = float(np.median(sizes[[each[0] for each in started]])) if started else 0.0
    return Updates(sizes.tolist(), typical, names, np.concatenate(ratios), np.concatenate(cosines))


class _Moves:
    """Of some weights in one run. Where that cannot be told, there are no `buckets`."""

    def __init__(self, graph: Graph, before: Ints, after: Ints) -> None:
        (old, old_buckets, _), (new, buckets, norms) = (
            _sketches(graph, before),
            _sketches(graph, after),
        )
        self.buckets = np.where(old_buckets == buckets, buckets, 0)
        self.sketches = (new - old) * (self.buckets > 0)[:, None]
        self.norms = row_norms(self.sketches)
        self.root_sizes = np.sqrt(graph.by_value(lambda each: each.size or 1, float)[after])
        roundoffs = graph.by_value(lambda each: max(each.roundoff, FLOOR), float)
        spacings = graph.by_value(lambda each: each.spacing, float)
        # It may end as a master weight, and begin as the rounded copy of one.
        roundoffs, spacings = (np.maximum(x[before], x[after]) for x in (roundoffs, spacings))
        self.hidden = roundoffs * norms + spacings * self.root_sizes  # by rounding to its dtype


def _sketches(graph: Graph, values: Ints) -> tuple[Floats, Ints, Floats]:
    """Filled up with zeros, and with their own lengths and the tensors' norms."""
    table = table_of(graph.columns, values)
    with np.errstate(invalid="ignore"):
        sketches, lengths = table["sketch"].astype(np.float64), table["length"].astype(np.int32)
    norms = table["norm"].copy()
    for row in np.flatnonzero(~graph.is_plain[values]).tolist():
        sketches[row], lengths[row], norms[row] = 0.0, 0, 0.0
        if graph.hashes[value := int(values[row])]:
            found = graph.fingerprint(value)
            lengths[row], norms[row] = len(found.sketch), found.norm
            sketches[row, : lengths[row]] = found.sketch
    return sketches, lengths, norms
