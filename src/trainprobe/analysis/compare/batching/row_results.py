"""The pass rule for rows: each token's output was compared, under a limit that a fault breaks."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from trainprobe.analysis.compare.batching.edges import Edge
from trainprobe.analysis.compare.batching.judgement import IN_LOCKSTEP, Judgement
from trainprobe.analysis.compare.batching.matching import TokenPairs
from trainprobe.analysis.compare.batching.paired_rows import PairedRows
from trainprobe.analysis.compare.batching.row_culprit import row_culprit
from trainprobe.analysis.compare.batching.row_sweep import GAIN_OF_ONE, Excess, Swept
from trainprobe.analysis.compare.batching.sequences import Indices
from trainprobe.analysis.compare.batching.sketches import NOT_FINITE
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.completeness import counted
from trainprobe.numerics.distance import WIDEST_LIMIT
from trainprobe.schema.findings import Cause

_MOST_GROWTH, _USUAL_LIMIT = 100, 0.25  # of the outputs' usual error


def check_results(
    judgement: Judgement,
    rows: PairedRows,
    pairs: tuple[TokenPairs, TokenPairs],
    swept: Swept,
    floor: float,
) -> None:
    """`pairs` are those that were followed through the modules, and the others."""
    (kept, others), noun, gaps = pairs, rows.noun, judgement.gaps
    errors = np.stack([each.errors(kept) for each in rows.edge_pairs])
    is_known = ~np.isnan(errors)
    if blind := int((~is_known.any(axis=0)).sum()):
        gaps.append(f"{counted(blind, noun)} have no rows that pair")
        return
    if 2 * swept.is_rerouted.sum() > len(kept):
        gaps.append(f"rounding sent most {noun}s to other experts. To judge them, {IN_LOCKSTEP}")
        return
    # Of each token: at its last edge, which is that of its own model.
    final = errors[len(errors) - 1 - is_known[::-1].argmax(axis=0), np.arange(len(kept))]
    usual = judgement.error = float(np.median(final[~swept.is_rerouted]))
    # One token in hundreds has outputs that nearly cancel.
    worst = float(np.quantile(np.append(final[~swept.is_shaken], 0.0), 0.99, method="higher"))
    limit = min(_MOST_GROWTH * floor, _USUAL_LIMIT)
    if usual > limit or worst > min(GAIN_OF_ONE * limit, WIDEST_LIMIT):
        gaps.append(
            f"the runs are too far apart to judge: the {noun}s' outputs differ by {usual:.1e}, "
            f"and up to {worst:.1e}. No module can be blamed. Record both runs in fp32"
        )
    elif swept.level > _USUAL_LIMIT:  # logits may share an offset, which hides their errors
        gaps.append(
            f"the runs are too far apart to judge: the {noun}s differ by {swept.level:.1e} inside "
            "the model, as rounding does with very large attention scores. Record both in fp32"
        )
    if (rows.edge_pairs[-1].ours.rows_of(kept.tokens[1]) == NOT_FINITE).any():
        gaps.append("the outputs hold NaN in both runs. Run `trainprobe nan` on them")
    lone = list(_lone_outputs(rows, kept))
    (gaps if len(lone) > 1 else judgement.notes).extend(lone[:1])
    if len(others):
        judgement.notes.append(
            f"{len(kept):,} of {len(kept) + len(others):,} {noun}s were followed through the "
            "modules, and the others compared at the outputs"
        )
        _check_others(judgement, rows, others, swept, max(usual, worst / 4, floor))


def _lone_outputs(rows: PairedRows, pairs: TokenPairs) -> Iterator[str]:
    """One run may go on to a head or a loss that the other lacks."""
    for side, run in enumerate(("reference", "suspect")):
        for end in [each for each in rows.edges[side] if each.name.kind == kinds.EXIT][-1:]:
            if not any(_are_alike(end, each[side], pairs.tokens[side]) for each in rows.edge_pairs):
                yield f"the {run}'s output of {end.name.path or 'the model'} has no counterpart"


def _are_alike(a: Edge, b: Edge, tokens: Indices) -> bool:
    if a is b or a.name.width != b.name.width:
        return a is b
    return np.array_equal(a.rows_of(tokens), b.rows_of(tokens), equal_nan=True)


def _check_others(
    judgement: Judgement, rows: PairedRows, pairs: TokenPairs, swept: Swept, level: float
) -> None:
    for pair in reversed(rows.edge_pairs):
        errors = pair.errors(pairs)
        if 2 * np.isnan(errors).sum() > len(errors):
            continue
        limits = np.full(len(pairs), min(GAIN_OF_ONE * level, WIDEST_LIMIT))
        is_hit = errors > limits
        # Their margins were not kept, so any of them may have gone to another expert.
        chance = len(pairs) / 4 if swept.has_choices else len(pairs) / 100 * (limits[0] > 0.1)
        if is_hit.sum() > chance:
            excess = Excess(pair, is_hit, errors, np.full(len(pairs), level), limits, None)
            judgement.culprit = replace(
                row_culprit(rows, excess, pair.ours, pairs),
                kind=Cause.UNRECORDED.value,
                advice="Only their outputs were kept. Record these sequences on their own.",
            )
        return
    judgement.gaps.append(f"the outputs of {counted(len(pairs), rows.noun)} were not kept")
