"""Judges two steps by their summed gradients, which do not depend on how the work was batched."""

import math
from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trainprobe.analysis.compare.batching.judgement import Judgement
from trainprobe.analysis.compare.batching.mixing import may_route, mixing_of
from trainprobe.analysis.compare.batching.recognition import hold_the_same_data, inputs_of
from trainprobe.analysis.compare.measure.gradient_noise import below_neighbours
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.culprits import call_name, make_culprit, source_line
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.gradient_treatment import Act, treated, unscaled_by_optimizer
from trainprobe.numerics.distance import WIDEST_LIMIT
from trainprobe.numerics.fingerprint_tables import Floats
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import NONE, Phase

PER_TOKEN = "Record both runs with per_token=True (--per-token)"
_LEAST_ERROR = 4e-5  # of fp32 gradients that are added up in another order, with room to spare
_GROWTH, _MOST_ERROR = 25, 0.25  # of the usual gradient
_BIAS = 8  # rounding leaves the size of all gradients within this many errors
_STANDS_OUT = 8.0


class _Gradient(NamedTuple):
    """Both runs' gradients of one weight, as sketches in units of its noise."""

    calls: tuple[int, int]
    theirs: Floats
    ours: Floats
    unit: float

    def error(self, factor: float = 1.0) -> float:
        return float(np.linalg.norm(self.ours / factor - self.theirs))


class GradientComparison:
    def __init__(self, graphs: tuple[Graph, Graph], pairs: Sequence[tuple[int, int]]) -> None:
        """`pairs` are the calls that list the same gradient."""
        self._graphs, self._gradients = graphs, []
        self._scales = [unscaled_by_optimizer(graph) for graph in graphs]
        self.has_overflowed = False
        for calls in pairs:
            values = [g.calls[call].inputs[0] for g, call in zip(graphs, calls, strict=True)]
            sides = list(zip(graphs, values, calls, self._scales, strict=True))
            if not all(graph.hashes[value] for graph, value, _, _ in sides):
                continue
            self.has_overflowed |= any(graph.has_nonfinite(value) for graph, value, _, _ in sides)
            theirs, ours = (g.fingerprint(value).sketch / scale for g, value, _, scale in sides)
            sizes = (g.fingerprint(v).norm * below_neighbours(g, v, c) / s for g, v, c, s in sides)
            if len(theirs) == len(ours) and (unit := next(sizes) or next(sizes)):
                self._gradients.append(_Gradient(calls, theirs / unit, ours / unit, unit))

    def __len__(self) -> int:
        return len(self._gradients)

    def judge(self, entering: float, rows_agree: bool) -> Judgement:
        """`entering` is the error that the forward pass has, or at least its roundoff."""
        entering = max(entering, _LEAST_ERROR)
        limit, bias = min(_GROWTH * entering, _MOST_ERROR), min(_BIAS * entering, _MOST_ERROR / 2)
        usual = float(np.median([each.error() for each in self._gradients]))
        calls = {each.calls[1] for each in self._gradients}
        culprit = self._other_weights_of_micro_batches(bias) or self._other_size(limit, bias)
        if culprit is None:
            culprit = self._wrong_from_one_module_on(limit, entering)
            if culprit and self._may_be_rerouted(culprit, entering):
                name = self._graphs[1].qualified_name(culprit.call)
                gap = f"{name} differs, as if rounding had sent tokens to other experts"
                return Judgement(gaps=[f"{gap}. Record both runs in fp32"], compared=calls)
        if culprit or usual <= limit:
            return Judgement(culprit, compared=calls, error=usual)
        apart = f"the summed gradients are {usual:.1e} apart"
        if rows_agree and usual > math.sqrt(entering):  # as far as a flipped ReLU takes them
            reason = f"every token's output agrees, but {apart}"
            advice = "Check the loss: its labels, what it counts, and whether it sees padding."
            return Judgement(self._at_the_loss(Cause.BATCHING, reason, advice, usual, limit))
        if rows_agree:
            return Judgement(gaps=[f"the outputs agree, but {apart}. Record both runs in fp32"])
        if hold_the_same_data(self._graphs) is False:
            reason = f"its values add up to others, whatever the batches and padding, and {apart}"
            call = next(each.call for each in inputs_of(self._graphs[1]) if each.is_trained)
            return Judgement(make_culprit(self._graphs[1], call, Cause.INPUT, reason))
        if mixing := mixing_of(self._graphs[0]) or mixing_of(self._graphs[1]):
            return Judgement(gaps=[f"{apart}, and {mixing.reason}. {mixing.advice.rstrip('.')}"])
        return Judgement(gaps=[f"the data is batched differently, and {apart}. {PER_TOKEN}"])

    def _may_be_rerouted(self, culprit: Culprit, entering: float) -> bool:
        graph, is_short = self._graphs[1], entering > _GROWTH * _LEAST_ERROR
        is_mild = (culprit.error_out or 0.0) < WIDEST_LIMIT
        return is_short and is_mild and may_route(graph, graph.calls[culprit.call].module)

    def _other_size(self, limit: float, bias: float) -> Culprit | None:
        # A median, by their sizes over their noise: a single wrong gradient is no factor.
        sizes = np.array([float(each.theirs @ each.theirs) for each in self._gradients])
        dots = np.array([float(each.theirs @ each.ours) for each in self._gradients])
        factors = dots / np.where(sizes > 0, sizes, np.inf)
        order = np.argsort(factors)
        middle = order[np.searchsorted(sizes[order].cumsum(), sizes.sum() / 2)]
        if not (factor := float(factors[middle])):
            return None
        rest = float(np.median([each.error(factor) for each in self._gradients]))
        clipped = [self._clipping(side) for side in (0, 1)]
        whole = factor * clipped[0] / clipped[1] if max(clipped) < 1 else factor
        if max(clipped) == 1 and abs(factor - 1) > bias:
            whole = factor * clipped[0] / clipped[1]
            whole = whole if abs(whole - 1) > bias else factor
        if rest > limit or abs(whole - 1) <= max(bias, rest):
            return None
        before = " before they are clipped" * (whole != factor)
        reason = f"the summed gradients are {whole:.4g} times the reference's{before}"
        counts = [sum(each.is_trained for each in inputs_of(graph)) for graph in self._graphs]
        for count, where, wanted in (counts[1], "", whole), (counts[0], " reference's", 1 / whole):
            if count > 1 and abs(wanted / count - 1) < bias:
                reason += f": the{where} loss is not divided by its {count} micro-batches"
            elif count > 1 and abs(wanted * count - 1) < bias:
                reason += (
                    f": the{where} loss is divided by its {count} micro-batches once too often"
                )
            else:
                continue
            advice = "Divide each micro-batch's loss by their number, once."
            return self._at_the_loss(Cause.ACCUMULATION, reason, advice, abs(whole - 1), bias)
        advice = "Check what the loss is divided by, and whether that counts padding."
        return self._at_the_loss(Cause.FACTOR, reason, advice, abs(whole - 1), bias)

    def _clipping(self, side: int) -> float:
        """The factor by which one run has clipped its gradients. It hides another in the loss."""
        graph = self._graphs[side]
        largest = max(self._gradients, key=lambda each: each.unit)
        value = graph.calls[largest.calls[side]].inputs[0]
        for each in treated(graph, value).treatments:
            sizes = (graph.statistics(v) for v in graph.calls[each.call].inputs[::-1][:1])
            if each.act == Act.CLIP and graph.elements[graph.calls[each.call].inputs[-1]].size == 1:
                factor = next((found[1] for found in sizes if found), 1.0)
                return min(1 / factor if graph.ops[each.call].name == "div" else factor, 1.0) or 1.0
        return 1.0

    def _other_weights_of_micro_batches(self, bias: float) -> Culprit | None:
        """One run's gradient may be the sum of the other's micro-batches, with other weights."""
        for side in 1, 0:
            graph = self._graphs[side]
            starts = [each.call for each in inputs_of(graph) if each.is_trained]
            known = [(x, _parts(graph, x.calls[side], starts)) for x in self._gradients]
            parts = [(x[2 - side], own / x.unit) for x, own in known if own is not None]
            if len(starts) < 2 or 2 * len(parts) < len(known):
                continue
            total, terms = (np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))
            terms = terms[is_used := terms.any(axis=1)]
            if not 2 <= is_used.sum() <= len(total) / 8:
                continue
            weights = np.linalg.lstsq(terms.T, total, rcond=None)[0]
            even = np.linalg.lstsq(terms.sum(axis=0)[:, None], total, rcond=None)[0]
            rests = [np.linalg.norm(x - total) for x in (weights @ terms, even * terms.sum(axis=0))]
            shares = weights / (weights.mean() or math.inf)
            spread = float(abs(shares - 1).max())
            is_explained = rests[0] < 0.7 * rests[1] and rests[
                0
            ] < _GROWTH / _BIAS * bias * np.linalg.norm(total)
            if is_explained and spread > bias and shares.min() > -bias:
                listed = ", ".join(f"{each:.3g}" for each in shares[:8]) + ", ..." * (
                    len(shares) > 8
                )
                whose, other = ("the", "the reference's") if side else ("the reference's", "this")
                reason = (
                    f"{whose} {len(shares)} micro-batches count otherwise than in one batch, as in "
                    f"a mean of means over unequal lengths: {other} gradient is their sum with the "
                    f"weights {listed}"
                )
                advice = "Add up the tokens' losses, and divide by their number in the whole step."
                error = float(rests[1] / np.linalg.norm(total))
                return self._at_the_loss(Cause.ACCUMULATION, reason, advice, error, None)
        return None

    def _wrong_from_one_module_on(self, limit: float, entering: float) -> Culprit | None:
        """A fault in backward spares the weights that backward reaches before it."""
        graph = self._graphs[1]
        exits = (
            call for call in reversed(graph.by_kind[kinds.EXIT]) if not graph.calls[call].flags
        )
        first_use = {graph.calls[call].module: call for call in exits}
        backward = sorted(
            self._gradients, key=lambda each: -first_use.get(graph.calls[each.calls[1]].module, 0)
        )
        errors = [each.error() for each in backward]
        kinks = min(2 * math.sqrt(entering), _MOST_ERROR)
        for index, (each, error) in enumerate(zip(backward, errors, strict=True)):
            if error > max(limit, kinks):
                agreeing = errors[:index]
                if not agreeing or error < _STANDS_OUT * max(*agreeing, entering):
                    return None
                reason = f"it differs, while the {counted(index, 'gradient')} after it agree"
                facts = {"error_in": max(agreeing), "error_out": error, "bound": max(limit, kinks)}
                culprit = make_culprit(graph, each.calls[1], Cause.BATCHING, reason, **facts)  # type: ignore[arg-type]
                advice = "Check the backward pass from here to the module after it."
                return replace(culprit, advice=advice)
        return None

    def _at_the_loss(
        self, cause: Cause, reason: str, advice: str, error: float, bound: float | None
    ) -> Culprit:
        graph, details = self._graphs[1], []
        seeds = (c for c in graph.calls_where(lambda op: op.name == "ones_like"))
        call = next((c for c in seeds if graph.calls[c].module == NONE), NONE)
        if call == NONE:
            call = (graph.by_kind[kinds.OPTIMIZER] or graph.by_kind[kinds.GRADIENT])[0]
        elif (reducer := _reducer(graph, graph.calls[call].inputs[0])) != NONE:
            details = [
                f"the loss is made by {call_name(graph, reducer)}{source_line(graph, reducer)}"
            ]
        culprit = make_culprit(
            *(graph, call, cause, reason, Phase.BACKWARD),
            error_out=error,
            bound=bound,
            details=tuple(details),
        )
        return replace(culprit, module="", op="the loss", advice=advice)


def _reducer(graph: Graph, value: int) -> int:
    """The call that makes one number of the tokens' or samples' losses."""
    while (call := graph.producers[value]) != NONE:
        parents = [each for each in graph.parents(value) if graph.from_model[each]]
        if not parents or graph.elements[parents[0]].size > 1:
            break
        value = parents[0]
    return call


def _parts(graph: Graph, listing: int, starts: list[int]) -> Floats | None:
    """What each micro-batch has added to a gradient, from the sums that autograd keeps."""
    value, sums = treated(graph, graph.calls[listing].inputs[0]).start, dict[int, Floats]()
    size = graph.elements[value].size
    while graph.elements[value].size == size:
        call, parents = graph.producers[value], graph.parents(value)
        if call != NONE and graph.hashes[value] and graph.calls[call].phase == phases.BACKWARD:
            sums.setdefault(bisect(starts, call), graph.fingerprint(value).sketch)
        is_sum = call == NONE or graph.ops[call].name == "add" or graph.ops[call].is_copy
        if not (parents and is_sum):
            break
        value = parents[0]
    if len(sums) < 2 or len({len(each) for each in sums.values()}) > 1:
        return None
    totals = [np.zeros_like(next(iter(sums.values())))]
    for number in range(1, len(starts) + 1):
        totals.append(sums.get(number, totals[-1]))
    return np.diff(totals, axis=0)
