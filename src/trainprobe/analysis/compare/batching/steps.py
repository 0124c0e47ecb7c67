"""Judges the forward and backward passes of two steps that were batched differently."""

from typing import NamedTuple

from trainprobe.analysis.compare.batching.gradients import PER_TOKEN, GradientComparison
from trainprobe.analysis.compare.batching.judgement import Judgement
from trainprobe.analysis.compare.batching.paired_rows import PairedRows
from trainprobe.analysis.compare.batching.recognition import has_other_order, has_other_shapes
from trainprobe.analysis.compare.batching.sensitivity import drift_of
from trainprobe.analysis.compare.batching.tokens import judge_tokens
from trainprobe.analysis.compare.batching.weights import judge_versions, weights_of
from trainprobe.analysis.compare.differences import RUNS
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.records import GUEST, OTHER_THREAD


class Rebatched(NamedTuple):
    judgement: Judgement
    has_updates: bool  # what is left of the steps can be compared call by call


def judge_batches(
    graphs: tuple[Graph, Graph], modules: dict[int, int], are_whole: bool
) -> Rebatched | None:
    """None if the steps are to be compared call by call. `modules` gives the reference's module
    for each of the suspect's."""
    if any(graph.step.is_dump for graph in graphs):
        return None
    has_rows = all(graph.step.tokens for graph in graphs)
    notes = [note for graph in graphs for note in graph.step.notes]
    if has_rows and any(note.text == OTHER_THREAD for note in notes):
        return Rebatched(Judgement(gaps=["two threads have called models at the same time"]), False)
    has_guest = has_rows and any(note.topic == GUEST for note in notes)
    is_reshaped = has_guest or has_other_shapes(graphs, has_rows)
    if not (is_reshaped or has_other_order(graphs)):
        return None
    if not are_whole:
        gap = "the data is batched differently, and one of the runs has not finished the step"
        return Rebatched(Judgement(gaps=[gap]), False) if is_reshaped else None
    gradients = GradientComparison(graphs, _listed_alike(graphs, modules, kinds.GRADIENT))
    trains = [_trains(graph) for graph in graphs]
    drift = drift_of(graphs, _listed_alike(graphs, modules, kinds.PARAMETER))
    entering = max(drift.overall, least_roundoff(graphs))
    total, is_one_engine = Judgement(), True
    if has_rows:
        tokens = PairedRows(graphs, [range(len(graph.step.tokens)) for graph in graphs])
        is_rollout = tokens.decodes and not all(trains)
        is_one_engine = tokens.names_agree and not (is_rollout and any(trains))
        if not (is_one_engine or all(trains)):
            total = versions(graphs, tokens)
        if total.culprit is None:
            _add(total, judge_tokens(tokens, entering, drift))
        if trains[0] != trains[1] and not (is_rollout or not tokens.names_agree):
            total.gaps.append(f"only the {RUNS[trains[1]]} has a backward pass")
    if all(trains) and len(gradients) and total.agrees and not gradients.has_overflowed:
        _add(total, gradients.judge(max(entering, total.error), has_rows))
    elif not has_rows and not (all(trains) and len(gradients)):
        what = "there are no gradients to judge it by"
        total.gaps.append(f"the data is batched differently, and {what}. {PER_TOKEN}")
    if not (is_reshaped or has_rows or (total.agrees and total.compared)):
        return None  # the order may be the very fault
    total.gaps += _saved_values(graphs)
    how = "rows were matched by token" if has_rows else "it was judged by gradients and updates"
    total.notes[:0] = [f"the data is batched differently, so {how}"] * bool(
        total.compared or has_rows
    )
    return Rebatched(total, all(trains) or (is_one_engine and not any(trains)))


def versions(graphs: tuple[Graph, Graph], tokens: PairedRows) -> Judgement:
    """Of the models that were given the tokens."""
    weights = [
        weights_of(g, {g.step.tables.modules[x.module].model for x in own.batches.values()})
        for g, own in zip(graphs, tokens.sides, strict=True)
    ]
    return judge_versions(graphs, weights)


def least_roundoff(graphs: tuple[Graph, Graph]) -> float:
    return max(max(roundoff(each.working_dtype), each.tf32_roundoff) for each in graphs)


def _add(total: Judgement, more: Judgement) -> None:
    total.culprit = total.culprit or more.culprit
    total.gaps += more.gaps
    total.notes += more.notes
    total.compared |= more.compared
    total.agreeing += more.agreeing
    total.error = total.error or more.error
    total.followed = total.followed or more.followed


def _trains(graph: Graph) -> bool:
    """Weights keep their last gradients through an evaluation."""
    tracked = (graph.ops[call].signature.requires_grad for call in graph.by_kind[kinds.EXIT])
    return bool(graph.by_kind[kinds.GRADIENT]) and (
        bool(graph.by_kind[kinds.OPTIMIZER]) or not graph.says_what_learns or any(tracked)
    )


def _listed_alike(
    graphs: tuple[Graph, Graph], modules: dict[int, int], kind: int
) -> list[tuple[int, int]]:
    reference, suspect = graphs
    theirs, ours = (g.weights if kind == kinds.PARAMETER else g.by_kind[kind] for g in graphs)
    named = {(reference.calls[call].module, reference.ops[call].name): call for call in theirs}
    found = {}
    for call in ours:
        module = suspect.calls[call].module
        key = modules.get(module, module if module < 0 else -2), suspect.ops[call].name
        if key in named:
            values = reference.calls[named[key]].inputs[0], suspect.calls[call].inputs[0]
            if reference.elements[values[0]].shape == suspect.elements[values[1]].shape:
                found[key] = named[key], call
    return list(found.values())


def _saved_values(graphs: tuple[Graph, Graph]) -> list[str]:
    names = [graph.ops[call].name for graph in graphs for call in graph.by_kind[kinds.SAVED]]
    return [
        f"the saved value {name!r} was not compared, since the data is batched differently. "
        "Compare it with --saved-values"
        for name in names[:1]
    ]
