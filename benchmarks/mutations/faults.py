"""Each fault changes a model or its training, and returns the modules that may be blamed."""

import random
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_broken_kernel = False


@dataclass
class Plant:
    model: nn.Module
    chance: random.Random
    narrow: bool  # whether the run computes in 16 bits anyway
    called: set[str]
    step: int = 0
    optimizer_settings: dict = field(default_factory=dict)
    shift_inputs: bool = False

    def pick(self, test) -> tuple[str, nn.Module]:
        """Raises IndexError if the model has no such module."""
        named = self.model.named_modules()
        return self.chance.choice([(n, m) for n, m in named if n in self.called and test(m)])

    def on_output(self, change) -> list[str]:
        name, module = self.pick(is_layer)
        module.register_forward_hook(lambda _module, _inputs, out: change(out))
        return [name]

    def weight(self, test=lambda weight: True) -> tuple[list[str], Tensor]:
        _, module = self.pick(lambda m: is_layer(m) and test(m.weight))
        named = self.model.named_modules()
        return [n for n, m in named if getattr(m, "weight", None) is module.weight], module.weight


def is_layer(module) -> bool:
    return isinstance(module, nn.Linear | nn.Conv2d) or type(module).__name__ == "Conv1D"


def is_norm(module) -> bool:
    return "Norm" in type(module).__name__ and not list(module.children())


def is_activation(module) -> bool:
    return any(word in type(module).__name__ for word in ("GELU", "ReLU", "SiLU"))


@torch.library.custom_op("mutations::kernel", mutates_args=())
def kernel(x: Tensor) -> Tensor:
    """Stands for a vendor's kernel: both runs call it, and one gets a wrong tail."""
    out = x.contiguous().clone()
    if _broken_kernel:
        out.view(-1)[-max(out.numel() // 16, 1) :] = 0
    return out


kernel.register_autograd(lambda _, gradient: gradient)


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def norm_eps(plant):
    name, module = plant.pick(is_norm)
    attribute = "eps" if hasattr(module, "eps") else "variance_epsilon"
    setattr(module, attribute, max(getattr(module, attribute) * 10, 1e-5))
    return [name]


def skipped_norm(plant):
    name, module = plant.pick(is_norm)
    module.forward = lambda x: x
    return [name]


def other_activation(plant):
    name, module = plant.pick(is_activation)
    module.forward = F.gelu if "GELU" not in type(module).__name__ else F.silu
    return [name]


def attention_scale(plant):
    name, module = plant.pick(lambda m: isinstance(getattr(m, "scaling", None), float))
    module.scaling *= plant.chance.choice([0.5, 1.25, 2.0])
    return [name]


def scaled_output(plant):
    factor = plant.chance.choice([1.02, 1.1, 0.5])
    return plant.on_output(lambda out: out * factor)


def offset_output(plant):
    return plant.on_output(lambda out: out + 0.02)


def rolled_channels(plant):
    return plant.on_output(lambda out: out.roll(1, -1))


def stray_dropout(plant):
    return plant.on_output(lambda out: F.dropout(out, 0.1))


def lower_precision(plant):
    dtype = torch.float8_e5m2 if plant.narrow else torch.bfloat16
    return plant.on_output(lambda out: out.to(dtype).to(out.dtype))


def late_scale(plant):
    return plant.on_output(lambda out: out * 1.2 if plant.step else out)


def scaled_gradient(plant):
    factor = plant.chance.choice([0.5, 1.2, -1.0])
    return plant.on_output(lambda out: ScaleGradient.apply(out, factor))


def detached(plant):
    name, module = plant.pick(lambda m: is_layer(m) and m is not list(plant.model.modules())[-1])
    module.register_forward_hook(lambda _module, _inputs, out: out.detach())
    return [name]


def wrong_kernel(plant, broken=True):
    def call(out):
        global _broken_kernel
        _broken_kernel = broken
        return kernel(out)

    return plant.on_output(call)


def transposed_weight(plant):
    names, weight = plant.weight(lambda w: w.ndim == 2)
    weight.data.copy_(weight.data.T.reshape(weight.shape).clone())
    return names


def zeroed_row(plant):
    names, weight = plant.weight()
    weight.data[plant.chance.randrange(3, len(weight))] = 0
    return names


def frozen_weight(plant):
    names, weight = plant.weight()
    weight.requires_grad_(False)
    return names


def shifted_input(plant):
    plant.shift_inputs = True
    return [""]


def optimizer_setting(plant):
    plant.optimizer_settings = plant.chance.choice([{"lr": 1.5e-3}, {"weight_decay": 0.1}])
    return [""]


FAULTS = {
    fault.__name__: fault
    for fault in (
        *(norm_eps, skipped_norm, other_activation, attention_scale, scaled_output, offset_output),
        *(rolled_channels, stray_dropout, lower_precision, late_scale, scaled_gradient, detached),
        *(wrong_kernel, transposed_weight, zeroed_row, frozen_weight, shifted_input),
        optimizer_setting,
    )
}
