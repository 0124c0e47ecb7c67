"""The results of a step in both runs: all that a pass has to rest on."""

from collections.abc import Iterator, Sequence
from enum import Enum
from functools import lru_cache

import numpy as np
from msgspec import Struct

from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.culprits import call_name
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.op_info import paired_outputs
from trainprobe.schema.records import NONE

LOSS = "the loss"
_LOOKS_AT_RESULTS = (kinds.GRADIENT, kinds.SAVED, kinds.SAVED_GRADIENT)


class ResultKind(Enum):
    INPUT = "input"  # no result, but results can be compared only if the inputs agree
    OUTPUT = "output"  # also a loss or a buffer: whatever the forward pass leaves
    SAVED = "saved value"
    GRADIENT = "gradient"
    WEIGHT = "weight"  # also a moving average of one
    STATE = "optimizer state"


class Result(Struct, frozen=True, gc=False):
    kind: ResultKind
    name: str
    values: Pair
    calls: Pair
    start: Pair | None = None  # of a weight: its values as the step began
    weight: str = ""  # the one that a gradient or an optimizer's state belongs to


def listed_results(graphs: tuple[Graph, Graph], partner: Sequence[int]) -> Iterator[Result]:
    """The models' inputs and outputs, the losses, the gradients and the saved values."""
    suspect, last_output = graphs[1], None
    scope = suspect.columns.scope
    is_outermost = (scope == NONE) | (scope[scope] == NONE)
    is_wanted = (
        suspect.by_call(lambda op: op.kind in (kinds.ENTER, kinds.EXIT), bool) & is_outermost
    )
    is_wanted |= suspect.by_call(
        lambda op: op.kind in _LOOKS_AT_RESULTS or op.name == "ones_like", bool
    )
    for index in np.flatnonzero(is_wanted).data:
        if (other := partner[index]) == NONE:
            continue
        calls, op = (other, index), suspect.ops[index]
        if op.kind == kinds.OPERATOR:
            # One backward pass for each micro-batch starts from other losses than one for all.
            is_same_loss = graphs[0].backward_passes == suspect.backward_passes
            if is_same_loss and (values := losses_of(graphs, calls)):
                if graphs[0].hashes[values[0]] and suspect.hashes[values[1]]:
                    yield Result(ResultKind.OUTPUT, LOSS, values, calls)
        elif (is_root := suspect.step.is_root_call(index)) or op.kind in _LOOKS_AT_RESULTS:
            for values in value_pairs(graphs, calls, is_root):
                # An output that is fed back has a tighter limit than an input, unless it is tokens.
                is_fed_back = op.kind == kinds.ENTER and values == last_output
                if not (is_fed_back and suspect.elements[values[1]].is_float):
                    yield _result(suspect, calls, values)
                last_output = values if op.kind == kinds.EXIT else None
    yield from _evaluation_results(graphs, partner)


def losses_of(graphs: tuple[Graph, Graph], calls: Pair) -> Pair | None:
    """Backward starts from `ones_like(loss)`, which is the only call that touches the loss."""
    theirs, ours = graphs[0].calls[calls[0]], graphs[1].calls[calls[1]]
    if theirs.inputs and ours.inputs and ours.module == NONE:
        if graphs[1].elements[ours.inputs[0]].size == 1 and not all(map(_is_freed, graphs, calls)):
            return theirs.inputs[0], ours.inputs[0]
    return None


def _is_freed(graph: Graph, start: int) -> bool:
    """A pipeline frees a stage's output before backward, and may scale what is left of it."""
    loss = graph.calls[start].inputs[0]
    return any(map(graph.is_garbage, (loss, *graph.parents(loss)))) and not graph.from_model[loss]


def value_pairs(graphs: tuple[Graph, Graph], calls: Pair, is_root: bool) -> list[Pair]:
    """The tensors that two calls look at. Positions and names change with refactoring, so those
    that do not pair by name go by their size."""
    reference, suspect = graphs
    lefts, rights = reference.calls[calls[0]].inputs, suspect.calls[calls[1]].inputs
    names = reference.ops[calls[0]].signature.inputs, suspect.ops[calls[1]].signature.inputs

    def form(side: int, value: int) -> tuple[int, bool]:
        return graphs[side].elements[value].size, graphs[side].elements[value].is_float

    if len(rights) == 1 and names[0] == names[1]:
        is_whole = not (reference.step.is_dump or suspect.step.is_dump)
        is_named = is_whole and suspect.ops[calls[1]].kind in (kinds.PARAMETER, kinds.GRADIENT)
        if is_named or form(0, lefts[0]) == form(1, rights[0]):
            return [(lefts[0], rights[0])]
    left, right = dict(zip(names[0], lefts, strict=True)), dict(zip(names[1], rights, strict=True))
    # Between inner modules, one name may carry a mask of flags here and of fills there.
    pairs = [
        (left.pop(name), right.pop(name))
        for name in list(right)
        if name in left and (is_root or form(0, left[name]) == form(1, right[name]))
    ]
    for b in right.values():
        alike = [a for a in left.values() if form(0, a) == form(1, b)]
        if len(alike) == 1 and sum(form(1, other) == form(1, b) for other in right.values()) == 1:
            pairs.append((alike[0], b))
    return pairs


def _result(suspect: Graph, calls: Pair, values: Pair) -> Result:
    call, op = suspect.calls[calls[1]], suspect.ops[calls[1]]
    if op.kind == kinds.GRADIENT:
        weight = suspect.qualified_name(calls[1])
        return Result(ResultKind.GRADIENT, f"the gradient of {weight}", values, calls, None, weight)
    if op.kind in _LOOKS_AT_RESULTS:
        return Result(ResultKind.SAVED, repr(call_name(suspect, calls[1])), values, calls)
    kind = ResultKind.INPUT if op.kind == kinds.ENTER else ResultKind.OUTPUT
    name = op.signature.inputs[call.inputs.index(values[1])]
    return Result(kind, _edge_name(kind, name, suspect.step.module_path(calls[1])), values, calls)


@lru_cache(maxsize=256)  # generation calls one model very often
def _edge_name(kind: ResultKind, name: str, module: str) -> str:
    return f"the {kind.value} {name!r} of {module or 'the model'}"


def _evaluation_results(graphs: tuple[Graph, Graph], partner: Sequence[int]) -> Iterator[Result]:
    """What a step without a backward pass computes from its models' outputs, such as a loss.

    Metrics that count discrete choices are left out: the outputs that they come from are results.
    """
    reference, suspect = graphs
    if suspect.has_backward:
        return
    is_outside = (suspect.columns.module == NONE) & (suspect.columns.phase == phases.FORWARD)
    outside = (i for i in np.flatnonzero(is_outside).data if suspect.ops[i].kind == kinds.OPERATOR)
    counts_choices = bytearray(len(suspect.values))
    for index in outside:
        call = suspect.calls[index]
        reads_choice = any(counts_choices[value] for value in call.inputs)
        for value in call.outputs:
            is_choice = suspect.from_model[value] and not suspect.elements[value].is_float
            counts_choices[value] = reads_choice or is_choice
        if partner[index] != NONE and call.outputs and reference.calls[partner[index]].outputs:
            items = reference.ops[partner[index]].items[0], suspect.ops[index].items[0]
            (left, _), (right, _) = next(iter(paired_outputs(*items)), ((0, ""), (0, "")))
            a, b = reference.calls[partner[index]].outputs[left], call.outputs[right]
            is_last = not (suspect.used[b] or reference.used[a] or counts_choices[b])
            if is_last and suspect.from_model[b] and suspect.hashes[b] and reference.hashes[a]:
                name = f"the result of {suspect.ops[index].signature.name}"
                yield Result(ResultKind.OUTPUT, name, (a, b), (partner[index], index))
