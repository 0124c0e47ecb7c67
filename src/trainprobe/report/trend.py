"""The answers of `trend`, as data and as text."""

from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.completeness import counted, spans
from trainprobe.analysis.trend import alerts
from trainprobe.analysis.trend.alerts import Alert, Incident
from trainprobe.analysis.trend.parting import Contrast, contrast
from trainprobe.analysis.trend.survey import Progress, Survey, survey
from trainprobe.schema import history
from trainprobe.schema.history import History, Key

Data = dict[str, Any]
_SHOWN, _LISTED, _CURVE = 5, 100, 1000
_PHASES = {
    history.ACTIVATION: "forward",
    history.VALUE: "forward",
    **dict.fromkeys((history.WEIGHT, history.WEIGHT_BEFORE, *history.MOMENTS), "optimizer"),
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
_OTHER_START = "They differ from the start: `trainprobe diff-config` compares the set-ups."


def _place(key: Key, step: int, rank: int) -> Data:
    is_in_module = key.kind not in (history.VALUE, history.COLLECTIVE)
    return {
        "step": step,
        "rank": rank,
        "module": key.name.rpartition(".")[0] if is_in_module else "",
        "name": key.name,
        "op": key.kind,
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


def of_one(found: Survey) -> Data:
    listed = [incident_data(each) for each in found.incidents[:_LISTED]]
    return {
        "status": "incidents" if listed else "inconclusive" if found.gaps else "healthy",
        "culprit": listed[0] if listed else None,
        "incidents": listed,
        "incident_count": len(found.incidents),
        "steps": len(found.steps),
        "ranks": found.ranks,
        "rows": found.rows,
        "gaps": found.gaps,
        "notes": found.notes,
    }


def of_two(found: Contrast, reference: Survey, suspect: Survey) -> Data:
    """Once two runs have drifted apart, an incident of one alone still tells them apart."""
    shared = {(each.cause.step, each.cause.rule) for each in reference.incidents}
    own = [i for i in suspect.incidents if (i.cause.step, i.cause.rule) not in shared]
    culprits = [incident_data(each) for each in own[:1]]
    if parting := found.parting:
        is_start = parting.step == suspect.steps[0] and parting.count > 0.9 * parting.of > 1
        measured = {k: v for k, v in vars(parting).items() if k not in ("step", "rank", "key")}
        advice = _OTHER_START if is_start else _ADVICE["parting"]
        place = _place(parting.key, parting.step, parting.rank)
        culprits.insert(0, place | measured | {"kind": "parting", "advice": advice})
    culprit = min(culprits, key=lambda each: each["step"], default=None)
    gaps = [*found.gaps, *suspect.gaps, *(f"in the reference, {text}" for text in reference.gaps)]
    passed = "identical" if found.first_difference is None else "rounding"
    notes = []
    if found.first_difference is not None:
        notes.append(f"the gradients first differ at step {found.first_difference:,}")
    if found.drifted_at is not None and (not culprit or culprit["step"] > found.drifted_at):
        notes.append(
            f"by step {found.drifted_at:,} the runs have drifted apart, as any rounding makes "
            "them; from there on, only incidents are compared"
        )
    return of_one(suspect) | {
        "status": "diverged" if culprit else "inconclusive" if gaps else passed,
        "culprit": culprit,
        "steps": found.steps,
        "first_difference": found.first_difference,
        "distances": found.curve[:: len(found.curve) // _CURVE + 1],
        "gaps": gaps,
        "notes": notes,
    }


def of_runs(runs: list[History], progress: Progress | None = None) -> Data:
    found = contrast(*runs) if runs[1:] else None  # first, so that the surveys tell what it missed
    surveys = [survey(run, progress) for run in runs]
    return of_two(found, *surveys) if found else of_one(*surveys)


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
        words = {
            "healthy": "no NaN, spike, stalled parameter or odd rank",
            "identical": "the gradients agree throughout",
            "rounding": "the gradients never part faster than rounding explains",
        }
        yield f"{data['status'].upper()}  {gaps[0] if gaps else words[data['status']]}"
    others = [each for each in data["incidents"] if each != culprit]
    yield from (f"Also {each['kind']}: {headline(each)}" for each in others[:_SHOWN])
    yield (
        f"{counted(data['incident_count'], 'incident')} in {counted(data['steps'], 'step')} "
        f"of rank {spans(data['ranks'])}."
    )
    yield from (f"Not checked: {gap}." for gap in gaps[not culprit :][:10])
    yield from (f"Note: {note}." for note in data["notes"][:10])


def _details(culprit: Data) -> Iterator[str]:
    if culprit.get("alert_count", 1) > 1:
        yield (
            f"{counted(culprit['alert_count'] - 1, 'more alert')} on rank "
            f"{spans(culprit['ranks'])}, until step {culprit['last_step']:,}"
        )
        graver = [each for each in culprit["follows"] if each["kind"] != culprit["kind"]]
        yield from (f"then {each['kind']}: {headline(each)}" for each in graver[:1])
    if culprit.get("distance") is not None:
        yield (
            f"the two are {culprit['distance']:.1e} apart; rounding explains up to "
            f"{culprit['bound']:.1e}"
        )
        yield f"{culprit['count']:,} of {counted(culprit['of'], 'parameter')} part here"
        words = {
            "similarity": "direction similarity {:.3f}",
            "sign_agreement": "equal signs {:.1%}",
            "histogram_shift": "in other intervals {:.1%}",
        }
        if known := [t.format(culprit[k]) for k, t in words.items() if culprit[k] is not None]:
            yield ", ".join(known)
