"""Alerts, and the incidents that they form."""

from collections.abc import Iterable
from dataclasses import dataclass

from trainprobe.schema.history import KINDS, Key

NONFINITE, REPLICAS, DRIFT = "nonfinite", "replicas differ", "rank drifts"
FROZEN, VANISHING, SPIKE = "frozen", "vanishing", "spike"
_GRAVEST_FIRST = (NONFINITE, REPLICAS, DRIFT, FROZEN, VANISHING, SPIKE)
NEARBY = 5  # measured steps between two alerts of one incident
_KEPT = 20


@dataclass(frozen=True)
class Alert:
    rule: str
    step: int
    rank: int
    key: Key
    reason: str
    size: float = 0.0  # orders alerts of one rule
    place: int = 0  # among the step's series of its kind; the lower, the nearer the cause
    count: int = 1  # of the series that it stands for


@dataclass
class Incident:
    alerts: list[Alert]  # the cause first
    last_step: int
    count: int
    gravity: int  # the lower, the graver
    ranks: set[int]

    @property
    def cause(self) -> Alert:
        return self.alerts[0]


def gravity(alert: Alert) -> int:
    return _GRAVEST_FIRST.index(alert.rule)


def _by_cause(alert: Alert) -> tuple[float, ...]:
    kind = KINDS.index(alert.key.kind) if alert.key.kind in KINDS else len(KINDS)
    place = alert.place if alert.rule == NONFINITE else 0  # across ranks, the earliest NaN
    return alert.step, kind, alert.key.micro, gravity(alert), place, -alert.size, alert.rank


def incidents(alerts: Iterable[Alert], interval: int) -> list[Incident]:
    """The gravest first. `interval` is the usual distance between measured steps."""
    found: list[Incident] = []
    for alert in sorted(alerts, key=_by_cause):
        if not found or alert.step > found[-1].last_step + NEARBY * interval:
            found.append(Incident([], alert.step, 0, gravity(alert), set()))
        incident = found[-1]
        if len(incident.alerts) < _KEPT or gravity(alert) < incident.gravity:
            incident.alerts.append(alert)
        incident.last_step, incident.count = alert.step, incident.count + alert.count
        incident.gravity = min(incident.gravity, gravity(alert))
        incident.ranks.add(alert.rank)

    def order(incident: Incident) -> tuple[float, ...]:
        """A lasting fault may cause the later ones. Spikes pass, so the largest counts."""
        is_spike = _GRAVEST_FIRST[incident.gravity] == SPIKE
        largest = max(alert.size for alert in incident.alerts)
        return (2, -largest) if is_spike else (incident.gravity > 0, incident.cause.step)

    return sorted(found, key=order)
