"""Reads a recorded signature back as what the kernel was given."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from trainprobe.operators.mindspore import CODES, operator_of
from trainprobe.replay.invocation import CannotRunError, Input, Invocation
from trainprobe.schema.records import Signature

BACKWARD, GRADIENT = "Backward", "incoming_gradient"
_SETTINGS = ("Stack", "dim"), ("Tril", "diagonal")  # the primitive's, and not its call's
_RENAMED = {"dim": "axis", "ord": "p"}


@dataclass(frozen=True)
class Launch:
    """Values are written as in a Signature."""

    kernel: str
    given: list[Any]
    attributes: dict[str, Any]  # what its primitive was made with
    custom: str  # the function of an `ops.Custom`
    is_backward: bool  # what is run is the kernel's backward, from the input GRADIENT


def launch_of(signature: Signature) -> Launch:
    rest = dict(signature.arguments)
    is_backward = rest.pop(GRADIENT, None) is not None
    operator = operator_of(signature.overload.removesuffix(BACKWARD * is_backward))
    names = itertools.takewhile(rest.__contains__, map(operator.parameter, itertools.count()))
    given = {name: rest.pop(name) for name in names if (operator.kernel, name) not in _SETTINGS}
    for name, meanings in CODES.items():
        if given.get(name) in meanings:
            given[name] = meanings.index(given[name])
    attributes = {_RENAMED.get(k, k): v for k, v in rest.items() if k not in operator.implied}
    custom = str(attributes.pop("func_name", "")) if operator.kernel == "Custom" else ""
    return Launch(operator.kernel, list(given.values()), attributes, custom, is_backward)


def backward_of(forward: Invocation, gradient: Input, like: Signature) -> Invocation:
    """MindSpore shows no backward kernel's arguments, so it is known by its forward call."""
    own, slot = forward.signature, len(forward.signature.inputs)
    signature = msgspec.structs.replace(
        like,
        overload=own.overload + BACKWARD,
        arguments={**own.arguments, GRADIENT: {"tensor": slot}},
        inputs=(*own.inputs, GRADIENT),
    )
    return replace(forward, signature=signature, inputs={**forward.inputs, slot: gradient})


def dropout_backward(
    forward: Invocation, gradient: Input, mask: Input, like: Signature
) -> Invocation:
    """Running its forward call again would draw another mask."""
    arguments = {"input0": {"tensor": 0}, "input1": {"tensor": 1}}
    signature = msgspec.structs.replace(
        like,
        overload="DropoutGrad",
        arguments={**arguments, "keep_prob": 1 - forward.signature.arguments["p"]},
        inputs=tuple(arguments),
    )
    return replace(forward, signature=signature, inputs={0: gradient, 1: mask})


def restored(value: Any, tensors: Mapping[int, Any], symbol: Callable[[str], Any]) -> Any:
    if isinstance(value, list):
        return tuple(restored(item, tensors, symbol) for item in value)
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "symbol":
        return symbol(content)
    raise CannotRunError(f"it takes an argument that is not recorded ({content})")
