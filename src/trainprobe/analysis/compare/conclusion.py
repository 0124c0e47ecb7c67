"""From the results of all ranks to one verdict: who began it, and who only received it."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from trainprobe.analysis.compare.explain.report import Finding
from trainprobe.analysis.compare.rank import RankResult
from trainprobe.analysis.ranks.sets import mask_of, named
from trainprobe.schema.findings import Cause, Coverage, Culprit, Outcome
from trainprobe.schema.records import NONE
from trainprobe.schema.source_lines import location

_MAX_FURTHER = 5


def mark_arrivals(results: dict[int, RankResult]) -> None:
    """Marks the findings that came from another rank, and all that follow one on their rank."""
    for rank, result in results.items():
        messages = sent_to(rank, results) if result.found else set()
        found = [
            replace(f, arrived=f.is_received(messages), after_arrival=False) for f in result.found
        ]
        first = min((each.order() for each in found if each.arrived), default=None)
        result.found = [replace(f, after_arrival=bool(first and f.order() > first)) for f in found]


def sent_to(rank: int, results: dict[int, RankResult]) -> set[bytes]:
    others = (result for sender, result in results.items() if sender != rank and result.sent)
    return {
        digest for result in others for to in (rank, NONE) for digest in result.sent.get(to, ())
    }


def conclude(
    results: Sequence[RankResult],
    gaps: list[str],
    notes: list[str],
    of_the_job: Sequence[Culprit] = (),
    lacks_ranks: bool = False,
) -> Outcome:
    """`of_the_job` are faults in the collectives themselves."""
    everything = sorted((found for result in results for found in result.found), key=Finding.order)
    unconfirmed = [result.unconfirmed for result in results if result.unconfirmed]
    arrivals = [found for found in everything if found.arrived]
    own = [found for found in everything if not found.arrived]
    if arrivals and all(found.after_arrival for found in own):
        own += unconfirmed
    # What a rank does with a wrong message comes later than the collective that brought it.
    own = [found for found in own if not any(_follows(found, each) for each in of_the_job)]
    own += [
        Finding(culprit, culprit.call if culprit.call != NONE else 1 << 62)
        for culprit in of_the_job
    ]
    if lacks_ranks and not arrivals:
        gaps = gaps + [_unconfirmed(found) for found in unconfirmed[:1]]
    if all(found.after_arrival for found in own):
        own += [_unexplained(found, lacks_ranks) for found in arrivals[:1]]
    found = sorted(own, key=Finding.order)
    if any(result.unrelated for result in results):
        found, gaps = [], ["these are runs of unrelated models: hardly any weights match", *gaps]
    gaps = list(dict.fromkeys([*gaps, *(gap for result in results for gap in result.gaps)]))
    gaps = gaps or ([] if found else _nothing_compared(results))
    notes = [*notes, *(note for result in results for note in result.notes)]
    notes = list(dict.fromkeys(notes + [h for r in results for h in r.hints if not found]))
    coverage = Coverage()
    for result in results:
        coverage.add(result.coverage)
    status = (
        "inconclusive" if gaps else "rounding" if any(r.differs for r in results) else "identical"
    )
    places = {_place(each): each.culprit for each in reversed(found)}
    culprits = [each.culprit for each in found if places[_place(each)] is each.culprit]
    if found:
        status, culprits[0] = "diverged", _with_ranks(found, arrivals)
        coverage.agree_before = found[0].agreeing_before
        coverage.follow = found[0].followers + sum(
            each.followers for each in arrivals if each.culprit.rank != culprits[0].rank
        )
    errors = [result.largest_error for result in results if result.largest_error is not None]
    return Outcome(
        status=status,
        culprit=culprits[0] if culprits else None,
        further=tuple(culprits[1 : 1 + _MAX_FURTHER]),
        gaps=tuple(gaps[:8]),
        notes=tuple(notes[:8]),
        coverage=coverage,
        largest_error=max(errors, default=None),
    )


def _follows(found: Finding, collective: Culprit) -> bool:
    """Behind a collective that went wrong, other code is only its result, paired otherwise."""
    culprit = found.culprit
    is_behind = (culprit.step, culprit.call) >= (collective.step, collective.call)
    return is_behind and collective.call != NONE and culprit.kind == Cause.CODE


def _nothing_compared(results: Sequence[RankResult]) -> list[str]:
    if not any(result.compared_values for result in results):
        return ["the runs hold no computed values to compare. Check what was selected"]
    if any(result.has_gradients is False for result in results):
        return [
            "the gradients overflowed under the gradient scaler in every step, so none were "
            "compared. Record later steps, or start the scaler with a lower init_scale"
        ]
    return []


def _place(found: Finding) -> tuple[object, ...]:
    return found.culprit.file, found.culprit.line, found.culprit.kind


def _unconfirmed(found: Finding) -> str:
    culprit = found.culprit
    return (
        f"in step {culprit.step}, rank {culprit.rank} sends a value that differs since "
        f"{culprit.op} in {culprit.module or 'the root'}. "
        "Record all ranks to see what becomes of it"
    )


def _unexplained(found: Finding, lacks_ranks: bool) -> Finding:
    culprit = found.culprit
    if culprit.kind != Cause.RAISED:
        reason = "the result differs, although no rank was seen to send anything that does"
        advice = "Run `trainprobe ranks` on the suspect, and check the group's order of ranks."
        if lacks_ranks:
            reason, advice = (
                "the difference arrives from another rank",
                "Record and compare all ranks.",
            )
        culprit = structs.replace(culprit, reason=reason, advice=advice)
    return Finding(culprit, found.shown, found.agreeing_before, found.followers)


def _with_ranks(found: list[Finding], arrivals: list[Finding]) -> Culprit:
    first = found[0].culprit
    alike = (f for f in found if _place(f) == _place(found[0]) and f.culprit.step == first.step)
    sharing = mask_of(each.culprit.rank for each in alike)
    details = list(first.details)
    if others := sharing & ~(1 << first.rank):
        details.append(f"the same on {named(others)}")
    victims = [each.culprit for each in arrivals if not sharing >> each.culprit.rank & 1]
    if victims:
        details.append(spread_line(victims))
    return structs.replace(first, details=tuple(details))


def spread_line(victims: Sequence[Culprit]) -> str:
    first = victims[0]
    where = f" at {location(first.file, first.line)}" if first.file else ""
    mask = mask_of(victim.rank for victim in victims)
    return f"it reaches {named(mask)} in step {first.step}, through {first.op}{where}"
