"""One step of one run as a dataflow graph."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.chosen_dtype import chosen_dtype
from trainprobe.analysis.graph.op_info import OpInfo
from trainprobe.analysis.graph.padding import without_padding
from trainprobe.numerics import fingerprint_tables
from trainprobe.numerics.fingerprint import Fingerprint, decode, has_nonfinite, norm_and_range
from trainprobe.operators.precision import is_reduced
from trainprobe.schema.columns import Ints, Lazy, Mask
from trainprobe.schema.dtypes import TF32_ROUNDOFF, float_format, roundoff
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE, Kind, Origin, Spec, Value
from trainprobe.schema.run import Step

T = TypeVar("T")
_UNINITIALISED = Origin.UNINITIALISED  # looking up an enum's member is slow
_MOST_CATALOGUED = 100_000  # scalars that change with every step make ever more signatures


class Element:
    """What a spec says about rounding."""

    __slots__ = ("device", "dtype", "is_float", "roundoff", "shape", "size", "spacing")

    def __init__(self, spec: Spec) -> None:
        number = float_format(spec.dtype)
        self.dtype, self.shape, self.size = spec.dtype, spec.shape, math.prod(spec.shape)
        self.device = spec.device.partition(":")[0]
        self.is_float = number is not None
        self.roundoff, self.spacing = (number.roundoff, number.spacing) if number else (0.0, 0.0)


class Catalogue:
    """What the steps of one process share: its tables as analyses need them, and the structure of
    its latest step, which the next one mostly repeats."""

    def __init__(self) -> None:
        self.ops: dict[int, OpInfo] = {}
        self.elements: dict[int, Element] = {}
        self.structure: list[NDArray[Any]] = []
        self.derived: dict[object, Any] = {}


def structural(derive: "Callable[[Graph], T]") -> "Callable[[Graph], T]":
    """Marks what depends neither on tensors' contents nor on scalar arguments. Steps that have
    one structure share the result, so nobody may change it."""

    @wraps(derive)
    def shared(graph: "Graph") -> T:
        if derive not in graph.derived:
            graph.derived[derive] = derive(graph)
        found: T = graph.derived[derive]
        return found

    return shared


class Graph:
    def __init__(self, step: Step, catalogue: Catalogue) -> None:
        self.step, self.calls = step, step.calls
        self.values: Sequence[Value] = step.values
        self.columns = columns = without_padding(step, stored_columns := step.columns())
        if columns is not stored_columns:
            self.values = columns.values()
        self._catalogue, ops, elements = catalogue, catalogue.ops, catalogue.elements
        if len(ops) + len(elements) > _MOST_CATALOGUED:
            ops.clear()
            elements.clear()
        signatures, specs = set(columns.signature.data), set(columns.spec.data)
        for index in specs - elements.keys():
            elements[index] = Element(step.tables.specs[index])
        on_ascend = any(elements[index].device == "npu" for index in specs)
        for index in signatures - ops.keys():
            ops[index] = OpInfo(step.tables.signatures[index], on_ascend)
        self.distinct_ops = {index: ops[index] for index in signatures}
        self.distinct_elements = {index: elements[index] for index in specs}
        self.ops = self._looked_up(self.distinct_ops, columns.signature)
        self.elements = self._looked_up(self.distinct_elements, columns.spec)
        self.hashes: Sequence[bytes]
        self.stored_fingerprint: Callable[[int], bytes]
        if isinstance(self.values, Lazy):
            self.hashes = Lazy(len(self.values), columns.fingerprint_reader(8))
            self.stored_fingerprint = columns.fingerprint_reader()
        else:
            stored = [value.fingerprint for value in step.values]
            self.hashes, self.stored_fingerprint = [x[:8] for x in stored], stored.__getitem__

    def _looked_up(self, table: dict[int, T], indices: Ints) -> Sequence[T]:
        numbers = indices.data
        if isinstance(self.calls, Lazy):
            return Lazy(len(numbers), lambda index: table[numbers[index]])
        return list(map(table.__getitem__, numbers))

    def by_call(self, describe: Callable[[OpInfo], Any], dtype: type) -> NDArray[Any]:
        return _spread(self.distinct_ops, self.columns.signature, describe, dtype)

    def by_value(self, describe: Callable[[Element], Any], dtype: type) -> NDArray[Any]:
        return _spread(self.distinct_elements, self.columns.spec, describe, dtype)

    @cached_property
    def derived(self) -> dict[object, Any]:
        """The results of `structural` functions."""
        c, known = self.columns, self._catalogue
        structure = [
            *(self.by_call(lambda op: op.form, np.int64), c.phase, c.module, c.scope, c.place),
            *(c.forward, c.flags, c.inputs.items, c.outputs.items, c.spec, c.origin, *c.sources),
            c.fingerprint_length > 0,
        ]
        if not (known.structure and all(map(np.array_equal, structure, known.structure))):
            known.structure, known.derived = [] if isinstance(self.calls, Lazy) else structure, {}
        return known.derived

    @cached_property
    @structural
    def by_kind(self) -> list[Sequence[int]]:
        """The calls of each Kind."""
        of_calls = self.by_call(lambda op: op.kind, np.int8)
        return [self.as_sequence(np.flatnonzero(of_calls == kind)) for kind in Kind]

    def calls_where(self, is_wanted: Callable[[OpInfo], Any]) -> Sequence[int]:
        return self.as_sequence(np.flatnonzero(self.by_call(lambda op: bool(is_wanted(op)), bool)))

    def as_sequence(self, numbers: Ints) -> Sequence[int]:
        """Python's integers are quicker, and nine times as large."""
        found: Any = numbers.astype(np.int32).data
        return found if isinstance(self.calls, Lazy) else list(found)

    @cached_property
    def counted_kind(self) -> Kind:
        """What a verdict's coverage counts as a call."""
        return next((k for k in (kinds.OPERATOR, kinds.EXIT) if self.by_kind[k]), kinds.SAVED)

    @cached_property
    @structural
    def counted_calls(self) -> Sequence[int]:
        kind = self.counted_kind
        return self.calls_where(lambda op: op.kind == kind and not op.is_copy)

    @cached_property
    def has_final_state(self) -> bool:
        """A step that an exception ended lists gradients that are not yet complete, or clipped."""
        return self.step.end is not None or self.step.is_dump or bool(self.by_kind[kinds.OPTIMIZER])

    @cached_property
    def says_what_learns(self) -> bool:
        """Dumps of MindSpore have gradients, but mark no tensor as needing one."""
        may_be_silent = self.by_kind[kinds.GRADIENT] or self.step.is_dump
        return not may_be_silent or any(
            op.signature.requires_grad for op in self.distinct_ops.values()
        )

    def is_final_state(self, call: int) -> bool:
        is_state = self.ops[call].kind in kinds.LISTINGS
        return is_state and self.calls[call].phase != phases.PARAMETER

    @cached_property
    @structural
    def has_backward(self) -> bool:
        return bool(((self.columns.phase == phases.BACKWARD) & (self.columns.flags == 0)).any())

    @cached_property
    @structural
    def backward_passes(self) -> int:
        starts = self.by_call(lambda op: op.name == "ones_like", bool)
        return int((starts & (self.columns.module == NONE)).sum())

    @cached_property
    def dtypes(self) -> set[str]:
        return {element.dtype for element in self.distinct_elements.values()}

    @cached_property
    def coarsest_roundoff(self) -> float:
        return max(map(roundoff, self.dtypes), default=0.0)

    @cached_property
    def tf32_roundoff(self) -> float:
        """Zero unless its device may have computed some of its fp32 with fewer bits."""
        switches = self.step.end.reduced_precision if self.step.end else ()
        devices = {element.device for element in self.distinct_elements.values()} - {"cpu"}
        names = {op.name for op in self.distinct_ops.values() if op.kind == Kind.OPERATOR}
        names = names or {"mm", "convolution", "rnn"}  # modules' edges do not show what ran
        reduced = (is_reduced(name, device, switches) for name in names for device in devices)
        return TF32_ROUNDOFF * any(reduced)

    def has_nonfinite(self, value: int) -> bool:
        stored = self.stored_fingerprint(value)
        return bool(stored) and has_nonfinite(stored)

    def fingerprint(self, value: int) -> Fingerprint:
        try:
            return decode(self.stored_fingerprint(value))
        except ValueError as error:
            raise TrainprobeError(
                f"step {self.step.number} of rank {self.step.rank} holds a {error}. Record again."
            ) from None

    def statistics(self, value: int) -> tuple[float, float, float] | None:
        """A value's norm without mask fills, its minimum and its maximum, if they were recorded."""
        stored = self.stored_fingerprint(value)
        return norm_and_range(stored) if stored else None

    @cached_property
    def hash_column(self) -> NDArray[np.uint64]:
        """Garbage where a value has no fingerprint."""
        return fingerprint_tables.hashes(self.columns)

    @cached_property
    def is_plain(self) -> Mask:
        """Which values are finite floats of ordinary size, none of them a mask fill."""
        return fingerprint_tables.are_plain(self.columns)

    @cached_property
    def hash_set(self) -> frozenset[bytes]:
        return frozenset(self.hashes)

    @cached_property
    @structural
    def producers(self) -> Sequence[int]:
        """For each value, the call that computed it, or NONE."""
        return self.as_sequence(self.columns.producers())

    def original(self, value: int) -> int:
        """The value before any views, copies and casts.

        On a device, a second look at a tensor is a new value even if it finds the same bits.
        """
        while self.producers[value := self.copied_from(value)] == NONE:
            record = self.values[value]
            if record.origin != Origin.REFRESHED or not (record.sources and record.fingerprint):
                break
            if record.fingerprint != self.stored_fingerprint(record.sources[0]):
                break
            value = record.sources[0]
        return value

    def copied_from(self, value: int) -> int:
        """The same by the step's structure alone."""
        while (call := self.producers[value]) != NONE and self.ops[call].is_copy:
            if not (parents := self.parents(value)):
                break
            value = parents[0]
        return value

    @cached_property
    @structural
    def weights(self) -> list[int]:
        """The calls that list the weights as the step begins."""
        listed = self.by_kind[kinds.PARAMETER]
        return [index for index in listed if self.calls[index].phase == phases.PARAMETER]

    @cached_property
    @structural
    def weight_values(self) -> frozenset[int]:
        return frozenset(self.calls[index].inputs[0] for index in self.by_kind[kinds.PARAMETER])

    @cached_property
    @structural
    def last_listings(self) -> dict[tuple[int, str], int]:
        """The last call that lists each weight, by its module and name."""
        return {(self.calls[i].module, self.ops[i].name): i for i in self.by_kind[kinds.PARAMETER]}

    def qualified_name(self, call: int) -> str:
        """Of the tensor that a call lists, as in `named_parameters()`."""
        path = self.step.module_path(call)
        return f"{path}.{self.ops[call].name}" if path else self.ops[call].name

    def results(self, index: int) -> dict[str, int]:
        """What an operator returns or any other call looks at, by name. A copy has none."""
        call, op = self.calls[index], self.ops[index]
        if op.kind != kinds.OPERATOR:
            return dict(zip(op.signature.inputs, call.inputs, strict=True))
        return {} if op.is_copy else dict(zip(op.signature.outputs, call.outputs, strict=True))

    def ancestors(self, value: int) -> bytearray:
        """Marks a value and all that it was made from."""
        marks = bytearray(len(self.values))
        marks[value] = True
        return self.ancestor_marks(marks)

    def parents(self, value: int) -> list[int]:
        """The values that this one was made from."""
        call = self.producers[value]
        if call == NONE:
            return list(self.values[value].sources)
        record, op = self.calls[call], self.ops[call]
        item = op.items[0] if len(op.items) == 1 else op.item_of[record.outputs.index(value)]
        return [record.inputs[slot] for slot, _ in item.inputs]

    def inherited_marks(self, marks: bytearray) -> bytearray:
        """Extend marks on values to everything that was made from them."""
        for value, call in enumerate(self.producers):
            if not marks[value]:
                parents = self.values[value].sources if call == NONE else self.calls[call].inputs
                for parent in parents:
                    if marks[parent]:
                        marks[value] = True
                        break
        return marks

    def ancestor_marks(self, marks: bytearray) -> bytearray:
        """Extend marks on values to everything that they were made from."""
        for value in range(len(marks) - 1, -1, -1):
            if marks[value]:
                for parent in self.parents(value):
                    marks[parent] = True
        return marks

    @cached_property
    @structural
    def from_model(self) -> bytearray:
        """Which values depend on a model. Where no model is known, all do."""
        marks = bytearray(len(self.values))
        for call, op in zip(self.calls, self.ops, strict=True):
            if op.kind in (kinds.EXIT, kinds.PARAMETER):
                for value in call.inputs:
                    marks[value] = True
        return self.inherited_marks(marks) if any(marks) else bytearray([True]) * len(marks)

    @cached_property
    @structural
    def from_data(self) -> bytearray:
        """Which values depend on a model or its inputs, unlike a mask that is made of constants."""
        marks = bytearray(self.from_model)
        for index in self.by_kind[kinds.ENTER]:
            for value in self.calls[index].inputs:
                marks[value] = True
        return self.inherited_marks(marks)

    @cached_property
    @structural
    def updated_weights(self) -> frozenset[int]:
        """Their values as an optimizer left them."""
        calls = (self.calls[index] for index in self.by_kind[kinds.PARAMETER])
        return frozenset(
            call.inputs[0]
            for call in calls
            if call.phase == phases.OPTIMIZER and call.place != NONE
        )

    @cached_property
    @structural
    def used(self) -> bytearray:
        """Which values a later call computes with, directly or through views and copies."""
        inputs, producers = self.columns.inputs, np.asarray(self.producers, np.int32)
        is_copy = self.by_call(lambda op: op.is_copy, bool)
        reads_all = self.by_call(lambda op: len(op.read) == len(op.signature.inputs), bool)
        readers = self.by_call(lambda op: op.kind == kinds.GRADIENT, bool)
        readers |= (self.columns.outputs.lengths() > 0) & ~is_copy
        is_read = np.zeros(len(self.values), bool)
        is_read[inputs.items[(readers & reads_all)[inputs.owners()]]] = True
        marks = bytearray(is_read)
        for index in np.flatnonzero(readers & ~reads_all).data:
            for slot in self.ops[index].read:
                marks[self.calls[index].inputs[slot]] = True
        is_handed_on = np.append(is_copy, False)[producers] | (self.columns.sources.lengths() > 0)
        for value in np.flatnonzero(is_handed_on)[::-1].data:
            if marks[value] and (producers[value] == NONE or is_copy[producers[value]]):
                for parent in self.parents(value):
                    marks[parent] = True
        return marks

    @cached_property
    @structural
    def working_dtype(self) -> str:
        return chosen_dtype(self)

    @cached_property
    def updates_by_hand(self) -> bool:
        is_listed = self.by_kind[kinds.OPTIMIZER] or self.step.is_dump
        return not is_listed and self.has_update_operators

    @cached_property
    @structural
    def has_update_operators(self) -> bool:
        operators = np.asarray(self.by_kind[kinds.OPERATOR], np.int32)
        return bool((self.columns.phase[operators] == phases.OPTIMIZER).any())

    @cached_property
    def is_widened(self) -> bool:
        """Whether operators may have read more bits of their inputs than were recorded."""
        return any(note.topic == "widened" for note in self.step.notes)

    @cached_property
    def is_compiled(self) -> bool:
        return any(note.topic == "compiled" for note in self.step.notes)

    def is_from_compiled(self, value: int, reader: int) -> bool:
        """Whether a value that no recorded call made is best put down to compiled code."""
        if not self.is_compiled or self.producers[value] != NONE:
            return False
        origin, phase = self.values[value].origin, self.calls[reader].phase
        if phase < phases.FORWARD or self.displaced(value) != NONE:
            return False
        if self.ops[reader].kind != kinds.OPERATOR or origin == Origin.UNRECORDED:
            return True
        return phase > phases.FORWARD and self.elements[value].is_float

    def displaced(self, value: int) -> int:
        """The run's own value, if this one was lent by another run to take its place."""
        record = self.values[value]
        if record.origin != Origin.EXTERNAL or len(record.sources) != 1:
            return NONE
        # Memory from outside that has been written in part has that write as its source.
        (own,) = record.sources
        return own if self.elements[own].size == self.elements[value].size else NONE

    def in_optimizer(self, index: int) -> bool:
        """Whether a call lies between an optimizer's start and the listing of its new weights."""
        starts, weights = self.by_kind[kinds.OPTIMIZER], self.by_kind[kinds.PARAMETER]
        start, weight = bisect_left(starts, index), bisect_left(weights, index)
        return self.updates_by_hand or (
            start > 0 and (not weight or weights[weight - 1] < starts[start - 1])
        )

    def is_garbage(self, value: int) -> bool:
        return self.values[value].origin == _UNINITIALISED

    def encloses(self, scope: int, call: int) -> bool:
        while call != NONE and call != scope:
            call = self.calls[call].scope
        return call == scope


def _spread(
    table: dict[int, T], indices: Ints, describe: Callable[[T], Any], dtype: type
) -> NDArray[Any]:
    described: NDArray[Any] = np.zeros(max(table, default=0) + 1, dtype)
    described[list(table)] = list(map(describe, table.values()))
    return described[indices]
