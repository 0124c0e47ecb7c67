"""Traces each NaN and Inf of one step back to the call that first produced it."""

import math
from dataclasses import dataclass
from typing import Any

from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.fingerprint import Fingerprint, has_nonfinite
from trainprobe.operators import Role
from trainprobe.operators.attention import main_results
from trainprobe.schema.records import NONE, Kind, Origin, Phase


@dataclass(slots=True)
class Lineage:
    """One value that is not finite, and the one that made it so."""

    graph: Graph
    call: int  # computed it, or was the first to see it
    value: int
    found: Fingerprint
    parent: "Lineage | None" = None
    deliberate: bool = False  # the infinities of a mask, or of a running minimum's start

    def origin(self) -> "Lineage":
        lineage = self
        while lineage.parent is not None:
            lineage = lineage.parent
        return lineage


class Origins:
    def __init__(self, graph: Graph, earlier: dict[int, Lineage]) -> None:
        """`earlier` is `lineages` of the step before."""
        self.graph, self._earlier = graph, earlier
        self.lineages: dict[int, Lineage] = {}
        self._bad = {
            value for value, record in enumerate(graph.values)
            if len(record.fingerprint) > 8 and has_nonfinite(record.fingerprint)
        }  # fmt: skip
        # The latest in each module call, in each module's weights, and anywhere after forward.
        self._nearby: dict[tuple[str, int], Lineage] = {}
        for index, call in enumerate(graph.calls if self._bad else ()):
            for value in (*call.inputs, *call.outputs):
                if value in self._bad and value not in self.lineages:
                    self._trace(value, index)
            self._remember(index)

    def _trace(self, value: int, reader: int) -> None:
        graph = self.graph
        found, producer = graph.fingerprint(value), graph.producers[value]
        if graph.is_garbage(value):
            return
        lineage = Lineage(graph, reader if producer == NONE else producer, value, found)
        parents = self._bad_parents(value, reader)
        if producer == NONE and not parents:
            parents = self._unseen_parents(value, reader)
        harmful = [parent for parent in parents if not parent.deliberate]
        carriers = [p for p in harmful if p.found.nan] if found.nan else []
        lineage.parent = min(carriers or harmful, key=lambda p: p.call, default=None)
        if lineage.parent is None and not found.nan:
            lineage.deliberate = self._is_deliberate(lineage, parents)
        self.lineages[value] = lineage

    def _bad_parents(self, value: int, reader: int) -> list[Lineage]:
        """Looks through views that were never read, and so have no fingerprint."""
        graph, found = self.graph, []
        waiting, seen = graph.parents(value), set()
        while waiting:
            parent = waiting.pop()
            if parent in seen:
                continue
            seen.add(parent)
            if parent in self._bad and parent not in self.lineages:
                self._trace(parent, reader)
            if parent in self.lineages:
                found.append(self.lineages[parent])
            elif not graph.hashes[parent]:
                waiting += graph.parents(parent)
                if earlier := self._earlier.get(graph.values[parent].prior):
                    found.append(earlier)
        return found

    def _unseen_parents(self, value: int, reader: int) -> list[Lineage]:
        """Where no operator links two values, their order and their module do."""
        graph = self.graph
        if earlier := self._earlier.get(graph.values[value].prior):
            return [earlier]
        call = graph.calls[reader]
        if call.phase < Phase.FORWARD or (
            graph.ops[reader].kind == Kind.OPERATOR
            and graph.values[value].origin == Origin.EXTERNAL
        ):
            return []
        keys = [("scope", call.scope), ("weights", call.module)]
        if call.phase > Phase.FORWARD or call.scope == NONE:
            keys = [("late", 0)]
        return [self._nearby[key] for key in keys if key in self._nearby]

    def _remember(self, index: int) -> None:
        graph = self.graph
        call, kind = graph.calls[index], graph.ops[index].kind
        for value in call.outputs or call.inputs:
            lineage = self.lineages.get(value)
            if lineage is None or lineage.deliberate:
                continue
            scope = index if kind == Kind.ENTER else call.scope
            scope = graph.calls[scope].scope if kind == Kind.EXIT else scope
            if call.phase == Phase.PARAMETER:
                self._nearby["weights", call.module] = lineage
            elif call.phase > Phase.FORWARD or scope == NONE:
                self._nearby.setdefault(("late", 0), lineage)
            else:
                self._nearby["scope", scope] = lineage

    def _is_deliberate(self, lineage: Lineage, parents: list[Lineage]) -> bool:
        graph, found = self.graph, lineage.found
        role, call = graph.ops[lineage.call], graph.calls[lineage.call]
        if graph.producers[lineage.value] == NONE and not parents:
            if role.kind == Kind.OPERATOR or role.kind == Kind.BUFFER:
                return graph.values[lineage.value].origin != Origin.UNRECORDED or not found.posinf
            return not found.posinf and role.kind in (Kind.ENTER, Kind.EXIT, Kind.SAVED)
        if Role.ATTENTION in role.roles and lineage.value in call.outputs:
            # A logsumexp is infinite in its padding, and for a query that attends to nothing.
            names = role.signature.outputs
            if names[call.outputs.index(lineage.value)] not in main_results(
                role.name, names, call.phase == Phase.BACKWARD and not call.flags
            ):
                return True
        if _holds_infinity(role.signature.arguments):
            return graph.elements[lineage.value].size > 1 or not role.signature.requires_grad
        if parents:  # still a mask, unless it has become a loss
            shrunk = graph.elements[lineage.value].size == 1 and not role.is_copy
            return not shrunk and (not found.posinf or any(p.found.posinf for p in parents))
        # Two fills added, or one cast to fp16, overflow to -inf and mean the same.
        inputs = (graph.fingerprint(value) for value in call.inputs if graph.hashes[value])
        fills = any(x.masked and x.maximum < -x.minimum / 2 for x in inputs)
        scalars = (x for x in role.signature.arguments.values() if isinstance(x, float | int))
        return not found.posinf and (fills or any(x <= -1e4 for x in scalars))


def _holds_infinity(arguments: dict[str, Any]) -> bool:
    values = (value for name, value in arguments.items() if name not in ("ord", "p", "min", "max"))
    return any(isinstance(value, float) and math.isinf(value) for value in values)
