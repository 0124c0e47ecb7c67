"""Runs one operator in a higher precision or on the CPU, and returns what its caller expects."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from trainprobe.capture.nested import substituted
from trainprobe.capture.torch.operator_traits import OperatorTraits, take_apart

_CPU = torch.device("cpu")
_PLAIN = (torch.Tensor, torch.nn.Parameter)

Arguments = tuple[Any, dict[str, Any]]


def tensors_in(*values: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    take_apart(values, found, [])
    return found


def device_of(args: Any, kwargs: dict[str, Any]) -> torch.device:
    """Where an operator computes. Its scalars and indices may lie on the CPU."""
    devices = (tensor.device for tensor in tensors_in(args, *kwargs.values()))
    device: torch.device = kwargs.get("device") or next((d for d in devices if d != _CPU), _CPU)
    return device


def run_on_cpu(traits: OperatorTraits, args: Any, kwargs: dict[str, Any]) -> Any:
    device = device_of(args, kwargs)
    moved = _converted((args, kwargs), lambda tensor: tensor.cpu(), _cpu_for_device)
    result = traits.run(*moved[0], **moved[1])
    originals = {}
    for target, copy in zip(traits.written(args, kwargs), traits.written(*moved), strict=True):
        if target is not copy:
            (target if target.shape == copy.shape else target.resize_(copy.shape)).copy_(copy)
        originals[id(copy)] = target

    def back(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)] if id(value) in originals else value.to(device)

    return substituted(result, back)


def higher_precision_dtype(args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
    """One dtype for all operands, since kernels accept few mixtures. None if none is higher."""
    types = [tensor.dtype for tensor in tensors_in(args, *kwargs.values())]
    types += [value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)]
    sizes = [t.to_real().itemsize for t in types if t.is_floating_point or t.is_complex]
    narrowest = min(sizes, default=8)
    return None if narrowest > 4 else torch.float64 if narrowest == 4 else torch.float32


class WideCopies:
    """The unrounded twins of a widened module's intermediates.

    Tensors keep their dtypes, so autograd, autocast and the model's own checks notice nothing.
    A twin lies beside a storage, element for element, and so follows every view.
    """

    def __init__(self) -> None:
        self._twins: weakref.WeakKeyDictionary[Any, tuple[int, torch.dtype, torch.Tensor]]
        self._twins = weakref.WeakKeyDictionary()

    def widened(
        self, tensor: torch.Tensor, wide: torch.dtype, owner: int | None, on_cpu: bool
    ) -> torch.Tensor:
        dtype = _widened_dtype(tensor.dtype, wide)
        copy = (tensor.cpu() if on_cpu else tensor).to(dtype, copy=True)
        twin = self._find(tensor, owner)
        if twin is None or twin.dtype != dtype or twin.device != copy.device:
            return copy
        # Whoever has written the tensor since, seen or unseen, has made its twin void.
        return copy.copy_(torch.where(twin.to(tensor.dtype).to(dtype) == copy, twin, copy))

    def keep(self, tensor: torch.Tensor, wide: torch.Tensor, owner: int) -> None:
        if type(tensor) not in _PLAIN or tensor.dtype == wide.dtype or tensor.is_complex():
            return
        twin = self._find(tensor, owner)
        if twin is None or (twin.dtype, twin.device) != (wide.dtype, wide.device):
            storage = tensor.untyped_storage()
            flat = wide.new_full((storage.nbytes() // tensor.element_size(),), torch.nan)
            self._twins[storage] = owner, tensor.dtype, flat
            twin = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        twin.copy_(wide)

    def _find(self, tensor: torch.Tensor, owner: int | None) -> torch.Tensor | None:
        if owner is None or type(tensor) not in _PLAIN:
            return None
        storage = tensor.untyped_storage()
        known = self._twins.get(storage)
        if known is None or known[:2] != (owner, tensor.dtype):
            return None
        if known[2].numel() * tensor.element_size() != storage.nbytes():  # resized since
            return None
        return known[2].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class WideCall:
    """Made before the operator runs as usual, which settles its results' dtypes and strides."""

    def __init__(
        self,
        traits: OperatorTraits,
        given: Arguments,
        wide: torch.dtype,
        copies: WideCopies,
        owner: int | None,
        on_cpu: bool,
    ) -> None:
        """`owner` stands for the module inside which intermediates keep the higher precision."""
        self._traits, self._given, self._copies, self._owner = traits, given, copies, owner

        def other(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return _widened_dtype(value, wide)
            return _cpu_for_device(value) if on_cpu else value

        self._wide = _converted(given, lambda t: copies.widened(t, wide, owner, on_cpu), other)
        if traits.named(*given).get("half_to_float"):  # there is no half any more
            self._wide = (), {**traits.named(*self._wide), "half_to_float": False}
        self._result = traits.run(*self._wide[0], **self._wide[1])

    def overwrite(self, result: Any) -> None:
        traits = self._traits
        results = zip(traits.results(result), traits.results(self._result), strict=False)
        pairs = [(ours, wide) for (_, ours, opaque), (_, wide, _) in results if not opaque]
        pairs += zip(traits.written(*self._given), traits.written(*self._wide), strict=True)
        if all(ours.shape == wide.shape for ours, wide in pairs):  # values may decide shapes
            for ours, wide in {id(pair[0]): pair for pair in pairs}.values():
                ours.copy_(wide.to(ours.dtype))
                if self._owner is not None and ours.is_floating_point():
                    self._copies.keep(ours, wide, self._owner)


def _widened_dtype(dtype: torch.dtype, wide: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return max(dtype, wide.to_complex(), key=lambda each: each.itemsize)
    return wide if dtype.is_floating_point and dtype.itemsize < wide.itemsize else dtype


def _cpu_for_device(value: Any) -> Any:
    return _CPU if isinstance(value, torch.device) else value


def _converted(
    given: Arguments, tensor: Callable[[torch.Tensor], torch.Tensor], other: Callable[[Any], Any]
) -> Arguments:
    done: dict[int, torch.Tensor] = {}  # a tensor that is passed twice stays one

    def convert(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return other(value)
        if id(value) not in done:
            done[id(value)] = tensor(value)
        return done[id(value)]

    return substituted(given[0], convert), substituted(given[1], convert)
