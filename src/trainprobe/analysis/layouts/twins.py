"""Writes a pairing as two steps with the same calls: what one process would have recorded."""

import re
import statistics
from typing import Any

from msgspec.structs import replace

from trainprobe.analysis.layouts.matching import at_least, by_totals
from trainprobe.analysis.layouts.outline import Name
from trainprobe.analysis.layouts.pairing import Paired, Pairing
from trainprobe.analysis.layouts.stages import lineage, parent_of
from trainprobe.analysis.layouts.virtual import VirtualRun
from trainprobe.numerics.distance import distance_between
from trainprobe.numerics.fingerprint import Fingerprint
from trainprobe.schema.records import NONE, Kind, Module, Phase
from trainprobe.schema.run import Step

_OF_A_LAYOUT = re.compile("parallel|partition|local|world|rank|reduce|scatter|_process|^[tpedc]p_")


class Twins:
    def __init__(self) -> None:
        self._runs = VirtualRun(), VirtualRun()
        self._modules: dict[Name, int] = {}
        self._first_weights: dict[object, Fingerprint] = {}
        self._next_step = 0
        self._least_errors: dict[Name, float] = {}
        self.sites: list[Paired | None] = []  # of each call in the latest step

    def steps(self, number: int, pairing: Pairing) -> tuple[Step, Step]:
        self._pairing, self.sites = pairing, []
        for run, model in zip(self._runs, pairing.models, strict=True):
            run.begin_step(number, model.end)
        weights = [each for each in pairing.weights if each.matches]
        if number != self._next_step:
            _forgive_drifting_biases(weights)
        self._next_step = number + 1
        self._least_errors = _least_errors(weights) if number else {}
        for each in weights:
            if each.site.phase == Phase.PARAMETER:
                self._add(each, Phase.PARAMETER, NONE)
        scopes: dict[object, int] = {}
        for each in pairing.edges:
            entry, outer = (
                each.site._replace(kind=Kind.ENTER),
                next(reversed(scopes.values()), NONE),
            )
            if each.site.kind == Kind.ENTER:
                scopes[entry] = self._add(
                    each, Phase.INPUT if outer == NONE else Phase.FORWARD, outer
                )
            elif entry in scopes:
                self._add(each, Phase.FORWARD, scopes.pop(entry))
        for each in in_backward_order(pairing):
            self._add(each, Phase.BACKWARD, NONE)
        if all(model.optimizer for model in pairing.models):
            self.sites.append(None)
            for run, model in zip(self._runs, pairing.models, strict=True):
                name, settings, _ = model.optimizer or ("", {}, 0)
                run.add_call(Kind.OPTIMIZER, name, Phase.OPTIMIZER, NONE, {}, arguments=settings)
        for each in weights:
            if each.site.phase == Phase.OPTIMIZER:
                self._add(each, Phase.OPTIMIZER, NONE)
        return self._runs[0].step, self._runs[1].step

    def _add(self, paired: Paired, phase: Phase, scope: int) -> int:
        site, module = paired.site, self._module(paired.site.module)
        weight = (site.module, site.name) if site.kind == Kind.PARAMETER else None
        stored = {name: match.stored() for name, match in paired.matches.items()}
        for name, match in paired.matches.items() if weight or site.kind == Kind.EXIT else ():
            least = self._least_errors.get(site.module, 0.0)
            if weight:  # each update may have gone another way
                first = self._first_weights.setdefault(weight, match.fingerprints[0])
                least = max(least, distance_between(first, match.fingerprints[0]))
            if match.by_totals:
                stored[name] = at_least(match, least).stored()
        for side, run in enumerate(self._runs):
            inputs = {}
            for name, match in paired.matches.items():
                places = (match.theirs, match.ours)[side].places
                piece = places[0][0].piece if places else paired.pieces[side]["value"][0]
                inputs[name] = run.add_value(
                    piece.dtype, match.theirs.shape, stored[name][side], weight
                )
            own = site.module if side else self._pairing.to_reference.get(site.module)
            learns = bool(weight) and (own, site.name) not in self._pairing.models[side].frozen
            name = site.name or run.tables.modules[module].class_name
            run.add_call(site.kind, name, phase, module, inputs, scope, requires_grad=learns)
        self.sites.append(paired)
        return len(self.sites) - 1

    def _module(self, name: Name) -> int:
        """Both twins have the suspect's tree, each with its own modules' settings."""
        if name not in self._modules:
            parent = self._module(parent_of(name)) if name[1] else NONE
            theirs, ours = (model.modules for model in self._pairing.models)
            module = replace(
                ours[name], path=name[1], name=name[1].rpartition(".")[2], parent=parent
            )
            other = theirs.get(self._pairing.to_reference.get(name, (NONE, "")), module)
            module, other = (replace(m, settings=_of_the_model(m)) for m in (module, other))
            self._modules[name] = len(self._modules)
            self._runs[0].tables.modules.append(replace(module, settings=other.settings))
            self._runs[1].tables.modules.append(module)
        return self._modules[name]


def _of_the_model(module: Module) -> dict[str, Any]:
    return {name: value for name, value in module.settings.items() if not _OF_A_LAYOUT.search(name)}


def _least_errors(weights: list[Paired]) -> dict[Name, float]:
    """Weights that only totals show are taken to have drifted as far as the others have."""
    starts = [
        (w.site.module, w.matches["value"]) for w in weights if w.site.phase == Phase.PARAMETER
    ]
    usual = statistics.median([m.distance for _, m in starts if not m.by_totals] or [0.0])
    return {module: usual for module, match in starts if match.by_totals}


def _forgive_drifting_biases(weights: list[Paired]) -> None:
    """Where a bias has no effect, as a key's has none, Adam moves it by the gradient's noise.

    After steps that were not compared, less than one update is left to show in its module's output.
    """
    matches = {each.site: each.matches["value"] for each in weights}
    biases, others = [], [0.0]
    for each in weights:
        start, end = matches[each.site], matches.get(each.site._replace(phase=Phase.OPTIMIZER))
        if each.site.phase == Phase.PARAMETER:
            by_element = (
                start.distance * start.theirs.fingerprint.norm / max(start.theirs.size, 1) ** 0.5
            )
            if any(len(pieces["value"][0].shape) != 1 for pieces in each.pieces):
                others.append(by_element)
            elif end and start.distance < distance_between(
                start.fingerprints[0], end.fingerprints[0]
            ):
                biases.append((by_element, start))
    for by_element, start in biases:
        if by_element > max(others):
            usual = start.distance * max(others) / by_element
            start.fingerprints = by_totals(start.theirs, start.theirs, usual).fingerprints


def in_backward_order(pairing: Pairing) -> list[Paired]:
    entered: dict[Name, int] = {}
    for number, each in enumerate(pairing.edges):
        entered.setdefault(each.site.module, number)

    def position(paired: Paired) -> int:
        return next((entered[m] for m in lineage(paired.site.module) if m in entered), 0)

    gradients = [w for w in pairing.weights if w.site.kind == Kind.GRADIENT and w.matches]
    return sorted(gradients, key=position, reverse=True)
