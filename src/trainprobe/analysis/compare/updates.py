"""Judges an optimizer's update where the two runs' operators cannot be paired."""

import math
from collections import defaultdict
from collections.abc import Iterator

from trainprobe.analysis.compare.differences import Site
from trainprobe.analysis.compare.inquiry import Inquiry, Pair
from trainprobe.analysis.compare.structure import qualified_name
from trainprobe.analysis.compare.weighing import absorb
from trainprobe.numerics.distance import FLOOR, relative_distance
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Kind, Phase


def check_new_weights(inquiry: Inquiry) -> None:
    """Equal settings do not make equal formulas: the weights must end where the gradients lead."""
    history, suspect = inquiry.history, inquiry.graphs[1]
    partner = inquiry.alignment.suspect.partner
    steps = [index for index in suspect.by_kind[Kind.OPTIMIZER] if partner[index] != NONE]
    if not steps or not _is_unpaired(inquiry) or history.causes or history.updates_differ:
        return
    confirmed = [each for each in inquiry.suspicions if each.confirmed]
    for each in confirmed:  # a new weight that is far off only shows what is explained here
        if each.site != Site.ROUTE or suspect.calls[each.calls[1]].phase != Phase.OPTIMIZER:
            return
    found = sorted(_shares(inquiry))
    # Dividing by a gradient's own size makes whole steps of its noise, in a few weights.
    roles = [r for i in steps for r in (suspect.roles[i], inquiry.graphs[0].roles[partner[i]])]
    settings = [each for role in roles for each in role.signature.arguments.items()]
    is_adaptive = any(".eps" in name or ".betas" in name for name, _ in settings)
    if len(found) < (4 if is_adaptive else 1):
        return
    excess, share, call = found[(len(found) - 1) // 2 if is_adaptive else -1]
    if excess > 1:
        step = max((index for index in steps if index < call), default=steps[0])
        other = inquiry.graphs[0].roles[partner[step]].name
        formulas = dict.fromkeys(text for name, text in settings if name.endswith(".formula"))
        why = "; ".join(formulas) or "the formula, the schedule or a weight's group differs"
        reason = (
            f"from gradients that agree, the update of {qualified_name(suspect, call)} is "
            f"{share:.1%} off that of the reference's {other}: {why}"
        )
        calls = partner[step], step
        absorb(inquiry.suspicion(Site.FACT, calls, cause=Cause.SETTING, reason=reason), confirmed)


def _is_unpaired(inquiry: Inquiry) -> bool:
    """In a port, or where an update is hidden although operators are seen."""
    hides = (
        all(graph.calls[i].phase != Phase.OPTIMIZER for i in graph.by_kind[Kind.OPERATOR])
        for graph in inquiry.graphs
    )
    sees_operators = inquiry.expectations.sees_operators and not inquiry.has_dump
    return inquiry.is_port or (sees_operators and any(hides))


def _shares(inquiry: Inquiry) -> Iterator[tuple[float, float, int]]:
    """Of each new weight: its error over what is allowed, and over how far it has moved."""
    reference, suspect = inquiry.graphs
    looks: dict[tuple[int, str], dict[Phase, tuple[Pair, float]]] = defaultdict(dict)
    for call in (*suspect.by_kind[Kind.PARAMETER], *suspect.by_kind[Kind.GRADIENT]):
        record, other = suspect.calls[call], inquiry.alignment.suspect.partner[call]
        if other != NONE and (known := inquiry.suspect.known[record.inputs[0]]):
            if reference.hashes[reference.calls[other].inputs[0]] and not known.broken:
                name = suspect.roles[call].name
                looks[record.module, name][record.phase] = (other, call), known.actual
    for each in looks.values():
        if len(each) < 3:
            continue
        (start, before), (end, after) = each[Phase.PARAMETER], each[Phase.OPTIMIZER]
        weights = [
            [graph.calls[calls[side]].inputs[0] for calls in (start, end)]
            for side, graph in enumerate(inquiry.graphs)
        ]
        sides = list(zip(inquiry.graphs, weights, strict=True))
        if not all(graph.hashes[value] for graph, own in sides for value in own):
            continue
        moved = max(relative_distance(g.fingerprint(a), g.fingerprint(b)) for g, (a, b) in sides)
        stored = max(graph.elements[own[0]].roundoff for graph, own in sides)
        # A share e of a gradient's elements may change sign, which turns sqrt(e) of an update.
        turned = math.sqrt(each[Phase.BACKWARD][1] + max(inquiry.roundoff, FLOOR))
        allowed = SAFETY * (before + turned * moved + stored) + FLOOR
        if moved:
            yield after / allowed, after / moved, end[1]
