"""Calls a module or a function once, forward and backward, and leaves no trace of it."""

import copy
import hashlib
import inspect
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from trainprobe.capture.nested import Flattened, substituted
from trainprobe.capture.torch.kept_state import KeptState
from trainprobe.capture.torch.module_hooks import ModuleHooks
from trainprobe.capture.torch.token_inputs import is_readable
from trainprobe.capture.torch_base import private
from trainprobe.numerics.fingerprint import is_mask_fill

_MOST_LEAVES = 100_000
_SEED = 0x51F3_9C27  # none that the arguments were drawn with, or the two would line up


class Function(nn.Module):
    """So that a function is recorded as a model is, with the modules and weights that it uses."""

    def __init__(
        self, function: Callable[..., Any], used: list[nn.Module], weights: dict[str, Any]
    ) -> None:
        super().__init__()
        self.__dict__["_function"] = function
        for number, module in enumerate(used):
            self.add_module(f"{type(module).__name__.lower()}{number or ''}", module)
        self._parameters.update(weights)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.__dict__["_function"](*args, **kwargs)


class Arguments(NamedTuple):
    args: Any
    kwargs: Any
    tensors: dict[str, torch.Tensor]  # as the call gets them
    leaves: dict[str, torch.Tensor]  # that are to get gradients


class TrialCall:
    """While it is open, it notes the state of all that the call reaches. Closing restores that."""

    def __init__(self, subject: Callable[..., Any]) -> None:
        self._subject, self._called = subject, list[nn.Module]()

    def __enter__(self) -> "TrialCall":
        self._state, subject = KeptState(), self._subject
        self._named = list(
            _modules_named_by(vars(subject)["_function"] if type(subject) is Function else subject)
        )
        try:
            self._state.enter_context(torch.inference_mode(False))
            for module in subject, *self._named:
                self._state.keep(module)
        except BaseException:
            self._state.close()
            raise
        return self

    def __exit__(self, *details: object) -> None:
        self._state.close()

    def rehearse(self, args: Any, kwargs: Mapping[str, Any], names: dict[int, str]) -> nn.Module:
        """The model to record. A function is run once, to learn which modules and weights it
        uses. `names` are those of loose weights, which both sides may share."""
        with ModuleHooks(self._before), torch.enable_grad():
            given = self.arguments(args, kwargs, ())
            result = self._subject(*given.args, **given.kwargs)
        loose = {id(x): x for x in _leaves_behind(leaves_of("", result, True).tensors)}
        owners = [x for x in self._named if loose.keys() & set(map(id, x.parameters()))]
        used = list(dict.fromkeys([*self._called, *owners]))
        inner = {each for module in used for each in [*module.modules()][1:]}
        used = [each for each in used if each not in inner]
        for each in (x for module in used for x in module.parameters()):
            loose.pop(id(each), None)
        weights = {names.setdefault(key, f"weight{len(names)}"): x for key, x in loose.items()}
        return Function(self._subject, used, weights)

    def arguments(
        self, args: Any, kwargs: Mapping[str, Any], learning: Container[str]
    ) -> Arguments:
        """Copies in the subject's dtype and on its device."""
        subject, weights = self._subject, []
        if isinstance(subject, nn.Module) and type(subject) is not Function:
            weights = [each for each in subject.parameters() if each.is_floating_point()]
        dtypes = {each.dtype for each in weights}
        copies: dict[int, torch.Tensor] = {}
        tensors, leaves = {}, {}
        for name, tensor in arguments_of(args, kwargs).items():
            if id(tensor) in copies:
                continue
            own = tensor.detach().clone()
            for like in weights[:1]:
                is_cast = own.is_floating_point() and own.dtype not in dtypes
                own = _cast(own, like.dtype) if is_cast else own
                own = own.to(like.device) if own.ndim or not own.is_cpu else own
            if name in learning:
                leaves[name] = own.requires_grad_()
                with torch.enable_grad():
                    own = own.clone()  # which the call may write to
            copies[id(tensor)] = tensors[name] = own
        # A cache among the arguments would be filled by the first call, and read by the second.
        args, kwargs = substituted((args, dict(kwargs)), lambda x: copied_argument(x, copies))
        return Arguments(args, kwargs, tensors, leaves)

    unrecorded = staticmethod(private.unobserved)

    @staticmethod
    def apart(output: torch.Tensor) -> torch.Tensor:
        """Its gradient then leaves out that of other outputs which are computed from it."""
        return output.view_as(output) if output.layout == torch.strided else output

    def backward(self, outputs: list[torch.Tensor], directions: list[torch.Tensor]) -> None:
        pairs = [pair for pair in zip(outputs, directions, strict=True) if pair[0].requires_grad]
        if pairs:
            with private.unobserved():
                for leaf in _leaves_behind([output for output, _ in pairs]):
                    self._state.keep(leaf)
            torch.autograd.backward([x for x, _ in pairs], [x for _, x in pairs])

    def _before(self, module: nn.Module, args: Any, frame: FrameType) -> None:
        self._state.keep(module)
        # Megatron's wrapper has a list named `buffers`.
        if module not in self._called and [*module.parameters(), *torch.nn.Module.buffers(module)]:
            self._called.append(module)


def _modules_named_by(function: Any) -> Iterator[nn.Module]:
    """A function may read a module's weights, or call its `forward`, which no hook sees."""
    found = [getattr(function, "__self__", None)]
    if inspect.isfunction(function) or inspect.ismethod(function):
        with suppress(ValueError):  # a variable that is not set yet
            variables = inspect.getclosurevars(function)
            found += [*variables.nonlocals.values(), *variables.globals.values()]
    yield from (each for each in found if isinstance(each, nn.Module))


def arguments_of(args: Any, kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    leaves = leaves_of("args", args, open_objects=True)
    leaves.add("kwargs", dict(kwargs))
    return dict(zip(leaves.names, leaves.tensors, strict=True))


def masks_among(subject: Any, given: Iterable[str]) -> set[str]:
    """The arguments that are called so."""
    function = subject.forward if isinstance(subject, nn.Module) else subject
    names = []
    with suppress(ValueError):  # a built-in function has none
        names = list(inspect.signature(function).parameters)
    masks = tuple(f"args[{number}]" for number, name in enumerate(names) if "mask" in name)
    return {name for name in given if "mask" in name or name.startswith(masks)}


def learning_arguments(
    given: Mapping[str, torch.Tensor], masks: set[str]
) -> tuple[set[str], set[str]]:
    """Those that get gradients, and of those the ones that may be masks or statistics."""
    if marked := {name for name, each in given.items() if each.requires_grad}:
        return marked, set()
    learning = {name for name, each in given.items() if _may_learn(each)}
    constant = {
        name
        for name, each in given.items()
        if name not in learning
        and name not in masks
        and each.is_floating_point()
        and each.layout == torch.strided
        if not each.any() or (each == 1).all()
    }
    return learning | constant, constant


def leaves_of(name: str, value: Any, open_objects: bool = False) -> Flattened:
    leaves = Flattened(torch.is_tensor, _MOST_LEAVES, open_objects)
    leaves.add(name, value)
    return leaves


def state_of(tensor: torch.Tensor) -> tuple[int, bytes]:
    """It changes with a write. One through `.data` or NumPy shows only in the bytes."""
    version = private.version_of(tensor)
    if not is_readable(tensor) or tensor.is_quantized or not tensor.numel():
        return version, b""
    with private.unobserved():
        dense = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return version, hashlib.sha256(dense.view(-1).view(torch.uint8).numpy().data).digest()


def direction(output: torch.Tensor, number: int) -> torch.Tensor:
    """A random gradient that bf16 holds exactly. Ones would cancel in a softmax or a norm."""
    generator = torch.Generator().manual_seed(_SEED + number)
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


def copied_argument(value: Any, copies: dict[int, torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return copies.get(id(value), value)
    if isinstance(value, torch.Generator):
        return value.clone_state()
    is_object = hasattr(value, "__dict__") and not callable(value)
    return (
        copy.deepcopy(value, dict(copies)) if is_object or isinstance(value, np.ndarray) else value
    )


def _leaves_behind(outputs: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    yield from (each for each in outputs if each.is_leaf and each.requires_grad)
    waiting: list[Any] = [each.grad_fn for each in outputs if each.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
            yield leaf
        waiting += (new := {each for each, _ in node.next_functions if each} - seen)
        seen |= new
