"""Pairs the sites of two whole models, and finds the modules that one of them lacks."""

import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from trainprobe.analysis.compare.align.modules import ModulePairs
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.layouts.matching import Fit, Match, by_totals, match_pieces
from trainprobe.analysis.layouts.merging import LOCAL, PLACED, SUMMED, TOTALS, Whole, wholes
from trainprobe.analysis.layouts.outline import Name, Piece, Site
from trainprobe.analysis.layouts.stages import Pieces, WholeModel, lineage, plain_path
from trainprobe.analysis.layouts.virtual import VirtualRun
from trainprobe.formats.mapping import ModuleMapping
from trainprobe.numerics.cuts import DECLARED
from trainprobe.numerics.distance import FLOOR, UNRELATED
from trainprobe.numerics.fingerprint import encode, merge
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.records import NONE, Kind, Phase

_SAME_INPUT = 0.02
_ROUTED = re.compile("expert|moe|router")
_MOST_DRIFT = 0.2  # beyond it, the weights are other ones
_REROUTED, _MOST_REROUTED = (
    50,
    0.15,
)  # shares of an expert's tokens: for each unit of error, and all
_LEAST_DRIFT = 2e-3  # after any update: Adam turns the noise in a gradient into whole steps


@dataclass
class Paired:
    site: Site  # the suspect's
    pieces: tuple[Pieces, Pieces]
    matches: dict[str, Match] = field(default_factory=dict)

    @property
    def name(self) -> str:
        path = plain_path(self.site.module)
        return f"{path}.{self.site.name}".strip(".") or "the model"


class Stray(NamedTuple):
    """A module with weights that only one of the runs calls."""

    module: Name
    in_suspect: bool
    position: int  # among the paired edges: the first after it


class Pairing:
    def __init__(
        self, models: tuple[WholeModel, WholeModel], mapping: ModuleMapping | None, step: int
    ) -> None:
        self.models = models
        names = [list(model.modules) for model in models]
        pairs = ModulePairs(*map(_weights_alone, models), mapping).to_reference  # type: ignore[call-arg, arg-type]
        self.to_reference = {names[1][b]: names[0][a] for b, a in pairs.items() if b != NONE}
        self._drift = _LEAST_DRIFT * (step > 0)
        self.weights = self._weights()
        apart = SAFETY * _usual_error(self.weights, Phase.PARAMETER, 0.0)
        if step and self._drift < apart < _MOST_DRIFT:
            self._drift = apart
            self.weights = self._weights()
        self._is_merged: dict[bool, bool] = {}
        self.edges = self._series(is_evaluation=False) + self._series(is_evaluation=True)
        self.joins_micro_batches = self._is_merged[False]
        self.strays: list[Stray] = []
        self._account_for_unpaired()
        self.has_weighted_loss = self._leave_out_weighted_losses()

    def skipped_before(self, paired: Paired) -> Stray | None:
        """A module without weights is a stray if the value before it is what the other run has."""
        series = paired.site.is_evaluation
        merged = self._is_merged[series]
        if paired.site.kind != Kind.ENTER:
            return None
        for side, model in enumerate(self.models):
            edges = _edges_of(model, merged, series)
            sites, known = list(edges), {self._site_in(side, each.site) for each in self.edges}
            position = sites.index(self._site_in(side, paired.site))
            for site in reversed(sites[:position]):
                if site in known:
                    break
                pairs = (
                    (own, other) if side == 0 else (other, own)
                    for own in edges[site].values()
                    for other in paired.pieces[1 - side].values()
                )
                error = max(match.distance for match in paired.matches.values())
                matches = (match_pieces(*pair, merged) for pair in pairs)
                if site.kind == Kind.ENTER and any(m and m.distance < error / 5 for m in matches):
                    number = next(n for n, each in enumerate(self.edges) if each is paired)
                    return Stray(site.module, bool(side), number)
        return None

    def _site_in(self, side: int, site: Site) -> Site:
        """A site of the suspect's, by that run's names."""
        return site if side else site._replace(module=self.to_reference[site.module])

    def _series(self, is_evaluation: bool) -> list[Paired]:
        counts = [model.micro_batches(is_evaluation) for model in self.models]
        merged = counts[0] != counts[1]
        edges = self._edges(merged, is_evaluation)
        if not merged and counts[0] > 1 and _input_error(edges) > _SAME_INPUT:
            together = self._edges(True, is_evaluation)  # as many micro-batches, but of other rows
            if _input_error(together) <= _SAME_INPUT:
                edges, merged = together, True
        self._is_merged[is_evaluation] = merged
        return edges

    def _leave_out_weighted_losses(self) -> bool:
        """The weights of ranks' losses are applied outside the model, and gradients show them.

        Wrong ones move the gradients much further than the loss.
        """
        usual = _usual_error(self.weights, Phase.BACKWARD, UNRELATED)
        weighted = [
            (each, name)
            for each in self.edges
            for name, match in each.matches.items()
            if match.distance > max(usual, 2 * FLOOR) and is_other_mean(match)
        ]
        for each, name in weighted:
            del each.matches[name]
        return bool(weighted)

    def _edges(self, merged: bool, is_evaluation: bool) -> list[Paired]:
        theirs, ours = (_edges_of(model, merged, is_evaluation) for model in self.models)
        found: list[Paired] = []
        shuffled, open_calls, proven = False, list[Site](), set[Fit]()
        for site, right in ours.items():
            left = theirs.get(site._replace(module=self.to_reference.get(site.module, (NONE, ""))))
            entry = site._replace(kind=Kind.ENTER)
            if left is None or (site.kind == Kind.EXIT and entry not in open_calls):
                continue
            paired = Paired(site, (left, right))
            unnamed = [
                [name for name in a if name not in b] for a, b in ((left, right), (right, left))
            ]
            names = [(name, name) for name in right if name in left]
            names += (
                [(unnamed[0][0], unnamed[1][0])] if len(unnamed[0]) == len(unnamed[1]) == 1 else []
            )
            for a, b in names:
                match = match_pieces(left[a], right[b], merged, shuffled, self._drift, proven)
                if match and _ROUTED.search(site.module[1]):
                    match = _of_routed_tokens(match, site, roundoff(right[b][0].dtype))
                if match:
                    paired.matches[b] = match
                    proven.update(
                        [match.fit] * (not match.by_totals and match.distance < _SAME_INPUT)
                    )
            if site.kind == Kind.EXIT:
                del open_calls[open_calls.index(entry) :]
            else:
                shuffled |= not open_calls and any(m.is_reordered for m in paired.matches.values())
                open_calls.append(site)
            found.append(paired)
        return found

    def _weights(self) -> list[Paired]:
        theirs, found = self.models[0].sites, []
        for site, right in self.models[1].sites.items():
            left = theirs.get(site._replace(module=self.to_reference.get(site.module, (NONE, ""))))
            if left is None and site.module in (tied := self.models[1].tied):
                left = theirs.get(site._replace(module=self.to_reference.get(tied[0], (NONE, ""))))
            if site.phase != Phase.FORWARD and left is not None:
                found.append(Paired(site, (left, right)))
                drift = max(self._drift, _LEAST_DRIFT * (site.phase == Phase.OPTIMIZER))
                if match := match_pieces(left["value"], right["value"], drift=drift):
                    found[-1].matches["value"] = match
        return found

    def _account_for_unpaired(self) -> None:
        """Fused weights are compared with their parts by totals. Others belong to stray modules."""
        to_suspect = {a: b for b, a in self.to_reference.items()}
        paired = {each.site for each in self.weights}
        groups: dict[Site, tuple[list[Site], list[Site]]] = defaultdict(lambda: ([], []))
        for side, known in enumerate((to_suspect, {b: b for b in self.to_reference})):
            for site in self.models[side].sites:
                if (
                    site.phase != Phase.FORWARD
                    and (side or site.module not in self.models[side].tied[1:])
                    and site._replace(module=known.get(site.module, (NONE, ""))) not in paired
                ):
                    owner = next((known[m] for m in lineage(site.module) if m in known), (0, ""))
                    groups[Site(owner, site.kind, site.phase, "weights")][side].append(site)
        for home, sites in groups.items():
            if all(sites):
                self._compare_totals(home, sites)
            elif home.phase == Phase.PARAMETER:
                self._note_strays(int(bool(sites[1])), sites[0] + sites[1])
            elif home.phase == Phase.BACKWARD and all(
                any(s.kind == Kind.GRADIENT for s in m.sites) for m in self.models
            ):
                self.weights.append(
                    Paired(home._replace(name=(sites[0] + sites[1])[0].name), ({}, {}))
                )

    def _compare_totals(self, home: Site, sites: tuple[list[Site], list[Site]]) -> None:
        pieces = [
            [model.sites[site]["value"] for site in own]
            for model, own in zip(self.models, sites, strict=True)
        ]
        paired, totals = Paired(home, ({"value": pieces[0][0]}, {"value": pieces[1][0]})), []
        for own in pieces:
            parts = [(w.fingerprint, w.size) for each in own if (w := likeliest_whole(each))]
            if len(parts) == len(own):
                totals.append(
                    Whole(TOTALS, "", (sum(size for _, size in parts),), merge(parts), [])
                )
        if len(totals) == 2 and totals[0].size == totals[1].size:
            unit = max(roundoff(own[0][0].dtype) for own in pieces)
            paired.matches["value"] = by_totals(totals[0], totals[1], unit)
            paired.matches["value"].is_reordered = True
        self.weights.append(paired)

    def _note_strays(self, side: int, sites: list[Site]) -> None:
        known = set(self.to_reference) if side else set(self.to_reference.values())
        outermost = {
            [m for m in lineage(site.module) if m not in known][-1]
            for site in sites
            if site.module not in known
        }
        positions = {self._site_in(side, each.site): n for n, each in enumerate(self.edges)}
        waiting: list[Name] = []
        for site in _edges_of(self.models[side], self._is_merged[False], False):
            if site in positions:
                self.strays += [Stray(module, bool(side), positions[site]) for module in waiting]
                waiting = []
            elif found := [module for module in lineage(site.module) if module in outermost]:
                outermost.remove(found[0])
                waiting.append(found[0])
        for site in sites:
            if site.module in known:
                owner = (
                    site.module
                    if side
                    else next(b for b, a in self.to_reference.items() if a == site.module)
                )
                self.weights.append(Paired(site._replace(module=owner), ({}, {})))


def _of_routed_tokens(match: Match, site: Site, unit: float) -> Match | None:
    """None for what only the block's output can judge."""
    if not unit:  # counts, and places in a rank's own buffers
        return None if match.distance else match
    if match.distance <= _SAME_INPUT or "experts" not in site.module[1]:
        return match
    if any(whole.others or whole.how == SUMMED for whole in (match.theirs, match.ours)):
        return None  # partial sums, in the order of the ranks that sent the tokens
    return match if match.by_totals else by_totals(match.theirs, match.ours, unit)


def has_other_tokens(paired: Paired, error: float) -> bool:
    """Whether a module is given nearly as many rows in both runs, as an expert is if this
    `error` has decided some tokens' routes."""
    for name, ours in paired.pieces[1].items() if paired.site.kind == Kind.ENTER else ():
        if name not in paired.matches and (theirs := paired.pieces[0].get(name)):
            distinct = ({p.fingerprint: p.shape for p in own} for own in (theirs, ours))
            few, many = sorted(sum(s[0] for s in own.values() if s) for own in distinct)
            if 0 < many - few <= max(1, min(_REROUTED * error, _MOST_REROUTED) * many):
                return True
    return False


def is_other_mean(match: Match) -> bool:
    """Whether some weighted mean of the losses of ranks and micro-batches would agree."""
    both = match.theirs, match.ours
    if match.ours.shape or all(len(whole.places[0]) == 1 for whole in both):
        return False
    losses = [[holder.fingerprint.mean for holder in whole.places[0]] for whole in both]
    is_finite = all(math.isfinite(loss) for own in losses for loss in own)
    return is_finite and max(map(min, losses)) <= min(map(max, losses))


def likeliest_whole(pieces: list[Piece]) -> Whole | None:
    """Of a weight, with no other run to go by."""
    found = [
        whole
        for whole in wholes(pieces)
        if whole.how == TOTALS or (whole.how == PLACED and whole.cut in (LOCAL, DECLARED))
    ]
    return min(
        found,
        key=lambda w: (
            w.how != PLACED or bool(w.others),
            w.how != TOTALS,
            -w.size if w.how == PLACED else w.size,
        ),
        default=None,
    )


def _weights_alone(model: WholeModel) -> Graph:
    run, index = VirtualRun(), {name: number for number, name in enumerate(model.modules)}
    run.tables.modules = model.module_table()
    step = run.begin_step(0, None)
    for site, pieces in model.sites.items():
        if site.phase == Phase.PARAMETER and (whole := likeliest_whole(pieces["value"])):
            value = run.add_value(pieces["value"][0].dtype, whole.shape, encode(whole.fingerprint))
            run.add_call(
                Kind.PARAMETER, site.name, site.phase, index[site.module], {"value": value}
            )
    return Graph(step, Catalogue())


def _edges_of(model: WholeModel, merged: bool, is_evaluation: bool) -> dict[Site, Pieces]:
    """A micro-batch at a time, or all as one, in the order in which one process would run them."""
    edges = sorted(
        (s for s in model.sites if s.phase == Phase.FORWARD and s.is_evaluation == is_evaluation),
        key=lambda s: s.micro_batch,
    )
    found: dict[Site, Pieces] = {}
    for site in edges:
        gathered = found.setdefault(site._replace(micro_batch=0) if merged else site, {})
        for name, pieces in model.sites[site].items():
            gathered.setdefault(name, []).extend(pieces)
    return found


def _usual_error(weights: list[Paired], phase: Phase, default: float) -> float:
    errors = [m.distance for w in weights if w.site.phase == phase for m in w.matches.values()]
    return statistics.median(errors or [default])


def _input_error(edges: list[Paired]) -> float:
    return max(
        (match.distance for first in edges[:1] for match in first.matches.values()), default=1.0
    )
