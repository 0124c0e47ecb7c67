"""Detects gradients that are unscaled, clipped or reduced in another order, or not at all."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import (
    Candidate,
    Needs,
    detector,
    sketches_and_calls_may_differ,
)
from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.compare.measure.gradient_noise import ALL_NOISE, below_neighbours
from trainprobe.analysis.compare.measure.loss_scale import factor_moved_to_the_gradients
from trainprobe.analysis.compare.measure.own_updates import state_of
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.culprits import source_line
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.gradient_treatment import (
    Act,
    Treatment,
    loss_factors,
    treated,
    unscaled_by_optimizer,
)
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.numerics.distance import FLOOR, is_spread, relative_distance
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.numerics.samples import elements
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, WEIGHT, Update

Fault = tuple[Cause, int, str]  # with the suspect's call
_FEWEST_GRADIENTS = 3  # of which one can stand out
_FEW_OF_THEM = 1.5  # the ratio of two counts of elements that decide a norm


class _Run(NamedTuple):
    graph: Graph
    treatments: list[Treatment]
    scale: float  # of its loss, which is to be taken out again
    in_optimizer: bool  # which does that

    def of(self, act: Act) -> list[Treatment]:
        return [each for each in self.treatments if each.act == act]

    @property
    def unscalings(self) -> list[Treatment]:
        scalings = self.of(Act.SCALE) if self.scale != 1 else []
        return [x for x in scalings if math.isclose(x.factor * self.scale, 1, rel_tol=1e-3)]

    def clips_before(self, later: list[Treatment]) -> Treatment | None:
        return next((c for c in self.of(Act.CLIP) if any(c.looks < x.call for x in later)), None)

    @property
    def clips_scaled(self) -> Treatment | None:
        is_left = self.scale != 1 and not self.unscalings
        return (
            next(iter(self.of(Act.CLIP)), None) if is_left else self.clips_before(self.unscalings)
        )


@detector(lambda evidence: sketches_and_calls_may_differ(evidence) and evidence.sees_operators)
def gradients_treated_otherwise(trace: Trace) -> Iterator[Candidate]:
    """Adam hides a common factor in the gradients, and so does the allowance for a loss scale."""
    graphs, listings = trace.graphs, _listings(trace)
    if not listings or not all(graph.by_kind[kinds.OPTIMIZER] for graph in graphs):
        return
    own = list(map(unscaled_by_optimizer, graphs))
    factor, noise, calls = _common_factor(trace, listings, own[1] / own[0])
    theirs, ours = (
        _Run(graph, treated(graph, value).treatments, _scale_of(trace, side), own[side] != 1)
        for side, (graph, value) in enumerate(_read(trace, calls))
    )
    is_off = abs(math.log(factor)) > noise and not _optimizer_takes_the_scale_out(trace, factor)
    if fault := _wrong_unscaling(ours, calls[1], is_off) or _wrong_clipping(
        theirs, ours, calls[1], is_off
    ):
        cause, call, reason = fault
        effect = f", so they reach the optimizer at {factor:.4g} times the reference's" * is_off
        yield Candidate(
            Needs.NOTHING if is_off else Needs.OTHER_UPDATES,
            (NONE, call),
            cause,
            reason + effect,
            phase=phases.BACKWARD,
            measured=abs(factor - 1) / max(factor, 1) if is_off else None,
            explains_updates=True,
        )


@detector(sketches_and_calls_may_differ)
def one_gradient_scaled(trace: Trace) -> Iterator[Candidate]:
    """Behind collectives and clipping that do not pair, every bound is wide. Noise still does not
    multiply one weight's gradient, and leave its direction and the others' sizes."""
    suspect, found = trace.graphs[1], []
    for calls in (
        [] if trace.drift.choice_differs or trace.drift.updates_differ else _listings(trace)
    ):
        a, b = (graph.fingerprint(value) for graph, value in _read(trace, calls))
        found.append((math.log(b.norm / a.norm), relative_distance(a, b, b.norm / a.norm), calls))
    if len(found) < _FEWEST_GRADIENTS:
        return
    if any(graph.is_compiled for graph in trace.graphs) and len(trace.excesses) > 1:
        return  # a fault in compiled code first shows in gradients too, and is placed from there
    common, usual = statistics.median(x[0] for x in found), statistics.median(x[1] for x in found)
    for ratio, rest, calls in found:
        noise = 2 * SAFETY * max(rest, usual, trace.pair.roundoff)
        value = suspect.calls[calls[1]].inputs[0]
        if abs(ratio) < noise and any(each.effect for each in trace.excesses):
            continue  # it alone is right, and the fault of the others has been found
        if abs(ratio - common) > max(noise, LINEAR_LIMIT) and is_spread(suspect.fingerprint(value)):
            sides = zip(_read(trace, calls), calls, strict=True)
            if all(below_neighbours(*each, call) < ALL_NOISE for each, call in sides):
                reason = (
                    f"the gradient of {suspect.qualified_name(calls[1])} is "
                    f"{math.exp(ratio - common):.3g} times the reference's, beside the others'"
                )
                yield Candidate(
                    Needs.NO_OTHER_CAUSE, calls, Cause.FACTOR, reason, explains_updates=True
                )
                return


def _listings(trace: Trace) -> list[Pair]:
    """Of the gradients that have a size in both runs."""
    return [
        calls
        for calls in trace.pairing.paired(trace.graphs[1].by_kind[kinds.GRADIENT])
        if all(g.is_plain[v] and g.fingerprint(v).norm for g, v in _read(trace, calls))
    ]


def _read(trace: Trace, calls: Pair) -> list[tuple[Graph, int]]:
    return [(g, g.calls[call].inputs[0]) for g, call in zip(trace.graphs, calls, strict=True)]


def _common_factor(trace: Trace, listings: list[Pair], due: float) -> tuple[float, float, Pair]:
    """That of the suspect's gradients, how much of it noise explains, and the largest gradient."""
    found = []
    for calls in listings:
        a, b = (graph.fingerprint(value) for graph, value in _read(trace, calls))
        ratio = b.norm / a.norm
        found.append((a.norm, calls, ratio / due, relative_distance(a, b, ratio)))
    total = math.hypot(*(each[0] for each in found))
    rest = math.hypot(*(norm * error for norm, _, _, error in found)) / total
    # Noise stands at right angles to a gradient, and so hardly moves its norm.
    noise = min(rest**2 / 2 + rest / 8, LINEAR_LIMIT / 2) + SAFETY * max(trace.pair.roundoff, FLOOR)
    return statistics.median(each[2] for each in found), noise, max(found)[1]


def _scale_of(trace: Trace, side: int) -> float:
    graph, scale = trace.graphs[side], trace.distances.scale ** (2 * side - 1)
    factors = [factor for _, factor in loss_factors(graph)]
    if factors and graph.step.end and graph.step.end.scaled:
        return factors[0]
    own = next((each for each in factors if math.isclose(each, scale, rel_tol=1e-3)), 1.0)
    return 1.0 if own != 1 and factor_moved_to_the_gradients(trace.graphs) else own


@heuristic
def _optimizer_takes_the_scale_out(trace: Trace, factor: float) -> bool:
    """Then its state is the reference's, or else its updates are."""
    if trace.distances.scale == 1 or not math.isclose(factor, trace.distances.scale, rel_tol=0.1):
        return False
    sizes = ([_size_kept(x.theirs), _size_kept(x.ours)] for x in trace.updates.pairs)
    ratios = [math.log(ours / theirs) for theirs, ours in sizes if 0 < theirs * ours < math.inf]
    return not ratios or abs(statistics.median(ratios)) < abs(math.log(factor)) / 2


def _size_kept(update: Update) -> float:
    """Of what an optimizer has made of a gradient, and that grows with it."""
    weight = elements(update.after[WEIGHT])
    kept = (elements(each) for each in state_of(update.after).values())
    averages = [each for each in kept if not np.allclose(each, weight, 0.01)]
    moved = weight - elements(update.before[WEIGHT])
    return max(float(np.linalg.norm(each)) for each in averages or [moved])


def _wrong_unscaling(ours: _Run, listing: int, is_off: bool) -> Fault | None:
    scale, unscalings = f"the loss scale of {ours.scale:g}", ours.unscalings
    if len(unscalings) + ours.in_optimizer > 1:
        return Cause.LOSS_SCALING, unscalings[0].call, f"the gradients are divided twice by {scale}"
    if clip := ours.clips_scaled:
        return Cause.CLIPPING, clip.looks, f"clips gradients that still carry {scale}"
    if is_off and ours.scale != 1 and not (unscalings or ours.in_optimizer):
        for each in ours.of(Act.SCALE)[-1:]:
            reason = f"the gradients are divided by {1 / each.factor:g}, and not by {scale}"
            return Cause.LOSS_SCALING, each.call, reason
        start = next((i for i in ours.graph.by_kind[kinds.OPTIMIZER] if i > listing), listing)
        return Cause.LOSS_SCALING, start, f"the gradients are never divided by {scale}"
    return None


def _wrong_clipping(theirs: _Run, ours: _Run, listing: int, is_off: bool) -> Fault | None:
    graph, clips, wanted = ours.graph, ours.of(Act.CLIP), theirs.of(Act.CLIP)
    if wanted and not clips:
        there = source_line(theirs.graph, wanted[0].call)
        if (late := _late_norm(graph, listing)) != NONE:
            return Cause.CLIPPING, late, "the gradients are clipped only after the update"
        if _looks_at_gradients(graph, listing):
            return None  # it may have found them small enough
        start = next((i for i in graph.by_kind[kinds.OPTIMIZER] if i > listing), listing)
        return (
            Cause.CLIPPING,
            start,
            f"the gradients are not clipped, as the reference's are{there}",
        )
    if not (clips and wanted):
        return None
    early = ours.clips_before(ours.of(Act.REDUCE))
    if early and not theirs.clips_before(theirs.of(Act.REDUCE)):
        reason = "clips this rank's own gradients, before they are reduced over the ranks"
        return Cause.CLIPPING, early.looks, reason
    if bool(clips[0].collectives) != bool(wanted[0].collectives):
        here, there = ("this rank's gradients alone", "those of several ranks")[
            :: -1 if clips[0].collectives else 1
        ]
        reason = f"the gradients are clipped by the norm of {here}, and the reference's by {there}"
        return Cause.CLIPPING, clips[0].call, reason
    own, due = clips[0].elements, wanted[0].elements
    if is_off and min(own, due) and max(own, due) > _FEW_OF_THEM * min(own, due):
        reason = f"clips by the norm of {own:,} elements, and the reference by that of {due:,}"
        return Cause.CLIPPING, clips[0].looks, reason
    return None


def _readers(graph: Graph, listing: int, calls: range) -> Iterator[int]:
    """Those of `calls` that compute with the listed gradient, outside an optimizer."""
    gradient = graph.original(graph.calls[listing].inputs[0])
    for call in calls:
        op, record = graph.ops[call], graph.calls[call]
        if op.kind == kinds.OPERATOR and not op.is_copy and not graph.in_optimizer(call):
            if gradient in map(graph.original, record.inputs):
                yield call


def _late_norm(graph: Graph, listing: int) -> int:
    """The write to a gradient after the update, unless it is cleared."""
    calls = _readers(graph, listing, range(listing, len(graph.calls)))
    return next(
        (
            call
            for call in calls
            if graph.ops[call].name.startswith(("mul", "div", "clamp"))
            and graph.ops[call].signature.written
        ),
        NONE,
    )


def _looks_at_gradients(graph: Graph, listing: int) -> bool:
    start = max(graph.producers[graph.original(graph.calls[listing].inputs[0])], 0)
    return any(_readers(graph, listing, range(start + 1, listing)))
