"""Hooks that the compiler traces into an operator, which hands modules' edges to the recorder."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from trainprobe.capture.nested import Flattened
from trainprobe.capture.torch.context import flattened
from trainprobe.capture.torch_base import private

# A module's number is an input of the graph. As a constant, it would make each of the blocks
# that share one compiled function compile its own.
_NUMBER = "_trainprobe_number"
_MAX_DEPTH = 4

Receiver = Callable[[nn.Module, Flattened, bool], None]  # a module, its tensors, and "entering"
_open: list[tuple[list[nn.Module], Receiver]] = []


@torch.library.custom_op(
    "trainprobe::tap",
    mutates_args=(),
    schema="(Tensor number, Tensor[] tensors, str names, bool entering) -> ()",
)
def _tap(number: torch.Tensor, tensors: list[torch.Tensor], names: str, entering: bool) -> None:
    for modules, receive in _open:
        with private.unobserved():
            leaves = flattened()
            leaves.names = names.splitlines()
            leaves.tensors = [tensor.clone() for tensor in tensors]  # its buffers are reused
            receive(modules[int(number)], leaves, entering)


_tap.register_fake(lambda number, tensors, names, entering: None)
private.keep_in_order(_tap)


@contextmanager
def tapped(modules: Iterable[nn.Module], receive: Receiver) -> Iterator[None]:
    """Only for the length of one compiled call, so that the model can be copied or pickled."""
    listed = list(dict.fromkeys(modules))
    with ExitStack() as undo:
        _open.append((listed, receive))
        undo.callback(_open.clear)
        for number, module in enumerate(listed):
            with private.unobserved(), torch.inference_mode(False):
                vars(module)[_NUMBER] = torch.tensor(number, device="cpu")
            undo.callback(vars(module).pop, _NUMBER)
            undo.enter_context(private.hooks_with_fixed_keys(module, _before, _after))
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
