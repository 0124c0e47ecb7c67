"""One call of a kernel, as its `aten` counterpart would have it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from trainprobe.capture.mindspore import elements, private
from trainprobe.capture.mindspore.private import unobserved
from trainprobe.capture.nested import storable, substituted
from trainprobe.operators.mindspore import SCRATCH, Operator, operator_of
from trainprobe.schema.records import GRAD_ENABLED, Kind, Signature

_NO_ATTRIBUTES = frozenset(("input_names", "output_names", "prim_name"))
_TRANSPOSED = (("transpose_a", 0, 2), ("transpose_b", 1, 3))  # name, operand and flag


class KernelCall:
    def __init__(self, kernel: str, run: Callable[..., Any], args: Sequence[Any]) -> None:
        self.operator: Operator = operator_of(kernel)
        self._run, self._prefix, self._attributes = run, tuple[Any, ...](), {}
        if len(args) == 3 and isinstance(args[0], ms.ops.Primitive):  # the old calling convention
            self._prefix, self._attributes, args = tuple(args[:2]), _attributes(args[0]), args[2]
        self.given = list(args)
        self.slots: list[tuple[str, str, Any]] = []  # argument, path and tensor
        self.arguments: dict[str, Any] = {}
        self._tracked: set[int] = set()

    @property
    def tensors(self) -> list[Any]:
        return [tensor for _, _, tensor in self.slots]

    def transpose_operands(self) -> list[tuple[Any, Any]]:
        """PyTorch multiplies transposed views where MindSpore sets flags. Returns both of each."""
        pairs = []
        for name, operand, flag in _TRANSPOSED if len(self.given) == 4 else ():
            if self.operator.parameter(flag) == name and self.given[flag]:
                with unobserved():
                    view = self.given[operand].swapaxes(-1, -2)
                pairs.append((self.given[operand], view))
                if private.requires_grad(self.given[operand]):
                    self._tracked.add(id(view))
                self.given[operand], self.given[flag] = view, False
        return pairs

    def take_apart(self) -> None:
        self.slots = []
        named = self.operator.arguments(self.given, self._attributes)
        if type(named.get("dtype")) is int:
            named["dtype"] = private.dtype_of_code(named["dtype"])
        self.arguments = {name: self._describe(x, name, name) for name, x in named.items()}

    def written(self) -> tuple[int, ...]:
        written = self.operator.written if self.arguments.get("training", True) else ()
        return tuple(i for i, slot in enumerate(self.slots) if slot[0] in written)

    def signature(self, grad_enabled: bool) -> Signature:
        """The inputs' half."""
        operator, slots = self.operator, list(enumerate(self.slots))
        tracked = (i for i, s in slots if id(s[2]) in self._tracked or private.requires_grad(s[2]))
        return Signature(
            Kind.OPERATOR,
            operator.name,
            operator.kernel,
            self.arguments,
            inputs=tuple(path for _, path, _ in self.slots),
            traits=operator.traits | GRAD_ENABLED * grad_enabled,
            requires_grad=tuple(tracked) if grad_enabled else (),
            written=self.written(),
            unread=tuple(i for i, slot in slots if slot[0] in operator.unread),
        )

    def rerun(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """The results by name, with `tensors` in the input slots."""
        others = {id(own): other for own, other in zip(self.tensors, tensors, strict=True)}
        given = substituted(self.given, lambda value: others.get(id(value), value))
        with unobserved():
            result = self._run(*self._prefix, tuple(given)) if self._prefix else self._run(*given)
            private.wait()
        return self.results(result)

    def results(self, result: Any) -> dict[str, Any]:
        """Tensors by name, without scratch space. A result that had to be converted is an array."""
        if isinstance(result, ms.Tensor) and not self.operator.results:
            return {"out": result}
        items = list(result) if isinstance(result, tuple | list) else [result]
        if self.arguments.get("training") is False:  # a norm leaves its statistics unset
            return {"out0": items[0]}
        found: dict[str, Any] = {}
        for position, item in enumerate(items):
            name = self.operator.result(position, len(items))
            if name == "variance":
                found["out2"] = self._inverse_deviation(item)
            elif name != SCRATCH:
                found.update(tensors_in(item, name))
        return found

    def _inverse_deviation(self, variance: Any) -> NDArray[Any]:
        """What aten's norms return, and what the rules on rounding need."""
        array = elements.copied(variance)
        with np.errstate(all="ignore"):
            inverse = (array.astype(np.float64) + self.arguments["eps"]) ** -0.5
            return np.asarray(inverse).astype(array.dtype)

    def _describe(self, value: Any, argument: str, path: str) -> Any:
        if isinstance(value, ms.Tensor):
            self.slots.append((argument, path, value))
            return {"tensor": len(self.slots) - 1}
        if isinstance(value, list | tuple):
            return [self._describe(x, argument, f"{path}[{i}]") for i, x in enumerate(value)]
        if isinstance(value, ms.dtype.Type):
            return {"symbol": elements.dtype_name(value)}
        return storable(value)


def tensors_in(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, ms.Tensor):
        yield path, value
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{path}[{index}]")


def _attributes(primitive: Any) -> dict[str, Any]:
    """A generated primitive passes its attributes as arguments too."""
    if "auto_generate" in type(primitive).__module__:
        return {}
    if isinstance(primitive, ms.ops.Custom):
        return {"func_name": primitive.attrs.get("func_name")}
    given = getattr(primitive, "init_attrs", {})
    return {name: value for name, value in given.items() if name not in _NO_ATTRIBUTES}
