"""Turns one graph's kernels into operations on values, in an order that does not vary."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trainprobe.formats.mindspore.dumped import PARAMETER, Kernel, find_nodes, flat_name
from trainprobe.formats.mindspore.ir import Ir, Node, Operand, Parameter
from trainprobe.formats.mindspore.placing import Placed, is_update, place_by_name
from trainprobe.formats.mindspore.values import Values
from trainprobe.formats.msprobe.tensors import Tensor
from trainprobe.operators.mindspore import operator_of
from trainprobe.schema.dtypes import is_discrete
from trainprobe.schema.records import NONE, Origin, Phase

_LITERALS: dict[str, Callable[[str], Any]] = {
    "Bool": lambda text: bool(int(text)), "I32": int, "I64": int, "F32": float, "F64": float,
}  # fmt: skip


@dataclass(eq=False)
class Operation:
    kernel: Kernel
    placed: Placed
    inputs: dict[int, int] = field(default_factory=dict)  # values, by slot
    scalars: dict[int, Any] = field(default_factory=dict)
    outputs: dict[int, int] = field(default_factory=dict)
    written: dict[int, int] = field(default_factory=dict)  # by the input's slot: its new value
    weights: dict[int, str] = field(default_factory=dict)  # by slot


class Dataflow:
    def __init__(
        self, values: Values, ir: Ir, placed: dict[Node, Placed], weight_origin: Origin
    ) -> None:
        self._values, self._ir, self._placed = values, ir, placed
        self._weight_origin = weight_origin
        self._latest: dict[Operand, int] = {}
        self._needed = {*ir.results(), *(x for each in placed.values() for x in each.operands)}
        self._after: dict[str, Kernel] = {}  # each parameter as the graph left it
        self.operations: list[Operation] = []
        self.data: dict[str, int] = {}  # the graph's inputs
        self.weights: dict[str, int] = {}  # as they were first read

    def add(self, kernels: list[Kernel], taken: Counter[str]) -> None:
        self._after = {each.name: each for each in kernels if each.operator == PARAMETER}
        kernels = [each for each in kernels if each.operator != PARAMETER]
        nodes = find_nodes({each.name for each in kernels}, self._ir, taken)
        for kernel in kernels:
            kernel.node = nodes.get(kernel.name)
            placed = self._placed.get(kernel.node) if kernel.node else None
            self.operations.append(Operation(kernel, placed or place_by_name(kernel)))
        # Independent kernels run in any order. Only branches and loops need the clock's.
        if len(nodes) == len(kernels) and self._ir.subgraphs == 1:
            self.operations.sort(key=lambda each: nodes[each.kernel.name].index)
        self.operations.sort(key=lambda each: each.placed.phase)
        for operation in self.operations:
            self._read(operation)
            self._write(operation)

    def results(self) -> list[int]:
        """What forward made of what the graph returns."""
        forward = [each for each in self.operations if each.placed.phase == Phase.FORWARD]
        made = {value for each in forward for value in each.outputs.values()}
        returned = (self._latest.get(each, NONE) for each in self._ir.results())
        if self._ir.is_whole and self._ir.subgraphs == 1:
            return [value for value in returned if value in made]
        return list(forward[-1].outputs.values())[:1] if forward else []

    def _written_slots(self, operation: Operation) -> list[int]:
        kernel, operands = operation.kernel, operation.placed.operands
        known = operator_of(kernel.operator)
        if known.parameters or not is_update(kernel.operator):
            return [
                slot for slot in sorted(kernel.inputs) if known.parameter(slot) in known.written
            ]
        slots, first = [], self._values.describe(kernel.inputs.get(0))
        for slot, dumped in sorted(kernel.inputs.items()):
            tensor = self._values.describe(dumped)
            is_state = slot < len(operands) and isinstance(operands[slot], Parameter)
            is_state = is_state and not kernel.operator.startswith("Assign")
            if tensor and first and (not slot or (is_state and tensor.shape == first.shape)):
                slots.append(slot)
        return slots

    def _read(self, operation: Operation) -> None:
        """Inputs are dumped after the kernel has run, so those that it writes show the result."""
        kernel, operands, values = operation.kernel, operation.placed.operands, self._values
        operation.written = dict.fromkeys(self._written_slots(operation), NONE)
        for slot in sorted({*kernel.inputs, *range(len(operands))}):
            operand = operands[slot] if slot < len(operands) else None
            dumped, known = kernel.inputs.get(slot), self._latest.get(operand or "", NONE)
            tensor = values.describe(dumped)
            if isinstance(operand, Parameter):
                known = self._parameter(operation, slot, operand, tensor)
            elif tensor and slot in operation.written:
                known = values.add_unknown(tensor, self._weight_origin)
            elif tensor and dumped and dumped.number is not None and _is_constant(operand, tensor):
                operation.scalars[slot] = _scalar(dumped.number, tensor.dtype)
            elif tensor and isinstance(operand, str):
                known = values.add(tensor, Origin.EXTERNAL)
            elif tensor:
                known = values.read(tensor, known, Origin.UNRECORDED)
            elif isinstance(operand, str) and "Monad" not in operand and len(operand) < 200:
                operation.scalars[slot] = _literal(operand)
            if known != NONE:
                operation.inputs[slot] = known

    def _parameter(
        self, operation: Operation, slot: int, parameter: Parameter, tensor: Tensor | None
    ) -> int:
        values, known = self._values, self._latest.get(parameter, NONE)
        origin = self._weight_origin if parameter.is_weight else Origin.EXTERNAL
        if tensor is None and known == NONE and not parameter.is_weight:
            after = self._after.get(flat_name(parameter.name))
            tensor = values.describe(after.outputs.get(0)) if after else None
        if parameter.is_weight:
            operation.weights[slot] = parameter.name
        if tensor is None:
            # Without this, the kernel would seem to make its result from nothing.
            like = values.describe(operation.kernel.outputs.get(0))
            is_absent = known == NONE and like is not None and not parameter.is_weight
            return values.add_unknown(like, Origin.UNRECORDED) if like and is_absent else known
        if slot in operation.written:
            # An unknown input would excuse any result, so running statistics go without.
            if known == NONE and is_update(operation.kernel.operator):
                known = values.add_unknown(tensor, origin)
        elif known != NONE:
            known = values.read(tensor, known, Origin.UNRECORDED)
        else:
            known = values.add(tensor, origin)
            (self.weights if parameter.is_weight else self.data)[parameter.name] = known
        self._latest[parameter] = known
        return known

    def _write(self, operation: Operation) -> None:
        kernel, operands, values = operation.kernel, operation.placed.operands, self._values
        node = kernel.node
        for slot, dumped in [] if is_update(kernel.operator) else sorted(kernel.outputs.items()):
            # A spare output that nothing reads may be memory that was never written.
            is_spare = slot and node and self._ir.is_whole and (node, slot) not in self._needed
            if not is_spare and (tensor := values.describe(dumped)):
                operation.outputs[slot] = value = values.add(tensor, Origin.COMPUTED)
                if node:
                    self._latest[node, slot] = value
        for slot in list(operation.written):
            if (tensor := values.describe(kernel.inputs[slot])) is None:
                del operation.written[slot]
                continue
            operation.written[slot] = value = values.add(tensor, Origin.COMPUTED)
            if slot < len(operands):
                self._latest[operands[slot]] = value
            if node and not slot:
                self._latest[node, 0] = value


def _is_constant(operand: Operand | None, tensor: Tensor) -> bool:
    """Without the IR, a float may be another kernel's result, and so differ by rounding."""
    return is_discrete(tensor.dtype) if operand is None else isinstance(operand, str)


def _scalar(number: float, dtype: str) -> Any:
    if dtype == "bool":
        return bool(number)
    return int(number) if is_discrete(dtype) and abs(number) < 2**63 else number


def _literal(text: str) -> Any:
    """A constant that was not dumped, such as the axes `(I64(0), I64(1))`."""
    items = text.removeprefix("(").removesuffix(")").split(", ") if text[:1] == "(" else None
    if items is not None:
        return [_literal(item) if item[:1] != "(" else item for item in items if item]
    kind, _, inner = text.removesuffix(")").partition("(")
    with suppress(KeyError, ValueError):
        return _LITERALS[kind](inner)
    return None if text == "None" else text
