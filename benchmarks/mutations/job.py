"""One training before and while it runs: the parts that rewrites and faults replace."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from mutations.configuration import Configuration
from mutations.survey import Survey


class NoPlace(Exception):
    """The training has nothing that the rewrite or fault could change."""


@dataclass
class Job:
    config: Configuration
    model: nn.Module
    survey: Survey
    batches: list[dict[str, Tensor]]
    rank: int
    stages: dict[str, Callable[["Job"], None]]  # what follows the backward pass, in order
    chance: random.Random = field(default_factory=random.Random)
    step: int = 0
    decay: float = 0.9  # of the moving average
    schedule_offset: int = 0
    seed_offset: int = 0

    replaced: set[str] = field(default_factory=set)  # modules and stages that have other code
    bypassed: set[str] = field(default_factory=set)  # modules that are no longer called
    readers: dict[str, str] = field(default_factory=dict)  # who now reads a module's weights
    permuted: dict[str, tuple[int, Tensor]] = field(default_factory=dict)  # dimension and order
    functions: dict[str, Callable] = field(default_factory=dict)  # for `torch.nn.functional`
    kernel_module: str = ""
    own_optimizer: Callable[..., torch.optim.Optimizer] | None = None
    start: Callable[[], object] = lambda: None  # runs as the fault's first step begins

    # These exist only once rewrites and faults are in place.
    weights: dict[str, Tensor] = field(init=False)  # those that the optimizer updates
    averages: list[Tensor] = field(init=False)
    optimizer: torch.optim.Optimizer = field(init=False)
    scaler: torch.amp.GradScaler = field(init=False)

    @property
    def faulty(self) -> bool:
        return self.step >= self.config.first_step

    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def places(self, test, untouched: bool = False) -> list[tuple[str, nn.Module]]:
        closed = self.bypassed | self.replaced if untouched else self.bypassed
        called = self.survey.inputs.keys() - closed
        found = [(n, m) for n, m in self.model.named_modules() if n in called and test(m)]
        if not found:
            raise NoPlace
        return found

    def pick(self, test, untouched: bool = False) -> tuple[str, nn.Module]:
        return self.chance.choice(self.places(test, untouched))

    def claim(self, *parts: str) -> None:
        if self.replaced.intersection(parts):
            raise NoPlace
        self.replaced.update(parts)


def is_linear(module) -> bool:
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def is_layer(module) -> bool:
    return is_linear(module) or isinstance(module, nn.Conv2d)


def is_norm(module) -> bool:
    return "Norm" in type(module).__name__ and not list(module.children())


def is_activation(module) -> bool:
    return any(word in type(module).__name__ for word in ("GELU", "ReLU", "SiLU"))


def operands(module: nn.Module, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """A layer's input, weight (outputs first) and bias, in the type that it computes in."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    weight = module.weight.T if type(module).__name__ == "Conv1D" else module.weight
    return x.to(dtype), weight.to(dtype), None if module.bias is None else module.bias.to(dtype)


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
