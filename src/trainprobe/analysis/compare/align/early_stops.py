"""Tells a last step that the program did not finish from one that does less by mistake."""

import copy
from collections import Counter
from collections.abc import Sequence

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
    for side, name in enumerate(("reference", "suspect")):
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
    done, signatures, is_by_hand = Counter[str](), step.tables.signatures, False
    for call in step.calls:
        kind = signatures[call.signature].kind
        done["model calls"] += kind == Kind.ENTER and call.phase == Phase.INPUT
        done["update"] += kind == Kind.OPTIMIZER
        is_by_hand |= kind == Kind.OPERATOR and call.phase == Phase.OPTIMIZER
        if call.phase == Phase.BACKWARD and call.forward != NONE:
            done["backward pass"] = done["model calls"]
    done["update"] = done["update"] or is_by_hand
    return done
