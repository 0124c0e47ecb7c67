"""Decides whether a monitored run, or a pair, passes. Nothing else does.

A pass needs no finding, and no gap in what was looked at.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from trainprobe.analysis.graph.completeness import spans
from trainprobe.analysis.trend import alerts, bounds
from trainprobe.analysis.trend.alerts import Incident
from trainprobe.analysis.trend.divergence import Divergence, Doubt, RankContrast, contrast
from trainprobe.analysis.trend.own_incidents import own_incidents
from trainprobe.analysis.trend.survey import Progress, Survey, survey
from trainprobe.schema import history
from trainprobe.schema.history import History, RankHistory
from trainprobe.schema.names import abridged

# A run is looked at only if one of these is measured. Logged numbers and metrics are not enough.
_TELLING = {
    *(history.ACTIVATION, history.ACTIVATION_GRADIENT, history.MICRO_GRADIENT),
    *(history.LOCAL_GRADIENT, history.GRADIENT, history.WEIGHT_BEFORE, history.WEIGHT),
    *history.MOMENTS,
}


@dataclass(frozen=True)
class Outcome:
    status: str
    culprit: Incident | Divergence | None
    gaps: list[str]
    surveys: list[Survey]  # the suspect's last
    contrasts: Mapping[int, RankContrast]


def decide(runs: Sequence[History], progress: Progress | None = None) -> Outcome:
    """Of one run, or of a reference and a suspect."""
    # First, so that the surveys tell of the damage that it has met.
    contrasts = contrast(*runs) if runs[1:] else {}
    surveys = [survey(run, progress) for run in runs]
    gaps = list(_gaps_of(runs[-1], surveys[-1]))
    findings: list[Incident | Divergence] = [*surveys[-1].incidents[:1]]
    failed, passed = "incidents", "healthy"
    if runs[1:]:
        reference, suspect = runs
        own = own_incidents((reference, suspect), (surveys[0], surveys[1]), contrasts)
        findings = [each.divergence for each in contrasts.values() if each.divergence]
        findings += filter(None, [next(own, None)])
        gaps[:0] = _gaps_between(reference, suspect, surveys, contrasts)
        gaps += (f"in the reference, {text}" for text in _gaps_of(reference, surveys[0]))
        differ = any(each.first_difference is not None for each in contrasts.values())
        failed, passed = "diverged", "rounding" if differ else "identical"
    status = failed if findings else "inconclusive" if gaps else passed
    culprit = min(findings, key=_order, default=None)
    return Outcome(status, culprit, list(dict.fromkeys(gaps)), surveys, contrasts)


def _order(finding: Incident | Divergence) -> tuple[float, ...]:
    """The earliest step. Among ranks, a gradient comes before the update that follows from it."""
    if isinstance(finding, Incident):
        return finding.cause.step, 2, 0
    return finding.step, finding.key.kind != history.GRADIENT, -(finding.distance or 0)


def _gaps_of(run: History, found: Survey) -> Iterator[str]:
    yield from run.problems
    for rank, own in run.ranks.items():
        yield from (f"rank {rank}: {text}" for text in own.problems)
    for pattern in run.unmatched:
        yield f"modules={pattern!r} matched nothing; give a path such as those in named_modules()"
    if run.missing_ranks:
        yield f"rank {spans(run.missing_ranks)} was to be monitored, and has no file"
    if not found.kinds & _TELLING:
        yield (
            "no step was measured; look at the monitor's steps, ranks, every and measures"
            if not len(found.steps)
            else "no gradient, weight or activation was measured; look at measures and modules"
        )
    elif empty := [rank for rank, own in run.ranks.items() if not len(own.steps)]:
        yield f"no step was measured on rank {spans(empty)}"
    elif not found.has_update:
        yield "a gradient scaler skipped every update that was measured; monitor more steps"
    if found.diverged_at_close:
        yield (
            f"{abridged(found.diverged_at_close)}: replicas differ at the end, and the last steps "
            "were not measured; end on a measured step, or close the monitor right after training"
        )


def _gaps_between(
    reference: History,
    suspect: History,
    surveys: Sequence[Survey],
    contrasts: Mapping[int, RankContrast],
) -> Iterator[str]:
    if odd := reference.ranks.keys() ^ suspect.ranks.keys():
        yield f"only one of the runs has rank {spans(odd)}"
    doubts = sorted((d for each in contrasts.values() for d in each.doubts), key=lambda d: d.step)
    firsts: dict[str, Doubt] = {}
    diverged = [each.divergence.step for each in contrasts.values() if each.divergence]
    for doubt in doubts:
        if doubt.step < min(diverged, default=doubt.step + 1):  # the later ones follow from that
            firsts.setdefault(doubt.rule, doubt)
    yield from map(_doubt, firsts.values())
    for rank, found in contrasts.items():
        if not len(found.steps):
            yield (
                "the runs have no update in common in which both measured the same gradients; "
                "monitor both with the same options"
            )
            continue
        yield from _unequal_lengths(reference.ranks[rank], suspect.ranks[rank], surveys, found)
        if found.unpaired:
            names = abridged([key.name for key in found.unpaired])
            yield f"{names}: only one of the runs has it, in that shape"
        if found.other_constants:
            names = abridged([key.name for key in found.other_constants])
            yield f"{names}: constant in both runs, but with other values; compare their settings"
        if found.lone_skips:
            yield f"a gradient scaler skipped step {found.lone_skips[0]:,} in only one of the runs"
        if found.unselected:
            names = abridged([key.name for key in found.unselected])
            yield f"{names} differ at the end, and were not measured in the steps; select them too"
    for name, each in zip(("reference", "suspect"), surveys, strict=True):
        broken = (a for i in each.incidents for a in i.alerts if a.rule == alerts.NONFINITE)
        if alert := next(broken, None):
            yield f"the {name} has NaN or Inf in {alert.key.name} at step {alert.step:,}"


def _doubt(doubt: Doubt) -> str:
    step, where = f"step {doubt.step:,}", f"{doubt.key.name} ({doubt.key.kind.replace('_', ' ')})"
    if doubt.rule == bounds.BROKEN:
        return f"from {step} both runs hold NaN or Inf, which cannot be compared"
    if doubt.rule == bounds.DRIFTED:
        return (
            f"at {step} the runs are too far apart to tell a fault from drift: {where} by "
            f"{doubt.distance:.2g}; start both from one checkpoint near the step in doubt, and "
            "record them for `trainprobe compare`"
        )
    return (
        f"at {step} the runs move apart, {where} by {doubt.distance:.2g}, which may be rounding "
        "or a fault; record that step and those before it for `trainprobe compare`"
    )


def _unequal_lengths(
    reference: RankHistory, suspect: RankHistory, surveys: Sequence[Survey], pair: RankContrast
) -> Iterator[str]:
    """Runs that measure at other intervals are alike, if they cover the same steps."""
    sides = (
        ("reference", reference, suspect, surveys[1]),
        ("suspect", suspect, reference, surveys[0]),
    )
    if reference.closing and suspect.closing and reference.closing.step != suspect.closing.step:
        yield (
            f"the reference ends after step {reference.closing.step:,}, and the suspect after "
            f"step {suspect.closing.step:,}"
        )
        return
    for name, own, other, found in sides:
        before, after = other.steps[0] - found.interval, other.steps[-1] + found.interval
        is_later = (own.steps >= after) & (not pair.has_close)  # which shows what came of them
        if len(lone := own.steps[(own.steps <= before) | is_later]):
            yield f"only the {name} has step {spans(lone.tolist())}"
