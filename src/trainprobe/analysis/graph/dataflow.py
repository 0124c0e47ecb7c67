"""One step of one run as a dataflow graph."""

import gc
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from trainprobe import operators
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.op_info import Role
from trainprobe.numerics.fingerprint import Fingerprint, decode, has_nonfinite
from trainprobe.schema.dtypes import float_format, roundoff
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE, Kind, Origin, Spec
from trainprobe.schema.run import Step

CONVOLUTIONS = operators.names_with(operators.Role.CONVOLUTION)
MATRIX_PRODUCTS = operators.names_with(operators.Role.MATRIX_PRODUCT)

_UNINITIALISED = Origin.UNINITIALISED  # looking up an enum's member is slow
# Autocast on a CPU leaves products with a vector in fp32, and a spectral norm has many.
_HEAVY = (MATRIX_PRODUCTS | CONVOLUTIONS) - {"mv", "dot"}


@contextmanager
def collection_paused() -> Iterator[None]:
    """Graphs are millions of small objects with no cycles, which the collector would rescan."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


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
    """Roles and elements of one process's tables, shared by its steps."""

    def __init__(self) -> None:
        self.roles: dict[int, Role] = {}
        self.elements: dict[int, Element] = {}


class Graph:
    def __init__(self, step: Step, catalogue: Catalogue) -> None:
        self.step, self.calls, self.values = step, step.calls, step.values
        roles, elements = catalogue.roles, catalogue.elements
        if len(roles) + len(elements) > 100_000:  # scalars that change with every step
            roles.clear()
            elements.clear()
        for index in {call.signature for call in step.calls} - roles.keys():
            roles[index] = Role(step.tables.signatures[index])
        for index in {value.spec for value in step.values} - elements.keys():
            elements[index] = Element(step.tables.specs[index])
        self.roles = [roles[call.signature] for call in step.calls]
        self.elements = [elements[value.spec] for value in step.values]
        self.hashes = [value.fingerprint[:8] for value in step.values]

    @cached_property
    def by_kind(self) -> list[list[int]]:
        """The calls of each Kind."""
        calls: list[list[int]] = [[] for _ in Kind]
        for index, role in enumerate(self.roles):
            calls[role.kind].append(index)
        return calls

    @cached_property
    def counted_kind(self) -> Kind:
        """What a verdict's coverage counts as a call."""
        return next((k for k in (kinds.OPERATOR, kinds.EXIT) if self.by_kind[k]), kinds.SAVED)

    @cached_property
    def has_final_state(self) -> bool:
        """A step that an exception ended lists gradients that are not yet complete, or clipped."""
        return self.step.end is not None or self.step.is_dump or bool(self.by_kind[kinds.OPTIMIZER])

    @cached_property
    def says_what_learns(self) -> bool:
        """Dumps of MindSpore have gradients, but mark no tensor as needing one."""
        may_be_silent = self.by_kind[kinds.GRADIENT] or self.step.is_dump
        return not may_be_silent or any(r.signature.requires_grad for r in self.roles)

    def is_final_state(self, call: int) -> bool:
        is_state = self.roles[call].kind in kinds.LISTINGS
        return is_state and self.calls[call].phase != phases.PARAMETER

    @cached_property
    def has_backward(self) -> bool:
        return any(call.phase == phases.BACKWARD and not call.flags for call in self.calls)

    @cached_property
    def backward_passes(self) -> int:
        calls = zip(self.calls, self.roles, strict=True)
        return sum(role.name == "ones_like" and call.module == NONE for call, role in calls)

    @cached_property
    def dtypes(self) -> set[str]:
        return {element.dtype for element in set(self.elements)}

    @cached_property
    def coarsest_roundoff(self) -> float:
        return max(map(roundoff, self.dtypes), default=0.0)

    def has_nonfinite(self, value: int) -> bool:
        return bool(self.hashes[value]) and has_nonfinite(self.values[value].fingerprint)

    def fingerprint(self, value: int) -> Fingerprint:
        try:
            return decode(self.values[value].fingerprint)
        except ValueError as error:
            raise TrainprobeError(
                f"step {self.step.number} of rank {self.step.rank} holds a {error}. Record again."
            ) from None

    @cached_property
    def producers(self) -> list[int]:
        return self.step.producers()

    def parents(self, value: int) -> list[int]:
        """The values that this one was made from."""
        call = self.producers[value]
        if call == NONE:
            return list(self.values[value].sources)
        record, role = self.calls[call], self.roles[call]
        lane = role.lanes[0] if len(role.lanes) == 1 else role.lane_of[record.outputs.index(value)]
        return [record.inputs[slot] for slot, _ in lane.inputs]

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
    def from_model(self) -> bytearray:
        """Which values depend on a model. Where no model is known, all do."""
        marks = bytearray(len(self.values))
        for call, role in zip(self.calls, self.roles, strict=True):
            if role.kind in (kinds.EXIT, kinds.PARAMETER):
                for value in call.inputs:
                    marks[value] = True
        return self.inherited_marks(marks) if any(marks) else bytearray([True]) * len(marks)

    @cached_property
    def from_data(self) -> bytearray:
        """Which values depend on a model or its inputs, unlike a mask that is made of constants."""
        marks = bytearray(self.from_model)
        for index in self.by_kind[kinds.ENTER]:
            for value in self.calls[index].inputs:
                marks[value] = True
        return self.inherited_marks(marks)

    @cached_property
    def updated_weights(self) -> frozenset[int]:
        """Their values as an optimizer left them."""
        calls = (self.calls[index] for index in self.by_kind[kinds.PARAMETER])
        return frozenset(
            call.inputs[0]
            for call in calls
            if call.phase == phases.OPTIMIZER and call.place != NONE
        )

    @cached_property
    def used(self) -> bytearray:
        """Which values a later call computes with, directly or through views and copies."""
        marks, producers = bytearray(len(self.values)), self.producers
        for call, role in zip(self.calls, self.roles, strict=True):
            if role.kind == kinds.GRADIENT:
                marks[call.inputs[0]] = True
            elif role.kind == kinds.OPERATOR and not role.is_copy and call.outputs:
                for slot in role.read:
                    marks[call.inputs[slot]] = True
        for value in range(len(marks) - 1, -1, -1):
            if marks[value] and ((maker := producers[value]) == NONE or self.roles[maker].is_copy):
                for parent in self.parents(value):
                    marks[parent] = True
        return marks

    @cached_property
    def working_type(self) -> str:
        """The type of most matrix products in forward: the precision that was chosen. Where
        forward was not recorded, a later phase stands in for it."""
        found = map(self._usual_type, (phases.FORWARD, phases.BACKWARD, phases.OPTIMIZER))
        return next(filter(None, found), "float32")

    def _usual_type(self, phase: int) -> str:
        heavy: Counter[str] = Counter()
        others: Counter[str] = Counter()
        computing = kinds.OPERATOR, kinds.EXIT, self.counted_kind
        for call, role in zip(self.calls, self.roles, strict=True):
            if call.phase == phase and role.kind in computing:
                for value in (call.outputs or call.inputs)[:1]:
                    if self.elements[value].is_float and not role.is_copy:
                        (heavy if role.name in _HEAVY else others)[self.elements[value].dtype] += 1
        counts = heavy or others
        # Where only modules are seen, autocast shows in the third or so that multiply matrices.
        needed = counts.total() / (2 if heavy else 4)
        for dtype in sorted(counts, key=roundoff, reverse=True):
            needed -= counts[dtype]
            if needed < 0:
                return dtype
        return ""

    @cached_property
    def updates_by_hand(self) -> bool:
        operators = (self.calls[index] for index in self.by_kind[kinds.OPERATOR])
        return not (self.by_kind[kinds.OPTIMIZER] or self.step.is_dump) and any(
            c.phase == phases.OPTIMIZER for c in operators
        )

    @cached_property
    def is_accelerated(self) -> bool:
        return any(element.device != "cpu" for element in self.elements)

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
        if self.roles[reader].kind != kinds.OPERATOR or origin == Origin.UNRECORDED:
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
