"""Pairs the sites of two whole models, and finds the modules that one of them lacks."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from trainprobe.analysis.graph import Catalogue, Graph
from trainprobe.analysis.layouts.matching import Match, by_totals, match_pieces
from trainprobe.analysis.layouts.merging import PLACED, TOTALS, Whole, wholes
from trainprobe.analysis.layouts.outline import Name, Piece, Site
from trainprobe.analysis.layouts.stages import Pieces, WholeModel, lineage, plain_path
from trainprobe.analysis.layouts.virtual import VirtualRun
from trainprobe.analysis.module_pairs import ModulePairs
from trainprobe.formats.mapping import ModuleMapping
from trainprobe.numerics.fingerprint import encode, merge
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.records import NONE, Kind, Phase

_SAME_INPUT = 0.02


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
        self, models: tuple[WholeModel, WholeModel], mapping: ModuleMapping | None
    ) -> None:
        self.models = models
        names = [list(model.modules) for model in models]
        pairs = ModulePairs(*map(_weights_alone, models), mapping).to_reference  # type: ignore[call-arg, arg-type]
        self.to_reference = {names[1][b]: names[0][a] for b, a in pairs.items() if b != NONE}
        self.is_merged = models[0].micro_batches != models[1].micro_batches
        self.edges = self._edges(self.is_merged)
        if (
            not self.is_merged
            and models[0].micro_batches > 1
            and _input_error(self.edges) > _SAME_INPUT
        ):
            merged = self._edges(True)  # as many micro-batches, but of other rows
            if _input_error(merged) <= _SAME_INPUT:
                self.edges, self.is_merged = merged, True
        self.strays: list[Stray] = []
        self.weights = self._weights()
        self._account_for_unpaired()

    def _edges(self, merged: bool) -> list[Paired]:
        theirs, ours = (_edges_of(model, merged) for model in self.models)
        found: list[Paired] = []
        shuffled, open_calls = False, list[Site]()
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
                if match := match_pieces(left[a], right[b], merged, shuffled):
                    paired.matches[b] = match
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
            if site.phase != Phase.FORWARD and left is not None:
                found.append(Paired(site, (left, right)))
                if match := match_pieces(left["value"], right["value"]):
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
        positions = {
            (
                each.site
                if side
                else each.site._replace(module=self.to_reference[each.site.module])
            ): number
            for number, each in enumerate(self.edges)
        }
        waiting: list[Name] = []
        for site in _edges_of(self.models[side], self.is_merged):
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


def likeliest_whole(pieces: list[Piece]) -> Whole | None:
    """Of a weight, with no other run to go by."""
    found = [
        whole
        for whole in wholes(pieces)
        if whole.how == TOTALS or (whole.how == PLACED and whole.is_sure)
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


def _edges_of(model: WholeModel, merged: bool) -> dict[Site, Pieces]:
    """A micro-batch at a time, or all as one, in the order in which one process would run them."""
    edges = sorted(
        (s for s in model.sites if s.phase == Phase.FORWARD), key=lambda s: s.micro_batch
    )
    found: dict[Site, Pieces] = {}
    for site in edges:
        gathered = found.setdefault(site._replace(micro_batch=0) if merged else site, {})
        for name, pieces in model.sites[site].items():
            gathered.setdefault(name, []).extend(pieces)
    return found


def _input_error(edges: list[Paired]) -> float:
    return max(
        (match.distance for first in edges[:1] for match in first.matches.values()), default=1.0
    )
