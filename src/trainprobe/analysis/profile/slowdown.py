"""What takes longer in one job than in another, for each step."""

from typing import Any

from trainprobe.analysis.profile.job import Job
from trainprobe.analysis.profile.ranks import RankProfile

_LISTED = 20


def slowdown(baseline: Job, job: Job, threshold: float | None) -> dict[str, Any]:
    """`threshold` is in percent of the baseline's step time."""
    before, now, is_of_slowest = baseline.step_time(), job.step_time(), False
    problem = _problem(baseline, job, is_strict=threshold is not None)
    if threshold is not None and not problem:
        limit = 1 + threshold / 100
        problem = _doubt(baseline, job, limit)
        # Without collectives to wait in, one slow rank all but vanishes in the mean.
        slowest = [max(rank.step_time() for rank in each.ranks) for each in (baseline, job)]
        if is_of_slowest := now <= limit * before and slowest[1] > limit * slowest[0]:
            before, now = slowest
    percent = 100 * (now / before - 1) if before and now else None
    if problem or percent is None:
        status = "inconclusive"
    elif threshold is None:
        status = "compared"
    else:
        status = "slower" if percent > threshold else "within threshold"
    # Kernels have other names on other devices. The operators that launch them do not.
    key, basis = "type" if baseline.vendors == job.vendors else "operator", "events"
    if not any(job.parts().values()):
        key, basis = "host_operator", "host"
    old, new = (
        {name: t.total_us / each.tallied_steps[basis] for name, t in each.kernels[key].items()}
        for each in (baseline, job)
    )
    names = old | new if old and new else {}
    kernels = [_change(name, old.get(name, 0.0), new.get(name, 0.0)) for name in names]
    parts = baseline.parts()
    return {
        "status": status,
        "problem": problem,
        "baseline_ranks": len({rank.rank for rank in baseline.ranks}),
        "threshold_percent": threshold,
        "change_percent": percent,
        "is_of_slowest_rank": is_of_slowest,
        "step": _change("step", before, now),
        "parts": [_change(name, parts[name], time) for name, time in job.parts().items()],
        "kernels_by": key,
        "kernels": sorted(kernels, key=lambda change: -abs(change["change_us"]))[:_LISTED],
    }


def _problem(*jobs: Job, is_strict: bool) -> str:
    if not all(each.step_time() for each in jobs):
        return "one of the captures shows no step time"
    if len({any(each.parts().values()) for each in jobs}) == 2:
        return "only one of the captures has device events"
    if len({any(rank.steps for rank in each.ranks) for each in jobs}) == 2:
        return "only one of the captures marks its steps, so their lengths cannot be compared"
    if is_strict and any(each.is_partial for each in jobs):
        return "a capture is cut short, damaged or unreadable"
    if is_strict and any(not rank.total.span_us for rank in _with_devices(jobs)):
        return "a rank shows no device time"
    return ""


def _doubt(baseline: Job, job: Job, limit: float) -> str:
    """What the captures leave open, if the answer depends on it."""
    before, now, jobs = baseline.step_time(), job.step_time(), (baseline, job)
    is_slower = now > limit * before
    tails = [each.time_after_kernels() for each in jobs]
    if tails.count(None) == 1:
        if is_slower != (now - (tails[1] or 0) > limit * (before - (tails[0] or 0))):
            return "only one of the captures shows the host's time after the last kernel"
    if not any(rank.steps for rank in job.ranks):
        counts = [sum(t.count for t in j.kernels["type"].values()) / len(j.ranks) for j in jobs]
        if all(counts) and is_slower != (now / counts[1] > limit * before / counts[0]):
            return (
                "the captures mark no steps, and may hold other numbers of them. "
                "Call the profiler's step() in the loop"
            )
    ranks = [len({rank.rank for rank in each.ranks}) for each in jobs]
    if ranks[1] < ranks[0] and not is_slower:
        return f"only {ranks[1]:,} of the baseline's {ranks[0]:,} ranks are there to compare"
    return ""


def _with_devices(jobs: tuple[Job, ...]) -> list[RankProfile]:
    return [rank for each in jobs if any(each.parts().values()) for rank in each.ranks]


def _change(name: str, before: float, now: float) -> dict[str, Any]:
    return {"name": name, "baseline_us": before, "us": now, "change_us": now - before}
