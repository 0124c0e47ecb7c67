"""Runs a PyTorch operator from a description of its call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from trainprobe.capture.torch.operator_traits import OperatorTraits
from trainprobe.capture.torch_base import private, private_compiler
from trainprobe.capture.torch_base.unwrapping import copy_to_host, dtype_name
from trainprobe.replay import ambiguity
from trainprobe.replay.invocation import (
    Array,
    CannotRunError,
    DrawsError,
    Input,
    Invocation,
    Results,
    map_arguments,
)
from trainprobe.replay.registry import REGISTERED
from trainprobe.replay.standards import DRAWS, is_stock
from trainprobe.replay.torch import internals
from trainprobe.replay.torch.references import SHIPPED, Unsupported
from trainprobe.schema.dtypes import is_discrete, numpy_dtype, roundoff
from trainprobe.schema.records import NONE, POINTWISE, UNSEEN, Signature

_SYMBOLS = (torch.dtype, torch.layout, torch.memory_format)
_CPU = torch.device("cpu")
Widen = Callable[[torch.dtype], torch.dtype]


def find_kernel(signature: Signature) -> "TorchKernel":
    """Names are only ever looked up among the registered operators."""
    if signature.name.startswith(UNSEEN):
        raise CannotRunError("it is no operator, so it cannot be run again")
    operator = internals.find_operator(signature.name, signature.overload)
    if operator is None:
        raise CannotRunError("it is not defined here: name its module with --import")
    if not is_stock(signature):
        # A custom operator imports it at its first call, where older releases' import would fail.
        private_compiler.load_compiler()
    return TorchKernel(OperatorTraits(operator))


class TorchKernel:
    def __init__(self, traits: OperatorTraits) -> None:
        self._traits, self._schema = traits, private.schema(traits.operator)
        self._written_as = internals.returned_arguments(self._schema) if self._schema else {}

    @property
    def has_reference(self) -> bool:
        return self._registered() is not None or self._shipped() is not None

    @property
    def needs_real_results(self) -> bool:
        return self.has_reference

    def result_name(self, name: str) -> str:
        """A result that is an argument written in place goes by that argument's name."""
        head, bracket, rest = name.partition("[")
        return self._written_as.get(head, head) + bracket + rest

    def position(self, name: str, call: Invocation) -> list[int]:
        """The indices that lead to a result in what the operator returns."""
        if name in call.signature.inputs:
            return []
        head, *items = name.replace("]", "").split("[")
        returns = [each.name or f"out{i}" for i, each in enumerate(self._schema.returns)]
        outer = [returns.index(head)] if len(returns) > 1 else []
        return outer + ([0] if call.lane != NONE else [int(item) for item in items])

    def results(
        self, returned: Any, signature: Signature, tensors: dict[int, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        found = self._traits.results(returned)
        named = {self.result_name(name): tensor for name, tensor, opaque in found if not opaque}
        if "max_pool" in signature.name and "out1" in named and named["out1"].dtype == torch.int8:
            del named["out1"]  # Ascend's padded mask, whose layout is its own
        written = {signature.inputs[s]: tensors[s] for s in signature.written if s in tensors}
        return written | named

    def run(self, call: Invocation, wider: bool = False) -> Results:
        widen = _next_higher_precision if wider else _same
        with _contained(call.device, "running it"):
            tensors = {slot: _placed(each, widen) for slot, each in call.inputs.items()}
            arguments = _arguments(call, tensors, widen, torch.device(call.device))
            returned = self._operate(call.signature, arguments, call.device)
            found = self.results(returned, call.signature, tensors)
            return {_in_lane(name, call): copy_to_host(tensor) for name, tensor in found.items()}

    def reference(self, call: Invocation, like: Results) -> Results:
        call = ambiguity.for_reference(call)
        narrowest = max((roundoff(array.dtype.name) for array in like.values()), default=0.0)
        try:
            found = self._reference(call, like, _highest_precision)
        except CannotRunError:
            if self.has_reference or narrowest <= roundoff("float32"):
                raise
            found = self._reference(
                call, like, _next_higher_precision
            )  # fp32 is enough to judge 16 bits
        if not is_stock(call.signature) and not self.has_reference:
            for name in found.keys() & like.keys():
                if 0 < roundoff(like[name].dtype.name) <= roundoff(found[name].dtype.name) > 1e-15:
                    del found[name]  # it has chosen its own dtype, so this has no higher precision
        return found

    def _registered(self) -> Callable[..., Any] | None:
        name = self._traits.name
        return REGISTERED.get(f"{name}.{self._traits.overload}") or REGISTERED.get(name)

    def _shipped(self) -> Callable[..., Any] | None:
        name = self._traits.name
        return None if name.startswith("aten.") and self._traits.overload else SHIPPED.get(name)

    def _reference(self, call: Invocation, like: Results, widen: Widen) -> Results:
        signature, device = call.signature, _CPU
        if not (self.has_reference or is_stock(signature) or call.device == "cpu"):
            # A raw kernel that is handed host memory can take the device down with it.
            if not internals.runs_on_cpu(self._traits.operator):
                device = torch.device(call.device)
        gives_floats = any(not is_discrete(array.dtype.name) for array in like.values())
        promotes = gives_floats and signature.traits & POINTWISE and not call.floats()
        with _contained(str(device), "its float64 reference"):
            tensors = {}
            for slot, each in call.inputs.items():
                tensor = as_tensor(each.array)
                dtype = widen(tensor.dtype)
                if promotes and signature.inputs[slot] not in ("condition", "mask"):
                    dtype = widen(torch.promote_types(dtype, torch.float32))
                tensors[slot] = tensor.to(device, dtype, copy=True)
            arguments = _arguments(call, tensors, widen, device)
            if gives_floats and not call.inputs and arguments.get("dtype", 0) is None:
                arguments["dtype"] = widen(as_tensor(next(iter(like.values()))).dtype)
            if function := self._registered():
                with internals.host_random_state_kept():
                    returned = self._call(function, arguments)
            elif function := self._shipped():
                returned = function(**arguments)
            else:
                returned = self._operate(signature, arguments, str(device))
            if len(self._schema.returns) > 1 and not isinstance(returned, tuple):
                returned = tuple(returned) if isinstance(returned, list) else (returned,)
            found = self.results(returned, signature, tensors)
            return {_in_lane(name, call): _as_array(tensor) for name, tensor in found.items()}

    def _operate(self, signature: Signature, arguments: dict[str, Any], device: str) -> Any:
        """A custom operator need not declare that it draws numbers."""
        if is_stock(signature):
            return self._call(self._traits.run, arguments)
        with internals.host_random_state_kept():
            before = internals.random_state(device)
            returned = self._call(self._traits.run, arguments)
            if internals.random_state(device) != before:
                raise DrawsError(DRAWS)
        return returned

    def _call(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        declared = [a for a in self._schema.arguments if a.name in arguments]
        if unknown := arguments.keys() - {a.name for a in declared}:
            raise CannotRunError(f"it has no argument {min(unknown)} in this release")
        keywords = {a.name: arguments[a.name] for a in declared if a.kwarg_only}
        return function(*(arguments[a.name] for a in declared if not a.kwarg_only), **keywords)


@contextmanager
def _contained(device: str, what: str) -> Iterator[None]:
    """Whatever runs inside is not recorded, draws none of the training's numbers, and is quiet."""
    try:
        with private.unobserved(), internals.random_state_kept(device), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with private.lazy_conjugates_resolved():
                yield
    except Unsupported as error:
        raise CannotRunError(f"its reference does not cover this: {error}") from None
    except CannotRunError:
        raise
    except Exception as error:
        text = (str(error).strip().splitlines() or [""])[0].split(". ")[0]
        cause = f"{type(error).__name__}: {text[:160]}".removesuffix(": ")
        raise CannotRunError(f"{what} raised {cause}") from None


def _same(dtype: torch.dtype) -> torch.dtype:
    return dtype


def _highest_precision(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.complex128
        if dtype.is_complex
        else torch.float64
        if dtype.is_floating_point
        else dtype
    )


def _next_higher_precision(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.float32
        if dtype.is_floating_point and dtype.itemsize < 4
        else _highest_precision(dtype)
    )


def as_tensor(array: Array) -> torch.Tensor:
    """Shares the array's memory."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return torch.from_numpy(raw).view(dtype).reshape(array.shape)


def _as_array(tensor: torch.Tensor) -> Array:
    plain = tensor.is_cpu and tensor.layout is torch.strided and tensor.dtype is torch.float64
    if plain and not tensor.is_neg() and not tensor._is_zerotensor():
        return np.asarray(tensor.detach().contiguous().numpy())
    return copy_to_host(tensor)


def _placed(given: Input, widen: Widen) -> torch.Tensor:
    source = as_tensor(given.array)
    if given.strides is None or not source.numel():
        return source.to(given.device, widen(source.dtype), copy=True)
    shape, strides = source.shape, given.strides
    extent = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    memory = torch.zeros(max(extent, source.numel()), dtype=widen(source.dtype), device="cpu")
    once = tuple(slice(None) if stride else slice(1) for stride in strides)  # expanded axes
    memory.as_strided(shape, strides)[once].copy_(source[once])
    return memory.to(given.device).as_strided(shape, strides)


def _arguments(
    call: Invocation, tensors: dict[int, torch.Tensor], widen: Widen, device: torch.device
) -> dict[str, Any]:
    def restored(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "tensor":
            return tensors[content]
        if kind == "complex":
            return complex(*content)
        if kind != "symbol":
            raise CannotRunError(f"it takes an argument that is not recorded ({content})")
        symbol = vars(torch).get(content)
        if isinstance(symbol, torch.dtype):
            return widen(symbol)
        if isinstance(symbol, _SYMBOLS):
            return symbol
        copies_to_host = content == "cpu" and call.name == "_to_copy"
        return _CPU if copies_to_host else device

    arguments = map_arguments(restored, call.signature)
    if widen is not _same:
        arguments |= {key: False for key in ("half_to_float", "pin_memory") if arguments.get(key)}
    if "device" in arguments and arguments["device"] is None and not tensors:
        arguments["device"] = device
    return arguments


def _in_lane(name: str, call: Invocation) -> str:
    return f"out[{call.lane}]" if call.lane != NONE and name == "out[0]" else name


def is_replayable(tensor: torch.Tensor) -> bool:
    """A device may be built on wrappers; any other wrapper would lose its meaning in a copy."""
    if private.is_wrapper(tensor) and (tensor.is_cpu or hasattr(tensor, "__tensor_flatten__")):
        return False
    dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return dense and not tensor.is_meta and numpy_dtype(dtype_name(tensor.dtype)) is not None
