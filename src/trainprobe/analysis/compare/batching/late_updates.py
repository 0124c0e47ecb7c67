"""Recognises a step in which one run goes on to more batches, where the other updates."""

from typing import NamedTuple

from msgspec.structs import replace

from trainprobe.analysis.compare.batching.recognition import are_the_same, inputs_of
from trainprobe.analysis.compare.differences import RUNS
from trainprobe.analysis.compare.explain.report import Finding
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.findings import Cause, Culprit

_OF_THE_UPDATE = (Cause.SETTING, Cause.UPDATE_RULE, Cause.LOST_STATE, Cause.LOST_UPDATES)
_ADVICE = "Look for an optimizer.step() that only one run skips, or for more micro-batches."


class LateUpdate(NamedTuple):
    """It is no finding on its own: the further passes may leave the update as it is."""

    culprit: Culprit
    parting: int  # the suspect's first call after the passes that both runs make

    def explains(self, finding: Finding) -> bool:
        """It changes this step's gradients and statistics, and the next step's batch."""
        culprit = finding.culprit
        if culprit.step == self.culprit.step:
            return finding.shown >= self.parting and culprit.kind not in _OF_THE_UPDATE
        return culprit.step == self.culprit.step + 1 and culprit.kind == Cause.INPUT


def late_update(graphs: tuple[Graph, Graph]) -> LateUpdate | None:
    updates = [min(graph.by_kind[kinds.OPTIMIZER], default=0) for graph in graphs]
    inputs = [
        [each for each in inputs_of(graph) if each.is_trained and each.call < update]
        for graph, update in zip(graphs, updates, strict=True)
    ]
    shared, side = min(map(len, inputs)), int(len(inputs[1]) > len(inputs[0]))
    if not 0 < shared < len(inputs[side]) or not all(map(are_the_same, *inputs)):
        return None
    last, further = inputs[side][shared - 1 : shared + 1]
    between = (graphs[side].calls[call].phase for call in range(last.call, further.call))
    # The same batch again is a second pass of one update, as in sharpness-aware training.
    if phases.BACKWARD not in between or further.digest == last.digest:
        return None
    suspect = graphs[1]
    reason = f"after this pass the {RUNS[1 - side]} updates its weights, "
    reason += f"while the {RUNS[side]} goes on to another batch"
    culprit = make_culprit(
        suspect, inputs[1][shared - 1].call, Cause.ACCUMULATION, reason, phases.OPTIMIZER
    )
    parting = further.call if side else min(suspect.by_kind[kinds.GRADIENT], default=updates[1])
    return LateUpdate(replace(culprit, advice=_ADVICE), parting)
