"""Exact evidence in how two runs are put together: tied, frozen and missing weights."""

import math
from collections import defaultdict

from trainprobe.analysis.compare.differences import Site, Suspicion
from trainprobe.analysis.compare.inquiry import Inquiry, Pair
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import GRAD_ENABLED, NONE, Kind, Phase

_HERE, _THERE = "here", "in the reference"


def qualified_name(graph: Graph, call: int) -> str:
    path = graph.step.module_path(call)
    return f"{path}.{graph.roles[call].name}" if path else graph.roles[call].name


def weights_of(graph: Graph, kind: Kind = Kind.PARAMETER) -> list[int]:
    calls = graph.by_kind[kind]
    return [i for i in calls if kind != Kind.PARAMETER or graph.calls[i].phase == Phase.PARAMETER]


def check_weights(inquiry: Inquiry) -> None:
    """Frozen and tied weights. Either matters only once a backward pass has run."""
    reference, suspect = inquiry.graphs
    if not any(weights_of(graph, Kind.GRADIENT) for graph in inquiry.graphs):
        return
    first_names: tuple[dict[int, int], dict[int, int]] = ({}, {})
    for index in weights_of(suspect):
        calls = inquiry.alignment.suspect.partner[index], index
        if calls[0] == NONE:
            continue
        trained = [
            bool(g.roles[c].signature.requires_grad)
            for g, c in zip(inquiry.graphs, calls, strict=True)
        ]
        if trained[0] != trained[1] and reference.says_what_learns and suspect.says_what_learns:
            frozen, other = (_HERE, _THERE) if trained[0] else (_THERE, _HERE)
            reason = f"{qualified_name(suspect, index)} is frozen {frozen} and trained {other}"
            _fact(inquiry, calls, Cause.REQUIRES_GRAD, reason)
        firsts = [
            names.setdefault(_identity(graph, graph.calls[call].inputs[0]), index)
            for names, graph, call in zip(first_names, (reference, suspect), calls, strict=True)
        ]
        if firsts[0] != firsts[1] and any(trained) and not inquiry.has_dump:
            tied, other = (_HERE, _THERE) if firsts[1] != index else (_THERE, _HERE)
            names = qualified_name(suspect, index), qualified_name(suspect, min(firsts))
            reason = f"{names[0]} is tied to {names[1]} {tied}, but not {other}"
            _fact(inquiry, calls, Cause.ALIASING, reason)


def _identity(graph: Graph, value: int) -> int:
    """On a device, each look at one weight makes a new value that refers to the last."""
    while len(sources := graph.values[value].sources) == 1:
        if graph.elements[sources[0]].size != graph.elements[value].size:
            break
        value = sources[0]
    return value


def check_unmatched_weights(inquiry: Inquiry) -> list[str]:
    """Fused weights have no counterpart, but hold the same numbers as their parts: compare
    totals under the nearest common module. Returns notes on what was checked only so."""
    sides = inquiry.alignment.reference, inquiry.alignment.suspect
    notes = []
    if inquiry.has_dump:  # it lists the weights of the modules that it saw called, and no others
        return []
    if inquiry.history.overlap.lopsided:
        return []
    if any(graph.step.end is None for graph in inquiry.graphs):  # cut off, perhaps before some
        return []
    has_gradients = all(g.has_final_state and weights_of(g, Kind.GRADIENT) for g in inquiry.graphs)
    for kind in (Kind.PARAMETER, Kind.GRADIENT)[: 1 + has_gradients]:
        groups: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for number, side in enumerate(sides):
            seen = set()
            for call in weights_of(side.graph, kind):
                value = _identity(side.graph, side.graph.calls[call].inputs[0])
                is_lone = side.partner[call] == NONE and value not in seen
                if is_lone and not (inquiry.is_port and _is_placeholder(side.graph, call)):
                    groups[side.home[side.graph.calls[call].module]][number].append(call)
                seen.add(value)
        for home, calls in groups.items():
            if _check_totals(inquiry, kind, home, calls) and kind == Kind.PARAMETER:
                notes.append(
                    f"{qualified_name(sides[1].graph, calls[1][0])} has no counterpart of its own: "
                    "its values and gradients were compared by their totals only"
                )
    return notes[:3]


def _is_placeholder(graph: Graph, call: int) -> bool:
    """MindSpore's norms with `affine=False` keep frozen weights of ones and of zeros."""
    role, value = graph.roles[call], graph.calls[call].inputs[0]
    if role.kind != Kind.PARAMETER or role.signature.requires_grad or not graph.hashes[value]:
        return False
    found = graph.fingerprint(value)
    return found.minimum == found.maximum and found.maximum in (0, 1)


def _check_totals(
    inquiry: Inquiry, kind: Kind, home: int, calls: tuple[list[int], list[int]]
) -> bool:
    graphs, suspect = inquiry.graphs, inquiry.graphs[1]
    values = [[g.calls[c].inputs[0] for c in own] for g, own in zip(graphs, calls, strict=True)]
    sizes = [sum(g.elements[v].size for v in own) for g, own in zip(graphs, values, strict=True)]
    homes = inquiry.alignment.suspect.home
    at_home = (i for i, call in enumerate(suspect.calls) if homes[call.module] == home)
    pair = (calls[0] or [NONE])[0], (calls[1] or [next(at_home, 0)])[0]
    phase = Phase.PARAMETER if kind == Kind.PARAMETER else Phase.BACKWARD
    if sizes[0] != sizes[1]:
        if kind == Kind.GRADIENT and inquiry.is_shaken(pair[1]):
            inquiry.history.updates_differ = True  # an expert that got no token in one run
            return False
        more = int(sizes[1] > sizes[0])
        name, where = qualified_name(graphs[more], calls[more][0]), (_THERE, _HERE)[more]
        if kind == Kind.PARAMETER:
            _fact(inquiry, pair, Cause.WEIGHTS, f"the weight {name} exists only {where}", phase)
        else:
            reason = f"{name} is trained only {where}: elsewhere it is unused, or in no optimizer"
            _fact(inquiry, pair, Cause.CODE, reason, phase)
        return False
    if not all(g.hashes[v] for g, own in zip(graphs, values, strict=True) for v in own):
        return False
    prints = [list(map(graph.fingerprint, own)) for graph, own in zip(graphs, values, strict=True)]
    norms = [math.hypot(*(each.norm for each in own)) for own in prints]
    error = abs(norms[0] - norms[1]) / (max(norms) or 1.0)
    drift = (
        inquiry.history.gradient_error
        if kind == Kind.GRADIENT or inquiry.history.last_step >= 0
        else 0
    )
    inquiry.rounded |= error > FLOOR
    bound = SAFETY * (inquiry.roundoff + drift) + FLOOR
    # A norm cannot tell a tensor from its negative, and the ends of its range can.
    ranges = [(min(x.minimum for x in own), max(x.maximum for x in own)) for own in prints]
    peak = max(abs(end) for own in ranges for end in own) or 1.0
    totals = []
    if error > min(bound, LINEAR_LIMIT):
        totals = [f"have the norm {norms[1]:.6g}", f"{norms[0]:.6g}"]
    elif max(abs(a - b) for a, b in zip(*ranges, strict=True)) > SAFETY * bound * peak:
        totals = [f"range from {low:.6g} to {high:.6g}" for low, high in reversed(ranges)]
    if totals and not inquiry.history.unseen_steps:
        what = "values" if kind == Kind.PARAMETER else "gradients"
        reason = (
            f"the {what} of {qualified_name(suspect, pair[1])} {totals[0]}, "
            f"and those of the reference's separate weights {totals[1]}"
        )
        if not any(each.confirmed for each in inquiry.suspicions) or kind == Kind.PARAMETER:
            _fact(inquiry, pair, Cause.WEIGHTS if kind == Kind.PARAMETER else Cause.CODE, reason)
    return True


def check_updates(inquiry: Inquiry) -> None:
    """An optimizer that steps twice where the other run's steps once."""
    sides = inquiry.alignment.reference, inquiry.alignment.suspect
    if any(side.unmatched_model_calls() for side in sides):
        return
    for key, ours in sides[1].named.items():
        theirs = sides[0].named.get(key, [])
        is_update = isinstance(key, tuple) and key[:2] == (Kind.PARAMETER, Phase.OPTIMIZER)
        if is_update and theirs and len(theirs) != len(ours):
            starts = sides[1].graph.by_kind[Kind.OPTIMIZER] or ours
            name = qualified_name(sides[1].graph, ours[0])
            here, there = counted(len(ours), "time"), counted(len(theirs), "time")
            reason = f"{name} is updated {here} here and {there} in the reference"
            _fact(inquiry, (NONE, starts[-1]), Cause.CODE, reason)
            return


def find_cut_gradient(inquiry: Inquiry) -> Suspicion | None:
    """The first value through which gradients flow in one run and not in the other."""
    graphs, partner = inquiry.graphs, inquiry.alignment.suspect.partner
    if any(note.topic == "recomputed" for graph in graphs for note in graph.step.notes):
        return None  # a dump does not show that a checkpoint's first pass runs without gradients
    if not all(graph.says_what_learns for graph in graphs):
        return None
    learns: dict[int, bytearray] = {}
    differentiated = [{call.forward for call in graph.calls} for graph in graphs]
    for index, call in enumerate(graphs[1].calls):
        calls = partner[index], index
        if calls[0] == NONE or call.phase != Phase.FORWARD or inquiry.is_shaken(index):
            continue
        left, right = graphs[0].roles[calls[0]].signature, graphs[1].roles[index].signature
        if left.requires_grad == right.requires_grad or left.inputs != right.inputs:
            continue
        if not left.traits & right.traits & GRAD_ENABLED or len(left.requires_grad) == len(
            right.requires_grad
        ):
            continue
        slot = min(set(left.requires_grad) ^ set(right.requires_grad))
        flows = int(slot in right.requires_grad)
        if right.kind == Kind.OPERATOR and calls[flows] not in differentiated[flows]:
            if graphs[flows].roles[calls[flows]].name not in ("add", "cat", "stack"):
                continue
        if flows not in learns:
            learns[flows] = _learning_values(graphs[flows], inquiry.is_port)
        is_traced = inquiry.expectations.sees_operators
        if is_traced and not learns[flows][graphs[flows].calls[calls[flows]].inputs[slot]]:
            continue
        cut, kept = (_THERE, _HERE) if flows else (_HERE, _THERE)
        blamed = index if flows else _cutting_call(graphs[1], index, call.inputs[slot])
        reason = f"no gradient flows through this value {cut}, while one does {kept}"
        return Suspicion(Site.FACT, calls, cause=Cause.REQUIRES_GRAD, reason=reason,
                         blamed=blamed, phase=Phase.BACKWARD)  # fmt: skip
    return None


def _learning_values(graph: Graph, is_port: bool) -> bytearray:
    marks = bytearray(len(graph.values))
    for call in weights_of(graph):
        marks[graph.calls[call].inputs[0]] = bool(graph.roles[call].signature.requires_grad)
    if not is_port:
        return graph.inherited_marks(marks)
    # MindSpore also tracks masks, and constants that take only their shape from what learns.
    for value, element in enumerate(graph.elements):
        marks[value] |= element.is_float and any(marks[each] for each in graph.parents(value))
    return marks


def _cutting_call(graph: Graph, reader: int, value: int) -> int:
    """The detach, or the last call under no_grad, that `value` came through."""
    wanted, without_grad = {value}, NONE
    for index in range(reader - 1, max(reader - 500, -1), -1):
        call, role = graph.calls[index], graph.roles[index]
        if role.kind == Kind.OPERATOR and wanted.intersection(call.outputs):
            if role.name == "detach" and without_grad == NONE:
                return index
            if not role.signature.traits & GRAD_ENABLED and not role.is_copy:
                without_grad = index
                break
            wanted.update(call.inputs)
    return reader if without_grad == NONE else without_grad


def _fact(
    inquiry: Inquiry, calls: Pair, cause: Cause, reason: str, phase: Phase | None = None
) -> None:
    lead = inquiry.suspicion(Site.FACT, calls, cause=cause, reason=reason, phase=phase)
    lead.confirmed = True
    if (phase or inquiry.graphs[1].calls[calls[1]].phase) == Phase.PARAMETER:
        lead.agreeing_before = 0
