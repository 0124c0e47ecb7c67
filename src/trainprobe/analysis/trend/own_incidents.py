"""Tells which of the suspect's incidents the reference is known not to have."""

from collections.abc import Iterator, Mapping

import numpy as np

from trainprobe.analysis.trend import alerts
from trainprobe.analysis.trend.alerts import Alert, Incident
from trainprobe.analysis.trend.divergence import RankContrast
from trainprobe.analysis.trend.pairing import Pairing
from trainprobe.analysis.trend.survey import Survey
from trainprobe.schema.history import History


def own_incidents(
    runs: tuple[History, History],
    surveys: tuple[Survey, Survey],
    contrasts: Mapping[int, RankContrast],
) -> Iterator[Incident]:
    """The gravest first. Once two runs have drifted apart, only these tell them apart.

    The reference may have ended earlier, or measured other steps. Then it could not have the alert.
    """
    reach = alerts.NEARBY * max(each.interval for each in surveys)
    pairings = {rank: Pairing(runs[0].ranks[rank], runs[1].ranks[rank]) for rank in contrasts}
    theirs = [alert for each in surveys[0].incidents for alert in each.alerts]
    for incident in surveys[1].incidents:
        cause = incident.cause
        if (found := contrasts.get(cause.rank)) is None:
            continue
        at = int(np.searchsorted(found.steps, cause.step))
        agrees = at < len(found.steps) and bool(found.is_compared[at])
        # Runs that have drifted apart may have the same trouble at other steps.
        is_shared = any(
            alert.rule == cause.rule and (abs(alert.step - cause.step) <= reach or not agrees)
            for alert in theirs
        )
        if cause.rule == alerts.SPIKE and not agrees:
            continue  # a hard batch gives a healthy run one, which a drifted run need not share
        if not is_shared and _differs(pairings[cause.rank], cause, agrees):
            yield incident


def _differs(pairing: Pairing, cause: Alert, agrees: bool) -> bool:
    """Whether the reference measured that tensor, then or next, and found it otherwise."""
    common = np.intersect1d(pairing.sides[0].steps, pairing.sides[1].steps)
    later = common[common >= cause.step][:1]
    if not len(later) or (cause.rule == alerts.SPIKE and later[0] != cause.step):
        return False
    theirs, ours = (t.rows[0, 0] for t in pairing.tables(pairing.blocks(later), [cause.key]))
    if not (theirs["count"] and ours["count"]):
        return False
    if cause.rule == alerts.NONFINITE:
        return bool(ours["nonfinite"]) and not theirs["nonfinite"]
    if cause.rule == alerts.REPLICAS or not agrees:
        return bool(theirs["hash"] != ours["hash"])
    # An alert near its threshold may be raised in only one of two like runs.
    return not 0.5 * theirs["norm"] <= ours["norm"] <= 2 * theirs["norm"]
