"""Bounds a kernel's result by its norm, where the bound on its distance has to be wide.

Cancellation, kinks and amplified rounding all add noise, which stands at right angles to the
result and hardly moves its norm. A wrong factor, divisor or block moves it in full.
"""

import math

import numpy as np

from trainprobe.analysis.compare.bound.propagation import Propagation, is_gradient
from trainprobe.analysis.compare.differences import Bound, Difference, Pair, Route, bounded
from trainprobe.analysis.compare.measure.distances import FP16_UNDERFLOW, Distances
from trainprobe.analysis.graph import phases
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.numerics.fingerprint import BUCKETS, Fingerprint
from trainprobe.numerics.statistics import has_sketch
from trainprobe.operators import Role
from trainprobe.schema.records import NONE

# Healthy kernels moved a norm by up to 1.8 times their inputs' error, and by 2% in bf16 scans.
_NORM_GAIN, _LEAST_CHANGE = 3.0, 0.03
_MAX_ROUTE = 64
_POOL_BACKWARD = "_with_indices_backward"
_LAYERS_BACKWARD = "convolution_backward", "batch_norm_backward", _POOL_BACKWARD
BY_ITS_NORM = "its norm"  # as the name of the rule


@heuristic
def kernel_changes_the_norm(
    distances: Distances,
    sides: tuple[Propagation, Propagation],
    values: Pair,
    found: Difference,
    expected: Difference,
    was_reordered: bool,
) -> Bound | None:
    """The bound that the result breaks, if its norm has moved by more than noise explains. Calls
    on values that a sort's ties have reordered count as one kernel."""
    pair = distances.pair
    if found.actual <= _LEAST_CHANGE or found.other_choice:
        return None
    if expected.other_choice and not _is_pooled_gradient(sides[1], values[1]):
        return None
    if expected.route > Route.COMPUTED or pair.updates_differ:
        return None
    if expected.excesses and not was_reordered:
        return None
    size = pair.graphs[1].elements[values[1]].size
    if size < BUCKETS or (distances.underflow and found.norm < FP16_UNDERFLOW * math.sqrt(size)):
        return None
    if not (was_reordered or any(map(_comes_from_a_kernel, sides, values))):
        return None
    a, b = (graph.fingerprint(value) for graph, value in zip(pair.graphs, values, strict=True))
    change, noise, chance = _change_of_norm(a, b, distances.scale)
    if change <= _LEAST_CHANGE:
        return None
    entered = max(side.entering_error(value) for side, value in zip(sides, values, strict=True))
    if (moved := _norms_of_its_inputs(distances, sides, values)) is not None:
        entered = moved if expected.other_choice else entered  # and not that of the indices
        noise, entered = max(noise, entered**2 / 2), min(entered, moved)
    inherited = _NORM_GAIN * math.hypot(entered, pair.roundoff)
    allowed = max(noise + math.hypot(inherited, chance), _LEAST_CHANGE)
    return bounded(found.actual * allowed / change, BY_ITS_NORM) if change > allowed else None


def _norms_of_its_inputs(
    distances: Distances, sides: tuple[Propagation, Propagation], values: Pair
) -> float | None:
    """For a backward kernel that both runs call, under any name: the largest error of its inputs.

    It is linear in its gradients, so of theirs only the change of norm counts. Behind a ReLU in
    bf16, a gradient is a tenth noise and still has its norm.
    """
    (reference, suspect), (a, b) = distances.pair.graphs, values
    theirs, ours = reference.producers[a], suspect.producers[b]
    if NONE in (theirs, ours) or Role.ATTENTION in suspect.ops[ours].roles:
        return None
    ops = reference.ops[theirs], suspect.ops[ours]
    is_custom = ops[0].operation == ops[1].operation and not ops[1].standard
    if not (
        is_custom or (_is_layer_backward(reference, theirs) and _is_layer_backward(suspect, ours))
    ):
        return None
    gradients = [
        [each for each in graph.parents(value) if is_gradient(graph, each)]
        for graph, value in ((reference, a), (suspect, b))
    ]
    counterparts = dict(zip(gradients[1], gradients[0], strict=False))
    errors = [0.0]
    for y in (each for each in suspect.parents(b) if suspect.elements[each].is_float or is_custom):
        known, ours_size = sides[1].values.of(y), suspect.statistics(y)
        their_size = reference.statistics(counterparts[y]) if y in counterparts else None
        if known and known.actual and their_size and ours_size:
            errors.append(1 - _ratio(their_size[0], ours_size[0], distances.scale))
        elif known:
            errors.append(known.actual)
    return max(errors)


def _is_layer_backward(graph: Graph, call: int) -> bool:
    """These follow a ReLU in every CNN. Noise averages out of the norm only if many elements make
    up the gradient, which they do not in a squeeze-and-excitation block."""
    if not graph.ops[call].name.endswith(_LAYERS_BACKWARD):
        return False
    sizes = [
        graph.statistics(each) for each in graph.calls[call].inputs if is_gradient(graph, each)
    ]
    return any(x and x[0] ** 2 > BUCKETS * max(-x[1], x[2]) ** 2 for x in sizes)


def _is_pooled_gradient(side: Propagation, value: int) -> bool:
    """Another maximum only moves a gradient within its window."""
    maker = side.graph.producers[value]
    return maker != NONE and side.graph.ops[maker].name.endswith(_POOL_BACKWARD)


def _ratio(a: float, b: float, loss_scale: float) -> float:
    """Of the smaller norm to the larger."""
    scaled = (a * factor for factor in (1.0, loss_scale, 1 / loss_scale))
    return max(min(each, b) / (max(each, b) or 1.0) for each in scaled)


def _comes_from_a_kernel(side: Propagation, value: int) -> bool:
    """Whether one has run since the last values that were compared."""
    graph, waiting, seen = side.graph, [value], {value}
    while waiting and len(seen) < _MAX_ROUTE:
        call = graph.producers[current := waiting.pop()]
        if call != NONE and (graph.ops[call].is_fused or _is_layer_backward(graph, call)):
            return graph.calls[call].phase != phases.OPTIMIZER
        parents = [p for p in graph.parents(current) if not (p in seen or side.values.compared[p])]
        seen.update(parents)
        waiting += parents
    return False


def _change_of_norm(
    a: Fingerprint, b: Fingerprint, loss_scale: float
) -> tuple[float, float, float]:
    """Relative to the larger norm. Then by how much noise of the measured size lengthens a tensor,
    and how much of it may lie in line by chance."""
    lengths = float(np.linalg.norm(a.sketch) * np.linalg.norm(b.sketch))
    is_plain = all(has_sketch(x) and x.body_norm and not (x.masked or x.nan) for x in (a, b))
    if not (is_plain and 0 < lengths < math.inf and len(a.sketch) == len(b.sketch)):
        return 0.0, 0.0, 0.0
    cosine = float(np.dot(a.sketch, b.sketch)) / lengths
    change = 1 - math.copysign(_ratio(a.body_norm, b.body_norm, loss_scale), cosine)
    angle = math.acos(min(abs(cosine), 1.0))
    angle *= 1 + angle  # a sketch may read it low, which matters more the larger it is
    if angle > 1:
        return 0.0, 0.0, 0.0  # one of them is mostly noise
    # The fewer elements make up the norm, the more of their noise lies in line.
    peak = max(max(x.maximum, -x.minimum) / x.body_norm for x in (a, b))
    chance = math.hypot(angle, min(change, 1.0)) * min(max(2 * peak, 0.1), 1.0)
    return change, 1 - math.cos(angle), chance
