"""Hooks that the compiler traces into an operator, which hands modules' edges to the recorder."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from trainprobe.capture.nested import Flattened
from trainprobe.capture.torch.context import flattened
from trainprobe.capture.torch_base import private, private_compiler

# A module's number is an input of the graph. As a constant, it would make each of the blocks
# that share one compiled function compile its own.
_NUMBER = "_trainprobe_number"
_MAX_DEPTH = 4

Receiver = Callable[[nn.Module, Flattened, bool], None]  # a module, its tensors, and "entering"
_open: list[Receiver] = []


class GradientReceiver(Protocol):
    def receive_gradient(
        self, module: nn.Module, name: str, entering: bool, gradient: Any
    ) -> None: ...


# Backward runs after the compiled call has returned. A module's number is its identity.
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_gradient_receivers: weakref.WeakSet[GradientReceiver] = weakref.WeakSet()


@torch.library.custom_op(
    "trainprobe::tap",
    mutates_args=(),
    schema="(Tensor number, Tensor[] tensors, str names, bool entering) -> ()",
)
def _tap(number: torch.Tensor, tensors: list[torch.Tensor], names: str, entering: bool) -> None:
    for receive in _open:
        with private.unobserved():
            leaves = flattened()
            leaves.names = names.splitlines()
            leaves.tensors = [tensor.clone() for tensor in tensors]  # its buffers are reused
            receive(_modules[int(number)], leaves, entering)


_tap.register_fake(lambda number, tensors, names, entering: None)
private_compiler.keep_in_order(_tap)


@torch.library.custom_op(
    "trainprobe::tap_gradient",
    mutates_args=(),
    schema="(Tensor number, Tensor gradient, str name, bool entering) -> ()",
)
def _tap_gradient(number: torch.Tensor, gradient: torch.Tensor, name: str, entering: bool) -> None:
    with private.unobserved():
        module = _modules.get(int(number))
        for receiver in _gradient_receivers:
            if module is not None:
                receiver.receive_gradient(module, name, entering, gradient.clone())


_tap_gradient.register_fake(lambda number, gradient, name, entering: None)
private_compiler.keep_in_order(_tap_gradient)


def _watch_gradients(
    number: torch.Tensor, tensors: list[torch.Tensor], names: str, entering: bool
) -> None:
    """Runs while the backward graph is traced, and so do its hooks. They change no tensor."""
    for name, tensor in zip(names.splitlines(), tensors, strict=True):
        if tensor.grad_fn is not None:  # on a leaf, the hooks of an eager backend would pile up
            tensor.register_hook(partial(_send_gradient, number, name, entering))


def _send_gradient(number: torch.Tensor, name: str, entering: bool, gradient: Any) -> None:
    if gradient is not None:
        torch.ops.trainprobe.tap_gradient(number, gradient.detach(), name, entering)


_library = torch.library.Library("trainprobe", "FRAGMENT")
_library.define("watch_gradients(Tensor number, Tensor[] tensors, str names, bool entering) -> ()")
_library.impl("watch_gradients", _watch_gradients, "CompositeImplicitAutograd")
torch.fx.node.has_side_effect(torch.ops.trainprobe.watch_gradients.default)


@contextmanager
def tapped(
    modules: Iterable[nn.Module], receive: Receiver, gradients: GradientReceiver
) -> Iterator[None]:
    """Only for the length of one compiled call, so that the model can be copied or pickled."""
    _gradient_receivers.add(gradients)
    with ExitStack() as undo:
        _open.append(receive)
        undo.callback(_open.clear)
        for module in dict.fromkeys(modules):
            _modules[id(module)] = module
            with private.unobserved(), torch.inference_mode(False):
                vars(module)[_NUMBER] = torch.tensor(id(module), device="cpu")
            undo.callback(vars(module).pop, _NUMBER)
            undo.enter_context(private_compiler.hooks_with_fixed_keys(module, _before, _after))
        yield


def _before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    found = _tensors("args", args, 0)
    for name, value in kwargs.items():
        found += _tensors(name, value, 0)
    _send(module, found, True)


def _after(module: nn.Module, args: Any, result: Any) -> None:
    _send(module, _tensors("out", result, 0), False)


def _send(module: nn.Module, found: list[tuple[str, torch.Tensor]], entering: bool) -> None:
    names, tensors = "\n".join([name for name, _ in found]), [t.detach() for _, t in found]
    torch.ops.trainprobe.tap(getattr(module, _NUMBER), tensors, names, entering)
    if torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in found):
        watched = [tensor for _, tensor in found]
        torch.ops.trainprobe.watch_gradients.default(
            getattr(module, _NUMBER), watched, names, entering
        )


def _tensors(path: str, value: Any, depth: int) -> list[tuple[str, torch.Tensor]]:
    """Named as `Flattened` names them, in code that is simple enough to be traced."""
    if isinstance(value, torch.Tensor):
        return [(path, value)]
    children: list[tuple[str, Any]] = []
    if isinstance(value, Mapping):
        children = [(f"{path}.{key}", item) for key, item in value.items()]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        children = [(f"{path}.{key}", getattr(value, key)) for key in value._fields]
    elif isinstance(value, (list, tuple)):
        children = [(f"{path}[{index}]", item) for index, item in enumerate(value)]
    found: list[tuple[str, torch.Tensor]] = []
    for name, child in children if depth < _MAX_DEPTH else ():
        found += _tensors(name, child, depth + 1)
    return found
