"""Finds weights that changed places in every layer, which only their names can show."""

import re
from collections import defaultdict
from itertools import pairwise

from trainprobe.analysis.weights.by_value import Sketches
from trainprobe.analysis.weights.judging import DIFFERENT, SAME, Pair
from trainprobe.analysis.weights.links import REFERENCE, SUSPECT, Fusion

# Only roles that all code bases name alike: `w1` is the gate in some, and `up` in others.
_ROLE = re.compile(
    r"(?:^|\.)(?:w|to_|linear_)?(?:(?P<query>q|query)|(?P<key>k|key)|(?P<value>v|value)"
    r"|(?P<gate>gate)|(?P<up>up)|(?P<output>o|out))(?:_proj|_lin)?\.(?:weight|bias)$"
)
_LAYER = re.compile(r"(?<![^.])\d{1,9}(?=\.)")
_LEAVES = {
    **dict.fromkeys(("weight", "gamma"), "weight"),
    **dict.fromkeys(("bias", "beta"), "bias"),
    **dict.fromkeys(("running_mean", "moving_mean"), "running mean"),
    **dict.fromkeys(("running_var", "moving_variance"), "running variance"),
}
_ORDERS = {
    re.compile(r"qkv|query_key_value"): ["query", "key", "value"],
    re.compile(r"gate_up"): ["gate", "up"],
}


def doubt_roles(pairs: list[Pair], fusions: list[Fusion], sketches: Sketches) -> None:
    """Marks pairs that hold equal values under the names of two roles, such as key and value."""
    misplaced = {part: fusion for fusion in fusions for part in _misplaced(fusion)}
    _doubt_order(pairs, sketches)
    for pair in pairs:
        if pair.result != SAME or pair.paired_by not in ("value", "analogy"):
            continue
        theirs, ours = _role(pair.reference), _role(pair.suspect)
        leaves = [_LEAVES.get((n or "").rpartition(".")[2]) for n in (pair.reference, pair.suspect)]
        if all(leaves) and leaves[0] != leaves[1]:
            theirs, ours = leaves
        fusion = misplaced.get(pair.reference or "") or misplaced.get(pair.suspect or "")
        if not fusion and not (theirs and ours and theirs != ours):
            continue
        side = SUSPECT if fusion and fusion.side == REFERENCE else REFERENCE
        if sketches.of(side, (pair.reference, pair.suspect)[side] or "").is_constant:
            continue  # biases of zeros fit anywhere
        if fusion and fusion.whole in (pair.reference, pair.suspect):
            order = ", ".join(str(_role(part)) for part in fusion.parts)
            pair.result, pair.reason = DIFFERENT, f"{fusion.whole} holds them in the order {order}"
        elif theirs and ours and theirs != ours:
            pair.result = DIFFERENT
            pair.reason = f"it is named {ours}, and holds the values of the reference's {theirs}"


def _doubt_order(pairs: list[Pair], sketches: Sketches) -> None:
    """Layers may be numbered anew, but their order stays."""
    stacks: dict[tuple[str, str], list[tuple[int, int, Pair]]] = defaultdict(list)
    for pair in pairs:
        names = pair.reference or "", pair.suspect or ""
        theirs, ours = (_LAYER.findall(name) for name in names)
        is_by_value = pair.result == SAME and pair.paired_by in ("value", "analogy")
        if is_by_value and len(theirs) == len(ours) == 1:
            if not sketches.of(REFERENCE, names[0]).is_constant:
                stack = _LAYER.sub("*", names[0]), _LAYER.sub("*", names[1])
                stacks[stack].append((int(theirs[0]), int(ours[0]), pair))
    for layers in stacks.values():
        layers.sort(key=lambda layer: layer[0])
        for (first, number, _), (_, following, pair) in pairwise(layers):
            if following < number:
                pair.result = DIFFERENT
                pair.reason = f"it stands before what the reference has in layer {first}"


def _role(name: str | None) -> str | None:
    match = _ROLE.search(name or "")
    return match and match.lastgroup


def _misplaced(fusion: Fusion) -> list[str]:
    roles = list(map(_role, fusion.parts))
    for pattern, order in _ORDERS.items():
        if pattern.search(fusion.whole) and len(roles) == len(order) and set(roles) == set(order):
            return [part for part, a, b in zip(fusion.parts, roles, order, strict=True) if a != b]
    return []
