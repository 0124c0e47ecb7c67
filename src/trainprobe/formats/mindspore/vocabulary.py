"""Gives a kernel's call the signature that a recording of it would have."""

from trainprobe.formats.mindspore.dataflow import Operation
from trainprobe.operators.mindspore import SCRATCH, Operator, operator_of
from trainprobe.schema.records import GRAD_ENABLED, Kind, Signature

Values = tuple[int, ...]


def signature_of(operation: Operation) -> tuple[Signature, Values, Values]:
    """With the values of its inputs and outputs."""
    operator = operator_of(operation.kernel.operator)
    names = _names(operator, operation)
    scalars = {names[slot]: value for slot, value in operation.scalars.items()}
    slots = sorted(operation.inputs, key=lambda slot: names[slot] != "grad_output")
    count = len(operation.kernel.outputs)
    results = {operator.result(slot, count): value for slot, value in operation.outputs.items()}
    results.pop(SCRATCH, None)
    results |= {names[slot]: value for slot, value in operation.written.items()}
    unread = (i for i, slot in enumerate(slots) if names[slot] in operator.unread)
    signature = Signature(
        Kind.OPERATOR, operator.name, operator.kernel, operator.arguments((), scalars),
        tuple(names[slot] for slot in slots), tuple(results), operator.traits | GRAD_ENABLED,
        written=tuple(slots.index(slot) for slot in operation.written if slot in slots),
        unread=tuple(unread),
    )  # fmt: skip
    return signature, tuple(operation.inputs[slot] for slot in slots), tuple(results.values())


def _names(operator: Operator, operation: Operation) -> dict[int, str]:
    """In a graph, each tensor of a list is an operand of its own."""
    slots = {*operation.inputs, *operation.scalars, *operation.written}
    if operator.parameters[:1] != ("tensors",):
        return {slot: operator.parameter(slot) for slot in slots}
    last = max(slots, default=0)
    is_dim = last in operation.scalars and "dim" in operator.parameters
    return {slot: "dim" if is_dim and slot == last else f"tensors[{slot}]" for slot in slots}
