"""Compares the tokens that one run has generated with the same tokens as it trains on them."""

from collections import Counter

from trainprobe.analysis.compare.batching.judgement import Judgement
from trainprobe.analysis.compare.batching.paired_rows import PairedRows
from trainprobe.analysis.compare.batching.sequences import Batches, sequences_of
from trainprobe.analysis.compare.batching.steps import least_roundoff, versions
from trainprobe.analysis.compare.batching.tokens import judge_tokens
from trainprobe.analysis.compare.batching.weights import weights_culprit, weights_of
from trainprobe.analysis.graph.dataflow import Graph


class Rollouts:
    """Fed one rank's steps in order."""

    def __init__(self) -> None:
        self._before: list[set[int]] = [set(), set()]  # hashes of both models' weights

    def add(self, graph: Graph) -> Judgement | None:
        """None if the step lacks a rollout, or a pass over whole sequences."""
        if not all(batches := training_and_rollout(graph)):
            return None
        graphs = graph, graph
        tokens = PairedRows(graphs, batches)
        models = [{_model(graph, each) for each in own} for own in batches]
        weights = Judgement()
        if models[0] != models[1]:
            weights = self._left_behind(graph, models) or versions(graphs, tokens)
        # Weights are listed as the step begins, and may have been copied since.
        if weights.culprit and batches[1][0] < batches[0][0]:
            return weights
        judgement = judge_tokens(tokens, least_roundoff(graphs), may_lack=True)
        judgement.notes += weights.notes
        return weights if weights.culprit and not judgement.agrees else judgement

    def _left_behind(self, graph: Graph, models: list[set[int]]) -> Judgement | None:
        """A cast hides a small update, but not that the copy has stayed as it was."""
        weights = [weights_of(graph, each) for each in models]
        before, self._before = self._before, [{x.found.hash for x in own} for own in weights]
        is_large = sum(each.size for each in weights[1]) > 10_000  # so that some bit must flip
        if is_large and before[0] != self._before[0] and before[1] == self._before[1]:
            reason = "the trained weights have changed since the last rollout, and these have not"
            return Judgement(weights_culprit(graph, weights[1][0].call, reason))
        return None


def _model(graph: Graph, batch: int) -> int:
    return graph.step.tables.modules[graph.step.tokens[batch].module].model


def training_and_rollout(graph: Graph) -> tuple[list[int], list[int]]:
    """A rollout is the calls that go on from a cache, with those that filled it. Without any, it
    is the calls of another model."""
    records = dict(enumerate(graph.step.tokens))
    untrained = {index: each for index, each in records.items() if not each.is_trained}
    rollout: list[int] = []
    if untrained:
        batches = Batches(untrained, {index: _model(graph, index) for index in untrained})
        own = sequences_of([batches, batches])[0]
        decoding = set(own.batch[own.is_continued].tolist())
        models = Counter(_model(graph, index) for index in decoding)
        for model, _ in models.most_common(1):
            calls = [index for index in untrained if _model(graph, index) == model]
            following = zip(calls, [*calls[1:], calls[-1]], strict=True)
            rollout = [index for index, after in following if {index, after} & decoding]
    others = [index for index in records if index not in set(rollout)]
    training = [index for index in others if records[index].is_trained] or others
    training = [each for each in training if _model(graph, each) == _model(graph, training[0])]
    if not rollout and training:
        rollout = [
            index for index in untrained if _model(graph, index) != _model(graph, training[0])
        ]
    return training, rollout
