"""Chooses among what the twins, the clipping and the weights' history show in one step."""

from itertools import takewhile

from trainprobe.analysis.compare.explain.report import Finding
from trainprobe.analysis.compare.rank import RankResult
from trainprobe.analysis.layouts.blame import Blame
from trainprobe.analysis.layouts.clipping import wrong_clip
from trainprobe.analysis.layouts.pairing import Pairing, has_other_tokens
from trainprobe.analysis.layouts.stages import WholeModel
from trainprobe.analysis.layouts.twins import Twins
from trainprobe.analysis.layouts.updates import WeightHistory
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import Kind, Phase
from trainprobe.schema.run import Run


class FirstCause:
    def __init__(self, runs: tuple[Run, Run], twins: Twins) -> None:
        self._runs, self._twins, self._history = runs, twins, WeightHistory()

    def first(
        self, result: RankResult, number: int, pairing: Pairing, roundoff: float | None
    ) -> tuple[list[Finding], str]:
        """At most one finding, or else why the first one cannot be trusted.

        `roundoff` is None unless the gradients stand as they were before clipping.
        """
        blame = Blame(self._runs, number, pairing)
        found = _first_finding(result, self._twins, pairing, blame)
        is_early = any(each.culprit.phase != "optimizer" for each in found)
        if (
            not is_early
            and roundoff is not None
            and (clip := wrong_clip(pairing.weights, roundoff))
        ):
            found = [Finding(blame.of_clipping(clip), 0)]
        if weight := self._history.judge(number, pairing):
            is_before = weight.paired.site.phase == Phase.PARAMETER
            if not found or (is_before and found[0].culprit.phase != "input"):
                found = [Finding(blame.of_weight(weight), 0)]
        if found and any(_lacks_its_layout(model, found[0], pairing) for model in pairing.models):
            return [], f"step {number} was cut short before its layout was stored"
        if found and (expert := _behind_other_routes(found[0], self._twins, pairing)):
            return [], (
                f"in step {number}, {expert} gets a few other tokens than in the reference, as "
                "rounding may cause, and what follows cannot be judged. Compare the first step "
                "of both layouts in fp32"
            )
        return found, ""


def _first_finding(
    result: RankResult, twins: Twins, pairing: Pairing, blame: Blame
) -> list[Finding]:
    """Merged tensors show the first cause; what comes after it is not told apart."""
    found = min(result.found, key=Finding.order, default=None)
    site = twins.sites[found.culprit.call] if found else None
    if pairing.strays:
        stray = min(pairing.strays, key=lambda each: each.position)
        if site is None or not (
            site.site.phase == Phase.PARAMETER
            or any(site is e for e in pairing.edges[: stray.position])
        ):
            return [Finding(blame.of_stray(stray), 0)]
    if found is None:
        return []
    if site and (skipped := pairing.skipped_before(site)):
        return [Finding(blame.of_stray(skipped), 0)]
    before = twins.sites[: found.culprit.call]
    agreeing = sum(each is not None and each.site.kind == Kind.EXIT for each in before)
    return [Finding(blame.of(found.culprit, site), found.shown, agreeing)]


def _lacks_its_layout(model: WholeModel, found: Finding, pairing: Pairing) -> bool:
    """A step's end says which ranks are one stage and which experts each has, and that no
    micro-batch is missing."""
    is_unsure = model.is_pipelined or pairing.joins_micro_batches
    return model.end is None and (is_unsure or found.culprit.phase == "parameter")


def _behind_other_routes(found: Finding, twins: Twins, pairing: Pairing) -> str:
    """The expert before the finding whose tokens rounding has changed."""
    if found.culprit.phase == "parameter" or found.culprit.kind == Cause.FACTOR:
        return ""
    shown = twins.sites[found.shown] if found.shown < len(twins.sites) else None
    error = 0.0
    for each in takewhile(lambda each: each is not shown, pairing.edges):
        if has_other_tokens(each, error):
            return each.name
        error = max([error, *(match.distance for match in each.matches.values())])
    return ""
