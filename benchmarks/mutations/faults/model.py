"""Faults in a model's code and weights."""

import torch
from torch.nn import functional as F

from mutations.faults.planting import LATER, Blame, fault, pick_weight
from mutations.job import Job, is_activation, is_layer, is_norm


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def _on_output(job: Job, change, *kinds: str, test=is_layer) -> Blame:
    name, module = job.pick(test)
    module.register_forward_hook(lambda _module, _inputs, out: change(out) if job.faulty else out)
    return Blame([name], list(kinds))


def _on_weight(job: Job, change, *kinds: str, test=lambda weight: True) -> Blame:
    _, weight, modules = pick_weight(job, test)
    job.start = lambda: change(weight)
    if job.config.first_step and "weights" in kinds:
        # Then the recording holds the calls that spoil the weight, outside any module.
        return Blame([*modules, ""], [*kinds, "other code"])
    return Blame(modules, list(kinds))


@fault(may_cancel=True)
def norm_eps(job):
    name, module = job.pick(is_norm)
    attribute = "eps" if hasattr(module, "eps") else "variance_epsilon"
    job.start = lambda: setattr(module, attribute, max(getattr(module, attribute) * 10, 1e-5))
    return Blame([name], ["setting"])


@fault(may_cancel=True)
def skipped_norm(job):
    name, module = job.pick(is_norm)
    job.start = lambda: setattr(module, "forward", lambda x: x)
    return Blame([name], ["other code"])


@fault()
def other_activation(job):
    name, module = job.pick(is_activation)
    other = F.gelu if "GELU" not in type(module).__name__ else F.silu
    job.start = lambda: setattr(module, "forward", other)
    return Blame([name], ["other code"])


@fault()
def attention_scale(job):
    name, module = job.pick(lambda m: isinstance(getattr(m, "scaling", None), float))
    scaling = module.scaling * job.chance.choice([0.5, 1.25, 2.0])
    job.start = lambda: setattr(module, "scaling", scaling)
    return Blame([name], ["setting", "constant factor"])


@fault(may_cancel=True)
def scaled_output(job):
    factor = job.chance.choice([1.02, 1.1, 0.5])
    return _on_output(job, lambda out: out * factor, "constant factor")


@fault(LATER, may_cancel=True)
def late_scale(job):
    return _on_output(job, lambda out: out * 1.2, "constant factor")


@fault(may_cancel=True)
def offset_output(job):
    return _on_output(job, lambda out: out + 0.02, "other code")


@fault(may_cancel=True)
def rolled_channels(job):
    return _on_output(job, lambda out: out.roll(1, -1), "layout")


@fault()
def broadcast_sample(job):
    return _on_output(job, lambda out: out[:1] + torch.zeros_like(out), "broadcast", "other code")


@fault()
def saturated_output(job):
    def clamp(out):
        limit = 0.4 * out.detach().abs().max().item()
        return out.clamp(-limit, limit)

    return _on_output(job, clamp, "saturation", "other code")


@fault()
def stray_dropout(job):
    return _on_output(job, lambda out: F.dropout(out, 0.1), "other code", "random state")


@fault()
def lower_precision(job):
    dtype = torch.bfloat16 if job.config.precision == "fp32" else torch.float8_e5m2
    return _on_output(job, lambda out: out.to(dtype).to(out.dtype), "lower precision")


@fault()
def scaled_gradient(job):
    factor = job.chance.choice([0.5, 1.2, -1.0])
    return _on_output(job, lambda out: ScaleGradient.apply(out, factor), "constant factor")


@fault()
def detached(job):
    *_, last = job.model.modules()
    return _on_output(
        job, torch.Tensor.detach, "requires_grad", test=lambda m: is_layer(m) and m is not last
    )


@fault()
def transposed_weight(job):
    def transpose(weight):
        weight.data.copy_(weight.data.T.reshape(weight.shape).clone())

    return _on_weight(job, transpose, "weights", "layout", test=lambda weight: weight.ndim == 2)


@fault()
def zeroed_row(job):
    def zero(weight):
        weight.data[job.chance.randrange(3, len(weight))] = 0

    return _on_weight(job, zero, "weights")


@fault()
def frozen_weight(job):
    return _on_weight(job, lambda weight: weight.requires_grad_(False), "requires_grad")
