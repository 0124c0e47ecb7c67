"""One operator call with its own copy of its inputs, and what can run it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from trainprobe.operators import Op, lookup, short_name
from trainprobe.schema.dtypes import is_discrete
from trainprobe.schema.records import NONE, Signature

Array = NDArray[Any]
Results = dict[str, Array]  # what is written in place goes by its argument's name


class CannotRunError(Exception):
    """The message says why, as the reason for leaving a call unchecked."""

    result = "unchecked"


class DrawsError(CannotRunError):
    """A custom operator has turned out to be random."""

    result = "exempt"


@dataclass(frozen=True)
class Input:
    array: Array  # contiguous, and never written
    strides: tuple[int, ...] | None  # None: contiguous
    device: str

    @property
    def is_float(self) -> bool:
        return not is_discrete(self.array.dtype.name)


@dataclass(frozen=True)
class Invocation:
    signature: Signature
    inputs: Mapping[int, Input]  # by slot
    device: str
    lane: int = NONE  # which item this is, of a call over lists
    reduced_precision: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return short_name(self.signature.name)

    @property
    def op(self) -> Op:
        return lookup(self.name)

    def floats(self) -> dict[int, Array]:
        """The floating inputs that are read."""
        return {
            slot: each.array
            for slot, each in self.inputs.items()
            if each.is_float and each.array.size and slot not in self.signature.unread
        }

    def tensor(self, argument: str) -> Array | None:
        value = self.signature.arguments.get(argument)
        is_tensor = isinstance(value, dict) and "tensor" in value
        return self.inputs[value["tensor"]].array if is_tensor and value else None

    def with_arrays(self, arrays: Mapping[int, Array]) -> "Invocation":
        changed = {
            slot: replace(self.inputs[slot], array=np.asarray(a)) for slot, a in arrays.items()
        }
        return replace(self, inputs={**self.inputs, **changed})

    def with_scalars(self, change: Callable[[Any], Any]) -> "Invocation":
        def visit(value: Any) -> Any:
            return value if isinstance(value, dict) else change(value)

        return self.with_arguments(map_arguments(visit, self.signature))

    def with_arguments(self, arguments: dict[str, Any]) -> "Invocation":
        return replace(self, signature=msgspec.structs.replace(self.signature, arguments=arguments))

    def on(self, device: str) -> "Invocation":
        """What the call kept on the host, such as a step count, stays there."""
        moved = {
            slot: replace(each, device=device)
            for slot, each in self.inputs.items()
            if each.device == self.device
        }
        return replace(self, inputs={**self.inputs, **moved}, device=device)

    def lanes(self) -> Iterator["Invocation"]:
        """A call over lists is judged item by item, so that memory follows one tensor."""
        first = next(iter(self.signature.arguments.values()), None)
        over_lists = self.signature.name.startswith(("aten._foreach_", "aten._fused_"))
        if not (over_lists and isinstance(first, list)):
            yield self
            return
        if self.tensor("scalars") is not None:  # one tensor holds a scalar for each item
            yield self
            return
        for lane in range(len(first)):
            arguments = {
                name: [value[lane]] if isinstance(value, list) and len(value) > lane else value
                for name, value in self.signature.arguments.items()
            }
            inputs = {slot: self.inputs[slot] for slot in _slots(list(arguments.values()))}
            yield replace(self.with_arguments(arguments), inputs=inputs, lane=lane)


class Kernel(Protocol):
    """One operator of one framework. Each method raises CannotRunError, and nothing else."""

    @property
    def has_reference(self) -> bool:
        """One that was written apart from the operator."""

    @property
    def needs_real_results(self) -> bool:
        """Whether, in backward, its reference holds only for what the forward call really gave."""

    def result_name(self, name: str) -> str:
        """The key in Results of the output that a run stores under `name`."""

    def run(self, call: Invocation, wider: bool = False) -> Results:
        """On the call's device, with its strides. `wider`: in the next higher precision."""

    def reference(self, call: Invocation, like: Results) -> Results:
        """In float64, from contiguous inputs. It leaves out what it does not predict."""


def map_arguments(change: Callable[[Any], Any], signature: Signature) -> dict[str, Any]:
    """Also inside lists. A closure that called itself would keep its tensors alive in a cycle."""
    return {name: _mapped(change, value) for name, value in signature.arguments.items()}


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    return [_mapped(change, item) for item in value] if isinstance(value, list) else change(value)


def is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True


def fitted(array: Array, strides: tuple[int, ...] | None) -> Array:
    """Elements that share memory, as in an expanded or unfolded view, get one value."""
    if strides is None or not array.size:
        return array
    extent, overlaps = 1, False
    for stride, length in sorted(zip(strides, array.shape, strict=True)):
        overlaps |= length > 1 and stride < extent
        extent += (length - 1) * stride
    if not overlaps:
        return array
    steps = [stride * array.itemsize for stride in strides]
    view: Array = np.ndarray(
        array.shape, array.dtype, np.zeros(extent * array.itemsize, "u1"), 0, steps
    )
    view[...] = array
    return view.copy()


def _slots(value: Any) -> Iterator[int]:
    if isinstance(value, list):
        for item in value:
            yield from _slots(item)
    elif isinstance(value, dict) and "tensor" in value:
        yield value["tensor"]


def takes_own_results(call: Invocation) -> bool:
    """A backward kernel's inputs include its forward results, which must fit the others."""
    return "backward" in call.name or call.name.endswith("grad")
