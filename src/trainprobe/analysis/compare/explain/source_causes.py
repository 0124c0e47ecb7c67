"""Explains a value that differs although no call stands between it and the last that agrees."""

import math

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.explain.blame import Placed
from trainprobe.analysis.compare.explain.patterns import pattern_of
from trainprobe.analysis.graph.arguments import module_changes
from trainprobe.analysis.graph.culprits import source_line
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Kind, Origin, Phase


def other_source(trace: Trace, candidate: Candidate, details: list[str]) -> Placed:
    """It may add to `details`."""
    (reference, suspect), (cause, pattern) = trace.graphs, pattern_of(trace, candidate)
    call, value = candidate.calls[1], candidate.values[1]
    kind, phase = suspect.ops[call].kind, suspect.calls[call].phase
    read = suspect.calls[call].inputs
    names = zip(suspect.ops[call].signature.inputs, read, strict=True)
    name = next((n for n, v in names if value in (v, suspect.displaced(v))), "its result")
    how = f": {pattern}" if pattern else ""
    if kind in (Kind.PARAMETER, Kind.BUFFER) and phase == Phase.PARAMETER:
        theirs = candidate.values[0]
        if theirs != NONE and (writer := reference.producers[theirs]) > candidate.calls[0] != NONE:
            name, line = suspect.qualified_name(call), source_line(reference, writer)
            return (
                call,
                Cause.STALE,
                f"{name} stays as it was, and the reference's is written{line}",
            )
        if suspect.values[value].origin == Origin.CARRIED and trace.pair.history.last:
            reason = f"{suspect.qualified_name(call)} differs after the step before"
            return call, Cause.WEIGHTS, f"{reason}, which may have written to it in place{how}"
        if redrawn := _redrawn_weights(trace):
            reason = f"{redrawn} weights have the reference's distribution but other values"
            return call, Cause.RANDOM, f"{reason}: the runs were initialised differently"
        is_late = trace.pair.after_unseen_steps
        when = "after steps that were not compared" if is_late else "from the start"
        return call, Cause.WEIGHTS, f"{suspect.qualified_name(call)} differs {when}{how}"
    if kind == Kind.STATE:
        reason = f"{suspect.qualified_name(call)} is changed after the update by unseen code"
        return call, Cause.UNRECORDED, f"{reason}, and then differs{how}"
    if phase == Phase.INPUT:
        if _is_as_before(trace, 1, value) > _is_as_before(trace, 0, candidate.values[0]):
            details.append("it is the same as in the step before, and the reference's is new")
        return call, Cause.INPUT, f"the model's input {name} differs{how}"
    base = trace.values[1].base(value)
    origin, writer = suspect.values[base].origin, suspect.producers[base]
    if kind == Kind.SAVED and suspect.step.is_dump:
        return call, cause or Cause.UNRECORDED, f"is the first saved value that differs{how}"
    if origin == Origin.UNRECORDED:
        return call, Cause.UNRECORDED, f"{name} already differs when it arrives here{how}"
    if writer == NONE and not trace.pair.evidence.sees_operators:
        changes = module_changes(trace.graphs, candidate.calls) if kind == Kind.EXIT else []
        if changes:
            return call, Cause.SETTING, "; ".join(change.describe() for change in changes[:3])
        what = f"{'input' if kind == Kind.ENTER else 'its'} {name} " * (
            suspect.step.is_dump and kind in (Kind.ENTER, Kind.EXIT)
        )
        reason = f"{what}differs, although all before it agrees{how}"
        return call, cause or Cause.UNRECORDED, reason
    if origin in (Origin.REFRESHED, Origin.UNINITIALISED):
        return call, Cause.ALIASING, f"{name} was written by code that cannot be seen{how}"
    theirs = reference.producers[trace.values[0].base(candidate.values[0])]
    if writer == NONE == theirs and origin == Origin.CARRIED:
        return call, Cause.CODE, f"{name} was kept from an earlier step, and differs{how}"
    if writer == NONE == theirs and origin != Origin.REREAD:
        return (
            call,
            Cause.INPUT,
            f"{name} comes from outside the recorded calls and differs{how}",
        )
    wrote = writer != NONE and suspect.ops[writer].signature.written
    if (wrote or origin == Origin.REREAD) and not _was_written(trace, theirs, writer):
        blamed = call if writer == NONE else writer
        return blamed, Cause.ALIASING, "a tensor is overwritten here, and read again afterwards"
    if cause is not None:
        return call, cause, f"{name} differs{how}"
    use = "" if name == "self" else f" as {name}"
    return call, Cause.CODE, f"reads another tensor{use} than the reference does{how}"


def _redrawn_weights(trace: Trace) -> int:
    """How many weights look like another draw, if most of those that are not constant do."""
    (reference, suspect), redrawn, varied = trace.graphs, 0, 0
    for call in suspect.weights:
        other, b = trace.pairing.partner[call], suspect.calls[call].inputs[0]
        known, ours = trace.values[1].of(b), suspect.statistics(b)
        if other != NONE and known and ours and ours[1] != ours[2]:
            theirs = reference.statistics(reference.calls[other].inputs[0])
            varied += 1
            similar = theirs is not None and math.isclose(theirs[0], ours[0], rel_tol=0.3)
            redrawn += known.actual > 0.7 and similar and theirs != ours
    return redrawn if 2 * redrawn > varied else 0


def _was_written(trace: Trace, theirs: int, ours: int) -> bool:
    return theirs != NONE and trace.pairing.partners[0][theirs] == ours


def _is_as_before(trace: Trace, side: int, value: int) -> bool:
    last = trace.pair.history.last
    return bool(last and trace.graphs[side].hashes[value] in last.values[side].graph.hash_set)
