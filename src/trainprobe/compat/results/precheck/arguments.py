"""Rebuilds a dumped call's arguments, for the device and for the CPU in a higher precision."""

from typing import Any

import numpy as np
import torch

from trainprobe.compat.results.pairing import plain_dtype
from trainprobe.compat.results.precheck.calls import ApiCall, tensors_in
from trainprobe.compat.results.precheck.inputs import Elements
from trainprobe.replay.invocation import Array, CannotRunError
from trainprobe.replay.torch.kernel import as_tensor
from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.hidden import is_hidden

_NEXT_HIGHER_PRECISION = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}


class Arguments:
    """`arrays` keeps each tensor's elements, so that both sides get the same."""

    def __init__(
        self, call: ApiCall, elements: Elements, arrays: dict[int, Array], device: str, wide: bool
    ) -> None:
        self._elements, self._arrays, self._device, self._wide = elements, arrays, device, wide
        self.leaves: list[torch.Tensor] = []
        positional, named = (call.forward.get(key) for key in ("input_args", "input_kwargs"))
        if not isinstance(positional, list) or not isinstance(named or {}, dict):
            raise CannotRunError("the dump does not hold its inputs")
        output = next(tensors_in(call.forward.get("output")), None)
        if call.api == "Tensor.to" and output:
            # A positional dtype or device is not dumped, but the result shows which it was.
            positional, named = positional[:1], {"dtype": _dtype_of(output)}
        self.args = [self._value(each) for each in positional]
        self.kwargs = {str(key): self._value(each) for key, each in (named or {}).items()}
        given = tensors_in((call.backward or {}).get("input"))
        self.gradients = [None if each is None else self._tensor(each) for each in given]

    def _tensor(self, described: dict[str, Any]) -> torch.Tensor:
        if id(described) not in self._arrays:
            self._arrays[id(described)] = self._elements.of(described)
        tensor = as_tensor(self._arrays[id(described)])
        return tensor.to(self._device, self._widened(tensor.dtype), copy=True)

    def _widened(self, dtype: torch.dtype) -> torch.dtype:
        return _NEXT_HIGHER_PRECISION.get(dtype, dtype) if self._wide else dtype

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._value, value))  # an index must be a tuple, and all else may
        if not isinstance(value, dict):
            return value
        kind, held = value.get("type"), value.get("value")
        if is_hidden(held):
            raise CannotRunError("it takes text, which the dump holds only as a digest")
        if kind == "numpy.ndarray":
            return self._elements.of(value)
        if "shape" in value and "dtype" in value:
            tensor = self._tensor(value)
            if value.get("requires_grad") and (tensor.is_floating_point() or tensor.is_complex()):
                self.leaves.append(tensor.requires_grad_())
                return tensor.clone()  # a leaf cannot be written in place
            return tensor
        if kind == "slice" and isinstance(held, list):
            return slice(*held)
        if kind == "torch.Size" and isinstance(held, list):
            return torch.Size(held)
        if kind in ("ellipsis", "torch.device"):
            return ... if kind == "ellipsis" else torch.device(self._device)
        if kind in ("torch.dtype", "torch.memory_format", "torch.layout"):
            symbol = vars(torch).get(str(value.get("format", held)).removeprefix("torch."))
            if isinstance(symbol, torch.dtype):
                return self._widened(symbol)
            if isinstance(symbol, torch.memory_format | torch.layout):
                return symbol
        elif isinstance(held, bool | int | float | str) and isinstance(kind, str):
            is_numpy = kind not in ("bool", "int", "float") and numpy_dtype(kind) is not None
            return np.asarray(held, kind).item() if is_numpy else held
        raise CannotRunError("the dump does not hold one of its arguments")


def _dtype_of(described: dict[str, Any]) -> dict[str, str]:
    return {"type": "torch.dtype", "value": plain_dtype(str(described["dtype"]))}
