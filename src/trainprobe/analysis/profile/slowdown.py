"""What takes longer in one job than in another, for each step."""

from typing import Any

from trainprobe.analysis.profile.job import Job
from trainprobe.analysis.profile.ranks import RankProfile

_LISTED = 20


def slowdown(baseline: Job, job: Job, threshold: float | None) -> dict[str, Any]:
    """`threshold` is in percent of the baseline's step time."""
    before, now = baseline.step_time(), job.step_time()
    percent = 100 * (now / before - 1) if before and now else None
    problem = _problem(baseline, job, is_strict=threshold is not None)
    if threshold is not None and not problem and _hangs_on_host_time(baseline, job, threshold):
        problem = "only one of the captures shows the host's time after the last kernel"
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


def _hangs_on_host_time(baseline: Job, job: Job, threshold: float) -> bool:
    """Whether only one shows that time, and the answer would be another without it."""
    tails = [each.time_after_kernels() for each in (baseline, job)]
    if tails.count(None) != 1:
        return False
    before, now, limit = baseline.step_time(), job.step_time(), 1 + threshold / 100
    return (now > limit * before) != (now - (tails[1] or 0) > limit * (before - (tails[0] or 0)))


def _with_devices(jobs: tuple[Job, ...]) -> list[RankProfile]:
    return [rank for each in jobs if any(each.parts().values()) for rank in each.ranks]


def _change(name: str, before: float, now: float) -> dict[str, Any]:
    return {"name": name, "baseline_us": before, "us": now, "change_us": now - before}
