"""Finds the factor by which one run scales its gradients and the other does not."""

import math
import statistics
from collections.abc import Sequence
from itertools import takewhile

from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.gradient_treatment import (
    Act,
    loss_factors,
    treated,
    unscaled_by_optimizer,
)
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.records import NONE, Kind, Phase

_SAMPLES = 25
_LEAST_SCALE = 64


@heuristic
def _factor_on_the_loss(graphs: tuple[Graph, Graph]) -> float | None:
    """A factor on the loss, of any size, that a scaler applies or by which the gradients are
    divided again. A large power of two is meant as one, even if they are not."""
    scales = []
    for graph in graphs:
        factors = [factor for _, factor in loss_factors(graph)]
        listed = graph.by_kind[Kind.GRADIENT] if factors else ()
        later = treated(graph, graph.calls[listed[-1]].inputs[0]).treatments if listed else []
        undone = (f for f in factors if any(math.isclose(f * x.factor, 1) for x in later))
        large = (f for f in factors if f >= _LEAST_SCALE and math.log2(f).is_integer())
        is_scaled = factors and graph.step.end and graph.step.end.scaled
        scales.append(factors[0] if is_scaled else next(undone, None) or next(large, 1.0))
    totals = [math.prod(factor for _, factor in loss_factors(graph)) for graph in graphs]
    scale = scales[1] / scales[0]
    return scale if scale != 1 and math.isclose(totals[1] / totals[0], scale) else None


@heuristic
def factor_moved_to_the_gradients(graphs: tuple[Graph, Graph]) -> float | None:
    """One run divides each micro-batch's loss, or averages it, and the other divides the sum of the
    gradients. That must happen to every gradient, before anything reads its size."""
    listed = [[g.calls[call].inputs[0] for call in g.by_kind[Kind.GRADIENT]] for g in graphs]
    if not all(listed):
        return None
    late = list(map(unscaled_by_optimizer, graphs))
    factors = [_first_scalings(g, values[-1]) for g, values in zip(graphs, listed, strict=True)]
    if factors[0] == factors[1] or not all(0 < each < math.inf for each in (*factors, *late)):
        return None
    if not _losses_differ_by(graphs, scale := factors[0] / factors[1] * late[1] / late[0]):
        return None
    for graph, values, factor in zip(graphs, listed, factors, strict=True):
        if not all(math.isclose(_first_scalings(graph, value), factor) for value in values):
            return None
    # Any value may then differ by that factor, so a fault of its size would pass.
    theirs, ours = (
        math.hypot(*(found[0] for found in map(graph.statistics, values) if found)) / each
        for graph, values, each in zip(graphs, listed, late, strict=True)
    )
    is_left = 0 < theirs * ours < math.inf and not _is_near(ours / theirs, 1.0, scale)
    return None if is_left else scale


def _losses_differ_by(graphs: tuple[Graph, Graph], scale: float) -> bool:
    """By the constants that they are multiplied by, or else by their values."""
    if math.isclose(scale, 1, rel_tol=FLOOR):
        return False
    totals = [math.prod(factor for _, factor in loss_factors(graph)) for graph in graphs]
    if math.isclose(totals[1], scale * totals[0], rel_tol=FLOOR):
        return True
    theirs, ours = map(_size_of_first_loss, graphs)
    return 0 < theirs * ours < math.inf and _is_near(ours / theirs, scale, scale)


def _size_of_first_loss(graph: Graph) -> float:
    starts = (graph.calls[call] for call in graph.calls_where(lambda op: op.name == "ones_like"))
    roots = (each.inputs[0] for each in starts if each.module == NONE and each.inputs)
    found = next((graph.statistics(v) for v in roots if graph.elements[v].size == 1), None)
    return found[0] if found else 0.0


def _is_near(ratio: float, due: float, scale: float) -> bool:
    """Far nearer to what is due than to that with one `scale` more or less."""
    return SAFETY * abs(math.log(ratio / due)) < abs(math.log(scale))


def _first_scalings(graph: Graph, gradient: int) -> float:
    """The product of the constants that it is multiplied by before it is clipped or used."""
    treatments = treated(graph, gradient).treatments
    linear = takewhile(lambda each: each.act in (Act.SCALE, Act.REDUCE), treatments)
    return math.prod(each.factor for each in linear)


@heuristic
def loss_scale(graphs: tuple[Graph, Graph], partners: Sequence[int]) -> float | None:
    """Suspect over reference. A factor that is never taken out again is a fault."""
    reference, suspect = graphs
    if exact := _factor_on_the_loss(graphs) or factor_moved_to_the_gradients(graphs):
        return exact
    flowing: list[float] = []
    final: list[float] = []
    for index, call in enumerate(suspect.calls if suspect.has_backward else ()):
        partner = partners[index]
        if call.phase != Phase.BACKWARD or call.flags or partner == NONE:
            continue
        ratios = final if suspect.ops[index].kind == Kind.GRADIENT else flowing
        other = reference.calls[partner]
        ours, theirs = call.outputs or call.inputs, other.outputs or other.inputs
        if len(ratios) < _SAMPLES and ours and theirs:
            if suspect.hashes[ours[0]] and reference.hashes[theirs[0]]:
                a, b = reference.fingerprint(theirs[0]), suspect.fingerprint(ours[0])
                if a.norm and b.norm and not (a.nan or b.nan):
                    ratios.append(b.norm / a.norm)
    # Backward also recomputes values that are not gradients, and so not scaled.
    scaled = [ratio for ratio in flowing if not 0.6 < ratio < 1.6]
    if len(scaled) * 3 < len(flowing) or not scaled:
        return None
    ratio = statistics.median(scaled)
    power = 2.0 ** round(math.log2(ratio))
    factor = power if abs(ratio / power - 1) < 0.1 else ratio
    has_scaler = any(graph.step.end and graph.step.end.scaled for graph in graphs)
    # A dump does not show the scaler, whose factors are large powers of two.
    is_half = any(graph.step.is_dump and graph.working_dtype == "float16" for graph in graphs)
    has_scaler |= is_half and factor == power and max(power, 1 / power) >= _LEAST_SCALE
    # It must start at the loss: one that starts inside the model fades in the gradients too.
    undone = scaled[0] in flowing[:2] and bool(final) and 0.6 < statistics.median(final) < 1.6
    return factor if has_scaler or undone else None
