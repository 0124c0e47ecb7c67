"""Predicts the error of values that have no counterpart, along one run's dataflow."""

import math
from typing import Protocol

from msgspec.structs import replace

from trainprobe import operators
from trainprobe.analysis.compare.differences import EQUAL, Difference, Leads, Route, joined
from trainprobe.analysis.graph.dataflow import Element, Graph
from trainprobe.analysis.graph.op_info import Lane, Role
from trainprobe.numerics.operands import Computation, Operand
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.operators.allowance import Allowance, allowance
from trainprobe.schema.dtypes import TF32_ROUNDOFF
from trainprobe.schema.records import COLLECTIVE, NONE, POINTWISE, RECOMPUTED, Origin, Phase

CONVOLUTIONS = operators.names_with(operators.Role.CONVOLUTION)
MATRIX_PRODUCTS = operators.names_with(operators.Role.MATRIX_PRODUCT)

# A cast errs by 0.4 to 0.6 of the roundoff over many elements, and by all of it for one.
# Bounds on copies are twice the expectation, so this covers a single element with room.
CAST = 0.75
_FP32 = 2.0**-24
# How much of a rule's worst case a prediction takes on. All of it would compound.
_WORST_SHARE = 1 / (4 * SAFETY)
_CANCELS = 1e-3  # a sum below this share of its terms is mostly their rounding


class Outside(Protocol):
    def __call__(self, side: "Propagation", value: int, call: int) -> Difference:
        """What to expect of a value that no recorded call computed."""


class Propagation:
    def __init__(self, graph: Graph, index: int, outside: Outside) -> None:
        self.graph, self.index, self._outside = graph, index, outside
        self.known: list[Difference | None] = [None] * len(graph.values)
        self.compared = bytearray(len(graph.values))
        self.by_hash: dict[bytes, Difference] = {}
        self.foreign_hashes: set[bytes] = set()  # of the other run
        # For a view: the value whose error it shares.
        self.base = list(range(len(graph.values)))
        self._statistics: list[tuple[float, float, float] | None] = [None] * len(graph.values)
        end = graph.step.end
        self._reduced = end.reduced_precision if end else ()

    def get(self, value: int, call: int) -> Difference:
        """`call` is the one that reads the value."""
        known = self.known[value]
        if known is None:
            known = self.known[value] = self._first_look(value, call)
        return known

    def settle(self, value: int, difference: Difference) -> None:
        """Keep a measurement. The first stands: a later pairing of the value is less sure."""
        if not self.compared[value]:
            self.compared[value], self.known[value], self.base[value] = True, difference, value
            if difference is not EQUAL:
                self.by_hash[self.graph.hashes[value]] = difference

    def entering_error(self, value: int) -> float:
        """The largest among the compared values that `value` was computed from."""
        graph, largest, seen = self.graph, 0.0, {value}
        waiting = [value]
        while waiting:
            current = waiting.pop()
            known, parents = self.known[current], graph.parents(current)
            if (self.compared[current] and current != value) or not parents:
                largest = max(largest, known.actual if known else 0.0)
            else:
                waiting += [parent for parent in parents if parent not in seen]
                seen.update(parents)
        return largest

    def forget_undone(self) -> None:
        """Suspicions that later code has made up for are not to travel on through backward."""
        for value, known in enumerate(self.known):
            if known and known.leads and all(x.undone and not x.confirmed for x in known.leads):
                self.known[value] = replace(known, actual=known.explained, leads=())

    def note_statistics(self, value: int, norm: float, low: float, high: float) -> None:
        self._statistics[value] = (norm, low, high) if low == low else (0.0, 0.0, 0.0)

    def statistics(self, value: int) -> tuple[float, float, float] | None:
        if self._statistics[value] is None and self.graph.hashes[value]:
            found = self.graph.fingerprint(value)
            self.note_statistics(value, found.body_norm, found.minimum, found.maximum)
        return self._statistics[value]

    def concentration(self, value: int) -> float:
        """How much larger a slice's relative error is, if all of its base's error lies in it."""
        base, elements = self.base[value], self.graph.elements
        known = self.known[value]
        if elements[base].size == elements[value].size or (known and known.fresh):
            return 1.0
        whole, part = self.statistics(base), self.statistics(value)
        if not (whole and part and part[0] and elements[base].size):
            return math.sqrt(max(elements[base].size / max(elements[value].size, 1), 1.0))
        repeats = math.sqrt(max(elements[value].size / elements[base].size, 1.0))
        return max(whole[0] * repeats / part[0], 1.0)

    def operand(
        self, value: int, name: str, error: float = 0.0, norm: float = 0.0
    ) -> Operand | None:
        """`error` is relative, to `norm` if that is given."""
        element, found = self.graph.elements[value], self.statistics(value)
        if found is None:
            return None
        norm = max(norm, found[0])
        return Operand(name, element.shape, element.size, norm, found[1], found[2], error * norm)

    def roundoffs(self, role: Role, elements: list[Element]) -> tuple[float, float]:
        """Of the narrowest type among `elements`, and of the type that kernels accumulate in."""
        roundoff = max([element.roundoff for element in elements], default=0.0)
        if self._reduced and roundoff == _FP32:
            family = "conv" if role.name.removesuffix("_backward") in CONVOLUTIONS else ""
            if role.name in MATRIX_PRODUCTS or "attention" in role.name or "rnn" in role.name:
                family = "matmul"
            if f"{elements[0].device}.{family}" in self._reduced:
                return (2.0**-8 if elements[0].device == "cpu" else TF32_ROUNDOFF), _FP32
        return roundoff, min(roundoff, _FP32)

    def advance(self, index: int) -> None:
        """Predict the results of a call that is not compared."""
        graph = self.graph
        call, role = graph.calls[index], graph.roles[index]
        for lane in role.lanes:
            for slot, name in lane.outputs:
                value = call.outputs[slot]
                if self.known[value] is not None or graph.producers[value] != index:
                    continue
                digest = graph.hashes[value]
                if role.is_copy and graph.is_garbage(value):
                    continue
                if graph.is_garbage(value) and not graph.elements[value].is_float:
                    self.known[value] = EQUAL  # a kernel's unused seed, which is no choice
                elif role.is_copy and lane.inputs:
                    self._copy(index, call.inputs[lane.inputs[0][0]], value)
                elif digest in self.foreign_hashes and any(digest):
                    # The other run has this very value, so only this call's rounding is left.
                    own = graph.elements[value].roundoff
                    self.known[value] = Difference(own, own, Route.COMPUTED, fresh=True, length=2)
                    for source, _ in lane.inputs:
                        for lead in (self.known[call.inputs[source]] or EQUAL).leads:
                            lead.undone = True
                elif call.flags & RECOMPUTED and digest in self.by_hash:
                    self.known[value] = self.by_hash[digest]
                else:
                    self.known[value] = self._compute(index, lane, value, name)

    def _copy(self, index: int, source: int, value: int) -> None:
        graph = self.graph
        known = self.get(source, index)
        before, after = graph.elements[source], graph.elements[value]
        if before.dtype != after.dtype and graph.hashes[source] != graph.hashes[value]:
            if not after.is_float:
                known = replace(
                    known, tipped=known.tipped or (known.actual > 0 and graph.from_data[source] > 0)
                )
            elif graph.is_widened and after.roundoff < before.roundoff:
                won = CAST * before.roundoff  # it was made from the unrounded twin
                known = replace(known, actual=known.actual + won, explained=known.explained + won)
            elif after.roundoff > before.roundoff or after.spacing > before.spacing:
                lost = CAST * after.roundoff + self._underflow(value, source)
                known = replace(known, actual=known.actual + lost, explained=known.explained + lost)
                if after.roundoff > known.coarsest:
                    known.coarsest, known.coarse_call = after.roundoff, index
        self.known[value], self.base[value] = known, self.base[source]

    def _underflow(self, value: int, sized_like: int) -> float:
        element, found = self.graph.elements[value], self.statistics(sized_like)
        lost = element.spacing * math.sqrt(element.size) / 2
        return min(lost / found[0], 1.0) if found and found[0] else 0.0

    def _compute(self, index: int, lane: Lane, value: int, name: str) -> Difference:
        graph = self.graph
        call, role, element = graph.calls[index], graph.roles[index], graph.elements[value]
        inputs = [(call.inputs[slot], argument) for slot, argument in lane.inputs]
        known = [self.get(source, index) for source, _ in inputs]
        result = Difference(0.0, 0.0, Route.COMPUTED)
        for (source, _), each in zip(inputs, known, strict=True):
            result.leads = joined(result.leads, each.leads)
            result.tipped |= each.tipped
            result.route = max(result.route, each.route)
            result.length = max(result.length, each.length + 1)
            if each.coarsest > result.coarsest:
                result.coarsest, result.coarse_call = each.coarsest, each.coarse_call
            if result.start == NONE and graph.elements[source].size == element.size:
                result.start = each.start if each.length else source
        for lead in result.leads:
            lead.crossed = True
        if self._spreads_a_maximum(index):
            # A tie that rounding breaks another way moves this gradient, and no other. Where the
            # maximum only keeps a softmax in range, that gradient is next to nothing.
            result.actual = result.explained = float(element.is_float)
            return result
        if not element.is_float:
            result.tipped |= bool(graph.from_data[value]) and any(each.explained for each in known)
            return result
        if element.roundoff > result.coarsest:
            result.coarsest, result.coarse_call = element.roundoff, index
        by_element = role.signature.traits & POINTWISE or len(role.lanes) > 1 or not inputs
        result.fresh = bool(by_element) and all(k.fresh or not k.explained for k in known)
        errors = [each.explained for each in known]
        result.explained = self._predict(index, lane, value, name, errors, result.fresh)
        result.actual = result.explained
        if result.leads:
            result.actual = self._predict(index, lane, value, name, [k.actual for k in known])
        if role.signature.traits & COLLECTIVE:
            result.route = Route.OPAQUE
        return result

    def is_noise(self, value: int) -> bool:
        """The gradient of a maximum that keeps a softmax in range, or a sum that cancels."""
        graph = self.graph
        maker = graph.producers[self.base[value]]
        if maker == NONE or graph.calls[maker].phase != Phase.BACKWARD:
            return False
        if graph.roles[maker].name in ("add", "sub", "sum") and (own := self.statistics(value)):
            terms = map(self.statistics, graph.parents(self.base[value]))
            if any(each and own[0] < _CANCELS * each[0] for each in terms):
                return True
        return self._spreads_a_maximum(maker)

    def _spreads_a_maximum(self, index: int) -> bool:
        forward, roles = self.graph.calls[index].forward, self.graph.roles
        is_own = roles[index].name != "add"  # autograd adds gradients up under any node
        return forward != NONE and is_own and roles[forward].name in ("amax", "amin")

    def _predict(
        self,
        index: int,
        lane: Lane,
        value: int,
        name: str,
        errors: list[float],
        fresh: bool = False,
    ) -> float:
        graph = self.graph
        call, role = graph.calls[index], graph.roles[index]
        inputs, elements = [], [graph.elements[value]]
        for (slot, argument), error in zip(lane.inputs, errors, strict=True):
            source = call.inputs[slot]
            if graph.elements[source].is_float and graph.elements[source].size:
                error += graph.is_widened * CAST * graph.elements[source].roundoff
                inputs.append(self.operand(source, argument, error))
                elements.append(graph.elements[source])
        roundoff, wide = self.roundoffs(role, elements)
        out, worst = self.operand(value, name), max(errors, default=0.0)
        if out is not None and not out.norm and graph.elements[value].spacing > _FP32**2:
            return 1.0 if any(x and x.norm for x in inputs) else 0.0  # all may have underflowed
        if out is None or not out.norm or None in inputs:
            return min(math.hypot(*errors, roundoff), 1.0)
        siblings = self.results(index, lane, {value: out})
        known = [x for x in inputs if x is not None]
        computation = Computation(role.name, lane.arguments, known, out, siblings, roundoff, wide)
        found = allowance(computation, role.standard)
        predicted = (found.typical if fresh else _prediction(found)) / out.norm + self._underflow(
            value, value
        )
        return min(predicted, 1.0) if worst <= LINEAR_LIMIT or role.name in ("add", "cat") else 1.0

    def results(self, index: int, lane: Lane, given: dict[int, Operand]) -> list[Operand]:
        outputs = self.graph.calls[index].outputs
        found = (
            given.get(outputs[slot]) or self.operand(outputs[slot], name)
            for slot, name in lane.outputs
        )
        return [each or Operand("", (), 0, 0.0, 0.0, 0.0) for each in found]

    def _first_look(self, value: int, call: int) -> Difference:
        graph = self.graph
        record = graph.values[value]
        if graph.producers[value] != NONE and not graph.is_garbage(value):
            return Difference(0.0, 0.0, Route.UNKNOWN)  # the two runs' orders differ
        if record.origin == Origin.REREAD and record.sources:
            return self._reread(value, call)
        if record.origin == Origin.REFRESHED and record.sources:
            earlier = record.sources[0]
            if graph.hashes[earlier] == graph.hashes[value]:
                self.base[value] = self.base[earlier]
                return self.get(earlier, call)
        return self._outside(self, value, call)

    def _reread(self, value: int, call: int) -> Difference:
        sources = self.graph.values[value].sources
        known = [self.get(source, call) for source in sources]
        if len(sources) == 1:
            self.base[value] = self.base[sources[0]]
            return known[0]
        leads: Leads = ()
        for each in known:
            leads = joined(leads, each.leads)
        return Difference(
            max(each.actual for each in known),
            max(each.explained for each in known),
            max(Route.COMPUTED, *(each.route for each in known)),
            leads,
            any(each.tipped for each in known),
        )


def _prediction(found: Allowance) -> float:
    return (
        max(found.typical, (found.bound - SAFETY * found.typical) * _WORST_SHARE)
        if found.bound < math.inf
        else math.inf
    )
