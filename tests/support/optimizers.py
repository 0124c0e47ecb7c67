"""Optimizers as people write them by hand, with switches for their usual faults."""

import torch


class HandAdam(torch.optim.Optimizer):
    """AdamW in other words than torch's: the corrections are folded into the rate and epsilon."""

    def __init__(self, parameters, fault="", lr=1e-3, master=False):
        super().__init__(parameters, {"rate": lr})
        self.fault, self.master, self.count = fault, master, 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        (group,) = self.param_groups
        count = 1 if self.fault == "stuck count" else self.count
        first, second = (0.8, 0.999) if self.fault == "other beta" else (0.9, 0.999)
        root = (1 - second**count) ** 0.5
        for number, p in enumerate(group["params"]):
            state, gradient = self.state[p], p.grad.float()
            if not state:
                state.update(m=torch.zeros_like(gradient), v=torch.zeros_like(gradient))
                state.update({"wide": p.float().clone()} if self.master else {})
            weight = state.get("wide", p)
            if self.fault == "coupled decay":
                gradient = gradient + 0.01 * weight
            state["m"] = first * state["m"] + (1 - first) * gradient
            state["v"] = state["v"] + (1 - second) * (gradient * gradient - state["v"])
            spread = state["v"].sqrt() + 1e-8 * root
            if self.fault == "eps in the root":
                spread = (state["v"] + 1e-8 * root**2).sqrt()
            move = state["m"] / spread * (root / (1 - first**count))
            move = move + (self.fault != "coupled decay") * 0.01 * weight
            rate = group["rate"] * (1.05 if (self.fault, number) == ("one weight", 4) else 1)
            weight.sub_(move * rate)
            if self.master:
                p.copy_(weight)


class HandSGD(torch.optim.Optimizer):
    """Its velocity holds the rate, unlike torch's."""

    def __init__(self, parameters, fault="", lr=0.05):
        super().__init__(parameters, {"rate": lr})
        self.fault = fault

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
            share = 0.9 if self.fault == "dampened" else 1.0
            velocity.mul_(0.9).sub_(p.grad * (group["rate"] * share))
            p += velocity


class KahanSGD(torch.optim.Optimizer):
    """It keeps what rounding loses outside `state`."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.carries = [torch.zeros_like(p) for p in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p, carry in zip(group["params"], self.carries, strict=True):
            carry.sub_(p.grad, alpha=group["lr"])
            before = p.clone()
            p.add_(carry)
            carry.add_(before - p)


class Lamb(torch.optim.Optimizer):
    """Not elementwise: each weight moves by a share of its own norm."""

    def __init__(self, parameters, factor=1.0, rewritten=False):
        super().__init__(parameters, {"lr": 1e-2})
        self.factor, self.rewritten = factor, rewritten

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            mean = self.state[p].setdefault("mean", torch.zeros_like(p))
            if self.rewritten:
                mean.mul_(0.9).add_(p.grad * 0.1)
                trust = ((p * p).sum() + 1).sqrt() / (mean * mean).sum().sqrt()
                p.sub_(mean * trust * (group["lr"] * self.factor))
            else:
                mean.lerp_(p.grad, 0.1)
                trust = torch.hypot(p.norm(), torch.ones(())) / mean.norm()
                p.add_(mean * trust, alpha=-group["lr"] * self.factor)
