"""Detects tensors that outlive a step, and lose bits in the suspect alone. What a cast takes from
them is as small as the rounding of a pass in that dtype, but it never comes back."""

from collections.abc import Iterator

import numpy as np

from trainprobe.analysis.compare.align.results import ResultKind
from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate, Needs, detector
from trainprobe.analysis.compare.detect.update_rules import and_others, optimizer_calls, state_name
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.numerics.samples import elements, resolution
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, STATE, WEIGHT, Sample, Update

_SHORT = "bfloat16", "float16"  # a shorter format has a scale, and is judged as a quantiser's


@detector()
def narrowed_between_updates(trace: Trace) -> Iterator[Candidate]:
    """An update starts from a rounded copy of the weight or state that the one before it left."""
    last = None if trace.pair.after_unseen_steps else trace.pair.history.last
    steps = [side.graph.step.updates for side in last.values] if last else [[], []]
    earlier = [{(each.module, each.name): each for each in updates} for updates in steps]
    found = [
        (pair, *ours)
        for pair in trace.updates.pairs
        if (ours := _narrowed(pair.ours, earlier[1])) and not _narrowed(pair.theirs, earlier[0])
    ]
    for pair, name, old, dtype in found[:1]:
        suspect, start = trace.graphs[1], pair.ours.before[name].value
        what = pair.name + and_others(len(found) - 1, "" if name == WEIGHT else "of ")
        what = what if name == WEIGHT else f"the optimizer's {state_name(name)} of {what}"
        before = NONE
        if (cast := _cast_to(suspect, start, dtype)) == NONE and start != NONE and last:
            prior = suspect.values[suspect.original(start)].prior
            before = _cast_to(last.values[1].graph, prior, dtype)
        yield Candidate(
            Needs.NOTHING,
            (NONE, optimizer_calls(trace, pair)[1]),
            Cause.PRECISION,
            f"{what} is rounded from {old} to {dtype} between two updates, and the reference's "
            "is not",
            blamed=cast,
            blamed_before=before,
            phase=phases.OPTIMIZER,
        )


def _narrowed(
    update: Update, earlier: dict[tuple[int, str], Update]
) -> tuple[str, str, str] | None:
    """The name of a sample, the dtype that it had, and the one that it has been rounded to."""
    # Without the update before it, the dtypes that this one leaves stand for that one's.
    last = earlier.get((update.module, update.name), update)
    for name, old in last.after.items():
        new = update.before.get(name)
        if new is None or (new.dtype == old.dtype and new.elements == old.elements):
            continue
        if name == WEIGHT or (old.size > 1 and name.startswith(STATE)):
            is_coarser = 0 < roundoff(old.dtype) < roundoff(new.dtype) and new.dtype in _SHORT
            if is_coarser and any(new.elements):  # zeros lose nothing
                return name, old.dtype, new.dtype
            if last is not update and (dtype := _cast_and_back(old, new)):
                return name, old.dtype, dtype
    return None


@heuristic
def _cast_and_back(old: Sample, new: Sample) -> str:
    """The elements show a cast that has been undone, also one on the way through a file."""
    before, after = elements(old), elements(new)
    if len(before) != len(after) or not after.any() or np.array_equal(before, after):
        return ""
    for dtype in _SHORT:
        unit, spacing = resolution(dtype)
        with np.errstate(all="ignore"):
            step = np.maximum(np.ldexp(unit, np.frexp(before)[1]), spacing)
            if np.array_equal(np.round(before / step) * step, after):
                return dtype
    return ""


@detector(lambda evidence: not (evidence.only_statistics or evidence.is_port))
def kept_in_fewer_bits(trace: Trace) -> Iterator[Candidate]:
    """State, an average or a buffer ends the step with fewer bits than the reference's, and a model
    in a lower precision is not the reason."""
    reference, suspect = trace.graphs
    if suspect.dtypes.isdisjoint(_SHORT):
        return
    has_coarser_weights = _has_coarser_weights(trace)
    has_coarser_passes = roundoff(suspect.working_dtype) > roundoff(reference.working_dtype)
    for result in trace.results:
        if not (result.start or result.kind in (ResultKind.WEIGHT, ResultKind.STATE)):
            continue
        a, b = result.values
        due, own = reference.elements[a], suspect.elements[b]
        if own.size < 2 or own.roundoff < due.roundoff or _cast_undone(reference, a) != NONE:
            continue
        if own.dtype in _SHORT and own.roundoff > due.roundoff:
            is_of_a_weight = result.weight or result.kind == ResultKind.WEIGHT
            if has_coarser_weights or (has_coarser_passes and not is_of_a_weight):
                continue
            if suspect.original(b) in suspect.weight_values:
                continue  # a snapshot, in which nothing adds up
            cast = _cast_to(suspect, b, own.dtype)
            how = f"is kept in {own.dtype}, and the reference's in {due.dtype}"
        elif (cast := _cast_undone(suspect, b)) != NONE:
            dtype = suspect.elements[suspect.calls[cast].outputs[0]].dtype
            how = f"is rounded to {dtype} and back, and the reference's is not"
        else:
            continue
        is_state = suspect.ops[result.calls[1]].kind == kinds.STATE and result.weight
        name = f"the optimizer's {result.name}" if is_state else result.name
        yield Candidate(
            Needs.NO_OTHER_CAUSE, result.calls, Cause.PRECISION, f"{name} {how}", blamed=cast
        )
        return


@heuristic
def _has_coarser_weights(trace: Trace) -> bool:
    """State and averages take their dtype from the weights: the model's, or the optimizer's."""
    (reference, suspect), listed = trace.graphs, trace.graphs[1].by_kind[kinds.PARAMETER]
    return any(
        suspect.elements[suspect.calls[ours].inputs[0]].roundoff
        > reference.elements[reference.calls[theirs].inputs[0]].roundoff
        for theirs, ours in trace.pairing.paired(listed)
    )


def _copies(graph: Graph, value: int) -> Iterator[tuple[int, int, int]]:
    """The views, copies and casts before a value, last first, with their inputs and results."""
    while value != NONE and (parents := graph.parents(value)):
        call = graph.producers[value]
        if call != NONE and not graph.ops[call].is_copy:
            return
        if call != NONE:
            yield call, parents[0], value
        elif len(parents) > 1:
            return
        value = parents[0]


def _cast_to(graph: Graph, value: int, dtype: str) -> int:
    """The call that has rounded a value to `dtype` since it was computed, or NONE."""
    for call, source, result in _copies(graph, value):
        old, new = graph.elements[source], graph.elements[result]
        if new.dtype == dtype and 0 < old.roundoff < new.roundoff:
            return call
    return NONE


def _cast_undone(graph: Graph, value: int) -> int:
    """The same for any short dtype with fewer bits than the value has again."""
    own = graph.elements[value].roundoff
    casts = (_cast_to(graph, value, dtype) for dtype in _SHORT if 0 < own < roundoff(dtype))
    return max(casts, default=NONE)
