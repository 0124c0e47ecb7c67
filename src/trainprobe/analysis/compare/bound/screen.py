"""Clears the values whose errors are plainly rounding, without working out their rules.

`screen_limit` does so for one result. Where both steps run the same code, `screen_step` does so
for all values at once, and leaves the sweep only the calls around the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare.bound.routes import COPY_SAFETY
from trainprobe.analysis.compare.bound.trace import Compared
from trainprobe.analysis.compare.measure.distances import Distances
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.dataflow import Graph, structural
from trainprobe.analysis.graph.op_info import OpInfo
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.schema.columns import Ints, Lazy, Mask, Ragged
from trainprobe.schema.records import NONE, Origin

LARGEST_SCREENED = 0.1  # detectors look at larger errors, as that of a sine whose angle was rounded
_GAIN = SAFETY / 2  # what the sketches' spread alone can make of an inherited error
_LONGEST_CHAIN = 4  # of views and copies; the sweep follows longer ones
_ALWAYS_SWEPT = ("ones_like", "_local_scalar_dense")


def screen_limit(
    graphs: tuple[Graph, Graph], call: int, inputs: Sequence[Compared], result: Compared
) -> float:
    """An error that the result may have by any rule. Negative if there is none."""
    suspect, (a, b) = graphs[1], result.values
    element = suspect.elements[b]
    factors = suspect.ops[call].factors
    errors = [x.difference.actual for x in inputs if not factors or x.name in factors] or [0.0]
    if not element.is_float or max(errors) > LINEAR_LIMIT:
        return -1.0
    rounding = SAFETY * max(element.roundoff, graphs[0].elements[a].roundoff)
    inherited = _GAIN * (max(errors) if factors else min(errors))
    return min(max(inherited, rounding, FLOOR), LARGEST_SCREENED)


@dataclass(frozen=True)
class Screened:
    cleared: Mask  # by value
    calls: Sequence[int]  # left to the sweep
    agrees: bytes  # by call, as in a trace
    is_rounded: bool
    input_error: float
    output_error: float
    gradient_error: float
    weight_squares: tuple[float, float]


class _Plan:
    """All that the screen needs of a step's structure."""

    def __init__(self, graph: Graph) -> None:
        c, producers = graph.columns, np.asarray(graph.producers, np.int32)
        kind, is_copy = (
            graph.by_call(lambda op: op.kind, np.int8),
            graph.by_call(lambda op: op.is_copy, bool),
        )
        self.counted = (kind == kinds.OPERATOR) & ~is_copy
        is_made = producers != NONE
        self.is_computed = is_made & self.counted[producers]
        self.results = np.flatnonzero(self.is_computed).astype(np.int32)
        self.operands = _operands(graph, self.results, producers[self.results])
        self.has_factors = graph.by_call(lambda op: bool(op.factors), bool)[producers[self.results]]
        self.copies = np.flatnonzero(
            is_made & is_copy[producers] & (c.inputs.lengths() > 0)[producers]
        )
        self.copied = c.inputs.items[c.inputs.starts[producers[self.copies]]]
        self.is_garbage = c.origin == Origin.UNINITIALISED
        self.always_swept = graph.by_call(lambda op: op.name in _ALWAYS_SWEPT, bool)
        readers = c.inputs.owners()
        is_root = (c.scope == NONE) | (kind == kinds.EXIT) & (c.scope[c.scope] == NONE)

        def read_by(calls: Mask) -> Ints:
            return c.inputs.items[calls[readers]]

        self.is_read = np.zeros(len(c.spec), bool)
        self.is_read[read_by(~is_copy)] = True
        self.inputs = read_by(c.phase == phases.INPUT)
        self.outputs = read_by((kind == kinds.EXIT) & is_root)
        self.gradients = read_by((kind == kinds.GRADIENT) | (kind == kinds.BOUNDARY_GRADIENT))
        self.weights = read_by(c.phase == phases.PARAMETER)


@structural
def _plan_of(graph: Graph) -> _Plan:
    return _Plan(graph)


def _operands(graph: Graph, results: Ints, calls: Ints) -> Ragged:
    """For each result, the inputs that `screen_limit` looks at."""
    inputs, is_foreach = graph.columns.inputs, graph.by_call(lambda op: len(op.items) != 1, bool)
    lengths = np.where(is_foreach[calls], 0, inputs.lengths()[calls])
    listed = Ragged.of(lengths, np.zeros(0, np.int32))
    owners = listed.owners()
    slots = np.arange(len(owners), dtype=np.int32) - listed.starts[owners]
    values = inputs.items[inputs.starts[calls][owners] + slots]
    is_skipped = graph.by_call(_skipped_slots, np.int32)[calls][owners] >> slots.clip(0, 30) & 1
    owners, values = owners[is_skipped == 0], values[is_skipped == 0]
    of_lists = np.flatnonzero(is_foreach[calls]).tolist()
    if more := [(row, each) for row in of_lists for each in graph.parents(int(results[row]))]:
        owners, values = np.concatenate([np.array([owners, values]), np.array(more).T], axis=1)
        values = values[np.argsort(owners, kind="stable")]
    return Ragged.of(np.bincount(owners, minlength=len(results)), values)


def _skipped_slots(op: OpInfo) -> int:
    """As bits. Only a list of tensors has more than 30 slots, and all of those are read."""
    names = enumerate(op.signature.inputs[:30])
    return sum(
        1 << i for i, name in names if i not in op.read or (op.factors and name not in op.factors)
    )


def screen_step(distances: Distances) -> Screened:
    reference, suspect = distances.pair.graphs
    # A step that is held in columns alone is too large to keep a plan for.
    plan = _Plan(suspect) if isinstance(suspect.calls, Lazy) else _plan_of(suspect)
    columns = suspect.columns
    errors, norms = np.asarray(distances.errors), np.asarray(distances.norms)
    has_values = (reference.columns.fingerprint_length > 0) & (columns.fingerprint_length > 0)
    is_equal = has_values & (reference.hash_column == suspect.hash_column)
    is_measured = np.asarray(distances.counterparts) != NONE
    is_known = is_equal | is_measured
    is_small = errors <= FLOOR
    is_small[plan.results] = errors[plan.results] <= _result_limits(distances, plan, is_known)
    is_small |= _are_carried(distances)
    cleared = (is_equal | is_measured & is_small) & ~plan.is_garbage
    # The call that computes a value judges it. Any other is judged where it is read.
    is_open = ~cleared & ~(plan.is_computed & is_known)
    is_close = is_measured[plan.copies] & (errors[plan.copies] <= COPY_SAFETY * errors[plan.copied])
    copies, copied = plan.copies[is_close], plan.copied[is_close]
    for _ in range(_LONGEST_CHAIN):
        cleared[copies] |= ~is_open[copied]
        is_open &= ~cleared
    swept = plan.always_swept.copy()
    swept[columns.outputs.owners()[~cleared[columns.outputs.items]]] = True
    swept[columns.inputs.owners()[is_open[columns.inputs.items]]] = True
    weights = plan.weights[~is_open[plan.weights]]
    return Screened(
        cleared,
        suspect.as_sequence(np.flatnonzero(swept)),
        plan.counted.tobytes(),
        bool((is_measured & cleared & (plan.is_read | plan.is_computed)).any()),
        float(errors[plan.inputs].max(initial=0.0)),
        float(errors[plan.outputs].max(initial=0.0)),
        float(errors[plan.gradients].max(initial=0.0)),
        (
            float(np.square(errors[weights] * norms[weights]).sum()),
            float(np.square(norms[weights]).sum()),
        ),
    )


def _result_limits(distances: Distances, plan: _Plan, is_known: Mask) -> NDArray[np.float64]:
    """`screen_limit` for each computed value."""
    graphs, errors = distances.pair.graphs, np.asarray(distances.errors)
    operands, results = plan.operands, plan.results
    read = errors[operands.items]
    largest, least = (operands.reduce(each, read, 0.0) for each in (np.maximum, np.minimum))
    limits: NDArray[np.float64] = _GAIN * np.where(plan.has_factors, largest, least)
    for graph in graphs:
        np.maximum(
            limits, SAFETY * graph.by_value(lambda e: e.roundoff, float)[results], out=limits
        )
    limits.clip(FLOOR, LARGEST_SCREENED, out=limits)
    is_unknown = operands.reduce(np.logical_or, ~is_known[operands.items], False)
    limits[is_unknown | (largest > LINEAR_LIMIT)] = -1.0
    return limits


def _are_carried(distances: Distances) -> Mask:
    """The values that both runs have kept unchanged since the last step compared them."""
    pair, last = distances.pair, distances.pair.history.last
    priors = pair.graphs[1].columns.prior
    if last is None or not (count := len(last.values[1].errors)):
        return np.zeros(len(priors), bool)
    found: Mask = (priors >= 0) & (priors < count) & (priors == pair.graphs[0].columns.prior)
    priors = np.where(found, priors, 0)
    for graph, known in zip(pair.graphs, last.values, strict=True):
        found &= graph.hash_column == known.graph.hash_column[priors]
    found &= np.frombuffer(last.values[1].compared, bool)[priors]
    return found
