"""Faults in what outlives a call: optimizer state, averages, statistics, caches and gradients."""

import torch
from torch import nn
from torch.nn import functional as F

from mutations.faults.planting import (
    EARLIER,
    LATER,
    Blame,
    all_weights,
    before,
    fault,
    instead,
    pick_weight,
)
from mutations.job import is_layer


class Cached(torch.autograd.Function):
    """Computes with a kept copy of a weight, as layers that quantize their weights do."""

    @staticmethod
    def forward(ctx, weight, copy):
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@fault(LATER)
def state_cleared(job):
    before(job, "update", lambda: job.optimizer.state.clear(), once=True)
    return all_weights("lost state")


@fault(LATER)
def moments_zeroed(job):
    name, _, modules = pick_weight(job)

    def zero():
        for key, value in job.optimizer.state[job.weights[name]].items():
            if key not in ("step", "master"):
                value.zero_()

    before(job, "update", zero, once=True)
    return Blame([*modules, ""], ["lost state"])


@fault(average=[True])
def average_decay(job):
    job.start = lambda: setattr(job, "decay", job.chance.choice([0.1, 0.8, 0.99]))
    return all_weights("setting", "update rule")


@fault(average=[True])
def average_twice(job):
    instead(job, "average", lambda healthy: (healthy(), healthy()))
    return all_weights("repeated update")


@fault()
def statistics_twice(job):
    name, module = job.pick(lambda m: isinstance(m, nn.BatchNorm2d))
    forward = module.forward

    def twice(x):
        with torch.no_grad():
            forward(x)
        return forward(x)

    job.start = lambda: setattr(module, "forward", twice)
    return Blame([name], ["repeated update"])


@fault(LATER)
def stale_weight(job):
    name, module = job.pick(lambda m: type(m) is nn.Linear, untouched=True)
    cache = []

    def forward(x):
        if not job.faulty:
            cache[:] = [module.weight.detach().clone()]
        return F.linear(x, Cached.apply(module.weight, cache[0]), module.bias)

    module.forward = forward
    return Blame([name], ["stale value"])


@fault(EARLIER)
def gradients_kept(job):
    instead(job, "clear", lambda _: None)
    # The next backward pass adds to every weight's gradient, in that weight's module.
    named = job.model.named_modules()
    return Blame(["", *(n for n, m in named if list(m.parameters(False)))], ["accumulation"])


@fault(EARLIER)
def one_gradient_kept(job):
    _, weight, modules = pick_weight(job)

    def clear(healthy):
        gradient = weight.grad
        healthy()
        weight.grad = gradient

    instead(job, "clear", clear)
    return Blame([*modules, ""], ["accumulation"])


@fault()
def saved_input_overwritten(job):
    name, module = job.pick(is_layer)

    def use_as_scratch(_module, inputs, _out):
        if job.faulty:
            inputs[0].data.sigmoid_()  # through `data`, autograd does not notice

    module.register_forward_hook(use_as_scratch)
    return Blame([name], ["aliasing"])


@fault()
def shared_gradient_buffer(job):
    _, first, _ = pick_weight(job)
    _, second, modules = pick_weight(job, lambda w: w.shape == first.shape and w is not first)
    before(job, "gather", lambda: second.grad.copy_(first.grad))
    return Blame([*modules, ""], ["aliasing", "other code"])
