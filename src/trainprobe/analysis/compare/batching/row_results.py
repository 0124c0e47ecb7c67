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
from trainprobe.analysis.compare.differences import RUNS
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
    errors[swept.dismissed] = np.nan
    is_known = ~np.isnan(errors)
    last = int(np.flatnonzero(is_known.any(axis=1)).max(initial=0))
    is_seen, is_pooled = is_known.any(axis=0), rows.edge_pairs[last].ours.name.is_pooled
    sequence = rows.sides[1].segment[kept.tokens[1]]
    is_covered = np.isin(sequence, sequence[is_known[last]]) & is_pooled
    if blind := int((~is_seen & ~is_covered).sum()):
        gaps.append(f"{counted(blind, noun)} have no rows that pair")
        return
    if is_pooled and not is_covered.all():
        lacking = len(np.unique(sequence[~is_covered]))
        gaps.append(f"the output of {counted(lacking, 'sequence')} has no counterpart")
    if 2 * swept.is_rerouted.sum() > len(kept):
        gaps.append(f"rounding sent most {noun}s to other experts. To judge them, {IN_LOCKSTEP}")
        return
    # Of each token: at its last edge, which is that of its own model.
    final = errors[len(errors) - 1 - is_known[::-1].argmax(axis=0), np.arange(len(kept))]
    usual = judgement.error = float(np.median(final[is_seen & ~swept.is_rerouted]))
    # One token in hundreds has outputs that nearly cancel.
    worst = float(
        np.quantile(np.append(final[is_seen & ~swept.is_shaken], 0.0), 0.99, method="higher")
    )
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
    if (rows.edge_pairs[last].ours.rows_of(kept.tokens[1]) == NOT_FINITE).any():
        gaps.append("the outputs hold NaN in both runs. Run `trainprobe nan` on them")
    lone = list(_lone_outputs(rows, kept))
    (gaps if len(lone) > 1 else judgement.notes).extend(lone[:1])
    if len(others):
        judgement.notes.append(
            f"{len(kept):,} of {len(kept) + len(others):,} {noun}s were followed through the "
            "modules, and the others compared at the outputs"
        )
        if not is_pooled:
            _check_others(judgement, rows, others, swept, max(usual, worst / 4, floor))


def _lone_outputs(rows: PairedRows, pairs: TokenPairs) -> Iterator[str]:
    """One run may go on to a head or a loss that the other lacks."""
    # Sampling and gradients go on from the outputs, and so show what is wrong with them.
    is_shown = rows.decodes or all(graph.by_kind[kinds.GRADIENT] for graph in rows.graphs)
    for side, run in enumerate(RUNS):
        exits = [each for each in rows.edges[side] if each.name.kind == kinds.EXIT]
        root = next(iter(rows.sides[side].batches.values())).module
        if not (is_shown or any(each.module == root for each in exits)):
            yield (
                f"the {run}'s output was not compared: it has no row for each {rows.noun} or "
                "sequence. Add a backward pass, or record the module that returns the logits"
            )
        elif exits:
            end = min(
                (x for x in exits[::-1] if x.module == exits[-1].module), key=lambda x: x.name.slot
            )
            if not any(_are_alike(end, each[side], pairs.tokens[side]) for each in rows.edge_pairs):
                yield f"the {run}'s output of {end.name.path or 'the model'} has no counterpart"


def _are_alike(a: Edge, b: Edge, tokens: Indices) -> bool:
    if a.module == b.module and a.name[:-1] == b.name[:-1]:
        return True
    if a.name.width != b.name.width:
        return False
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
