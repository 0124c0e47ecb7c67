"""Recognises two steps that make the same calls, which then pair by their positions."""

import numpy as np

from trainprobe.analysis.compare.align.pairing import Pairing
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.arguments import changed_settings
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.op_info import OpInfo
from trainprobe.schema.columns import Ints
from trainprobe.schema.records import NONE


def pair_by_position(graphs: tuple[Graph, Graph], modules: dict[int, int]) -> Pairing | None:
    """None unless the calls, their arguments, the shapes and the dataflow are the same."""
    reference, suspect = graphs
    known = suspect.derived.get(pair_by_position)
    if known is None or known[0] is not reference.derived or known[1] is not modules:
        known = reference.derived, modules, _by_position(graphs, modules)
        suspect.derived[pair_by_position] = known
    pairing: Pairing | None = known[2]
    if pairing is None:
        return None
    signatures = _distinct_pairs(reference.columns.signature, suspect.columns.signature)
    ops = ((reference.distinct_ops[a], suspect.distinct_ops[b]) for a, b in signatures)
    return pairing if all(_are_alike(*pair) for pair in ops) else None


def _by_position(graphs: tuple[Graph, Graph], modules: dict[int, int]) -> Pairing | None:
    reference, suspect = graphs
    theirs, ours = (
        [c.phase, c.scope, c.forward, c.flags, *c.inputs, *c.outputs, c.origin, *c.sources]
        for c in (reference.columns, suspect.columns)
    )
    if not all(map(np.array_equal, theirs, ours)):
        return None
    homes = {NONE: NONE, **modules}
    used = _distinct_pairs(reference.columns.module, suspect.columns.module)
    if any(homes.get(b) != a for a, b in used):
        return None
    for a, b in _distinct_pairs(reference.columns.spec, suspect.columns.spec):
        x, y = reference.distinct_elements[a], suspect.distinct_elements[b]
        if (x.shape, x.is_float) != (y.shape, y.is_float):
            return None
    positions = np.arange(len(suspect.calls), dtype=np.int32)
    positions[suspect.by_call(lambda op: op.is_copy, bool)] = NONE
    partner = suspect.as_sequence(positions)
    return Pairing((partner, partner), modules, ({a: a for a in homes.values()}, homes))


def _are_alike(theirs: OpInfo, ours: OpInfo) -> bool:
    if theirs.form != ours.form or theirs.settings == ours.settings:
        return theirs.form == ours.form
    arguments = theirs.signature.arguments, ours.signature.arguments
    computes = ours.kind == kinds.OPERATOR and not ours.is_copy
    return computes and not changed_settings(*arguments, dtypes_differ=False)


def _distinct_pairs(left: Ints, right: Ints) -> set[tuple[int, int]]:
    return set(zip(left.data, right.data, strict=True))
