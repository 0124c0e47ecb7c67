"""Puts the outlines of all ranks together as one model, pipeline stages one after the other."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from trainprobe.analysis.layouts.outline import Name, Outline, Piece, Site
from trainprobe.analysis.ranks.sets import lowest
from trainprobe.schema.records import NONE, Kind, Module, Phase, StepEnd

Pieces = dict[str, list[Piece]]  # by the tensor's name in its call


@dataclass
class _Stage:
    modules: dict[Name, Module] = field(default_factory=dict)
    sites: dict[Site, Pieces] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )

    frozen: set[tuple[Name, str]] = field(default_factory=set)

    def edges(self) -> list[Site]:
        return [site for site in self.sites if site.phase == Phase.FORWARD]

    def hashes(self, site: Site) -> set[bytes]:
        return {p.fingerprint[:8] for pieces in self.sites[site].values() for p in pieces}


class WholeModel:
    """`sites` go by modules' names that are unique in the job. `modules` has parents first."""

    def __init__(self, outlines: list[Outline]) -> None:
        self.modules: dict[Name, Module] = {}
        self.sites: dict[Site, Pieces] = {}
        self.frozen: set[tuple[Name, str]] = set()
        self.tied: list[Name] = []  # the first has the weight, and later stages have copies
        self.optimizer: tuple[str, dict[str, Any], int] | None = outlines[0].optimizer
        self.first_rank = outlines[0].rank
        self._optimizers = [(each.rank, each.optimizer) for each in outlines if each.optimizer]
        ends = [outline.end for outline in outlines]
        self.end: StepEnd | None = None if None in ends else ends[0]
        classes = _classes(outlines)
        self.is_pipelined = len(classes) > 1
        if self.is_pipelined:
            self._join(_in_order(classes))
        else:
            stage = _gathered(outlines, None)
            self.modules, self.sites, self.frozen = stage.modules, dict(stage.sites), stage.frozen

    def choose_optimizer(self, reference: "WholeModel") -> None:
        """That of a rank with a number which none of the reference's groups has, if any."""
        known = {each for _, own in reference._optimizers for each in _numbers(own[1])}
        names = {name for name, _ in known}
        for rank, optimizer in self._optimizers:
            if any(name in names for name, _ in _numbers(optimizer[1]) - known):
                self.first_rank, self.optimizer = rank, optimizer
                return

    def micro_batches(self, is_evaluation: bool) -> int:
        numbers = (site.micro_batch for site in self.sites if site.is_evaluation == is_evaluation)
        return 1 + max(numbers, default=-1)

    def _join(self, stages: list[tuple[_Stage, Outline]]) -> None:
        root: Name = (0, "")
        shared = Counter(path for stage, _ in stages for _, path in stage.modules)
        for number, (stage, outline) in enumerate(stages):
            renamed, spanning = self._add_modules(number, stage, shared)
            self.frozen |= {(renamed[m], name) for m, name in stage.frozen if m in renamed}
            self.tied += [renamed[module] for module in outline.tied if module in renamed]
            edges = stage.edges()
            for site in edges if number == 0 else ():
                if site.in_first_call == edges[0].in_first_call:
                    self.sites[site._replace(module=root)] = stage.sites[site]
            for site, pieces in stage.sites.items():
                if not (site.phase == Phase.FORWARD and site.module in spanning):
                    moved = site._replace(module=renamed[site.module])
                    while moved in self.sites and site.phase == Phase.FORWARD:
                        moved = moved._replace(occurrence=moved.occurrence + 1)
                    self.sites.setdefault(moved, pieces)
            for site in edges if number == len(stages) - 1 else ():
                if site.in_first_call == edges[-1].in_first_call:
                    self.sites[site._replace(module=root, occurrence=0)] = stage.sites[site]

    def _add_modules(
        self, number: int, stage: _Stage, shared: Counter[str]
    ) -> tuple[dict[Name, Name], set[Name]]:
        """Each stage numbers its layers from 0, and has a part of the containers around them."""
        renamed: dict[Name, Name] = {}
        owners = {site.module for site in stage.sites if site.kind == Kind.PARAMETER}
        parents = {parent_of(name) for name in stage.modules}
        spanning = {name for name in stage.modules if not name[1]}
        for name, module in stage.modules.items():
            last = name[1].rpartition(".")[2]
            _, parent = renamed.get(parent_of(name), parent_of(name))
            path = f"{parent}.{last}".removeprefix(".") if name[1] else ""
            is_shared = shared[name[1]] > 1 and not last.isdigit() and name not in owners
            is_shared &= parent_of(name) in spanning
            if is_shared and name in parents:
                spanning.add(name)
            elif path and (0, path) in self.modules and not is_shared:
                path += f"#{number}"
            renamed[name] = (0, path)
            self.modules.setdefault((0, path), replace(module, model=0))
        return renamed, spanning

    def module_table(self) -> list[Module]:
        index = {name: number for number, name in enumerate(self.modules)}
        return [
            replace(
                module,
                path=name[1],
                name=name[1].rpartition(".")[2].partition("#")[0],
                parent=index.get(parent_of(name), NONE) if name[1] else NONE,
            )
            for name, module in self.modules.items()
        ]


def _numbers(settings: dict[str, Any]) -> set[tuple[str, float]]:
    """Each with its name within its group."""
    floats = ((name, value) for name, value in settings.items() if isinstance(value, float))
    return {(name.partition("].")[2], value) for name, value in floats}


def parent_of(name: Name) -> Name:
    return name[0], name[1].rpartition(".")[0]


def plain_path(name: Name) -> str:
    """Without the marks that tell the layers of different stages apart."""
    return re.sub(r"#\d+", "", name[1])


def lineage(name: Name) -> Iterable[Name]:
    """The module, and all around it up to its model."""
    yield name
    while name[1]:
        yield (name := parent_of(name))


def _classes(outlines: list[Outline]) -> list[list[Outline]]:
    """Ranks that run the same modules: all of them, unless the job is a pipeline."""
    if not any(outline.peers for outline in outlines):
        weights = {tuple(site for site in o.sites if site.kind == Kind.GRADIENT) for o in outlines}
        has_messages = any(outline.has_messages for outline in outlines)
        is_pipeline = len(weights) > 1 or (has_messages and not _are_replicas(outlines))
        return [[outline] for outline in outlines] if is_pipeline else [outlines]
    masks: list[int] = []
    for mask in {mask for outline in outlines for mask in (1 << outline.rank, *outline.peers)}:
        masks = [m for m in masks if not m & mask] + [mask | sum(m for m in masks if m & mask)]
    return [[o for o in outlines if mask >> o.rank & 1] for mask in sorted(masks, key=lowest)]


def _are_replicas(outlines: list[Outline]) -> bool:
    """The same calls with the same weights, and none reads what another returns."""
    kinds, inputs, results = set(), set[bytes](), set[bytes]()
    for outline in outlines:
        edges = [site for site in outline.sites if site.phase == Phase.FORWARD]
        weights = (p for s, p in outline.sites.items() if s.phase == Phase.PARAMETER)
        hashes = b"".join(piece.fingerprint[:8] for each in weights for piece in each.values())
        kinds.add((hashes, frozenset(site.module for site in edges)))
        for found, sites in (inputs, edges[:1]), (results, edges[-1:]):
            found.update(p.fingerprint[:8] for site in sites for p in outline.sites[site].values())
    return len(kinds) == 1 and not inputs & results


def _gathered(outlines: list[Outline], model: int | None) -> _Stage:
    stage, turns = _Stage(), dict[Site, tuple[int, ...]]()
    for outline in outlines:
        known: tuple[int, ...] = ()
        stage.frozen |= outline.frozen
        stage.modules |= {n: m for n, m in outline.modules.items() if model in (None, n[0])}
        for turn, (site, pieces) in enumerate(outline.sites.items()):
            if model in (None, site.module[0]):
                if site in turns:
                    known = turns[site]
                else:  # as another rank's expert: after the last call that both have
                    turns[site] = (*known, outline.rank, turn)
                gathered = stage.sites[site]
                for name, piece in pieces.items():
                    gathered[name].append(piece)
    stage.sites = {site: stage.sites[site] for site in sorted(turns, key=turns.__getitem__)}
    return stage


def _in_order(classes: list[list[Outline]]) -> list[tuple[_Stage, Outline]]:
    """Each model on a rank is a stage. Where their values chain them, that is the order."""
    models = sorted({name[0] for outlines in classes for name in outlines[0].modules})
    stages = [(_gathered(o, model), o[0]) for model in models for o in classes if o]
    stages = [each for each in stages if each[0].edges()]
    for stage, _ in stages:  # a rank may hold the whole model, and run a part
        active = (s.module for s in stage.sites if s.kind not in (Kind.PARAMETER,))
        used = {outer for name in active for outer in lineage(name)}
        stage.modules = {name: module for name, module in stage.modules.items() if name in used}
        stage.sites = {site: pieces for site, pieces in stage.sites.items() if site.module in used}

    def follows(later: _Stage, earlier: _Stage) -> bool:
        first, last = (
            [site for site in stage.edges() if site == site.in_first_call][end]
            for stage, end in ((later, 0), (earlier, -1))
        )
        return later is not earlier and bool(later.hashes(first) & earlier.hashes(last))

    firsts = [each for each in stages if not any(follows(each[0], other) for other, _ in stages)]
    ordered = (firsts or stages)[:1]
    rest = [each for each in stages if each is not ordered[0]]
    while rest:
        found = next((i for i, each in enumerate(rest) if follows(each[0], ordered[-1][0])), 0)
        ordered.append(rest.pop(found))
    return ordered
