"""Predicts the error of values that have no counterpart, along one run's dataflow."""

import math
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from trainprobe.analysis.compare.bound.ledger import Ledger
from trainprobe.analysis.compare.bound.quantisation import quantised
from trainprobe.analysis.compare.differences import (
    EQUAL,
    Difference,
    Excesses,
    KnownValues,
    Route,
    joined,
)
from trainprobe.analysis.graph import phases
from trainprobe.analysis.graph.dataflow import Element, Graph
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.analysis.graph.op_info import ForeachItem, OpInfo
from trainprobe.numerics.operands import Computation, Operand
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.operators import Role
from trainprobe.operators.allowance import GENERIC, Allowance, allowance
from trainprobe.operators.precision import is_reduced
from trainprobe.schema.dtypes import TF32_ROUNDOFF
from trainprobe.schema.records import COLLECTIVE, NONE, POINTWISE, Origin

# A cast errs by 0.4 to 0.6 of the roundoff over many elements, and by all of it for one.
# Bounds on copies are twice the expectation, so this covers a single element with room.
CAST = 0.75
_FP32 = 2.0**-24
# How much of a rule's worst case a prediction takes on. All of it would compound.
_WORST_SHARE = 1 / (4 * SAFETY)


# What to expect of a value that no recorded call computed, from its side, it and its reader.
Expect = Callable[["Propagation", int, int], Difference]


class Propagation:
    def __init__(
        self,
        graphs: tuple[Graph, Graph],
        side: int,
        expect: Expect,
        ledger: Ledger,
        received: Mapping[int, float],
    ) -> None:
        """`received` has the errors that other ranks have put into the results of collectives."""
        self.graph, self._other, self.side = graphs[side], graphs[1 - side], side
        self.values, self._expect, self._ledger = KnownValues(self.graph), expect, ledger
        self._known, self._received = self.values.differences, received

    def get(self, value: int, call: int) -> Difference:
        """`call` is the one that reads the value."""
        known = self._known[value] or self.values.of(value)
        if known is None:
            known = self._known[value] = self._first_look(value, call)
        return known

    def settle(self, value: int, difference: Difference) -> None:
        """Keeps a measurement. The first stands: a later pairing of the value is less sure."""
        values = self.values
        if not values.compared[value]:
            values.compared[value], self._known[value] = True, difference
            values.bases.pop(value, None)

    def entering_error(self, value: int) -> float:
        """The largest among the compared values that `value` was computed from."""
        largest, seen, waiting = 0.0, {value}, [value]
        while waiting:
            current = waiting.pop()
            known, parents = self.values.of(current), self.graph.parents(current)
            is_reordered = known is not None and self._ledger.are_tie_orders(known.excesses)
            is_measured = self.values.compared[current] and not is_reordered
            if (is_measured and current != value) or not parents:
                largest = max(largest, known.actual if known else 0.0)
            else:
                if known and self.graph.elements[current].size == 1:  # a factor for all elements
                    largest = max(largest, known.explained)
                largest = max(largest, self._received.get(current, 0.0))
                waiting += [parent for parent in parents if parent not in seen]
                seen.update(parents)
        return largest

    def forget_undone(self) -> None:
        """Takes from all values the excesses that later code has made up for."""
        for value, known in enumerate(self._known):
            if known and known.excesses:
                if all(each.undone and not each.effect for each in self._ledger.of(known.excesses)):
                    self._known[value] = replace(known, actual=known.explained, excesses=())

    @heuristic
    def error_in_one_slice(self, value: int) -> float:
        """How much larger a slice's relative error is, if all of its base's error lies in it."""
        base, elements, known = self.values.base(value), self.graph.elements, self._known[value]
        if elements[base].size == elements[value].size or (known and known.elementwise):
            return 1.0
        whole, part = self.graph.statistics(base), self.graph.statistics(value)
        if not (whole and part and part[0] and elements[base].size):
            return math.sqrt(elements[base].size / max(elements[value].size, 1))
        return whole[0] * math.sqrt(max(elements[value].size / elements[base].size, 1.0)) / part[0]

    def advance(self, index: int) -> None:
        """Predicts the results of a call that is not compared."""
        graph = self.graph
        call, op = graph.calls[index], graph.ops[index]
        for item in op.items:
            for slot, name in item.outputs:
                value = call.outputs[slot]
                if self._known[value] is not None or graph.producers[value] != index:
                    continue
                if self.values.compared[value] or (op.is_copy and graph.is_garbage(value)):
                    continue
                if graph.is_garbage(value) and not graph.elements[value].is_float:
                    self._known[value] = self._unset_integers(index, item)
                elif found := quantised(graph, index, value, self.get):
                    self._known[value] = found
                elif op.is_copy and item.inputs:
                    self._copy(index, call.inputs[item.inputs[0][0]], value)
                else:
                    found = self._other_run_has_this_value(index, item, value)
                    self._known[value] = found or self._compute(index, item, value, name)

    def _unset_integers(self, index: int, item: ForeachItem) -> Difference:
        """A kernel's unused seed is no choice. But what is scattered into empty memory, as the
        inverse of a permutation is, differs as its indices do."""
        graph, inputs = self.graph, self.graph.calls[index].inputs
        if Role.LAST_WRITE_WINS not in graph.ops[index].roles:
            return EQUAL
        read = (inputs[slot] for slot, _ in item.inputs)
        known = (self._known[v] if graph.is_garbage(v) else self.get(v, index) for v in read)
        differing = [each for each in known if each and (each.excesses or each.other_choice)]
        return _assembled(differing) if differing else EQUAL

    @heuristic
    def _other_run_has_this_value(
        self, index: int, item: ForeachItem, value: int
    ) -> Difference | None:
        """Whatever came before has been undone, and only this call's rounding is left."""
        graph, digest = self.graph, self.graph.hashes[value]
        if not (any(digest) and digest in self._other.hash_set):
            return None
        for slot, _ in item.inputs:
            self._ledger.undo((self._known[graph.calls[index].inputs[slot]] or EQUAL).excesses)
        own = graph.elements[value].roundoff
        return Difference(own, own, 0.0, Route.COMPUTED, elementwise=True, length=2)

    def _copy(self, index: int, source: int, value: int) -> None:
        graph = self.graph
        known = self.get(source, index)
        before, after = graph.elements[source], graph.elements[value]
        if before.dtype != after.dtype and graph.hashes[source] != graph.hashes[value]:
            if not after.is_float:
                is_choice = known.actual > 0 and graph.from_data[source] > 0
                known = replace(known, other_choice=known.other_choice or is_choice)
            elif graph.is_widened and after.roundoff < before.roundoff:
                won = CAST * before.roundoff  # it was made from the unrounded twin
                known = replace(known, actual=known.actual + won, explained=known.explained + won)
            elif after.roundoff > before.roundoff or after.spacing > before.spacing:
                lost = CAST * after.roundoff + self._underflow(value, source)
                known = replace(known, actual=known.actual + lost, explained=known.explained + lost)
                if after.roundoff > known.coarsest:
                    known = replace(known, coarsest=after.roundoff, coarsest_call=index)
        self._known[value], self.values.bases[value] = known, self.values.base(source)

    def _underflow(self, value: int, sized_like: int) -> float:
        element, found = self.graph.elements[value], self.graph.statistics(sized_like)
        lost = element.spacing * math.sqrt(element.size) / 2
        return min(lost / found[0], 1.0) if found and found[0] else 0.0

    def _compute(self, index: int, item: ForeachItem, value: int, name: str) -> Difference:
        graph = self.graph
        call, op, element = graph.calls[index], graph.ops[index], graph.elements[value]
        sources = [call.inputs[slot] for slot, _ in item.inputs]
        known = [self.get(source, index) for source in sources]
        excesses: Excesses = ()
        route, other_choice, start, length, coarsest = Route.COMPUTED, False, NONE, 0, (0.0, NONE)
        for source, each in zip(sources, known, strict=True):
            excesses, other_choice = (
                joined(excesses, each.excesses),
                other_choice or each.other_choice,
            )
            route, length = max(route, each.route), max(length, each.length + 1)
            if each.coarsest > coarsest[0]:
                coarsest = each.coarsest, each.coarsest_call
            if start == NONE and graph.elements[source].size == element.size:
                start = each.start if each.length else source
        self._ledger.cross(excesses)
        actual, explained, elementwise = 0.0, 0.0, False
        if self._gradient_of_a_maximum(index):
            actual = explained = float(element.is_float)
        elif not element.is_float:
            if not _finds_nothing_infinite(graph, index, value):
                is_rounded = any(each.explained for each in known)
                other_choice |= bool(graph.from_data[value]) and is_rounded
        else:
            if element.roundoff > coarsest[0]:
                coarsest = element.roundoff, index
            elementwise = bool(op.signature.traits & POINTWISE or len(op.items) > 1 or not known)
            elementwise = elementwise and all(k.elementwise or not k.explained for k in known)
            errors = [each.explained for each in known]
            actual = explained = self._predict(index, item, value, name, errors, elementwise)
            if excesses:
                actual = self._predict(index, item, value, name, [each.actual for each in known])
            if op.signature.traits & COLLECTIVE:
                route, received = Route.OPAQUE, self._received.get(value, 0.0)
                actual, explained = max(actual, received), max(explained, received)
        return Difference(
            actual, explained, 0.0, route, excesses, other_choice, False, elementwise, start,
            length, *coarsest,
        )  # fmt: skip

    @heuristic
    def _gradient_of_a_maximum(self, index: int) -> bool:
        """A tie that rounding breaks another way moves this gradient, and no other. Where the
        maximum only keeps a softmax in range, it is next to nothing, and must excuse no more."""
        forward, ops = self.graph.calls[index].forward, self.graph.ops
        is_own = ops[index].name != "add"  # autograd adds gradients up under any node
        return forward != NONE and is_own and Role.EXTREMUM in ops[forward].roles

    def _predict(
        self,
        index: int,
        item: ForeachItem,
        value: int,
        name: str,
        errors: list[float],
        elementwise: bool = False,
    ) -> float:
        graph = self.graph
        call, op = graph.calls[index], graph.ops[index]
        inputs, elements = [], [graph.elements[value]]
        for (slot, argument), error in zip(item.inputs, errors, strict=True):
            source = call.inputs[slot]
            if graph.elements[source].is_float and graph.elements[source].size:
                error += graph.is_widened * CAST * graph.elements[source].roundoff
                inputs.append(operand(graph, source, argument, error))
                elements.append(graph.elements[source])
        roundoff, wide = roundoffs(graph, op, elements)
        out, known = operand(graph, value, name), [x for x in inputs if x is not None]
        if out is not None and not out.norm and graph.elements[value].spacing > _FP32**2:
            return 1.0 if any(x.norm for x in known) else 0.0  # all may have underflowed
        if out is None or not out.norm or len(known) < len(inputs):
            return min(math.hypot(*errors, roundoff), 1.0)
        if max(errors, default=0.0) > LINEAR_LIMIT and op.name not in ("add", "cat"):
            return 1.0
        siblings = results_of(graph, index, item, {value: out})
        computation = Computation(op.name, item.arguments, known, out, siblings, roundoff, wide)
        if op.is_fused:
            sources = [call.inputs[slot] for slot, _ in item.inputs]
            add_backward_facts(graph, index, computation, sources)
        found = allowance(computation, op.standard)
        predicted = found.typical if elementwise else _prediction(found)
        relative = max(predicted / out.norm, self._accumulated_gradient(index, known, out))
        return min(relative + self._underflow(value, value), 1.0)

    @heuristic
    def _accumulated_gradient(self, index: int, terms: list[Operand], total: Operand) -> float:
        """Every micro-batch is computed with the same rounded weights, so their errors have one
        sign and do not average out."""
        call, op = self.graph.calls[index], self.graph.ops[index]
        if op.name != "add" or not op.signature.written or call.phase != phases.BACKWARD:
            return 0.0
        largest = max((each.relative for each in terms), default=0.0)
        return min(sum(each.error for each in terms) / total.norm, largest)

    def _first_look(self, value: int, call: int) -> Difference:
        graph, bases = self.graph, self.values.bases
        record = graph.values[value]
        if graph.producers[value] != NONE and not graph.is_garbage(value):
            return Difference(0.0, 0.0, 0.0, Route.UNKNOWN)  # the two runs' orders differ
        sources = record.sources
        if record.origin == Origin.REREAD and len(sources) > 1:
            return _assembled([self.get(source, call) for source in sources])
        is_unchanged = record.origin == Origin.REFRESHED and bool(sources)
        is_unchanged = is_unchanged and graph.hashes[sources[0]] == graph.hashes[value]
        if is_unchanged or (record.origin == Origin.REREAD and sources):
            known = self.get(sources[0], call)
            bases[value] = self.values.base(sources[0])
            return known
        return self._expect(self, value, call)


def operand(
    graph: Graph, value: int, name: str, error: float = 0.0, norm: float = 0.0
) -> Operand | None:
    """`error` is relative, to `norm` if that is given."""
    element, found = graph.elements[value], graph.statistics(value)
    if found is None:
        return None
    norm = max(norm, found[0])
    return Operand(name, element.shape, element.size, norm, found[1], found[2], error * norm)


@heuristic
def _finds_nothing_infinite(graph: Graph, index: int, value: int) -> bool:
    """A guard against overflow that does not fire makes no choice."""
    op, inputs, found = graph.ops[index], graph.calls[index].inputs, graph.statistics(value)
    is_guard = op.name in ("isinf", "isnan", "isposinf", "isneginf")
    if op.name in ("eq", "ne"):  # as isfinite() spells it
        with_itself = len(inputs) == 2 and inputs[0] == inputs[1]
        is_guard = with_itself or op.signature.arguments.get("other") == math.inf
    return is_guard and found is not None and found[1] == found[2]


def add_backward_facts(graph: Graph, index: int, call: Computation, sources: list[int]) -> None:
    """Marks the inputs that are gradients, and notes how the forward call scaled its input."""
    record, size = graph.calls[index], call.out.size
    if record.phase != phases.BACKWARD or record.flags:
        return
    floats = (v for v in sources if graph.elements[v].is_float and graph.elements[v].size)
    for each, value in zip(call.inputs, floats, strict=True):
        each.is_gradient = is_gradient(graph, value)
    if not any(each.is_gradient for each in call.inputs) and call.inputs:
        call.inputs[0].is_gradient = True  # it was not seen to be made, and usually comes first
    results = (v for v in record.outputs if graph.hashes[v] and graph.elements[v].size == size)
    # The rows of padding come in as zeros, and are no kinks.
    handed = (v for v in sources if graph.hashes[v] and is_gradient(graph, v))
    shares = (graph.fingerprint(v).zeros / (graph.elements[v].size or 1) for v in handed)
    known = size * max(shares, default=0.0)
    call.has_zeros = any(20 * (graph.fingerprint(value).zeros - known) > size for value in results)
    if record.forward != NONE and graph.ops[record.forward].is_fused:
        forward = graph.calls[record.forward]
        alike = (_deviation(graph, v) for v in forward.inputs if graph.elements[v].size == size)
        if size < max(graph.elements[v].size for v in (*forward.inputs, *record.inputs)) / 8:
            return  # a weight's deviation says nothing of its gradient
        if (least := min(filter(None, alike), default=0.0)) and forward.outputs:
            call.forward_gain = _deviation(graph, forward.outputs[0]) / least


def is_gradient(graph: Graph, value: int) -> bool:
    maker = graph.producers[graph.original(value)]
    return (
        maker != NONE
        and graph.calls[maker].phase == phases.BACKWARD
        and not graph.calls[maker].flags
    )


def _deviation(graph: Graph, value: int) -> float:
    """Of its elements, and at least a twentieth of their size. 0 if it is not known."""
    element = graph.elements[value]
    if not (graph.hashes[value] and element.is_float and element.size):
        return 0.0
    found = graph.fingerprint(value)
    square = found.body_norm**2 / element.size
    return math.sqrt(square if found.masked else max(square - found.mean**2, square / 400))


def results_of(
    graph: Graph, index: int, item: ForeachItem, given: dict[int, Operand]
) -> list[Operand]:
    outputs = graph.calls[index].outputs
    found = (given.get(outputs[s]) or operand(graph, outputs[s], name) for s, name in item.outputs)
    return [each or Operand("", (), 0, 0.0, 0.0, 0.0) for each in found]


def roundoffs(graph: Graph, op: OpInfo, elements: list[Element]) -> tuple[float, float]:
    """Of the coarsest dtype among `elements`, and of the dtype that kernels accumulate in."""
    roundoff, end = max([element.roundoff for element in elements]), graph.step.end
    if end and end.reduced_precision and roundoff == _FP32:
        if is_reduced(op.name, elements[0].device, end.reduced_precision):
            return (2.0**-8 if elements[0].device == "cpu" else TF32_ROUNDOFF), _FP32
    return roundoff, min(roundoff, _FP32)


def _assembled(parts: list[Difference]) -> Difference:
    """Of memory that several calls have written."""
    excesses: Excesses = ()
    for each in parts:
        excesses = joined(excesses, each.excesses)
    return Difference(
        max(each.actual for each in parts),
        max(each.explained for each in parts),
        0.0,
        max(Route.COMPUTED, *(each.route for each in parts)),
        excesses,
        any(each.other_choice for each in parts),
    )


def _prediction(found: Allowance) -> float:
    if found.bound == math.inf:
        return math.inf
    if found.rule == GENERIC:  # what it adds is shown by the tensors, and no worst case
        return found.bound / SAFETY
    return max(found.typical, (found.bound - SAFETY * found.typical) * _WORST_SHARE)
