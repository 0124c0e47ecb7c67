"""Places an excess in some tokens' rows on a module, and says which tokens it has hit."""

import numpy as np
from msgspec.structs import replace

from trainprobe.analysis.compare.batching.edges import Edge, blocks_of
from trainprobe.analysis.compare.batching.hits import ADVICE, pattern_of, places_of, where_it_stands
from trainprobe.analysis.compare.batching.matching import TokenPairs
from trainprobe.analysis.compare.batching.mixing import has_experts_beside, mixing_of, sees_choices
from trainprobe.analysis.compare.batching.paired_rows import PairedRows
from trainprobe.analysis.compare.batching.row_sweep import Excess
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.arguments import module_changes
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import NONE


def first_astray(rows: PairedRows, agreeing: list[Edge], excess: Excess) -> Edge:
    """Between engines, a gross fault leaves its own edge without a counterpart. That is one whose
    like had one in earlier layers, or else the first result of a block."""
    edges, found = rows.edges[1], excess.pair.ours
    if rows.names_agree or excess.last_agreeing is None:
        return found
    start, known = edges.index(excess.last_agreeing.ours) + 1, set(agreeing)
    has_paired = {each.pattern: False for each in edges[:start]}
    has_paired |= {each.pattern: True for each in edges[:start] if each in known}
    blocks = blocks_of(rows.graphs[1])
    for edge in edges[start : edges.index(found)]:
        is_block = edge.name.kind == kinds.EXIT and edge.module in blocks
        if edge not in known and has_paired.get(edge.pattern, is_block):
            return edge
    return found


def may_be_routing(rows: PairedRows, excess: Excess, pairs: TokenPairs) -> bool:
    """Without operators, no choice is seen."""
    if any(map(sees_choices, rows.graphs)):
        return False
    if 5 * excess.is_hit.sum() >= len(pairs) or _pattern(rows, excess, pairs) in ADVICE:
        return False
    return has_experts_beside(rows.graphs[1], excess.pair.ours.module)


def row_culprit(rows: PairedRows, excess: Excess, edge: Edge, pairs: TokenPairs) -> Culprit:
    """`edge` is blamed. It may come before the one that was measured."""
    graph, pair, errors, worst = rows.graphs[1], excess.pair, excess.errors, excess.worst
    theirs, ours = (int(each[worst]) for each in pairs.tokens)
    calls = pair.theirs.call_of(theirs), edge.call_of(ours)
    count, pattern = int(excess.is_hit.sum()), _pattern(rows, excess, pairs)
    noun = "sequence" if pair.ours.name.is_pooled else rows.noun
    reason = f"{count:,} of {counted(int((~np.isnan(errors)).sum()), noun)} differ"
    reason += "s" * (count == 1) + f" before {edge.name.path}" * (edge.name.kind == kinds.ENTER)
    place = (int(each[worst]) for each in places_of(rows.sides, pairs))
    details = [f"the worst is {where_it_stands(rows.sides[1], ours, *place)}"]
    if edge.name.repeat:
        details.append(
            f"each model call calls it several times, and this is in call {edge.name.repeat}"
        )
    cause, advice = Cause.BATCHING, ADVICE.get(pattern, "")
    # What a module is handed is its caller's doing.
    scopes = rows.graphs[0].calls[calls[0]].scope, graph.calls[calls[1]].scope
    if not rows.names_agree:
        own = "this" if edge is pair.ours else f"it is measured at {_text(pair.ours)}, which"
        details.append(f"{own} is {_text(pair.theirs)} in the reference")
        cause = cause if pattern else Cause.CODE
    elif NONE not in scopes and (changes := module_changes(rows.graphs, scopes)):
        details += [each.describe() for each in changes[:2]]
        cause = Cause.SETTING
    mixings = [mixing_of(each, scope) for each, scope in zip(rows.graphs, scopes, strict=True)]
    if mixing := mixings[1] or mixings[0]:
        cause, advice = mixing.cause, mixing.advice
        details.append(mixing.reason)
        if not all(mixings):
            details.append("it does so on one side only")
            advice = "Put this module in evaluation mode on both sides, or take it out."
    culprit = make_culprit(
        graph,
        calls[1],
        cause,
        reason + f": {pattern}" * bool(pattern),
        error_in=float(excess.inherited[worst]),
        error_out=float(errors[worst]),
        bound=float(excess.limits[worst]),
        precision=rows.dtype,
        details=tuple(details),
    )
    return replace(culprit, advice=advice or culprit.advice)


def _pattern(rows: PairedRows, excess: Excess, pairs: TokenPairs) -> str:
    places = places_of(rows.sides, pairs)
    return pattern_of(rows.sides, pairs, places, excess.is_hit, ~np.isnan(excess.errors))


def _text(edge: Edge) -> str:
    side = "input" if edge.name.kind == kinds.ENTER else "output"
    return f"the {side} of {edge.name.path or 'the model'}"
