"""The answers of `trend`, as data and as text."""

from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.graph.completeness import counted, spans
from trainprobe.analysis.trend import alerts, bounds
from trainprobe.analysis.trend.alerts import Alert, Incident
from trainprobe.analysis.trend.divergence import Divergence, RankContrast
from trainprobe.analysis.trend.survey import Progress, Survey
from trainprobe.analysis.trend.verdict import Outcome, decide
from trainprobe.schema import history
from trainprobe.schema.history import History, Key
from trainprobe.schema.numerals import fixed, percent

Data = dict[str, Any]
_SHOWN, _LISTED, _CURVE = 5, 100, 1000
_PHASES = {
    history.ACTIVATION: "forward",
    history.VALUE: "forward",
    history.BUFFER: "forward",
    **dict.fromkeys((history.WEIGHT, history.WEIGHT_BEFORE, *history.MOMENTS), "optimizer"),
    **dict.fromkeys((history.OPTIMIZER_STATE, history.SETTING), "optimizer"),
}
_TENSORS = {
    history.ACTIVATION: "activations",
    history.BUFFER: "buffers",
    history.VALUE: "logged values",
    history.ACTIVATION_GRADIENT: "activation gradients",
    **dict.fromkeys(
        (history.MICRO_GRADIENT, history.LOCAL_GRADIENT, history.GRADIENT), "gradients"
    ),
    **dict.fromkeys((history.WEIGHT_BEFORE, history.WEIGHT), "weights"),
    **dict.fromkeys((history.OPTIMIZER_STATE, *history.MOMENTS), "optimizer state"),
}
_EXPLAINS = {
    bounds.JUMP: "rounding explains up to {:.1e}",
    bounds.SHIFT: "they stay apart in the next steps, and rounding explains up to {:.1e}",
    bounds.AFTER_REPEATS: "after steps that agree bit for bit, rounding explains up to {:.1e}",
}
_ADVICE = {
    alerts.NONFINITE: "Record that step, and ask `trainprobe nan` for the operator.",
    alerts.REPLICAS: "Record that step, and ask `trainprobe ranks` for the call.",
    alerts.DRIFT: "Look at that rank's data and device.",
    alerts.FROZEN: "Look at requires_grad, detach() and the optimizer's groups.",
    alerts.VANISHING: "Look for a saturated activation or a small factor after that module.",
    alerts.SPIKE: "Look at that step's batch, or monitor with record_on_alert.",
    "parting": "Record that step of both runs, and ask `trainprobe compare` for the line.",
}
_OTHER_START = "They differ from the start: `trainprobe diff-config` compares the configurations."


def _place(key: Key, step: int, rank: int) -> Data:
    is_in_module = key.kind not in (history.VALUE, history.COLLECTIVE)
    return {
        "step": step,
        "rank": rank,
        "module": key.owner.rpartition(".")[0] if is_in_module else "",
        "name": key.name,
        "op": key.kind,
        "metric": key.metric,
        "micro_batch": key.micro,
        "phase": _PHASES.get(key.kind, "backward"),
        "file": None,
        "line": None,
    }


def alert_data(alert: Alert) -> Data:
    return _place(alert.key, alert.step, alert.rank) | {"kind": alert.rule, "reason": alert.reason}


def incident_data(incident: Incident) -> Data:
    return alert_data(incident.cause) | {
        "advice": _ADVICE[incident.cause.rule],
        "last_step": incident.last_step,
        "ranks": sorted(incident.ranks),
        "alert_count": incident.count,
        "follows": [alert_data(alert) for alert in incident.alerts[1:]],
    }


def of_runs(runs: list[History], progress: Progress | None = None) -> Data:
    """Of one run, or of a reference and a suspect."""
    return of_outcome(runs, decide(runs, progress))


def of_outcome(runs: list[History], outcome: Outcome) -> Data:
    found, culprit = outcome.surveys[-1], outcome.culprit
    data: Data = {
        "status": outcome.status,
        "culprit": incident_data(culprit) if isinstance(culprit, Incident) else None,
        "incidents": [incident_data(each) for each in found.incidents[:_LISTED]],
        "incident_count": len(found.incidents),
        "steps": len(found.steps),
        "ranks": found.ranks,
        "rows": found.rows,
        "looked_at": _looked_at(found.kinds, found.steps, found.has_close),
        "gaps": outcome.gaps,
        "notes": found.notes,
    }
    if isinstance(culprit, Divergence):
        data["culprit"] = _divergence_data(culprit, found)
    data |= _of_two(outcome) if runs[1:] else {}
    data["looked_at"]["modules"] = list(dict.fromkeys(m for run in runs for m in run.modules))
    return data


def _looked_at(kinds: set[str], steps: Any, has_close: bool) -> Data:
    return {
        "kinds": [kind for kind in history.KINDS if kind in kinds],
        "first_step": int(steps[0]) if len(steps) else None,
        "last_step": int(steps[-1]) if len(steps) else None,
        "at_close": has_close,
    }


def _divergence_data(found: Divergence, suspect: Survey) -> Data:
    is_start = found.step == suspect.steps[0] and found.count > 0.9 * found.of > 1
    advice = _OTHER_START if is_start else _ADVICE["parting"]
    if found.key.kind == history.SETTING:
        advice = "Look at the optimizer's settings and at its scheduler."
    measured = {k: v for k, v in vars(found).items() if k not in ("step", "rank", "key")}
    place = _place(found.key, found.step, found.rank)
    return place | measured | {"kind": "parting", "advice": advice}


def _of_two(outcome: Outcome) -> Data:
    ranks = list(outcome.contrasts.values()) or [RankContrast()]
    longest = max(ranks, key=lambda each: len(each.steps))
    differences = (each.first_difference for each in ranks if each.first_difference is not None)
    first = min(differences, default=None)
    kinds = set.intersection(*(each.kinds for each in ranks))
    return {
        "steps": len(longest.steps),
        "looked_at": _looked_at(kinds, longest.steps, all(each.has_close for each in ranks)),
        "first_difference": first,
        "not_compared_from": min((d.step for each in ranks for d in each.doubts), default=None),
        "distances": longest.curve[:: len(longest.curve) // _CURVE + 1],
        "notes": [] if first is None else [f"the runs first differ at step {first:,}"],
    }


def exit_code(data: Data) -> int:
    return {"incidents": 1, "diverged": 1, "inconclusive": 3}.get(data["status"], 0)


def headline(data: Data) -> str:
    what = f"{data['name']} ({data['op'].replace('_', ' ')})"
    return f"step {data['step']:,}, rank {data['rank']}, {what}: {data['reason']}"


def lines(data: Data) -> Iterator[str]:
    culprit, gaps = data["culprit"], data["gaps"]
    if culprit:
        title = "diverged" if data["status"] == "diverged" else culprit["kind"]
        yield f"{title.upper()}  step {culprit['step']:,}, rank {culprit['rank']}"
        yield f"  {culprit['name']}, {culprit['op'].replace('_', ' ')}: {culprit['reason']}"
        yield from (f"  {line}" for line in _details(culprit))
        yield culprit["advice"]
    else:
        yield f"{data['status'].upper()}  {gaps[0] if gaps else _claim(data)}"
        if not gaps:
            yield f"  {_extent(data)}"
    others = [each for each in data["incidents"] if each != culprit]
    yield from (f"Also {each['kind']}: {headline(each)}" for each in others[:_SHOWN])
    yield (
        f"{counted(data['incident_count'], 'incident')} in {counted(data['steps'], 'step')} "
        f"of rank {spans(data['ranks'])}."
    )
    yield from (f"Not checked: {gap}." for gap in gaps[not culprit :][:10])
    yield from (f"Note: {note}." for note in data["notes"][:10])


def _claim(data: Data) -> str:
    """Of a pass: only what was looked at."""
    kinds = data["looked_at"]["kinds"]
    tensors = _listed(list(dict.fromkeys(_TENSORS[kind] for kind in kinds if kind in _TENSORS)))
    if modules := data["looked_at"]["modules"]:
        tensors += f" of modules={','.join(modules)!r}"
    if data["status"] == "identical":
        return f"the runs agree in {tensors}"
    if data["status"] == "rounding":
        return f"in {tensors}, the runs never move apart faster than rounding explains"
    return f"no incident in {tensors}"


def _extent(data: Data) -> str:
    looked = data["looked_at"]
    first, last = looked["first_step"], looked["last_step"]
    steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
    if data["steps"] <= last - first:
        steps = f"{data['steps']:,} of the {steps}"
    if looked["at_close"]:
        return f"Looked at {steps}, and at all weights, buffers and optimizer state at the end."
    return f"Looked at {steps}, and at nothing else or later."


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _details(culprit: Data) -> Iterator[str]:
    if culprit.get("alert_count", 1) > 1:
        yield (
            f"{counted(culprit['alert_count'] - 1, 'more alert')} on rank "
            f"{spans(culprit['ranks'])}, until step {culprit['last_step']:,}"
        )
        graver = [each for each in culprit["follows"] if each["kind"] != culprit["kind"]]
        yield from (f"then {each['kind']}: {headline(each)}" for each in graver[:1])
    if culprit.get("distance") is not None:
        explains = _EXPLAINS[culprit["rule"]].format(culprit["bound"])
        yield f"the two are {culprit['distance']:.1e} apart; {explains}"
        if culprit["op"] == history.GRADIENT:
            yield f"{culprit['count']:,} of {counted(culprit['of'], 'parameter')} diverge here"
        words = {
            "similarity": ("direction similarity", fixed, 3),
            "sign_agreement": ("equal signs", percent, 1),
            "histogram_shift": ("in other intervals", percent, 1),
        }
        known = [
            f"{text} {write(culprit[key], decimals)}"
            for key, (text, write, decimals) in words.items()
            if culprit[key] is not None
        ]
        if known:
            yield ", ".join(known)
