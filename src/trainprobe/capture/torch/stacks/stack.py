"""What is asked of a library that spreads a training over ranks."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import distributed, nn

from trainprobe.capture.torch_base import private
from trainprobe.schema.parallel import Lines


class Slice(NamedTuple):
    """Consecutive elements of a weight, and the tensor in which this rank keeps them."""

    module: Any
    name: str
    weight: Any  # it has the attributes, but perhaps no elements
    shape: tuple[int, ...]  # of the weight
    first: int
    length: int  # 0 if other ranks have it all
    flat: torch.Tensor
    offset: int = 0

    @classmethod
    def entire(cls, module: Any, name: str, weight: torch.Tensor) -> "Slice":
        return cls(module, name, weight, tuple(weight.shape), 0, weight.numel(), weight)

    @property
    def is_whole(self) -> bool:
        return self.length == math.prod(self.shape)

    def of(self, tensor: Any) -> Any:
        """The same elements of `flat`'s gradient or state. Anything else is returned as it is."""
        is_alike = isinstance(tensor, torch.Tensor) and tensor.shape == self.flat.shape
        if not is_alike or (self.is_whole and tensor.shape == self.shape):
            return tensor
        with private.unobserved():
            part = tensor.detach().view(-1)[self.offset : self.offset + self.length]
            return part.view(self.shape) if self.is_whole else part

    def state(self, states: Mapping[Any, Any]) -> Any:
        """Its elements of what an optimizer keeps for `flat`."""
        found = states.get(self.flat, {})  # it is a defaultdict
        is_named = isinstance(found, Mapping)
        return {name: self.of(each) for name, each in found.items()} if is_named else found

    def gradient(self) -> Any:
        if (found := gradient_of(self.flat)) is None and not self.flat.is_leaf:
            # Megatron hands its optimizer views, and PyTorch warns of reading their gradients.
            return self._replace(flat=self.weight, offset=self.first).of(gradient_of(self.weight))
        return self.of(found)


def gradient_of(weight: torch.Tensor) -> Any:
    """Megatron-style trainers accumulate beside the parameter."""
    for name in "main_grad", "decoupled_grad":
        if (beside := getattr(weight, name, None)) is not None:
            return beside
    return weight.grad if weight.is_leaf else None


class Stack:
    """One wrapper of a model. It is made anew for each question, so that it keeps nothing alive."""

    home = ""  # the module of the wrapper's class
    wrapper_class = ""
    marks: tuple[str, ...] = ()  # attributes of the weights that it has taken over

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper

    def resting(self) -> Iterable[Slice]:
        """Of the weights that are not whole and up to date between two steps."""
        return ()

    def updated(self) -> Iterable[Slice]:
        """Of the tensors that an optimizer is given in the weights' place."""
        raise NotImplementedError

    def sharding(self) -> str:
        """In a few words: what it cuts between data ranks."""
        raise NotImplementedError

    def lines(self) -> Lines:
        raise NotImplementedError


def owned_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for module in model.modules():
        for name, weight in private.own_tensors(module, False):
            if weight is not None:
                yield module, name, weight


def ranks_of(group: Any) -> tuple[int, ...]:
    is_group = isinstance(group, distributed.ProcessGroup)
    return tuple(distributed.get_process_group_ranks(group)) if is_group else ()
