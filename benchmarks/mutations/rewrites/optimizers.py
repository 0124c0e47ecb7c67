"""AdamW and SGD as other libraries write them."""

from functools import partial

import torch
from torch import Tensor

from mutations.job import Job, NoPlace, wide


class HandWritten(torch.optim.Optimizer):
    def __init__(self, weights: list[Tensor], style: str, **settings):
        super().__init__(weights, settings)
        self.style = style

    @torch.no_grad()
    def step(self, closure=None) -> None:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if self.style == "foreach":
                self.update_all(weights, group)
                continue
            for weight in weights:
                self._update(weight, self.state[weight], group)

    def _update(self, weight: Tensor, state: dict, group: dict) -> None:
        if self.style == "master":
            if "master" not in state:
                state["master"] = wide(weight).clone()
            master = state["master"]
            master -= self.change(master, wide(weight.grad), state, group)
            weight.copy_(master)
        elif self.style == "kahan":
            (owed,) = _zeros(state, weight, "compensation")
            owed -= self.change(weight, weight.grad, state, group)
            before = weight.clone()
            weight += owed
            owed += before - weight
        else:
            weight -= self.change(weight, weight.grad, state, group)


class Adam(HandWritten):
    # Faults turn these.
    corrects_bias, decouples_decay, eps_in_root = True, True, False

    def __init__(self, weights: list[Tensor], style: str, **settings):
        super().__init__(weights, style, betas=(0.9, 0.999), eps=1e-8, **settings)

    def _corrections(self, state: dict, group: dict) -> list[float]:
        state["step"] = state.get("step", 0) + 1
        return [1 - beta ** state["step"] if self.corrects_bias else 1 for beta in group["betas"]]

    def _root(self, square: Tensor, eps: float) -> Tensor:
        return (square + eps).sqrt() if self.eps_in_root else square.sqrt() + eps

    def change(self, weight: Tensor, gradient: Tensor, state: dict, group: dict) -> Tensor:
        (beta1, beta2), eps, decay = group["betas"], group["eps"], group["weight_decay"]
        mean, square = _zeros(state, weight, "m", "v")
        first, second = self._corrections(state, group)
        if not self.decouples_decay:
            gradient, decay = gradient + decay * weight, 0.0
        if self.style == "debiased":  # the moments are stored with their correction
            mean.lerp_(gradient, (1 - beta1) / first)
            square.lerp_(gradient * gradient, (1 - beta2) / second)
            direction = mean / self._root(square, eps)
        else:
            mean.copy_(beta1 * mean + (1 - beta1) * gradient)
            square.copy_(beta2 * square + (1 - beta2) * gradient**2)
            if self.style == "folded":
                direction = second**0.5 / first * mean / self._root(square, eps * second**0.5)
            else:
                direction = mean / first / self._root(square / second, eps)
        return group["lr"] * (direction + decay * weight)

    def update_all(self, weights: list[Tensor], group: dict) -> None:
        (beta1, beta2), rate, eps = group["betas"], group["lr"], group["eps"]
        states = [self.state[weight] for weight in weights]
        means, squares = zip(*(_zeros(self.state[w], w, "m", "v") for w in weights), strict=True)
        firsts, seconds = zip(*(self._corrections(state, group) for state in states), strict=True)
        gradients = [weight.grad for weight in weights]
        if self.decouples_decay:
            torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
        else:
            gradients = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])
        torch._foreach_mul_(means, beta1)
        torch._foreach_add_(means, gradients, alpha=1 - beta1)
        torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - beta2)
        roots = torch._foreach_div(squares, seconds)
        if self.eps_in_root:
            roots = torch._foreach_sqrt(torch._foreach_add(roots, eps))
        else:
            roots = torch._foreach_add(torch._foreach_sqrt(roots), eps)
        torch._foreach_addcdiv_(weights, means, roots, [-rate / first for first in firsts])


class Momentum(HandWritten):
    def change(self, weight: Tensor, gradient: Tensor, state: dict, group: dict) -> Tensor:
        (velocity,) = _zeros(state, weight, "velocity")
        gradient, momentum = gradient + group["weight_decay"] * weight, group["momentum"]
        if self.style == "averaged":
            return group["lr"] / (1 - momentum) * velocity.lerp_(gradient, 1 - momentum)
        return group["lr"] * velocity.copy_(momentum * velocity + gradient)

    def update_all(self, weights: list[Tensor], group: dict) -> None:
        velocities = [_zeros(self.state[weight], weight, "velocity")[0] for weight in weights]
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, [weight.grad for weight in weights])
        torch._foreach_add_(velocities, weights, alpha=group["weight_decay"])
        torch._foreach_sub_(weights, velocities, alpha=group["lr"])


def _zeros(state: dict, like: Tensor, *names: str) -> list[Tensor]:
    state.update({name: torch.zeros_like(like) for name in names if name not in state})
    return [state[name] for name in names]


def _use(optimizer: str, style: str, job: Job) -> None:
    if job.config.optimizer != optimizer or job.own_optimizer:
        raise NoPlace
    job.own_optimizer = partial(Adam if optimizer == "adamw" else Momentum, style=style)


_STYLES = ["textbook", "kahan", "master", "foreach"]
ADAMS = {f"adamw_{s}": partial(_use, "adamw", s) for s in [*_STYLES, "folded", "debiased"]}
REWRITES = ADAMS | {f"sgd_{s}": partial(_use, "sgd", s) for s in [*_STYLES, "averaged"]}
