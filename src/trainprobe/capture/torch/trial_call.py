"""Calls a module or a function once, forward and backward, and leaves no trace of it."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from trainprobe.capture.nested import Flattened, substituted
from trainprobe.capture.torch.module_hooks import ModuleHooks
from trainprobe.capture.torch_base import private
from trainprobe.numerics.fingerprint import is_mask_fill

_MOST_LEAVES = 100_000
_CONTAINERS = (dict, list, set)


class Function(nn.Module):
    """So that a function is recorded as a model is, with the modules that it uses."""

    def __init__(self, function: Callable[..., Any], used: list[nn.Module]) -> None:
        super().__init__()
        self.__dict__["_function"] = function
        for number, module in enumerate(used):
            self.add_module(f"{type(module).__name__.lower()}{number or ''}", module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.__dict__["_function"](*args, **kwargs)


class TrialCall:
    """While it is open, it notes the state of all that the call reaches. Closing restores that."""

    def __init__(self, subject: Callable[..., Any]) -> None:
        self._subject, self._undo = subject, ExitStack()
        self._seen: dict[int, Any] = {}
        self._outermost: list[nn.Module] = []

    def __enter__(self) -> "TrialCall":
        with ExitStack() as undo:
            undo.enter_context(_random_state_kept())
            undo.enter_context(torch.inference_mode(False))
            self._undo = undo.pop_all()
        for module in self._subject, getattr(self._subject, "__self__", None):
            if isinstance(module, nn.Module):
                self._keep(module)
        return self

    def __exit__(self, *details: object) -> None:
        self._undo.close()

    def rehearse(self, args: Any, kwargs: Mapping[str, Any]) -> nn.Module:
        """The model to record. A function is run once, to learn which modules it calls."""
        if isinstance(self._subject, nn.Module):
            return self._subject
        with ModuleHooks(self._before), torch.enable_grad():
            args, kwargs = self.arguments(args, kwargs, True)[:2]
            self._subject(*args, **kwargs)
        return Function(self._subject, self._outermost)

    def arguments(
        self, args: Any, kwargs: Mapping[str, Any], with_gradients: bool
    ) -> tuple[Any, Any, dict[str, torch.Tensor]]:
        """Copies in the subject's dtype and on its device, and those that are to get gradients."""
        given = tensors_of("args", args) | tensors_of("kwargs", dict(kwargs))
        weights = [x for module in self._outermost[:1] for x in module.parameters()]
        is_module = isinstance(self._subject, nn.Module) and type(self._subject) is not Function
        like = next((each for each in weights if is_module and each.is_floating_point()), None)
        dtypes = {each.dtype for each in weights if each.is_floating_point()}
        is_marked = any(each.requires_grad for each in given.values())
        copies: dict[int, torch.Tensor] = {}
        leaves = {}
        for name, tensor in given.items():
            if id(tensor) in copies:
                continue
            own = tensor.detach().clone()
            if like is not None:
                is_cast = own.is_floating_point() and own.dtype not in dtypes
                own = _cast(own, like.dtype) if is_cast else own
                own = own.to(like.device) if own.ndim or not own.is_cpu else own
            if with_gradients and (tensor.requires_grad if is_marked else _may_learn(tensor)):
                leaves[name] = own.requires_grad_()
                with torch.enable_grad():
                    own = own.clone()  # which the call may write to
            copies[id(tensor)] = own
        # A cache among the arguments would be filled by the first call, and read by the second.
        args, kwargs = substituted((args, dict(kwargs)), lambda x: _copied(x, copies))
        return args, kwargs, leaves

    unrecorded = staticmethod(private.unobserved)

    def backward(self, outputs: list[torch.Tensor], directions: list[torch.Tensor]) -> None:
        pairs = [pair for pair in zip(outputs, directions, strict=True) if pair[0].requires_grad]
        if pairs:
            for leaf in _leaves_behind([output for output, _ in pairs]):
                self._keep_tensor(leaf, is_state=False)
            torch.autograd.backward([x for x, _ in pairs], [x for _, x in pairs])

    def _before(self, module: nn.Module, args: Any, frame: FrameType) -> None:
        if id(module) not in self._seen:
            self._keep(module)

    def _keep(self, outermost: nn.Module) -> None:
        if id(outermost) not in self._seen and next(outermost.parameters(), None) is not None:
            self._outermost.append(outermost)
        for module in (each for each in outermost.modules() if id(each) not in self._seen):
            self._seen[id(module)] = module
            attributes = vars(module)
            for table in (
                attributes,
                *(x for x in attributes.values() if isinstance(x, _CONTAINERS)),
            ):
                self._undo.callback(_refill, table, copy.copy(table))
            held = [*module.parameters(False), *module.buffers(False), *attributes.values()]
            for tensor in held:
                if isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor):
                    self._keep_tensor(tensor, is_state=True)

    def _keep_tensor(self, tensor: torch.Tensor, is_state: bool) -> None:
        if id(tensor) not in self._seen:
            self._seen[id(tensor)] = tensor
            if tensor.is_leaf:
                self._undo.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
            if is_state and not tensor.is_meta and tensor.layout == torch.strided:
                self._undo.callback(
                    _restore, tensor, tensor.data, tensor.detach().to("cpu", copy=True)
                )


def tensors_of(name: str, value: Any) -> dict[str, torch.Tensor]:
    leaves = leaves_of(name, value)
    return dict(zip(leaves.names, leaves.tensors, strict=True))


def leaves_of(name: str, value: Any, open_objects: bool = False) -> Flattened:
    leaves = Flattened(torch.is_tensor, _MOST_LEAVES, open_objects)
    leaves.add(name, value)
    return leaves


def direction(output: torch.Tensor, number: int) -> torch.Tensor:
    """A random gradient that bf16 holds exactly. Ones would cancel in a softmax or a norm."""
    generator = torch.Generator().manual_seed(number)
    drawn = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
    return drawn.mul(16).round().add(0.5).div(16).to(output.device, output.dtype)


def _may_learn(tensor: torch.Tensor) -> bool:
    """A mask does not, and one side may well turn it into flags."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return tensor.is_complex()
    values = tensor.detach().float()
    return not bool(((values == 0) | (values == 1) | is_mask_fill(values)).all())


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask's lowest value stays finite."""
    cast = tensor.to(dtype)
    is_lowest = tensor == torch.finfo(tensor.dtype).min
    return cast.masked_fill(is_lowest, torch.finfo(dtype).min) if is_lowest.any() else cast


def _copied(value: Any, copies: dict[int, torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return copies.get(id(value), value)
    if isinstance(value, torch.Generator):
        return value.clone_state()
    is_object = hasattr(value, "__dict__") and not callable(value)
    return copy.deepcopy(value) if is_object or isinstance(value, np.ndarray) else value


def _leaves_behind(outputs: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    yield from (each for each in outputs if each.is_leaf)
    waiting: list[Any] = [each.grad_fn for each in outputs if each.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
            yield leaf
        waiting += (new := {each for each, _ in node.next_functions if each} - seen)
        seen |= new


def _refill(table: Any, before: Any) -> None:
    table.clear()
    (table.extend if isinstance(table, list) else table.update)(before)


def _restore(tensor: torch.Tensor, data: torch.Tensor, before: torch.Tensor) -> None:
    """Through `.data`, so that a graph which has saved the tensor can still be differentiated."""
    with private.unobserved():
        if tensor.shape != data.shape or tensor.data_ptr() != data.data_ptr():
            tensor.data = data
        if data.shape == before.shape and not torch.equal(data.cpu(), before):
            data.copy_(before)


@contextmanager
def _random_state_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    devices = [each for name in ("cuda", "npu", "xpu") if (each := vars(torch).get(name))]
    devices = [each for each in devices if each.is_initialized()]
    on_devices = [each.get_rng_state_all() for each in devices]
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        for device, state in zip(devices, on_devices, strict=True):
            device.set_rng_state_all(state)
