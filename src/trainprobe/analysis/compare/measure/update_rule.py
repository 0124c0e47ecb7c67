"""Runs the operators of a recorded update again, on other elements."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.op_info import ForeachItem
from trainprobe.operators import Role
from trainprobe.operators.arithmetic import ELEMENTWISE, FUSED
from trainprobe.schema.records import NONE

_UNUSED = ("out", "found_inf")  # an update that a scaler skips is not recomputed


class NotElementwiseError(Exception):
    """The update mixes elements, draws numbers, or uses an unknown operator or tensor."""


class Recomputation:
    def __init__(self, graph: Graph, start: int, size: int, given: Mapping[int, Any]) -> None:
        """Of the calls from `start` on. `given` has the elements that stand for some values."""
        self._graph, self._start, self._size, self._known = graph, start, size, dict(given)

    def result(self, value: int) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self._of(value)
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise NotElementwiseError from error  # an overload with other arguments

    def _of(self, value: int) -> Any:
        if value not in self._known:
            self._known[value] = self._computed(value)
        return self._known[value]

    def _computed(self, value: int) -> Any:
        graph, index = self._graph, self._graph.producers[value]
        if graph.elements[value].size not in (1, self._size):
            raise NotElementwiseError
        if index == NONE and len(sources := graph.values[value].sources) == 1:
            return self._of(sources[0])
        call, op = graph.calls[index], graph.ops[index]
        if index == NONE or (index < self._start and not op.is_copy):
            # A clipping factor, or the hidden state of a single number, is each run's own.
            if graph.from_model[value] or (self._size == 1 and index == NONE):
                raise NotElementwiseError
            return self._constant(value)
        slot = call.outputs.index(value)
        item = op.item_of[slot]
        if Role.ALLOCATES in op.roles:
            return np.nan
        if not item.inputs:
            return self._constant(value)
        if op.is_copy:
            return self._of(call.inputs[item.inputs[0][0]])
        arguments = self._arguments(call.inputs, item)
        if op.name in FUSED:
            return FUSED[op.name](arguments)[dict(item.outputs)[slot]]
        return ELEMENTWISE[op.name](*arguments.values())

    def _arguments(self, inputs: tuple[int, ...], item: ForeachItem) -> dict[str, Any]:
        return {
            name: self._of(inputs[each["tensor"]]) if isinstance(each, dict) else each
            for name, each in item.arguments.items()
            if name not in _UNUSED
        }

    def _constant(self, value: int) -> float:
        found = self._graph.statistics(value)
        if found is None or found[1] != found[2]:
            raise NotElementwiseError
        return found[1]
