"""Tells a last step that the program did not finish from one that does less by mistake."""

import copy
from collections import Counter
from collections.abc import Sequence

import numpy as np

from trainprobe.analysis.compare.differences import RUNS
from trainprobe.schema.records import NONE, Kind, Phase
from trainprobe.schema.run import Step

_STAGES = "model calls", "backward pass", "update"


def cut_where_stopped(
    reference: Step, suspect: Step, earlier_updates: Sequence[int]
) -> tuple[Step, Step, list[str]]:
    """Both steps, of which one that stopped early is marked as cut short, and the gap.

    `earlier_updates` counts the optimizers' steps of each run in the step before.
    """
    steps, gaps = [reference, suspect], []
    if not (reference.end and suspect.end and (reference.end.closed or suspect.end.closed)):
        return reference, suspect, []
    closed, done = [reference.end.closed, suspect.end.closed], [_progress(step) for step in steps]
    for side, name in enumerate(RUNS):
        own, other = done[side], done[1 - side]
        # If both end here, one that has updated its weights as often as before has finished.
        has_finished = own["update"] >= max(earlier_updates[side], 1)
        is_behind = own < other and not (closed[1 - side] and has_finished)
        if closed[side] and is_behind:
            missing = next(stage for stage in _STAGES if own[stage] < other[stage])
            gaps.append(
                f"the {name} ends in step {suspect.number} without the other run's {missing}: "
                "it may have stopped early"
            )
            steps[side] = copy.copy(steps[side])
            steps[side].end = None
    return steps[0], steps[1], gaps


def _progress(step: Step) -> Counter[str]:
    columns, signatures = step.columns(), step.tables.signatures
    used, places = np.unique(columns.signature, return_inverse=True)
    kind = np.array([signatures[index].kind for index in used.tolist()], np.int8)[places]
    model_calls = (kind == Kind.ENTER) & (columns.phase == Phase.INPUT)
    backward = np.flatnonzero((columns.phase == Phase.BACKWARD) & (columns.forward != NONE))
    is_by_hand = ((kind == Kind.OPERATOR) & (columns.phase == Phase.OPTIMIZER)).any()
    differentiated = model_calls[: backward[-1] if len(backward) else 0]
    counts = model_calls.sum(), differentiated.sum(), (kind == Kind.OPTIMIZER).sum() or is_by_hand
    return Counter(dict(zip(_STAGES, map(int, counts), strict=True)))
