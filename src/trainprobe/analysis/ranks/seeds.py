"""Tells whether ranks share random numbers or batches in one run, and not in the other."""

from msgspec.structs import replace

from trainprobe.analysis.graph.culprits import ADVICE
from trainprobe.analysis.ranks.sets import mask_of, named
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import NONE, RANDOM, Phase
from trainprobe.schema.run import Run, Step

_MOST_RANKS = 8  # each costs the reading of a step in both runs
_FEWEST = 32  # elements: two masks agree once in 200,000 times at a rate of 0.2
_SPLIT_THE_DATA = "Give each rank its own part of the data, as a DistributedSampler does."
_SEED_ALIKE = "Give one seed to the ranks that share this tensor, as the reference does."


def with_seeds_of_ranks(culprit: Culprit, reference: Run, suspect: Run) -> Culprit:
    """A culprit with other random numbers or another batch, and the reason if ranks show it."""
    is_draw = (culprit.kind, culprit.phase) == (Cause.RANDOM, "forward")
    if culprit.call == NONE or not (is_draw or culprit.phase == "input"):
        return culprit
    shared = reference.processes.keys() & suspect.processes.keys()
    ranks = sorted(shared - {culprit.rank})[:_MOST_RANKS]
    theirs, ours = (_ranks_that_draw_alike(run, culprit, ranks) for run in (reference, suspect))
    if not is_draw:
        if alike := ours - theirs:
            same = f"it is the same on {named(mask_of(alike))}, and in the reference it is not"
            return replace(culprit, details=(same, *culprit.details), advice=_SPLIT_THE_DATA)
    elif alike := ours - theirs:
        reason = f"draws the same random numbers as on {named(mask_of(alike))}"
        reason += ", while in the reference they draw their own"
        advice = ADVICE[Cause.EQUAL_SEEDS]
        return replace(culprit, kind=Cause.EQUAL_SEEDS.value, reason=reason, advice=advice)
    elif apart := theirs - ours:
        reason = f"draws other random numbers than on {named(mask_of(apart))}"
        reason += ", while in the reference they draw the same"
        return replace(culprit, reason=reason, advice=_SEED_ALIKE)
    return culprit


def _ranks_that_draw_alike(run: Run, culprit: Culprit, ranks: list[int]) -> set[int]:
    def draws(rank: int) -> set[bytes]:
        has_step = culprit.step in run.processes[rank].unread().step_numbers
        return _draws(run.step(rank, culprit.step), culprit) if has_step else set()

    own = draws(culprit.rank) if ranks else set()
    return {rank for rank in ranks if own & draws(rank)}


def _draws(step: Step, culprit: Culprit) -> set[bytes]:
    """The hashes of the batches, or of an operator's results unless they may agree by chance."""
    found = set()
    for index, call in enumerate(step.calls):
        signature = step.signature(index)
        if culprit.phase == "input":
            values = call.inputs if call.phase == Phase.INPUT else ()
            found.add(b"".join(step.values[value].fingerprint[:8] for value in values))
        elif signature.traits & RANDOM and signature.name == culprit.op:
            large = (value for value in call.outputs if step.size(value) >= _FEWEST)
            found.update(step.values[value].fingerprint[:8] for value in large)
    return set(filter(any, found))
