"""What takes longer in one job than in another, for each step."""

import statistics
from typing import Any

from trainprobe.analysis.profile.account import OTHER_RANKS
from trainprobe.analysis.profile.finding import LEAST_SHARE, WHOLE_STEP
from trainprobe.analysis.profile.job import Job
from trainprobe.analysis.profile.ranks import RankProfile

_LISTED, _MOST_COSTS = 20, 2000
_FINDINGS = {  # where they are not named as the part of the step is
    "launches": ("tiny kernels", "launches"),
    "compilation": ("recompilation", "compilation", "dynamic shapes"),
    "copies": ("pageable copy",),
    "communication": ("retransmission", "slow link", "small packets", "communication"),
    OTHER_RANKS: ("slow rank",),
}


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
    key = "type" if any(job.parts().values()) else "host_operator"
    old, new = _kernels(baseline, key), _kernels(job, key)
    is_alike = baseline.vendors == job.vendors and _paired_share(old, new) > 0.5
    has_operators = baseline.kernels["operator"] and job.kernels["operator"]
    if key == "type" and not is_alike and (has_operators or baseline.vendors != job.vendors):
        key = "operator"
        old, new = _kernels(baseline, key), _kernels(job, key)
    account = _changes(baseline.account(), job.account())
    costs = {
        name: _changes(*(_times(each.totals.listed(name)) for each in (baseline, job)))
        for name in ("operators", "modules", "layers", "sources")
    }
    for name in "modules", "layers", "sources":  # two programs, or two ways to name their modules
        if not any(each["baseline_us"] and each["us"] for each in costs[name]):
            costs[name] = []
    kernels = _changes(old, new)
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
        "kernels": kernels[:_LISTED],
        "account": account,
        **{name: changes[:_MOST_COSTS] for name, changes in costs.items()},
        "cause": None if problem else _cause(baseline, job, account, costs, kernels),
    }


def _kernels(job: Job, key: str) -> dict[str, float]:
    steps = job.tallied_steps["host" if key == "host_operator" else "events"]
    return {name: tally.total_us / steps for name, tally in job.kernels[key].items()}


def _times(rows: list[dict[str, Any]]) -> dict[str, float]:
    return {row["name"]: row["time_us"] for row in rows if row["time_us"]}


def _paired_share(*sides: dict[str, float]) -> float:
    shared = sides[0].keys() & sides[1].keys()
    return min(sum(side[name] for name in shared) / (sum(side.values()) or 1) for side in sides)


def _changes(old: dict[str, float], new: dict[str, float]) -> list[dict[str, Any]]:
    names = old | new if old and new else {}
    changes = (_change(name, old.get(name, 0.0), new.get(name, 0.0)) for name in names)
    return sorted(changes, key=lambda change: -abs(change["change_us"]))


def _cause(
    baseline: Job,
    job: Job,
    account: list[dict[str, Any]],
    costs: dict[str, list[dict[str, Any]]],
    kernels: list[dict[str, Any]],
) -> dict[str, Any] | None:
    """The part that changed most in the step's own direction, and where."""
    change = job.step_time() - baseline.step_time()
    if not account or abs(change) < LEAST_SHARE * baseline.step_time():
        return None

    def most(changes: list[dict[str, Any]]) -> dict[str, Any]:
        return max(changes, key=lambda each: each["change_us"] * change)

    part, slower = most(account), job if change > 0 else baseline
    if part["name"] == "computing":
        leaders = [most(each) for each in (costs["operators"] or kernels, costs["layers"]) if each]
        names = [e["name"] for e in leaders if e["change_us"] / (part["change_us"] or 1) > 0.25]
        return part | {"where": " in ".join(names)}
    kinds = _FINDINGS.get(part["name"], (part["name"].removesuffix("s"), part["name"]))
    places = (each.where for each in slower.findings() if each.kind in kinds)
    return part | {"where": next((each for each in places if WHOLE_STEP not in each), "")}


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
    timed = [[rank.timed_step_us or 0.0 for rank in each.ranks] for each in jobs]
    if all(timed[0] + timed[1]):
        old, new = map(statistics.fmean, timed)
        if is_slower != (new > limit * old):
            return (
                f"a step takes {now / before - 1:+.0%} under the profiler, and "
                f"{new / old - 1:+.0%} before it was started"
            )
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
