"""Pairs two models' weights by value, and says whether they are the same version."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trainprobe.analysis.compare.batching.judgement import Judgement
from trainprobe.analysis.compare.batching.sketches import nearest
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import FLOOR, distance_between
from trainprobe.numerics.fingerprint import Fingerprint
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import NONE

_RELATED = 0.5  # other weights are 1.4 apart
_CAST = 1.0  # roundoffs: a cast costs about 0.45, and a sketch may read that half as much again
STALE_ADVICE = (
    "Copy the weights to the rollout's model after each update, and wait until that is done."
)


class Weight(NamedTuple):
    call: int
    dtype: str
    size: int
    found: Fingerprint


def weights_of(graph: Graph, models: Collection[int]) -> list[Weight]:
    """A tied weight counts once."""
    found: dict[int, Weight] = {}
    for call in graph.weights:
        value, module = graph.calls[call].inputs[0], graph.calls[call].module
        element = graph.elements[value]
        if module != NONE and graph.step.tables.modules[module].model in models:
            if graph.hashes[value] and element.is_float and element.size:
                own = graph.fingerprint(value)
                key = own.hash if own.minimum < own.maximum else -call
                found.setdefault(key, Weight(call, element.dtype, element.size, own))
    return list(found.values())


def judge_versions(graphs: tuple[Graph, Graph], sides: list[list[Weight]]) -> Judgement:
    pairs, lone = _by_value(sides)
    if not pairs:
        return Judgement(notes=["no weights pair, so their version is not known"])
    errors = [distance_between(a.found, b.found) for a, b in pairs]
    casts = [max(roundoff(a.dtype), roundoff(b.dtype)) * (a.dtype != b.dtype) for a, b in pairs]
    # Equal dtypes may still have passed through a lower one, but not in the model that rounds.
    others = [
        (error, limit, pair[1])
        for pair, error, cast in zip(pairs, errors, casts, strict=True)
        if error
        > (limit := max(_CAST * cast * (1 + 8 / math.sqrt(pair[1].size)), FLOOR * bool(cast)))
    ]
    if others:
        error, limit, worst = max(others, key=lambda each: each[0])
        reason = (
            f"the weights are of another version: {len(others):,} of {len(pairs):,} differ, "
            f"{graphs[1].qualified_name(worst.call)} most"
        )
        return Judgement(weights_culprit(graphs[1], worst.call, reason, error, limit))
    how = "but for a cast, which would hide a smaller update" if any(errors) else "bit for bit"
    note = f"the weights are the same version: {counted(len(pairs), 'pair')} agree {how}"
    sizes = [sum(each.size for each in own) for own in lone]
    if any(sizes) and sizes[0] == sizes[1]:
        norms = [math.hypot(*(each.found.norm for each in own)) for own in lone]
        dtypes = {each.dtype for own in lone for each in own}
        limit = max(map(roundoff, dtypes)) / 2 * (len(dtypes) > 1) + FLOOR
        if (error := abs(norms[0] - norms[1]) / (max(norms) or 1.0)) > limit:
            name = graphs[1].qualified_name(lone[1][0].call)
            reason = f"the weights that are fused or transposed, such as {name}, have another norm"
            return Judgement(
                notes=[reason + f" by {error:.1e}"],
            )
        note += ", and the fused ones in their norm"
    elif any(sizes):
        note = (
            f"{counted(len(pairs), 'pair')} of weights agree {how}, but {len(lone[0]):,} of the "
            f"reference and {len(lone[1]):,} of the suspect pair with none"
        )
    return Judgement(notes=[note], error=float(np.median(errors)))


def weights_culprit(
    graph: Graph, call: int, reason: str, error: float | None = None, limit: float | None = None
) -> Culprit:
    culprit = make_culprit(graph, call, Cause.WEIGHTS, reason, error_out=error, bound=limit)
    return replace(culprit, advice=STALE_ADVICE)


def _by_value(sides: list[list[Weight]]) -> tuple[list[tuple[Weight, Weight]], list[list[Weight]]]:
    """Also the weights that are left."""
    by_size: list[dict[tuple[int, int], list[Weight]]] = [defaultdict(list), defaultdict(list)]
    for own, groups in zip(sides, by_size, strict=True):
        for each in own:
            groups[each.size, len(each.found.sketch)].append(each)
    pairs = []
    for size in by_size[0].keys() & by_size[1].keys():
        theirs, ours = (np.stack([each.found.sketch for each in own[size]]) for own in by_size)
        (twins, errors), back = nearest(ours, theirs), nearest(theirs, ours)[0]
        for index, (twin, error) in enumerate(zip(twins.tolist(), errors.tolist(), strict=True)):
            if error < _RELATED and (back[twin] == index or error < FLOOR):
                pairs.append((by_size[0][size][twin], by_size[1][size][index]))
    taken = [{pair[side].found.hash for pair in pairs} for side in (0, 1)]
    lone = [[x for x in own if x.found.hash not in taken[s]] for s, own in enumerate(sides)]
    return pairs, lone
