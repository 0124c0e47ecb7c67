"""Detects updates that are lost: they round away, or go to a master weight that is amiss."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from trainprobe.analysis.compare.align.updates import UpdatePair
from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import (
    Candidate,
    Needs,
    calls_may_differ,
    detector,
)
from trainprobe.analysis.compare.history import Standstill
from trainprobe.analysis.compare.measure.own_updates import state_of
from trainprobe.analysis.graph import phases
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.dataflow import Graph, structural
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.numerics.distance import FLOOR, relative_distance
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.numerics.samples import elements
from trainprobe.schema.dtypes import is_discrete, roundoff
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import GRADIENT, NONE, RANDOM, WEIGHT, Update

_ENOUGH_UPDATES = 5  # fewer say little of a training: a warm-up's are small on purpose


def standstills(trace: Trace) -> dict[str, Standstill]:
    """By name: the suspect's weights that its latest updates have left as they were."""
    before, found = trace.pair.history.standstills, {}
    for pair in trace.updates.pairs:
        if roundoff(pair.ours.after[WEIGHT].dtype) < FLOOR or not _stands_still(trace, pair):
            continue
        known = before.get(pair.name, Standstill())
        gradient = pair.ours.before.get(GRADIENT)
        if not (gradient and elements(gradient).any() and np.isfinite(elements(gradient)).all()):
            found[pair.name] = known
        elif _rounds_away(pair) and not _update_is_kept(trace.graphs[1], pair):
            has_moved = pair.theirs.before[WEIGHT].elements != pair.theirs.after[WEIGHT].elements
            found[pair.name] = Standstill(known.updates + 1, known.is_alone or has_moved)
    return found


def _stands_still(trace: Trace, pair: UpdatePair) -> bool:
    suspect, (old, new) = trace.graphs[1], (pair.ours.before[WEIGHT], pair.ours.after[WEIGHT])
    if old.elements != new.elements:
        return False
    last = suspect.last_listings[pair.ours.module, pair.ours.name]
    first, end = (suspect.hashes[suspect.calls[i].inputs[0]] for i in (pair.listings[1], last))
    return bool(first) and first == end


def _rounds_away(pair: UpdatePair) -> bool:
    """The reference's update is too small for the suspect's dtype, or one step in the same."""
    old, new = (elements(each[WEIGHT]) for each in (pair.theirs.before, pair.theirs.after))
    spacing = 2 * roundoff(pair.ours.after[WEIGHT].dtype) * np.maximum(abs(old), abs(new))
    return bool(np.median(abs(new - old) - spacing) <= 0)


@heuristic
def _update_is_kept(graph: Graph, pair: UpdatePair) -> bool:
    """A master weight, a compensated sum or stochastic rounding lets it count later."""
    update, weight = pair.ours, pair.ours.after[WEIGHT]
    if any(is_discrete(x.dtype) and x.size == weight.size for x in update.after.values()):
        return True
    if any(_follows_the_weight(pair, name) for name in state_of(update.after)):
        return True
    if weight.value == NONE or graph.producers[weight.value] not in pair.spans[1]:
        return False
    made_from = _made_from(graph, update, weight.value)
    calls = [graph.producers[each] for each in made_from if graph.producers[each] >= update.start]
    if update.before[WEIGHT].value not in made_from:
        return True
    if any(graph.ops[call].signature.traits & RANDOM for call in calls):
        return True
    # Kahan's sum reads the new weight, to see what was lost.
    return any(weight.value in graph.calls[call].inputs for call in pair.spans[1])


def _follows_the_weight(pair: UpdatePair, name: str) -> bool:
    """Whether a state holds the weight, or changes by what the reference's weight does."""
    update = pair.ours
    weight, new = elements(update.after[WEIGHT]), elements(update.after[name])
    if np.allclose(new, weight, 2 * roundoff(update.after[WEIGHT].dtype), 0):
        return True
    due = elements(pair.theirs.after[WEIGHT]) - elements(pair.theirs.before[WEIGHT])
    old = update.before.get(name)
    change = new - (elements(old) if old and old.elements else 0.0)
    return bool(min(np.linalg.norm(change - s * due) for s in (1, -1)) < np.linalg.norm(due) / 2)


def _made_from(graph: Graph, update: Update, value: int) -> set[int]:
    found, waiting = {value}, [value]
    while waiting:
        current = waiting.pop()
        if not 0 <= graph.producers[current] < update.start:
            waiting += (parents := set(graph.parents(current)) - found)
            found |= parents
    return found


def _lost(found: Mapping[str, Standstill]) -> list[str]:
    """The longest first."""
    names = (name for name, each in found.items() if each.is_alone)
    return sorted(names, key=lambda name: -found[name].updates)


@detector()
def updates_round_away(trace: Trace) -> Iterator[Candidate]:
    """Each update is within rounding, and yet the weight never learns."""
    found, before = standstills(trace), trace.pair.history.standstills
    lost = [name for name in _lost(found) if found[name].updates >= _ENOUGH_UPDATES]
    if not lost or any(before[name].updates >= _ENOUGH_UPDATES for name in _lost(before)):
        return
    pair = next(each for each in trace.updates.pairs if each.name == lost[0])
    suspect, weight = trace.graphs[1], pair.ours.after[WEIGHT]
    last = suspect.last_listings[pair.ours.module, pair.ours.name]
    writer = NONE if weight.value == NONE else suspect.producers[weight.value]
    others = f", and so do those of {counted(len(lost) - 1, 'more weight')}" * (len(lost) > 1)
    yield Candidate(
        Needs.NOTHING,
        (NONE, last),
        Cause.LOST_UPDATES,
        f"{lost[0]} has not moved in {found[lost[0]].updates} updates, while the reference's has: "
        f"they round away in {weight.dtype}{others}",
        blamed=writer if writer in pair.spans[1] else NONE,
        phase=phases.OPTIMIZER,
    )


@detector(calls_may_differ)
def master_weight_rounded(trace: Trace) -> Iterator[Candidate]:
    """A master weight that is loaded from its own rounded copy loses what it was there to keep."""
    suspect = trace.graphs[1]
    ends = ((each.ours.after[WEIGHT].value, each) for each in trace.updates.pairs)
    updated = {suspect.original(value): each for value, each in ends if value != NONE}
    for index in _rounding_copies(suspect) if not _rounding_copies(trace.graphs[0]) else ():
        target, source = suspect.calls[index].inputs
        if (target := suspect.original(target)) in updated and suspect.original(source) == target:
            reason = (
                f"the master weight of {updated[target].name} is overwritten with its own copy in "
                f"{suspect.elements[source].dtype}, so its small updates are lost"
            )
            yield Candidate(Needs.NOTHING, (NONE, index), Cause.PRECISION, reason)
            return


@detector(lambda evidence: calls_may_differ(evidence) and not evidence.is_port)
def stale_master_weight(trace: Trace) -> Iterator[Candidate]:
    """An optimizer's copy has missed a checkpoint that was loaded into the model."""
    for pair in trace.updates.pairs:
        errors = map(_master_error, trace.graphs, (pair.theirs, pair.ours), pair.listings)
        if next(errors) <= LINEAR_LIMIT < (error := next(errors)):
            reason = (
                f"the optimizer updates a copy of {pair.name} that is {error:.1e} away from the "
                "model's: it dates from before the weights were loaded or changed"
            )
            calls = NONE, pair.ours.start - 1
            yield Candidate(Needs.NOTHING, calls, Cause.STALE, reason, explains_updates=True)
            return


def _master_error(graph: Graph, update: Update, listing: int) -> float:
    weight, master = graph.calls[listing].inputs[0], update.before[WEIGHT].value
    if master in (NONE, weight) or not (graph.hashes[master] and graph.hashes[weight]):
        return 0.0
    if not graph.has_update_operators:
        return 0.0  # the master was then first looked at after its update
    if graph.elements[master].size != graph.elements[weight].size:
        return 0.0  # a sharded optimizer's piece
    element, norm = graph.elements[weight], graph.fingerprint(master).norm
    is_own = graph.producers[master] == NONE and not graph.values[master].sources
    is_own &= norm > SAFETY * element.spacing * math.sqrt(element.size)  # else its copy underflows
    return (
        relative_distance(graph.fingerprint(weight), graph.fingerprint(master)) if is_own else 0.0
    )


@structural
def _rounding_copies(graph: Graph) -> list[int]:
    """Those after an update that write fewer bits than their targets hold."""
    copies = graph.calls_where(lambda op: op.name == "copy" and len(op.signature.inputs) == 2)
    return [
        index
        for index in copies
        if (call := graph.calls[index]).phase == phases.OPTIMIZER
        if graph.elements[call.inputs[0]].roundoff < graph.elements[call.inputs[1]].roundoff
    ]


def note_on_lost_updates(trace: Trace) -> str:
    """Of all steps so far."""
    found = standstills(trace)
    for name in _lost(found)[:1]:
        if (count := found[name].updates) < _ENOUGH_UPDATES:
            return (
                f"{name} has not moved in {counted(count, 'update')}, while the reference's has. "
                f"Compare {_ENOUGH_UPDATES} or more to see whether they all round away"
            )
    return ""
