"""The results of a step in both runs: all that a pass has to rest on."""

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.records import NONE

LOSS = "the loss"


class ResultKind(Enum):
    INPUT = "input"  # no result, but results can be compared only if the inputs agree
    OUTPUT = "output"  # also a loss or a buffer: whatever the forward pass leaves
    SAVED = "saved value"
    GRADIENT = "gradient"
    WEIGHT = "weight"  # also a moving average of one
    STATE = "optimizer state"


class Result(NamedTuple):
    kind: ResultKind
    name: str
    values: tuple[int, int]  # the reference's and the suspect's, here and below
    calls: tuple[int, int]
    start: tuple[int, int] | None = None  # of a weight: its values as the step began
    weight: str = ""  # the one that a gradient or an optimizer's state belongs to


def evaluation_results(graphs: tuple[Graph, Graph], partner: list[int]) -> Iterator[Result]:
    """What a step without a backward pass computes from its models' outputs, such as a loss.

    Metrics that count discrete choices are left out: the outputs that they come from are results.
    """
    reference, suspect = graphs
    if suspect.has_backward:
        return
    outside = [
        index
        for index in suspect.by_kind[kinds.OPERATOR]
        if suspect.calls[index].module == NONE and suspect.calls[index].phase == phases.FORWARD
    ]
    counts_choices = bytearray(len(suspect.values))
    for index in outside:
        call = suspect.calls[index]
        reads_choice = any(counts_choices[value] for value in call.inputs)
        for value in call.outputs:
            is_choice = suspect.from_model[value] and not suspect.elements[value].is_float
            counts_choices[value] = reads_choice or is_choice
        if partner[index] != NONE and call.outputs and reference.calls[partner[index]].outputs:
            a, b = reference.calls[partner[index]].outputs[0], call.outputs[0]
            is_last = not (suspect.used[b] or reference.used[a] or counts_choices[b])
            if is_last and suspect.from_model[b] and suspect.hashes[b] and reference.hashes[a]:
                name = f"the result of {suspect.roles[index].signature.name}"
                yield Result(ResultKind.OUTPUT, name, (a, b), (partner[index], index))
