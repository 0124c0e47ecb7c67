"""Finds the wrappers around some models, and answers for all of them together."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from trainprobe.capture.torch.models import living_modules
from trainprobe.capture.torch.stacks.deepspeed import DeepSpeed
from trainprobe.capture.torch.stacks.fsdp import Fsdp
from trainprobe.capture.torch.stacks.megatron import Megatron
from trainprobe.capture.torch.stacks.stack import Slice, Stack
from trainprobe.capture.torch_base import private
from trainprobe.schema.errors import warn
from trainprobe.schema.parallel import Lines

T = TypeVar("T")
_STACKS: tuple[type[Stack], ...] = (Megatron, DeepSpeed, Fsdp)
_MOST_HEAP_SEARCHES = 4  # each takes a tenth of a second in a large process


class Wrappers:
    """A wrapper is part of the model that was given, or lies around it."""

    def __init__(self, modules: Callable[[], Iterable[nn.Module]]) -> None:
        self._modules = modules
        self._found: weakref.WeakKeyDictionary[nn.Module, type[Stack]] = weakref.WeakKeyDictionary()
        self._looked_at: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._unknown: set[type[Stack]] = set()
        self._searches = 0

    def notice(self, module: nn.Module) -> None:
        """A module that is called from outside any other."""
        for stack, kind in _loaded():
            if isinstance(module, kind) and module not in self._found:
                self._found[module] = stack

    def look(self) -> None:
        loaded = list(_loaded())
        new = [each for each in self._modules() if each not in self._looked_at] if loaded else []
        self._looked_at.update(new)
        for module in new:
            self.notice(module)
        marks = [mark for stack, _ in loaded for mark in stack.marks]
        taken = {id(each) for each in new if _is_marked(each, marks)}
        if taken and self._searches < _MOST_HEAP_SEARCHES:
            taken -= {id(inner) for wrapper in self._found for inner in wrapper.modules()}
            self._searches += bool(taken)
            kinds = tuple(kind for _, kind in loaded)
            for module in living_modules() if taken else ():
                if isinstance(module, kinds) and not taken.isdisjoint(map(id, module.modules())):
                    self.notice(module)

    def resting(self) -> list[Slice]:
        return self._ask(lambda stack: stack.resting())

    def updated(self, held: list[torch.Tensor]) -> dict[int, list[Slice]]:
        """By the id of each tensor of an optimizer: the parts of weights that it stands for."""
        if not self._found:
            return {}
        ids, found = set(map(id, held)), dict[int, list[Slice]]()
        with private.unobserved():
            views = {each.data_ptr(): each for each in held if _is_dense(each) and each.dim() == 1}
            for each in self._ask(lambda stack: stack.updated()):
                if id(each.flat) not in ids and each.flat is each.weight and _is_dense(each.flat):
                    view = views.get(each.flat.data_ptr() + each.offset * each.flat.element_size())
                    if view is not None and view.numel() == each.length:
                        each = each._replace(flat=view, offset=0)
                if id(each.flat) in ids:
                    found.setdefault(id(each.flat), []).append(each)
        return found

    def elsewhere(self) -> list[Slice]:
        """The weights of which this rank updates nothing."""
        return [each for each in self._ask(lambda stack: stack.updated()) if not each.length]

    def cuts_weights(self) -> bool:
        return any(each != "ZeRO-0" for each in self.shardings())

    def shardings(self) -> list[str]:
        return sorted(set(self._ask(lambda stack: [stack.sharding()])) - {""})

    def lines(self) -> Lines | None:
        return max(self._ask(lambda stack: [stack.lines()]), key=Lines.size, default=None)

    def _ask(self, question: Callable[[Stack], Iterable[T]]) -> list[T]:
        """All of this is private to the libraries. Without it, a model is recorded as it lies."""
        answers: list[T] = []
        for wrapper, stack in list(self._found.items()):
            try:
                answers += list(question(stack(wrapper))) if stack not in self._unknown else []
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                self._unknown.add(stack)
                warn(
                    f"this release of {stack.wrapper_class} keeps its state in an unknown way "
                    f"({error}), so its shards get no names and do not merge across layouts."
                )
        return answers


def wrappers_updated_by(held: list[torch.Tensor], modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those among `modules` whose weights an optimizer with these tensors stands for."""
    kinds, found = tuple(kind for _, kind in _loaded()), []
    for module in (each for each in modules if isinstance(each, kinds)):
        wrappers = Wrappers(tuple)
        wrappers.notice(module)
        found += [module] * bool(wrappers.updated(held))
    return found


def _loaded() -> Iterator[tuple[type[Stack], Any]]:
    for stack in _STACKS:
        if kind := getattr(sys.modules.get(stack.home), stack.wrapper_class, None):
            yield stack, kind


def _is_marked(module: nn.Module, marks: list[str]) -> bool:
    weights = private.own_tensors(module, False)
    return any(hasattr(weight, mark) for _, weight in weights for mark in marks)


def _is_dense(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
