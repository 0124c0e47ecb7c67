"""Compares two sets of model calls token by token."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from trainprobe.analysis.compare.batching import edge_pairs
from trainprobe.analysis.compare.batching.edge_pairs import EdgePair
from trainprobe.analysis.compare.batching.edges import Edge, edges_of
from trainprobe.analysis.compare.batching.hits import (
    noun_of,
    pattern_of,
    places_of,
    where_it_stands,
)
from trainprobe.analysis.compare.batching.judgement import Judgement
from trainprobe.analysis.compare.batching.matching import TokenPairs, match
from trainprobe.analysis.compare.batching.mixing import mixing_of
from trainprobe.analysis.compare.batching.row_sweep import GAIN_OF_ONE, Excess, RowSweep, Swept
from trainprobe.analysis.compare.batching.sequences import Batches, Indices, sequences_of
from trainprobe.analysis.compare.batching.sketches import NOT_FINITE
from trainprobe.analysis.compare.batching.unmatched import (
    describe_unmatched,
    has_other_contexts,
    unmatched_tokens,
)
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.arguments import module_changes
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import WIDEST_LIMIT
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import NONE, Phase
from trainprobe.schema.run import bare_path

LEAST_ERROR = 1e-5  # sums of fp32 terms in another order differ by about a tenth of this
_MOST_GROWTH, _USUAL_LIMIT = 100, 0.25  # of the outputs' usual error
_MOST_PAIRS = 16_384
_ADVICE = {
    "only decoded tokens": "Check the positions, the cache and the mask of decoding there.",
    "only tokens that go on from a cache": "Check the positions, the cache and the mask there.",
    "only tokens after a document's boundary": "Check that positions restart at each document, "
    "and that attention does not cross its boundary.",
    "only tokens of padded rows": "Check that the mask and the positions allow for the padding.",
}
_IN_LOCKSTEP = (
    "If the runs have sampled other tokens, record the reference with save_lockstep=1 and the "
    "suspect with lockstep=REFERENCE"
)


class TokenComparison:
    def __init__(self, graphs: tuple[Graph, Graph], batches: Sequence[Sequence[int]]) -> None:
        """`batches` are each side's indices into its step's `tokens`."""
        self._graphs = graphs
        self.sides = sequences_of(_in_streams(graphs, batches))
        self._edges = [edges_of(g, own) for g, own in zip(graphs, self.sides, strict=True)]
        self.names_agree = edge_pairs.are_one_implementation(graphs, self._edges)
        self._matching = match(self.sides)
        self.missed = unmatched_tokens(self.sides, self._matching)
        self._noun = noun_of(self.sides[1])
        dtypes = [edge.dtype for own in self._edges for edge in own]
        self._dtype = max([*(graph.working_dtype for graph in graphs), *dtypes], key=roundoff)

    def judge(self, entering: float, may_lack: bool = False) -> Judgement:
        """`entering` is the error of the weights. `may_lack`: either may have more sequences."""
        has_missed = any(map(len, self.missed))
        if has_other_contexts(self.sides, self._matching, self.missed) and not may_lack:
            return Judgement(self._other_data())
        paired, pairs = self._pair()
        pairs = pairs.where(pairs.is_sure) if has_missed else pairs
        is_kept = self._is_kept(pairs)
        kept = pairs.where(np.flatnonzero(is_kept)[:: 1 + int(is_kept.sum()) // _MOST_PAIRS])
        judgement = Judgement()
        if has_missed:
            is_sampled = any(own.is_continued.any() for own in self.sides) and not may_lack
            text = describe_unmatched(self.sides, self.missed) + f". {_IN_LOCKSTEP}" * is_sampled
            (judgement.notes if may_lack else judgement.gaps).append(text)
        if not (paired and len(kept)):
            judgement.gaps.append(f"no {self._noun}'s rows could be paired")
            return judgement
        floor = max(roundoff(self._dtype), entering, LEAST_ERROR)
        sweep = RowSweep(self._graphs, self._edges, paired, kept, places_of(self.sides, kept)[0])
        swept = sweep.run(floor, self.names_agree)
        judgement.error = swept.level
        agreeing = paired[: swept.agreeing]
        judgement.compared = len({call for each in agreeing for call, _, _ in each.ours.parts})
        if swept.excess is not None:
            self._blame(judgement, swept.excess, kept, floor)
        else:
            self._check_results(judgement, paired, (kept, pairs.where(~is_kept)), swept, floor)
        if swept.is_rerouted.any():
            judgement.notes.append(
                f"rounding sent {swept.is_rerouted.sum():,} of {counted(len(kept), self._noun)} "
                "to another expert, and they were set aside"
            )
        return judgement

    def _is_kept(self, pairs: TokenPairs) -> np.ndarray:
        return self.sides[0].is_kept[pairs.tokens[0]] & self.sides[1].is_kept[pairs.tokens[1]]  # type: ignore[no-any-return]

    def _pair(self) -> tuple[list[EdgePair], TokenPairs]:
        matching = self._matching
        if self.names_agree:
            paired = edge_pairs.by_name(self._edges)
        else:
            guessed = matching.best(lambda pairs: 1.0 - pairs.is_sure)
            guessed = guessed.where(self._is_kept(guessed))
            is_plain = guessed.is_only | guessed.is_sure
            guessed = guessed.where(is_plain) if is_plain.any() else guessed
            paired = edge_pairs.by_value(self._edges, guessed) if len(guessed) else []
        return paired, matching.best(partial(edge_pairs.distances, paired))

    def _other_data(self) -> Culprit:
        suspect, graph = self.sides[1], self._graphs[1]
        batch = suspect.batch[self.missed[1][0] if len(self.missed[1]) else 0]
        call = max(suspect.batches[int(batch)].call, 0)
        reason = describe_unmatched(self.sides, self.missed)
        return make_culprit(graph, call, Cause.INPUT, reason, Phase.INPUT)

    def _blame(self, judgement: Judgement, excess: Excess, pairs: TokenPairs, floor: float) -> None:
        culprit, pattern = self._culprit(excess, pairs)
        is_few = 5 * excess.is_hit.sum() < len(pairs) and pattern not in _ADVICE
        is_blind = not all(graph.by_kind[kinds.OPERATOR] for graph in self._graphs)
        if is_few and is_blind and floor > LEAST_ERROR and self._may_route(excess.pair):
            judgement.gaps.append(
                f"a few {self._noun}s differ from {culprit.module or 'the root'} on, as if "
                "rounding had sent them to other experts. Record both runs with depth='operators'"
            )
        else:
            judgement.culprit = culprit

    def _may_route(self, pair: EdgePair) -> bool:
        """Experts are siblings of one class, or one weight with a dimension for them."""
        graph = self._graphs[1]
        modules = graph.step.tables.modules
        around = modules[max(modules[pair.ours.module].parent, 0)].path
        shapes = [
            graph.elements[graph.calls[call].inputs[0]].shape
            for call in graph.weights
            if graph.step.module_path(call).startswith(around)
        ]
        return any(len(each) == 3 or (len(each) == 2 and shapes.count(each) > 3) for each in shapes)

    def _culprit(self, excess: Excess, pairs: TokenPairs) -> tuple[Culprit, str]:
        graph, pair, errors = self._graphs[1], excess.pair, excess.errors
        places, is_known = places_of(self.sides, pairs), ~np.isnan(errors)
        worst = int(np.where(excess.is_hit, errors, 0.0).argmax())
        tokens = int(pairs.tokens[0][worst]), int(pairs.tokens[1][worst])
        calls = pair.theirs.call_of(tokens[0]), pair.ours.call_of(tokens[1])
        pattern = pattern_of(self.sides, pairs, places, excess.is_hit, is_known)
        share = f"{excess.is_hit.sum():,} of {counted(int(is_known.sum()), self._noun)}"
        is_entry = pair.ours.name.kind == kinds.ENTER
        reason = f"{share} differ{f' before {pair.ours.name.path}' * is_entry}"
        where = where_it_stands(self.sides[1], tokens[1], *(int(x[worst]) for x in places))
        details = [f"the worst is {where}"]
        if not self.names_agree:
            details.append(f"in the reference, this is {_edge_text(pair, 0)}")
            if excess.last_agreeing:
                details.append(f"the last to agree is {_edge_text(excess.last_agreeing, 1)}")
        cause, advice = Cause.BATCHING, _ADVICE.get(pattern, "")
        # What a module is handed is its caller's doing.
        scopes = [g.calls[c].scope for g, c in zip(self._graphs, calls, strict=True)]
        if self.names_agree and NONE not in scopes:
            changes = module_changes(self._graphs, (scopes[0], scopes[1]))
            details += [each.describe() for each in changes[:2]]
            cause = Cause.SETTING if changes else cause
        if mixing := mixing_of(graph, scopes[1]):
            cause, advice = mixing.cause, mixing.advice
            details.append(mixing.reason)
        culprit = make_culprit(
            graph,
            calls[1],
            cause,
            reason + f": {pattern}" * bool(pattern),
            error_in=float(excess.inherited[worst]),
            error_out=float(errors[worst]),
            bound=float(excess.limits[worst]),
            precision=self._dtype,
            details=tuple(details),
        )
        return replace(culprit, advice=advice or culprit.advice), pattern

    def _check_results(
        self,
        judgement: Judgement,
        paired: list[EdgePair],
        pairs: tuple[TokenPairs, TokenPairs],
        swept: Swept,
        floor: float,
    ) -> None:
        """The pass rule for rows. `pairs` are those that were kept, and the others."""
        kept, others = pairs
        errors = np.stack([each.errors(kept) for each in paired])
        is_known, noun = ~np.isnan(errors), self._noun
        if blind := int((~is_known.any(axis=0)).sum()):
            judgement.gaps.append(f"{counted(blind, noun)} have no rows that pair")
            return
        # Of each token: at its last edge, which is that of its own model.
        last = len(paired) - 1 - is_known[::-1].argmax(axis=0)
        final = errors[last, np.arange(len(kept))]
        if 2 * swept.is_rerouted.sum() > len(kept):
            judgement.gaps.append(
                f"rounding sent most {noun}s to other experts. Record the reference with "
                "save_lockstep=1 and the suspect with lockstep=REFERENCE"
            )
            return
        usual, limit = np.median(final[~swept.is_rerouted]), min(_MOST_GROWTH * floor, _USUAL_LIMIT)
        worst = final[~swept.is_shaken].max(initial=0.0)
        if usual > limit or worst > min(GAIN_OF_ONE * limit, WIDEST_LIMIT):
            judgement.gaps.append(
                f"the runs are too far apart to judge: the {noun}s' outputs differ by {usual:.1e}, "
                f"and up to {worst:.1e}. No module can be blamed. Record both runs in fp32"
            )
        if (paired[-1].ours.rows_of(kept.tokens[1]) == NOT_FINITE).any():
            judgement.gaps.append("the outputs hold NaN in both runs. Run `trainprobe nan` on them")
        ends = [[e for e in own if e.name.kind == kinds.EXIT][-1:] for own in self._edges]
        lone = [
            f"the output of {end.name.path or 'the model'} in the {run} has no counterpart"
            for side, run in enumerate(("reference", "suspect"))
            for end in ends[side]
            if not any(_are_alike(end, each[side], kept.tokens[side]) for each in paired)
        ]
        (judgement.gaps if len(lone) > 1 else judgement.notes).extend(lone[:1])
        judgement.error = float(usual)
        if len(others):
            judgement.notes.append(
                f"{len(kept):,} of {len(kept) + len(others):,} {noun}s were followed through the "
                "modules, and the others compared at the outputs"
            )
            self._check_others(judgement, paired, others, swept, max(usual, worst / 4, floor))

    def _check_others(
        self,
        judgement: Judgement,
        paired: list[EdgePair],
        pairs: TokenPairs,
        swept: Swept,
        level: float,
    ) -> None:
        for pair in reversed(paired):
            errors = pair.errors(pairs)
            if 2 * np.isnan(errors).sum() > len(errors):
                continue
            limits = np.full(len(pairs), min(GAIN_OF_ONE * level, WIDEST_LIMIT))
            is_hit = errors > limits
            # Their margins were not kept, so any of them may have gone to another expert.
            if is_hit.sum() > (len(pairs) / 4 if swept.has_choices else 0):
                inherited = np.full(len(pairs), level)
                culprit = self._culprit(
                    Excess(pair, is_hit, errors, inherited, limits, None), pairs
                )[0]
                advice = "Only their outputs were kept. Record these sequences on their own."
                judgement.culprit = replace(culprit, kind=Cause.UNRECORDED.value, advice=advice)
            return
        judgement.gaps.append(f"the outputs of {counted(len(pairs), self._noun)} were not kept")


def _are_alike(a: Edge, b: Edge, tokens: Indices) -> bool:
    if a is b or a.name.width != b.name.width:
        return a is b
    return np.array_equal(a.rows_of(tokens), b.rows_of(tokens), equal_nan=True)


def _edge_text(pair: EdgePair, side: int) -> str:
    name = pair[side].name
    return f"the {'input' if name.kind == kinds.ENTER else 'output'} of {name.path or 'the model'}"


def _in_streams(graphs: tuple[Graph, Graph], batches: Sequence[Sequence[int]]) -> list[Batches]:
    """An encoder's tokens are not its decoder's, nor a policy's those of its frozen copy. Each is
    known by the first module with weights that is handed their rows."""
    names = []
    for graph, chosen in zip(graphs, batches, strict=True):
        holders = {graph.calls[call].module for call in graph.weights}
        own: dict[int, tuple[int, str]] = {}
        for rows in graph.step.rows:
            if rows.tokens not in own and graph.ops[rows.call].kind == kinds.ENTER:
                if (module := graph.calls[rows.call].module) in holders and module != NONE:
                    record = graph.step.tables.modules[module]
                    own[rows.tokens] = record.model, bare_path(record.path)
        names.append({index: own.get(index, (NONE, "")) for index in chosen})
    known = sorted(set(names[0].values()))
    is_alike = known == sorted(set(names[1].values()))
    return [
        Batches(
            {index: graph.step.tokens[index] for index in own},
            {index: known.index(name) if is_alike else 0 for index, name in own.items()},
        )
        for graph, own in zip(graphs, names, strict=True)
    ]
