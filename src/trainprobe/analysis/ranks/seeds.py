"""Tells whether ranks draw equal random numbers in one run, and their own in the other."""

from msgspec.structs import replace

from trainprobe.analysis.graph.culprits import ADVICE
from trainprobe.analysis.ranks.sets import mask_of, named
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import NONE, RANDOM
from trainprobe.schema.run import Run, Step

_MOST_RANKS = 8  # each costs the reading of a step in both runs
_FEWEST = 32  # elements: two masks agree once in 200,000 times at a rate of 0.2
_SEED_ALIKE = "Give one seed to the ranks that share this tensor, as the reference does."


def with_seeds_of_ranks(culprit: Culprit, reference: Run, suspect: Run) -> Culprit:
    """A culprit that draws other numbers than the reference's, with the reason if ranks show it."""
    if culprit.kind != Cause.RANDOM or culprit.call == NONE or culprit.phase != "forward":
        return culprit
    shared = reference.processes.keys() & suspect.processes.keys()
    ranks = sorted(shared - {culprit.rank})[:_MOST_RANKS]
    theirs, ours = (_ranks_that_draw_alike(run, culprit, ranks) for run in (reference, suspect))
    if alike := ours - theirs:
        reason = f"draws the same random numbers as on {named(mask_of(alike))}"
        reason += ", while in the reference they draw their own"
        advice = ADVICE[Cause.EQUAL_SEEDS]
        return replace(culprit, kind=Cause.EQUAL_SEEDS.value, reason=reason, advice=advice)
    if apart := theirs - ours:
        reason = f"draws other random numbers than on {named(mask_of(apart))}"
        reason += ", while in the reference they draw the same"
        return replace(culprit, reason=reason, advice=_SEED_ALIKE)
    return culprit


def _ranks_that_draw_alike(run: Run, culprit: Culprit, ranks: list[int]) -> set[int]:
    def draws(rank: int) -> set[bytes]:
        has_step = culprit.step in run.processes[rank].unread().step_numbers
        return _draws(run.step(rank, culprit.step), culprit.op) if has_step else set()

    own = draws(culprit.rank) if ranks else set()
    return {rank for rank in ranks if own & draws(rank)}


def _draws(step: Step, op: str) -> set[bytes]:
    """The hashes of an operator's results, but for those so small that they agree by chance."""
    signatures = map(step.signature, range(len(step.calls)))
    calls = (i for i, each in enumerate(signatures) if each.traits & RANDOM and each.name == op)
    values = (v for call in calls for v in step.calls[call].outputs if step.size(v) >= _FEWEST)
    return {digest for v in values if any(digest := step.values[v].fingerprint[:8])}
