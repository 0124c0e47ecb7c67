"""Turns a call of a stored MindSpore run into one that can be run again."""

from trainprobe.replay import recorded, standards
from trainprobe.replay.invocation import CannotRunError, Invocation
from trainprobe.replay.mindspore.internals import is_generated
from trainprobe.replay.mindspore.launches import BACKWARD, backward_of, dropout_backward
from trainprobe.schema.dtypes import is_discrete, numpy_dtype
from trainprobe.schema.records import NONE
from trainprobe.schema.run import Step

_HIDDEN = "MindSpore does not show this backward kernel"


def rebuild(step: Step, index: int) -> tuple[Invocation, str]:
    """The call, and where its inputs come from."""
    signature, forward = step.signature(index), step.calls[index].forward
    # SoftmaxBackward is a kernel, and also the name of a node of autograd.
    is_kernel = is_generated(signature.overload) and signature.outputs != ("out0",)
    if is_kernel or not signature.overload.endswith(BACKWARD):
        return _as_cast(step, index)
    if forward == NONE or step.signature(forward).overload + BACKWARD != signature.overload:
        raise CannotRunError(_HIDDEN)
    if "grad_output1" in signature.inputs or not signature.inputs:
        raise CannotRunError(_HIDDEN)
    (own, first), (call, second) = recorded.rebuild(step, index), _as_cast(step, forward)
    if signature.overload == "DropoutBackward" and "mask" in signature.inputs:
        return dropout_backward(call, own.inputs[0], own.inputs[1], signature), first
    takes_lists = any("[" in name for name in call.signature.inputs)
    if standards.exemption(call.signature) or takes_lists:
        raise CannotRunError(_HIDDEN)
    whole = backward_of(call, own.inputs[0], signature)
    return whole, first if first == second else recorded.GENERATED


def _as_cast(step: Step, index: int) -> tuple[Invocation, str]:
    """Under `to_float` and `amp`, inputs are cast only after a dispatch mode has seen them."""
    call, inputs = recorded.rebuild(step, index)
    signature, outputs = call.signature, step.calls[index].outputs
    floats = {slot: each.array for slot, each in call.inputs.items() if each.is_float}
    if (
        not (floats and outputs)
        or signature.arguments.get("dtype")
        or not standards.is_stock(signature)
    ):
        return call, inputs
    dtype = step.spec(outputs[0]).dtype
    is_mixed = "norm" in signature.name and floats[min(floats)].dtype.name == dtype
    is_complex = any(array.dtype.kind == "c" for array in floats.values())
    if is_discrete(dtype) or is_mixed or is_complex or signature.name.endswith("_"):
        return call, inputs
    return call.with_arrays({s: x.astype(numpy_dtype(dtype)) for s, x in floats.items()}), inputs
