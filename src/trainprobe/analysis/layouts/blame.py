"""Takes a finding on merged tensors back to a rank, a call and a line."""

import math
import statistics
from functools import reduce
from itertools import takewhile
from operator import or_

from msgspec.structs import replace

from trainprobe.analysis.graph.culprits import ADVICE, culprit_at, tensor_pattern
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.graph.gradient_treatment import Act, treated
from trainprobe.analysis.graph.sequences import align
from trainprobe.analysis.layouts.clipping import WrongClip
from trainprobe.analysis.layouts.holders import all_holders, wrong_holders
from trainprobe.analysis.layouts.matching import Match
from trainprobe.analysis.layouts.outline import Name, Piece, operation, own_operators
from trainprobe.analysis.layouts.pairing import Paired, Pairing, Stray, is_other_mean
from trainprobe.analysis.layouts.stages import lineage, parent_of, plain_path
from trainprobe.analysis.layouts.twins import in_backward_order
from trainprobe.analysis.layouts.updates import WrongWeight
from trainprobe.analysis.ranks.sets import named
from trainprobe.numerics.distance import relative_distance
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import NONE, Kind, Phase
from trainprobe.schema.run import Run

_SUM_ADVICE = "Add the all-reduce, or check its group."
_MEAN_ADVICE = "Weight each rank's and micro-batch's loss by its number of rows or tokens."
_CLIP_ADVICE = "Check the limit, and that the norm counts each weight of the job exactly once."
_BATCH_NORM_ADVICE = "BatchNorm takes its statistics from each rank's rows. SyncBatchNorm does not."


class Blame:
    def __init__(self, runs: tuple[Run, Run], step: int, pairing: Pairing) -> None:
        self._runs, self._step, self._pairing = runs, step, pairing

    def of_stray(self, stray: Stray) -> Culprit:
        model, path = self._pairing.models[stray.in_suspect], plain_path(stray.module)
        piece = _any_piece(self._pairing.edges[stray.position])
        reason = f"the reference calls {path} before this, and no rank here does"
        if stray.in_suspect:
            inside = (
                p
                for s, p in model.sites.items()
                if s.phase == Phase.FORWARD and stray.module in lineage(s.module) and p
            )
            piece = next(iter(next(inside).values()))[0]
            reason = "the reference has no such call: two stages may both run this module"
        culprit = culprit_at(self._runs[1], self._step, piece.rank, piece.call, Cause.CODE, reason)
        advice = (
            "Check which layers each pipeline stage is given."
            if self._pairing.models[1].is_pipelined
            else culprit.advice
        )
        return replace(
            culprit, module=model.modules[stray.module].path, phase="forward", advice=advice
        )

    def of_clipping(self, wrong: WrongClip) -> Culprit:
        piece = wrong.piece
        reason = (
            f"the gradients agree, but clipping multiplies that of {wrong.name} by "
            f"{piece.clip:.4g} here and by {wrong.due:.4g} in the reference"
        )
        call = piece.call if piece.clip_call == NONE else piece.clip_call
        culprit = culprit_at(self._runs[1], self._step, piece.rank, call, Cause.CLIPPING, reason)
        return replace(culprit, phase="backward", advice=_CLIP_ADVICE)

    def of_weight(self, wrong: WrongWeight) -> Culprit:
        match = wrong.paired.matches["value"]
        holders = wrong_holders(match, self._runs[0], self._step)
        piece = min(
            (each.piece for each in holders or all_holders(match.ours)), key=lambda p: p.rank
        )
        mask = reduce(or_, (each.mask for each in holders or all_holders(match.ours)))
        where = f"on {'one or more of ' * (not holders)}{named(mask)}"
        run, details = self._runs[1], (where,) * (mask.bit_count() > 1)
        return culprit_at(
            run, self._step, piece.rank, piece.call, wrong.cause, wrong.reason, details=details
        )

    def of(self, found: Culprit, paired: Paired | None) -> Culprit:
        """`found` is the verdict on the twins, and `paired` the site of its call."""
        if paired is None or not paired.matches:
            model = self._pairing.models[1]
            piece = None if paired is None else _any_piece(paired)
            at = (
                (piece.rank, piece.call)
                if piece
                else (model.first_rank, (model.optimizer or (0, 0, 0))[2])
            )
            return self._moved(found, *at)
        match = max(paired.matches.values(), key=lambda each: each.distance)
        is_in_forward = paired.site.phase == Phase.FORWARD and not match.lacks_sum
        if is_in_forward and (misplaced := self._misplaced_weight(paired)):
            paired, match = misplaced, misplaced.matches["value"]
            reason = (
                f"{paired.name} holds the reference's values, but not in the order of the ranks"
            )
            found = _recast(
                replace(found, phase="parameter", error_in=None, error_out=None),
                Cause.LAYOUT,
                reason,
            )
        is_gradient = paired.site.kind == Kind.GRADIENT
        if is_gradient and (odd := _odd_among_the_clipped(self._pairing)):
            paired, match = odd[0], odd[0].matches["value"]
            reason = (
                f"the gradient of {paired.name} stands out: clipping has made up for it by "
                f"scaling the others to {odd[1]:.4g} times the reference's"
            )
            found = replace(_recast(found, Cause.CODE, reason), error_out=match.distance)
            is_gradient = False
        holders = wrong_holders(match, self._runs[0], self._step)
        pieces = [holder.piece for holder in holders or all_holders(match.ours)] or [
            _any_piece(paired)
        ]
        piece = min(pieces, key=lambda each: (each.rank, each.call))
        culprit = self._moved(found, piece.rank, piece.call)
        if match.lacks_sum:
            reason = "the ranks' values together give the reference's, but nothing reduces them"
            culprit = replace(_recast(culprit, Cause.COLLECTIVE, reason), advice=_SUM_ADVICE)
        if is_gradient:
            culprit = self._in_backward(culprit, paired, match)
        elif is_other_mean(match) and paired.site.kind == Kind.EXIT:
            culprit = replace(culprit, advice=_MEAN_ADVICE)
        elif self._is_batch_norm(paired) and match.ours.cut.removesuffix(" micro").endswith("rows"):
            culprit = replace(culprit, advice=_BATCH_NORM_ADVICE)
        elif paired.site.phase == Phase.FORWARD and not match.lacks_sum:
            culprit = self._at_an_operator(culprit, match, piece)
        mask = 0
        for holder in holders or all_holders(match.ours):
            mask |= holder.mask
        if mask.bit_count() > 1 and holders:
            culprit = replace(culprit, details=(*culprit.details, f"on {named(mask)}"))
        elif mask.bit_count() > 1:
            graph = Graph(self._runs[1].step(piece.rank, self._step), Catalogue())
            pattern = tensor_pattern(graph, piece.call, plain_path(paired.site.module))
            unsure = (
                f"on one or more of {named(mask)}. To tell which, record the reference with "
                f"--steps {self._step} --tensors '{pattern}'"
            )
            culprit = replace(culprit, details=(*culprit.details, unsure))
        return culprit

    def _moved(self, found: Culprit, rank: int, call: int) -> Culprit:
        real = culprit_at(self._runs[1], self._step, rank, call, Cause(found.kind), found.reason)
        kept = ("phase", "error_in", "error_out", "bound", "precision", "details")
        culprit = replace(real, **{name: getattr(found, name) for name in kept})
        if found.kind == Cause.UNRECORDED:
            culprit = _recast(culprit, Cause.CODE, found.reason)
        return culprit

    def _misplaced_weight(self, paired: Paired) -> Paired | None:
        """Shards whose order was only guessed are blamed once their module goes wrong."""
        home = parent_of(paired.site.module)
        for each in self._pairing.weights:
            match = each.matches.get("value")
            if (
                each.site.phase == Phase.PARAMETER
                and match
                and match.is_reordered
                and match.ours.places
            ):
                near = parent_of(each.site.module), parent_of(parent_of(each.site.module))
                if home in near and self._may_have_reached(each.site.module, paired):
                    return each
        return None

    def _may_have_reached(self, module: Name, wrong: Paired) -> bool:
        """A fused weight stands in another order on purpose: what is made of it agrees again."""
        seen: set[int] = set()
        has_run = False
        for each in takewhile(lambda edge: edge is not wrong, self._pairing.edges):
            floats = [
                m for m in each.matches.values() if roundoff(m.theirs.places[0][0].piece.dtype)
            ]
            fresh = [m for m in floats if m.theirs.fingerprint.hash not in seen]
            seen.update(m.theirs.fingerprint.hash for m in floats)
            is_made_of_it = each.site.kind == Kind.ENTER or each.site.module == parent_of(module)
            if each.site.module == module:
                has_run = True
            elif has_run and is_made_of_it and fresh and not any(m.by_totals for m in fresh):
                has_run = False
        return has_run

    def _is_batch_norm(self, paired: Paired) -> bool:
        name = self._pairing.models[1].modules[paired.site.module].class_name
        return paired.site.kind == Kind.EXIT and name.startswith("BatchNorm")

    def _at_an_operator(self, culprit: Culprit, match: Match, piece: Piece) -> Culprit:
        """The first operator of the module's own that the reference's call does not have."""
        theirs = all_holders(match.theirs)[0].piece
        graphs = [
            Graph(run.step(p.rank, self._step), Catalogue())
            for run, p in zip(self._runs, (theirs, piece), strict=True)
        ]
        scopes = [
            graph.calls[p.call].scope for graph, p in zip(graphs, (theirs, piece), strict=True)
        ]
        if NONE in scopes or not all(graph.by_kind[Kind.OPERATOR] for graph in graphs):
            return culprit
        lefts, rights = (own_operators(g)[scope] for g, scope in zip(graphs, scopes, strict=True))
        passes = [(lambda i: operation(graphs[0], i), lambda i: operation(graphs[1], i))]
        pairs = dict(align(lefts, rights, passes))
        extra = [call for call in rights if call not in pairs.values() and call < piece.call]
        missing = [call for call in lefts if call not in pairs]
        if not extra or len(missing) > 1:  # a module written for several ranks differs all over
            return culprit
        ours = operation(graphs[1], extra[0])
        reason, cause = "runs here, and not in the reference", Cause.CODE
        if missing:
            other = operation(graphs[0], missing[0])
            if other[0] != ours[0]:
                return culprit
            reason, cause = (
                f"its scalars are {list(ours[1:])} here and {list(other[1:])} in the reference",
                Cause.SETTING,
            )
        return self._moved(_recast(culprit, cause, reason), piece.rank, extra[0])

    def _in_backward(self, culprit: Culprit, first: Paired, match: Match) -> Culprit:
        """Only weights' gradients are compared, so the pattern of the wrong ones must tell."""
        gradients = in_backward_order(self._pairing)
        limit = max(culprit.bound or 0.0, match.distance / 8)
        gradients = [each for each in _telling(gradients) if each is not first]
        wrong = [first, *(each for each in gradients if each.matches["value"].distance > limit)]
        gradients.insert(0, first)
        factors = [_factor(each.matches["value"]) for each in wrong]
        factor = statistics.median(factors)
        alike = [math.isclose(f, factor, rel_tol=0.05) for f in factors]
        is_scaled = bool(factor) and sum(alike) >= 0.8 * len(wrong)
        lack_sum = sum(each.matches["value"].lacks_sum for each in wrong) >= 0.8 * len(wrong)
        home = _common_module([each.site.module for each in wrong])
        inside = [each for each in gradients if home in lineage(each.site.module)]
        if is_scaled:
            share = f"{len(wrong):,} of {len(gradients):,}"
            reason = f"{share} gradients are {factor:.4g} times the reference's"
            advice = "Check that gradients are averaged over ranks and micro-batches exactly once."
            culprit = replace(_recast(culprit, Cause.FACTOR, reason), advice=advice)
        if home == first.site.module:
            return culprit
        if len(inside) == len(gradients):  # all weights lie in it, as with a tied head
            home = home[0], ""
        if (is_scaled or lack_sum) and len(wrong) >= 0.9 * len(inside):
            path = self._pairing.models[1].modules[home].path if home[1] else ""
            return replace(self._at_the_reduction(culprit) if is_scaled else culprit, module=path)
        later = len(gradients) - _position(first, self._pairing)
        if len(wrong) < (0.9 if is_scaled else 0.5) * later:
            return culprit  # too many of those that backward reaches later agree
        handing = self._module_after(first.site.module, innermost=match.lacks_sum)
        if handing is None:
            return culprit
        if not (is_scaled or match.lacks_sum):
            hint = f"later gradients agree; the fault may lie in what {handing.name} hands back"
            return replace(culprit, details=(*culprit.details, hint))
        piece = min(
            (p for pieces in handing.pieces[1].values() for p in pieces if p.rank == culprit.rank),
            key=lambda p: p.call,
            default=_any_piece(handing),
        )
        reason = f"in the gradient that it hands back to {first.name}, {culprit.reason}"
        moved = self._moved(replace(culprit, reason=reason), piece.rank, piece.call)
        return replace(moved, op="gradient", advice=culprit.advice)

    def _at_the_reduction(self, culprit: Culprit) -> Culprit:
        step = self._runs[1].step(culprit.rank, self._step)
        calls = [
            t.call
            for t in step.transfers
            if t.reduction and step.calls[t.call].phase >= Phase.BACKWARD and t.call < culprit.call
        ]
        graph = Graph(step, Catalogue())
        later = treated(graph, step.calls[culprit.call].inputs[0]).treatments
        calls = [each.call for each in later if each.act == Act.REDUCE] or calls
        if not calls:
            return culprit
        return replace(self._moved(culprit, culprit.rank, calls[0]), advice=culprit.advice)

    def _module_after(self, module: Name, innermost: bool) -> Paired | None:
        """The end of the call that reads what `module` returns."""
        edges = [each for each in self._pairing.edges if not each.site.is_evaluation]
        left = next(
            (i for i, e in enumerate(edges) if e.site[:2] == (module, Kind.EXIT)), len(edges)
        )
        entries = [i for i in range(left, len(edges)) if edges[i].site.kind == Kind.ENTER][:1]
        while (
            innermost
            and entries
            and edges[entries[-1] + 1 :][:1]
            and edges[entries[-1] + 1].site.kind == Kind.ENTER
        ):
            entries.append(entries[-1] + 1)
        ends = (
            e
            for i in entries[-1:]
            for e in edges[i:]
            if e.site == edges[i].site._replace(kind=Kind.EXIT)
        )
        return next((end for end in ends if end.pieces[1]), None)


def _odd_among_the_clipped(pairing: Pairing) -> tuple[Paired, float] | None:
    """Where no run shows its clipping, both have the same total norm, and most gradients a common
    factor. Returns the first that has not, and the factor."""
    gradients = _telling(in_backward_order(pairing))
    matches = [each.matches["value"] for each in gradients]
    totals = [math.hypot(*(m.fingerprints[side].norm for m in matches)) for side in (0, 1)]
    factors = list(map(_factor, matches))
    common = statistics.median(factors or [0.0])
    odd = [
        each
        for each, match, factor in zip(gradients, matches, factors, strict=True)
        if not math.isclose(factor, common, rel_tol=0.05) and match.distance > abs(common - 1)
    ]
    is_clipped = common and math.isclose(*totals, rel_tol=abs(common - 1) / 4)
    return (odd[0], common) if is_clipped and 0 < len(odd) <= len(gradients) / 5 else None


def _position(gradient: Paired, pairing: Pairing) -> int:
    order = _telling(in_backward_order(pairing))
    return next((number for number, each in enumerate(order) if each is gradient), 0)


def _recast(culprit: Culprit, cause: Cause, reason: str) -> Culprit:
    return replace(culprit, kind=cause.value, reason=reason, advice=ADVICE[cause])


def _any_piece(paired: Paired) -> Piece:
    pieces = [piece for listed in paired.pieces[1].values() for piece in listed]
    return pieces[0] if pieces else Piece(0, 0, 0, (), "", b"", [], False, 0)


def _telling(gradients: list[Paired]) -> list[Paired]:
    """Some gradients are zero in exact arithmetic, as of a key's bias, and only noise."""
    largest: dict[Name, float] = {}
    norms = [each.matches["value"].theirs.fingerprint.norm for each in gradients]
    for each, norm in zip(gradients, norms, strict=True):
        largest[each.site.module] = max(largest.get(each.site.module, 0.0), norm)
    return [
        g for g, norm in zip(gradients, norms, strict=True) if norm > largest[g.site.module] / 100
    ]


def _factor(match: Match) -> float:
    """0 unless one tensor is a multiple of the other."""
    x, y = match.fingerprints
    factor = y.body_norm / x.body_norm if x.body_norm else 0.0
    return (
        factor
        if factor and (match.by_totals or relative_distance(x, y, factor) < match.distance / 3)
        else 0.0
    )


def _common_module(modules: list[Name]) -> Name:
    levels = zip(*(path.split(".") for _, path in modules), strict=False)
    shared = takewhile(lambda names: len(set(names)) == 1, levels)
    return modules[0][0], ".".join(names[0] for names in shared)
