"""Names what a resumed run has not restored."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from trainprobe.analysis.compare.align.persistent import persistent_tensors
from trainprobe.analysis.compare.batching.recognition import hold_the_same_data, inputs_of
from trainprobe.analysis.compare.differences import RUNS
from trainprobe.analysis.compare.measure.own_updates import counters, state_of
from trainprobe.analysis.compare.resuming.offset import Resumption
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.arguments import changed_settings
from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.graph.gradient_treatment import loss_factors
from trainprobe.numerics.distance import FLOOR, distance_between
from trainprobe.numerics.samples import elements
from trainprobe.schema.findings import Cause, Outcome
from trainprobe.schema.records import NONE, RANDOM, WEIGHT
from trainprobe.schema.run import bare_path

_ADVICE = {
    "the weights": "Load all of the model's state, and check that the checkpoint keeps its dtypes.",
    "the optimizer's state": "Save and load optimizer.state_dict().",
    "the schedule": "Save and load the scheduler's state_dict(), after the optimizer is built.",
    "the gradient scaler": "Save and load the scaler's state_dict().",
    "the average of the weights": "Save and load the averaged model's state_dict().",
    "the random state": "Save and load the generators' states, on every rank.",
    "the position in the data": "Save the sampler's state, or skip the batches that were seen.",
}
_OF_CAUSE = {
    Cause.WEIGHTS: "the weights",
    Cause.LOST_STATE: "the optimizer's state",
    Cause.UPDATE_RULE: "the optimizer's state",
    Cause.SETTING: "the schedule",
    Cause.RANDOM: "the random state",
    Cause.INPUT: "the position in the data",
}
Graphs = tuple[Graph, Graph]


class Unrestored(NamedTuple):
    what: str
    evidence: str
    call: int = NONE  # where it is a fault even if no value has differed yet
    cause: Cause = Cause.LOST_STATE


def with_unrestored(outcome: Outcome, resumption: Resumption) -> Outcome:
    runs, (theirs, ours) = resumption.runs, resumption.numbers
    note = f"the {RUNS[resumption.side]} resumes at step {resumption.numbers[1 - resumption.side]}"
    note += f" of the {RUNS[1 - resumption.side]}, by {resumption.how}"
    note += f". Steps have the suspect's numbers: its {ours} is the reference's {theirs}" * (
        theirs != ours
    )
    outcome = replace(outcome, notes=(note, *outcome.notes))
    culprit, shared = outcome.culprit, runs[0].processes.keys() & runs[1].processes.keys()
    if runs[0].world_size != runs[1].world_size:
        return outcome
    rank = culprit.rank if culprit and culprit.rank in shared else min(shared)
    processes = [run.processes[rank].unread() for run in runs]
    numbers = sorted(set(processes[0].step_numbers) & set(processes[1].step_numbers))[:2]
    steps = [
        (Graph(processes[0].step(n), Catalogue()), Graph(processes[1].step(n), Catalogue()))
        for n in numbers
    ]
    found = list(_unrestored(steps)) if steps else []
    for each in [x for x in found if x.call != NONE][:1]:
        # Other weights explain all that follows. Another loss scale is excused, or
        # blamed where it is applied.
        if (
            culprit is None
            or culprit.kind in (Cause.OPERATOR, Cause.FACTOR)
            or (each.cause == Cause.WEIGHTS and culprit.kind != Cause.WEIGHTS)
        ):
            culprit = make_culprit(steps[0][1], each.call, each.cause, each.evidence)
            culprit = replace(culprit, advice=_ADVICE[each.what])
            outcome = replace(outcome, status="diverged")
    if culprit is None or not found or culprit.step > numbers[-1]:
        return replace(outcome, culprit=culprit)
    named = [each.what for each in found if each.what == _OF_CAUSE.get(Cause(culprit.kind))]
    details = [
        f"not restored: {each.what}" + f" ({each.evidence})" * (each.evidence != culprit.reason)
        for each in found
    ]
    advice = _ADVICE[named[0]] if named else culprit.advice
    return replace(
        outcome, culprit=replace(culprit, details=(*details, *culprit.details), advice=advice)
    )


def _unrestored(steps: list[Graphs]) -> Iterator[Unrestored]:
    first = steps[0]
    yield from _weights(first)
    yield from _optimizer_state(first)
    for number, graphs in enumerate(steps):
        calls = zip(*(graph.by_kind[kinds.OPTIMIZER] for graph in graphs), strict=False)
        settings = ((graphs[0].ops[a].signature, graphs[1].ops[b].signature) for a, b in calls)
        changes = [
            x for a, b in settings for x in changed_settings(a.arguments, b.arguments, False)
        ]
        if rates := [each for each in changes if each.gap > FLOOR and each.name.endswith(".lr")]:
            yield Unrestored("the schedule", "a step later, " * number + rates[0].describe())
            break
    yield from _scaler(first)
    yield from _average(first)
    states = [graph.step.end.generators if graph.step.end else {} for graph in first]
    others = [name for name, state in states[1].items() if states[0].get(name, state) != state]
    # Python's and NumPy's are seeded by chance in most programs, which never use them.
    draws = first[1].calls_where(lambda op: op.signature.traits & RANDOM)
    if names := [name for name in others if name.startswith("torch") and draws]:
        yield Unrestored("the random state", f"the generator of {names[0]} is in another state")
    digests = [[each.digest for each in inputs_of(graph)][:1] for graph in first]
    if digests[0] != digests[1] and not hold_the_same_data(first):
        yield Unrestored("the position in the data", "the first batch is another one")


def _weights(graphs: Graphs) -> Iterator[Unrestored]:
    """Only where others have their very bits, so that the runs have not just drifted apart."""
    listed = [
        {
            (
                graph.step.tables.modules[graph.calls[c].module].model,
                bare_path(graph.qualified_name(c)),
            ): c
            for c in (*graph.weights, *graph.by_kind[kinds.BUFFER])
            if graph.calls[c].phase == phases.PARAMETER and graph.calls[c].module != NONE
        }
        for graph in graphs
    ]
    learning = {graphs[1].qualified_name(call) for call in graphs[1].by_kind[kinds.GRADIENT]}
    same, others = 0, []
    for name, call in listed[1].items():
        if name in listed[0]:
            a, b = graphs[0].calls[listed[0][name]].inputs[0], graphs[1].calls[call].inputs[0]
            theirs, ours = graphs[0].elements[a], graphs[1].elements[b]
            if (theirs.dtype, theirs.shape) == (ours.dtype, ours.shape):
                is_same = graphs[0].hashes[a] == graphs[1].hashes[b]
                same += is_same and graphs[1].qualified_name(call) in learning
                others += [] if is_same else [call]
    if others and 2 * same > len(learning):
        more = f" and {len(others) - 1:,} more differ" if len(others) > 1 else " differs"
        evidence = f"{graphs[1].qualified_name(others[0])}{more}, while the other weights are equal"
        yield Unrestored("the weights", evidence, others[0], Cause.WEIGHTS)


def _optimizer_state(graphs: Graphs) -> Iterator[Unrestored]:
    for theirs, ours in zip(*(graph.step.updates for graph in graphs), strict=False):
        if not all(WEIGHT in each.before for each in (theirs, ours)):
            continue
        filled = [
            [name for name, x in state_of(each.before).items() if any(x.elements)]
            for each in (theirs, ours)
        ]
        counts = [
            [elements(x)[0] for x in counters(each.before).values()] for each in (theirs, ours)
        ]
        if bool(filled[0]) != bool(filled[1]):
            yield Unrestored("the optimizer's state", f"it is empty in the {RUNS[bool(filled[0])]}")
        elif all(counts) and counts[0][0] != counts[1][0]:
            evidence = (
                f"it has counted {counts[1][0]:g} steps, and the reference's {counts[0][0]:g}"
            )
            yield Unrestored("the optimizer's state", evidence)
        else:
            continue
        return


def _average(graphs: Graphs) -> Iterator[Unrestored]:
    """Of an average that no recorded model holds, where the step has given equal weights."""
    tensors = [{each.name: each for each in persistent_tensors(graph)} for graph in graphs]

    def distance(name: str) -> float:
        values = [
            (g, own[name].value) for g, own in zip(graphs, tensors, strict=True) if name in own
        ]
        found = [graph.fingerprint(value) for graph, value in values if graph.hashes[value]]
        return distance_between(*found) if len(found) == 2 else math.nan

    for name, ours in tensors[1].items():
        if ours.listing != NONE or ours.follows == NONE or ours.weight:
            continue
        if graphs[1].ops[ours.follows].kind != kinds.PARAMETER:
            continue
        weight = graphs[1].qualified_name(ours.follows)
        if distance(weight) == 0 and distance(name) > FLOOR:
            evidence = f"{name} differs, while that weight is equal"
            yield Unrestored("the average of the weights", evidence, ours.call)
            return


def _scaler(graphs: Graphs) -> Iterator[Unrestored]:
    if not all(graph.step.end and graph.step.end.scaled for graph in graphs):
        return
    theirs, ours = (loss_factors(graph)[:1] for graph in graphs)
    if theirs and ours and theirs[0][1] != ours[0][1]:
        evidence = f"the loss scale is {ours[0][1]:g} here and {theirs[0][1]:g} in the reference"
        yield Unrestored("the gradient scaler", evidence, ours[0][0])
        return
    counts = [list(_steps_since_growth(graph)) for graph in graphs]
    if all(counts) and counts[0][0][1] != counts[1][0][1]:
        evidence = (
            f"the scaler has counted {counts[1][0][1]:g} steps towards its next growth, and the "
            f"reference's {counts[0][0][1]:g}"
        )
        yield Unrestored("the gradient scaler", evidence, counts[1][0][0])


def _steps_since_growth(graph: Graph) -> Iterator[tuple[int, float]]:
    for call in graph.calls_where(lambda op: "growth_tracker" in op.signature.inputs):
        slot = graph.ops[call].signature.inputs.index("growth_tracker")
        if found := graph.statistics(graph.calls[call].inputs[slot]):
            yield call, found[1]
