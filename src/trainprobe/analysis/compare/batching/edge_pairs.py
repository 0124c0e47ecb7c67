"""Which edge of the suspect is which of the reference: by name, and between engines by value."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.compare.batching.edges import Edge
from trainprobe.analysis.compare.batching.matching import TokenPairs
from trainprobe.analysis.compare.batching.sketches import Errors, all_errors, row_errors
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.run import bare_path

_RELATED = 0.8  # unrelated rows are 1.3 apart, and their lower quartile 1.15
_PROBES, _MOST_SAMPLES = 48, 12  # tokens that pair edges, and edges that pair tokens


class EdgePair(NamedTuple):
    theirs: Edge
    ours: Edge

    def errors(self, pairs: TokenPairs) -> Errors:
        theirs, ours = self.theirs.rows_of(pairs.tokens[0]), self.ours.rows_of(pairs.tokens[1])
        return row_errors(theirs, ours, self.ours.name.width)

    @property
    def pattern(self) -> tuple[object, ...]:
        """Equal for the same two edges of each layer."""
        return self.theirs.pattern, self.ours.pattern


def are_one_implementation(graphs: Sequence[Graph], edges: Sequence[list[Edge]]) -> bool:
    """Whether the modules that each run calls are all among the other's, wrappers aside."""
    called, owned = [], []
    for graph, own in zip(graphs, edges, strict=True):
        modules, models = graph.step.tables.modules, {each.name.model for each in own}
        names = [(bare_path(each.path), each.class_name) for each in modules]
        called.append({names[each.module] for each in own if each.name.path})
        owned.append({x for x, each in zip(names, modules, strict=True) if each.model in models})
    return called[0] <= owned[1] and called[1] <= owned[0]


def by_name(edges: Sequence[list[Edge]]) -> list[EdgePair]:
    """In the suspect's order. The models' numbers count only if both runs have several."""
    start = int(any(len({each.name.model for each in own}) < 2 for own in edges))
    theirs = {each.name[start:]: each for each in reversed(edges[0])}
    ours = (each for each in edges[1] if each.name.kind != kinds.OPERATOR)
    return [EdgePair(theirs[x.name[start:]], x) for x in ours if x.name[start:] in theirs]


def by_value(edges: Sequence[list[Edge]], pairs: TokenPairs) -> list[EdgePair]:
    """Edges pair if each is the other's nearest. The lower quartile of the tokens decides, so that
    a fault in the others hides nothing. Past a gross fault, only names are left to go by."""
    groups = [_by_width(own, tokens) for own, tokens in zip(edges, pairs.tokens, strict=True)]
    found: dict[Edge, Edge] = {}
    taken: set[Edge] = set()
    for form in groups[0].keys() & groups[1].keys():
        theirs, ours = groups[0][form], groups[1][form]
        errors = _typical_errors([each[0] for each in theirs], [each[0] for each in ours], pairs)
        for own, other in enumerate(errors.argmin(axis=0).tolist()):
            if errors[other].argmin() == own and errors[other, own] < _RELATED:
                found |= dict.fromkeys(ours[own], theirs[int(other)][0])
                taken.update(theirs[other])
    for each in by_name(edges):
        if each.ours not in found and each.theirs not in taken:
            found[each.ours] = each.theirs
    paired = [EdgePair(found[each], each) for each in edges[1] if each in found]
    # One output may be nearer to an edge before the other, whose last code then went unjudged.
    if not all(edges):
        return paired
    last = EdgePair(edges[0][-1], edges[1][-1])
    if last.theirs.name.width == last.ours.name.width and not (
        last.ours in found and last.theirs in taken
    ):
        if _typical_errors([last.theirs], [last.ours], pairs)[0, 0] < _RELATED:
            paired.append(last)
    return paired


def _by_width(edges: list[Edge], tokens: np.ndarray) -> dict[tuple[int, bool], list[list[Edge]]]:
    """Edges that show one tensor stand together."""
    alike: dict[tuple[tuple[int, bool], bytes], list[Edge]] = defaultdict(list)
    probes = tokens[_spread(len(tokens), _PROBES)]
    for edge in (each for each in edges if each.name.kind != kinds.OPERATOR):
        rows = edge.rows_of(probes)
        is_blind = np.isnan(rows).all()
        form = edge.name.width, edge.name.is_pooled
        alike[form, str(id(edge)).encode() if is_blind else rows.tobytes()].append(edge)
    groups = defaultdict(list)
    for (form, _), same in alike.items():
        groups[form].append(same)
    return groups


def _typical_errors(theirs: list[Edge], ours: list[Edge], pairs: TokenPairs) -> Errors:
    # A head may have rows for a few tokens only.
    rarest = [min(own, key=lambda each: len(each.tokens)) for own in (theirs, ours)]
    chosen = [_spread(len(pairs), _PROBES)]
    for edge, tokens in zip(rarest, pairs.tokens, strict=True):
        chosen.append(np.flatnonzero(np.isin(tokens, edge.tokens))[: _PROBES // 4])
    probes = pairs.where(np.unique(np.concatenate(chosen)))
    rows = [
        np.stack([each.rows_of(tokens) for each in own], axis=1)
        for own, tokens in zip((theirs, ours), probes.tokens, strict=True)
    ]
    errors = np.sort(all_errors(*rows), axis=0)  # NaN last
    quartile = (~np.isnan(errors)).sum(axis=0, keepdims=True) // 4
    found: Errors = np.nan_to_num(np.take_along_axis(errors, quartile, axis=0)[0], nan=np.inf)
    return found


def distances(edges: list[EdgePair], pairs: TokenPairs) -> Errors:
    """Of tokens, over a few edges from all depths. Early ones count most, as they come before a
    fault."""
    if not (edges and len(pairs)):
        return np.full(len(pairs), np.nan)
    early = np.geomspace(1, len(edges), _MOST_SAMPLES).round().astype(int) - 1
    chosen = np.unique([*early, *_spread(len(edges), _MOST_SAMPLES)])
    errors = np.stack([edges[index].errors(pairs) for index in chosen])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of tokens without any rows
        found: Errors = np.exp(np.nanmean(np.log(errors + 1e-4), axis=0))
    return found


def _spread(count: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))
