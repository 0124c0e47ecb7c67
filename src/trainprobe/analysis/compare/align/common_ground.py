"""Reduces two steps to what both can show, where one of them is of another tool's dump."""

import copy
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from trainprobe.schema.records import NONE, Call, Kind, Note, Origin, Phase, Signature
from trainprobe.schema.run import Step

_EDGES = (Kind.ENTER, Kind.EXIT)
_FORWARD_ONLY = "only one side has a kernel dump, so only forward operators were compared"


def on_common_ground(reference: Step, suspect: Step) -> tuple[Step, Step]:
    steps = reference, suspect
    if not (reference.is_dump or suspect.is_dump):
        return steps
    _drop_incomparable_checksums(*steps)
    kinds = [
        Counter(step.signature(index).kind for index in range(len(step.calls))) for step in steps
    ]
    has_modules = [any(call.module > 0 for call in step.calls) for step in steps]
    has_operators = [bool(each[Kind.OPERATOR]) for each in kinds]
    if _is_of_kernels(reference) != _is_of_kernels(suspect) and all(step.calls for step in steps):
        flat = _operators(reference, False), _operators(suspect, False)
        flat[1].notes = [*suspect.notes, Note("unpaired", _FORWARD_ONLY)]
        return flat
    if (
        reference.is_dump
        and suspect.is_dump
        and len(set(has_modules)) == len(set(has_operators)) == 1
    ):
        if len(set(map(_places_operators, steps))) == 1:
            return steps
        return _operators(reference, True), _operators(suspect, True)
    dump_kinds = kinds[suspect.is_dump]
    if dump_kinds and dump_kinds.keys() <= {Kind.SAVED, Kind.SAVED_GRADIENT}:
        return _saved_values(reference), _saved_values(suspect)
    if all(has_modules):
        return _modules(reference), _modules(suspect)
    with_backward = reference.is_dump and suspect.is_dump
    return _operators(reference, with_backward), _operators(suspect, with_backward)


def _is_of_kernels(step: Step) -> bool:
    """A compiled graph has no calls of modules. Their edges are inferred, and match no others."""
    return step.is_dump and any(signature.overload for signature in step.tables.signatures)


def _places_operators(step: Step) -> bool:
    """Without construct.json, a dump does not say in which module an operator ran."""
    return any(
        call.module > 0 and step.signature(index).kind == Kind.OPERATOR
        for index, call in enumerate(step.calls)
    )


def _drop_incomparable_checksums(reference: Step, suspect: Step) -> None:
    steps = reference, suspect
    blind = [any(note.topic == "checksums" for note in step.notes) for step in steps]
    types = [
        {step.spec(value).dtype for value in range(len(step.values))}
        for step in steps
        if any(blind)
    ]
    if any(blind) and not (all(blind) and types[0] == types[1]):
        for step in steps:
            step.values = [replace(value, fingerprint=b"") for value in step.values]
            step.stored_columns = None


def _saved_values(step: Step) -> Step:
    kinds = (Kind.SAVED, Kind.SAVED_GRADIENT)
    return _reduced(step, lambda index: step.signature(index).kind in kinds, Origin.UNRECORDED)


def _modules(step: Step) -> Step:
    """A dump has nothing of the model's own call, nor of weights after their update."""
    calls, is_single = step.calls, sum(call.phase == Phase.INPUT for call in step.calls) == 1
    entered = Counter(
        call.module for i, call in enumerate(calls) if step.signature(i).kind == Kind.ENTER
    )
    has_operators = any(step.signature(i).kind == Kind.OPERATOR for i in range(len(calls)))

    def keeps(index: int) -> bool:
        call, kind = calls[index], step.signature(index).kind
        if kind == Kind.GRADIENT:  # a dump has each call's own, and a run their sum
            return is_single and entered[call.module] == 1 and (step.is_dump or has_operators)
        if kind == Kind.PARAMETER:
            return call.phase == Phase.PARAMETER
        return (kind in _EDGES and not call.flags) or kind == Kind.BOUNDARY_GRADIENT

    reduced = _reduced(step, keeps, Origin.EXTERNAL, unwind_gradients=not step.is_dump)
    for index, call in enumerate(reduced.calls):
        if reduced.is_root_call(index):
            _look_at(reduced, call, reduced.signature(index).kind, ())
    last = max((i for i in range(len(reduced.calls)) if reduced.is_root_call(i)), default=0)
    inner = [
        c for i, c in enumerate(reduced.calls[:last]) if reduced.signature(i).kind == Kind.EXIT
    ]
    if inner and reduced.signature(last).kind == Kind.EXIT:
        _look_at(reduced, reduced.calls[last], Kind.EXIT, inner[-1].inputs[:1])
    return reduced


def _operators(step: Step, with_backward: bool) -> Step:
    """One flat sequence. A dump's backward calls are not the framework's operators."""
    phases = (Phase.FORWARD, Phase.BACKWARD)[: 1 + with_backward]
    calls = step.calls
    reduced = _reduced(
        step,
        lambda i: step.signature(i).kind == Kind.OPERATOR and calls[i].phase in phases,
        Origin.UNRECORDED,
    )
    results = [
        call.outputs[0]
        for index, call in enumerate(reduced.calls)
        if reduced.signature(index).requires_grad and not reduced.signature(index).unread
        if call.phase == Phase.FORWARD
        and call.outputs
        and reduced.values[call.outputs[0]].fingerprint
        if "float" in reduced.spec(call.outputs[0]).dtype
    ]
    is_cut = step.is_dump and step.end is None  # its last scalar need not be the last loss
    if results and reduced.size(results[-1]) == 1 and not is_cut:
        reduced.calls.append(Call(NONE, Phase.FORWARD, NONE, NONE, NONE, ()))
        reduced.labels += [""] * bool(reduced.labels)
        _look_at(reduced, reduced.calls[-1], Kind.SAVED, (results[-1],))
    reduced.is_flat = True
    return reduced


def _look_at(step: Step, call: Call, kind: Kind, values: tuple[int, ...]) -> None:
    """The tables are this step's own copy."""
    step.tables.signatures.append(
        Signature(
            kind, "the loss" if kind == Kind.SAVED else "model", inputs=("result",) * len(values)
        )
    )
    call.signature, call.inputs = len(step.tables.signatures) - 1, values


def _reduced(
    step: Step, keeps: Callable[[int], bool], origin: Origin, unwind_gradients: bool = False
) -> Step:
    """`origin` is given to the values whose makers are left out."""
    kept = [index for index in range(len(step.calls)) if keeps(index)]
    numbers, producers = {old: new for new, old in enumerate(kept)}, step.producers()
    reduced = copy.copy(step)
    reduced.tables = replace(step.tables, signatures=list(step.tables.signatures))
    reduced.labels = [step.labels[index] for index in kept] if step.labels else []
    reduced.checks, reduced.transfers, reduced.shares, reduced.replicas = {}, [], [], []
    reduced.updates = []
    reduced.calls, reduced.values, reduced.stored_columns = [], list(step.values), None
    for index in kept:
        call = step.calls[index]
        inputs = call.inputs
        if unwind_gradients and step.signature(index).kind == Kind.GRADIENT:
            inputs = (_as_backward_left_it(step, producers, inputs[0]),)
        scope, forward = numbers.get(call.scope, NONE), numbers.get(call.forward, NONE)
        reduced.calls.append(replace(call, inputs=inputs, scope=scope, forward=forward))
    has_operators = any(call.outputs for call in reduced.calls)
    for value, record in enumerate(step.values):
        is_orphan = producers[value] != NONE and producers[value] not in numbers
        if is_orphan or not (has_operators or record.origin == Origin.CARRIED):
            reduced.values[value] = replace(record, origin=origin, sources=(), prior=NONE)
        if step.number and (record.prior != NONE or record.origin == Origin.CARRIED):
            reduced.values[value] = replace(record, origin=Origin.CARRIED, sources=(), prior=NONE)
    for call in reduced.calls if step.number else ():
        for value in call.inputs if call.phase == Phase.PARAMETER else ():
            reduced.values[value] = replace(
                step.values[value], origin=Origin.CARRIED, sources=(), prior=NONE
            )
    return reduced


def _as_backward_left_it(step: Step, producers: list[int], value: int) -> int:
    """A dump takes a gradient before it is reduced, unscaled or clipped."""
    while True:
        record, maker = step.values[value], producers[value]
        if maker == NONE and record.origin == Origin.REFRESHED and record.sources:
            value = record.sources[0]
            continue
        call = step.calls[maker]
        written = step.signature(maker).written if maker != NONE and call.forward == NONE else ()
        names = step.signature(maker).outputs
        slot = (
            written[min(call.outputs.index(value), len(written) - 1)] if written and names else NONE
        )
        if (
            slot == NONE
            or not step.values[call.inputs[slot]].fingerprint
            or step.size(call.inputs[slot]) != step.size(value)
        ):
            return value
        value = call.inputs[slot]
