"""Detects an update that differs, where the optimizers' operators are not there to show it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from trainprobe.analysis.compare.align.updates import UpdatePair
from trainprobe.analysis.compare.bound.trace import Site, Trace
from trainprobe.analysis.compare.detect.candidates import (
    Candidate,
    Needs,
    calls_may_differ,
    detector,
)
from trainprobe.analysis.compare.differences import Difference, Pair
from trainprobe.analysis.compare.measure.gradient_noise import ALL_NOISE, below_neighbours
from trainprobe.analysis.compare.measure.own_updates import state_of
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.arguments import changed_groups, changed_settings
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.numerics.distance import FLOOR, relative_distance
from trainprobe.numerics.fingerprint import Fingerprint
from trainprobe.numerics.rounding import SAFETY
from trainprobe.numerics.samples import elements
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.findings import Cause
from trainprobe.schema.numerals import percent
from trainprobe.schema.records import GRADIENT, NONE, WEIGHT, Phase

# Adam makes whole steps of the noise in a few weights, so among this many the median decides.
_FEWEST_WEIGHTS = 4
# Under Adam, rounding turns the updates of a few percent of the elements round.
_OF_THE_UPDATE = 0.3
_STANDS_OUT = 8.0  # times what rounding or the other weights explain


class Listed(NamedTuple):
    """A weight or a gradient in both runs."""

    calls: Pair
    values: Pair
    difference: Difference


def _listed(trace: Trace, calls: list[int]) -> Iterator[Listed]:
    reference, suspect = trace.graphs
    for pair in trace.pairing.paired(calls):
        a, b = reference.calls[pair[0]].inputs[0], suspect.calls[pair[1]].inputs[0]
        if (known := trace.values[1].of(b)) and reference.hashes[a] and suspect.hashes[b]:
            yield Listed(pair, (a, b), known)


def _settings(graph: Graph, call: int) -> dict[str, Any]:
    """A learning rate may be kept in a tensor."""
    signature, found = graph.ops[call].signature, {}
    for name, value in zip(signature.inputs, graph.calls[call].inputs, strict=True):
        if graph.elements[value].size == 1 and (known := graph.statistics(value)):
            found[name] = known[1]
    return signature.arguments | found


@detector()
def other_optimizer_setting(trace: Trace) -> Iterator[Candidate]:
    """A learning rate or a beta differs, or one run uses Adam and the other does not."""
    reference, suspect = trace.graphs
    for calls in (
        [] if trace.pair.updates_differ else trace.pairing.paired(suspect.by_kind[kinds.OPTIMIZER])
    ):
        settings = _settings(reference, calls[0]), _settings(suspect, calls[1])
        is_port = trace.pair.evidence.is_port
        changes = changed_groups(*settings) if is_port else changed_settings(*settings, False)
        decays = any(v for name, v in settings[1].items() if name.endswith(".weight_decay"))
        reasons = [
            change.describe()
            for change in changes
            if change.gap > FLOOR and (decays or "decoupled" not in change.name)
        ]
        is_other_class = reference.ops[calls[0]].name != suspect.ops[calls[1]].name
        if is_other_class and _updates_refute_the_settings(trace):
            continue
        if len({any(".betas" in name for name in each) for each in settings}) == 2:
            if not trace.updates.pairs or _keeps_other_state(trace):
                reasons = [f"the reference uses {reference.ops[calls[0]].name}"]
        if reasons:
            yield Candidate(Needs.A_LATER_DIFFERENCE, calls, Cause.SETTING, reasons[0])


def _keeps_other_state(trace: Trace) -> bool:
    """An Adam that is written by hand need not list its betas, but it has two averages."""
    kept = (
        (len(state_of(each.pair.theirs.after)), len(state_of(each.pair.ours.after)))
        for each in trace.updates.wrong
    )
    return any(min(each) < 2 for each in kept)


@heuristic
def _updates_refute_the_settings(trace: Trace) -> bool:
    """Another class may mean something else by one name. Weights in 16 bits are too coarse to
    show that it does."""
    dtypes = {each.ours.after[WEIGHT].dtype for each in trace.updates.pairs}
    return bool(trace.updates.rewritten) and max(map(roundoff, dtypes)) < FLOOR


@detector(calls_may_differ)
def other_number_of_updates(trace: Trace) -> Iterator[Candidate]:
    """An optimizer steps twice where the other run's steps once."""
    suspect, pairing = trace.graphs[1], trace.pairing
    if pairing.unequal_updates and not any(pairing.extra_model_calls):
        theirs, ours = pairing.unequal_updates
        here, there = counted(len(ours), "time"), counted(len(theirs), "time")
        reason = (
            f"{suspect.qualified_name(ours[0])} is updated {here} here and {there} in the reference"
        )
        last = (suspect.by_kind[kinds.OPTIMIZER] or ours)[-1]
        cause = Cause.REPEATED if len(ours) > len(theirs) else Cause.CODE
        yield Candidate(Needs.NOTHING, (NONE, last), cause, reason)


def has_new_weights(graph: Graph) -> bool:
    """As a step without an optimizer ends, however they were written."""
    first = {graph.hashes[graph.calls[call].inputs[0]] for call in graph.weights}
    looks = *graph.by_kind[kinds.STATE], *graph.by_kind[kinds.PARAMETER]
    return any(graph.hashes[graph.calls[call].inputs[0]] not in first for call in looks)


@detector(lambda evidence: calls_may_differ(evidence) and evidence.sees_writes)
def skipped_update(trace: Trace) -> Iterator[Candidate]:
    """The same work ends with an update in the reference, and with none here."""
    (reference, suspect), last = trace.graphs, trace.pair.history.last
    steps, gradients = reference.by_kind[kinds.OPTIMIZER], suspect.by_kind[kinds.GRADIENT]
    if (
        not (steps and suspect.has_backward and reference.step.end)
        or suspect.by_kind[kinds.OPTIMIZER]
    ):
        return
    had_optimizer = last is not None and last.values[1].graph.by_kind[kinds.OPTIMIZER]
    if not suspect.step.end or (suspect.step.end.closed and not had_optimizer):
        return
    has_overflowed = any(suspect.has_nonfinite(suspect.calls[i].inputs[0]) for i in gradients)
    if not (has_overflowed or has_new_weights(suspect) or any(trace.pairing.extra_model_calls)):
        yield Candidate(
            Needs.NOTHING,
            (steps[0], len(suspect.calls) - 1),
            Cause.CODE,
            f"no update follows this pass, while the reference's {reference.ops[steps[0]].name} "
            "makes one",
            blamed=next(filter(suspect.step.is_root_call, suspect.by_kind[kinds.EXIT]), NONE),
            phase=phases.OPTIMIZER,
            explains_updates=True,
        )


@detector(
    lambda evidence: evidence.is_port or (evidence.sees_operators and not evidence.only_statistics)
)
def other_update_formula(trace: Trace) -> Iterator[Candidate]:
    """Equal settings do not make equal formulas: the weights must end where the gradients lead."""
    (reference, suspect), pair = trace.graphs, trace.pair
    steps = trace.pairing.paired(suspect.by_kind[kinds.OPTIMIZER])
    are_paired = reference.has_update_operators and suspect.has_update_operators
    if not steps or (are_paired and not pair.evidence.is_port) or trace.drift.updates_differ:
        return
    if trace.updates.recomputed:
        return
    ops = [op for theirs, ours in steps for op in (suspect.ops[ours], reference.ops[theirs])]
    settings = [each for op in ops for each in op.signature.arguments.items()]
    is_adaptive = any(".eps" in name or ".betas" in name for name, _ in settings)
    found = sorted(_new_weights(trace))
    if len(found) < (_FEWEST_WEIGHTS if is_adaptive else 1):
        return
    excess, share, call = found[(len(found) - 1) // 2 if is_adaptive else -1]
    if excess > 1:
        calls = next((each for each in reversed(steps) if each[1] < call), steps[0])
        formulas = dict.fromkeys(text for name, text in settings if name.endswith(".formula"))
        why = "; ".join(formulas) or "the formula, the schedule or a weight's group differs"
        reason = (
            f"from gradients that agree, the update of {suspect.qualified_name(call)} is "
            f"{percent(share, 1)} off that of the reference's {reference.ops[calls[0]].name}: {why}"
        )
        yield Candidate(Needs.NO_OTHER_CAUSE, calls, Cause.SETTING, reason)


def _new_weights(trace: Trace) -> Iterator[tuple[float, float, int]]:
    """Of each: its error over what is allowed, its error over how far it has moved, its call."""
    graphs, suspect = trace.graphs, trace.graphs[1]
    looks: dict[tuple[int, str], dict[Phase, Listed]] = defaultdict(dict)
    for each in _listed(
        trace, [*suspect.by_kind[kinds.PARAMETER], *suspect.by_kind[kinds.GRADIENT]]
    ):
        if not each.difference.nonfinite:
            call = suspect.calls[each.calls[1]]
            looks[call.module, suspect.ops[each.calls[1]].name][call.phase] = each
    wanted = phases.PARAMETER, phases.BACKWARD, phases.OPTIMIZER
    for seen in looks.values():
        if seen.keys() >= set(wanted):
            start, gradient, end = (seen[phase] for phase in wanted)
            sides = list(zip(graphs, start.values, end.values, strict=True))
            moved = max(relative_distance(g.fingerprint(a), g.fingerprint(b)) for g, a, b in sides)
            stored = max(graph.elements[value].roundoff for graph, value, _ in sides)
            # A share e of a gradient's elements may change sign, which turns sqrt(e) of an update.
            turned = math.sqrt(gradient.difference.actual + max(trace.pair.roundoff, FLOOR))
            allowed = SAFETY * (start.difference.actual + turned * moved + stored) + FLOOR
            if moved:
                yield end.difference.actual / allowed, end.difference.actual / moved, end.calls[1]


def first_weights(trace: Trace) -> dict[str, Fingerprint]:
    """The reference's weights as they were when each was first seen."""
    reference, weights = trace.graphs[0], _listed(trace, trace.graphs[1].weights)
    now = {
        reference.qualified_name(w.calls[0]): reference.fingerprint(w.values[0]) for w in weights
    }
    return now | dict(trace.pair.history.first_weights)


@detector(lambda evidence: evidence.only_statistics)
def other_optimizer_in_a_dump(trace: Trace) -> Iterator[Candidate]:
    """A dump shows no optimizer. Most weights must be closer together than they have moved."""
    (reference, suspect), pair, shares = trace.graphs, trace.pair, []
    if pair.after_unseen_steps or trace.drift.updates_differ:
        return
    for calls, values, known in _listed(trace, suspect.weights):
        now = reference.fingerprint(values[0])
        first = pair.history.first_weights.get(reference.qualified_name(calls[0]), now)
        if first.hash != now.hash:
            allowed = (
                _OF_THE_UPDATE * relative_distance(first, now) + SAFETY * pair.roundoff + FLOOR
            )
            shares.append((known.actual / allowed, known.actual, calls))
    if len(shares) >= _FEWEST_WEIGHTS:
        share, error, calls = sorted(shares)[len(shares) // 2]
        if share > 1:
            reason = (
                "most weights differ by much of what they have moved, although the gradients "
                "agreed: the optimizer, which a dump does not show, differs"
            )
            yield Candidate(Needs.NO_OTHER_CAUSE, calls, Cause.SETTING, reason, measured=error)


@detector(lambda evidence: not evidence.only_statistics)
def weight_far_off_after_unseen_steps(trace: Trace) -> Iterator[Candidate]:
    """Weights that drifted in steps that were not recorded can only be judged by each other."""
    suspect = trace.graphs[1]
    weights = list(_listed(trace, suspect.weights)) if trace.pair.after_unseen_steps else []
    if not weights:
        return

    def element_error(each: Listed) -> float:
        size = suspect.elements[each.values[1]].size or 1
        return each.difference.actual * each.difference.norm / math.sqrt(size)

    # Adam makes whole steps of a gradient that is all noise.
    noisy = {
        suspect.qualified_name(call)
        for call in suspect.by_kind[kinds.GRADIENT]
        if below_neighbours(suspect, suspect.calls[call].inputs[0], call) > ALL_NOISE
    }
    noisy |= {each.name for each in trace.updates.pairs if _part_of_it_is_noise(trace, each)}
    steady = [each for each in weights if suspect.qualified_name(each.calls[1]) not in noisy]
    usual = sorted(map(element_error, weights))[(len(weights) - 1) * 3 // 4]
    worst, limit = max(steady or weights, key=element_error), _drift_by_rounding(trace)
    error = worst.difference.actual
    if error > limit and element_error(worst) > _STANDS_OUT * SAFETY * usual:
        yield Candidate(
            Needs.NOTHING,
            worst.calls,
            site=Site.ROUTE,
            values=worst.values,
            measured=error,
            limit=limit,
        )


@heuristic
def _part_of_it_is_noise(trace: Trace, pair: UpdatePair) -> bool:
    """As the key's third of a fused bias is. Only those elements may have drifted, and by no more
    than an update in each step."""
    updates = pair.theirs, pair.ours
    gradients = [abs(elements(x.before[GRADIENT])) for x in updates if GRADIENT in x.before]
    if len(gradients) < 2 or not all(map(len, gradients)):
        return False
    is_noise = np.any([each * ALL_NOISE < each.mean() for each in gradients], axis=0)
    is_noise &= gradients[0] + gradients[1] > 0
    old = [elements(each.before[WEIGHT]) for each in updates]
    new = [elements(each.after[WEIGHT]) for each in updates]
    errors, update = abs(old[0] - old[1]), abs(np.subtract(new, old)).max()
    if not is_noise.any() or errors.max() > SAFETY * update * (1 + trace.graphs[1].step.number):
        return False
    return bool(np.linalg.norm(errors[is_noise]) > np.linalg.norm(errors[~is_noise]))


def drift_in_unseen_steps(trace: Trace) -> float:
    """How far apart the weights typically are after unseen steps, if that is beyond rounding."""
    weights = _listed(trace, trace.graphs[1].weights) if trace.pair.after_unseen_steps else ()
    typical = statistics.median([each.difference.actual for each in weights] or [0.0])
    return typical if typical > _STANDS_OUT * _drift_by_rounding(trace) else 0.0


def _drift_by_rounding(trace: Trace) -> float:
    return SAFETY * trace.pair.roundoff * math.sqrt(1 + trace.graphs[1].step.number) + FLOOR
