"""Judges two sets of model calls token by token."""

import numpy as np

from trainprobe.analysis.compare.batching.hits import places_of
from trainprobe.analysis.compare.batching.judgement import IN_LOCKSTEP, Followed, Judgement
from trainprobe.analysis.compare.batching.paired_rows import PairedRows
from trainprobe.analysis.compare.batching.row_culprit import (
    first_astray,
    may_be_routing,
    row_culprit,
)
from trainprobe.analysis.compare.batching.row_results import check_results
from trainprobe.analysis.compare.batching.row_sweep import RowSweep
from trainprobe.analysis.compare.batching.sensitivity import Drift
from trainprobe.analysis.compare.batching.unmatched import describe_unmatched, has_other_contexts
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import Phase

LEAST_ERROR = 1e-5  # sums of fp32 terms in another order differ by about a tenth of this
_MOST_PAIRS = 16_384


def judge_tokens(
    rows: PairedRows, entering: float, drift: Drift | None = None, may_lack: bool = False
) -> Judgement:
    """`entering` is the error of the weights. `may_lack`: either may have more sequences."""
    if has_other_contexts(rows.sides, rows.matching, rows.missed) and not may_lack:
        return Judgement(_other_data(rows))
    judgement, pairs = Judgement(), rows.token_pairs
    if any(map(len, rows.missed)):
        text = describe_unmatched(rows.sides, rows.missed)
        is_doubtful = all(map(len, rows.missed)) and not rows.matching.candidates.is_sure.all()
        if may_lack and not is_doubtful:
            judgement.notes.append(text)
        elif all(map(len, rows.missed)) and rows.decodes and not may_lack:
            judgement.gaps.append(f"{text}. If the runs have sampled other tokens, {IN_LOCKSTEP}")
        else:
            judgement.gaps.append(text)
    is_kept = rows.is_kept(pairs)
    is_kept[np.flatnonzero(is_kept)[_MOST_PAIRS:]] = False
    for each in (each for each in rows.edge_pairs if each.ours.name.is_pooled):
        is_kept |= np.isin(pairs.tokens[1], each.ours.tokens)
    kept = pairs.where(is_kept)
    if not (rows.edge_pairs and len(kept)):
        judgement.gaps.append(f"no {rows.noun}'s rows could be paired")
        return judgement
    floor = max(roundoff(rows.dtype), entering, LEAST_ERROR)
    sweep = RowSweep(rows.graphs, rows.edges, rows.edge_pairs, kept, places_of(rows.sides, kept))
    swept = sweep.run(floor, drift or Drift(), rows.names_agree)
    judgement.error, judgement.followed = swept.level, Followed(rows, kept, swept)
    judgement.compared = sweep.measured_calls()
    judgement.agreeing = len({call for each in swept.agreeing for call, _, _ in each.parts})
    if (excess := swept.excess) is None:
        check_results(judgement, rows, (kept, pairs.where(~is_kept)), swept, floor)
    elif floor > LEAST_ERROR and may_be_routing(rows, excess, kept):
        judgement.gaps.append(
            f"a few {rows.noun}s differ from {excess.pair.ours.name.path or 'the root'} on, as if "
            "rounding had sent them to other experts. Record both runs with depth='operators'"
        )
    else:
        edge = first_astray(rows, swept.agreeing, excess)
        judgement.culprit = row_culprit(rows, excess, edge, kept)
    if swept.is_rerouted.any():
        judgement.notes.append(
            f"rounding sent {swept.is_rerouted.sum():,} of {counted(len(kept), rows.noun)} "
            "to another expert, and they were set aside"
        )
    return judgement


def _other_data(rows: PairedRows) -> Culprit:
    suspect, missed = rows.sides[1], rows.missed[1]
    batch = suspect.batches[int(suspect.batch[missed[0] if len(missed) else 0])]
    reason = describe_unmatched(rows.sides, rows.missed)
    return make_culprit(rows.graphs[1], max(batch.call, 0), Cause.INPUT, reason, Phase.INPUT)
