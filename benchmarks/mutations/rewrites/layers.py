"""Other forward methods for single linear, convolution, norm and activation modules."""

import math
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from mutations.job import Job, is_linear, operands, wide

REWRITES = {}


def some(job: Job, places: list) -> list:
    """One of the places, half of them, or all."""
    return job.chance.sample(places, job.chance.choice([1, (len(places) + 1) // 2, len(places)]))


def forward_of(test):
    def register(forward):
        def run(module, x):
            out = forward(module, x)
            # As the stock modules do. With other strides, a dropout would hit other elements.
            return out.contiguous() if test in (is_linear, is_layer_norm) else out

        def apply(job: Job) -> None:
            for name, module in some(job, job.places(test, untouched=True)):
                job.claim(name)
                module.forward = partial(run, module)

        REWRITES[forward.__name__] = apply
        return forward

    return register


def is_layer_norm(module) -> bool:
    return type(module) is nn.LayerNorm


def is_rms_norm(module) -> bool:
    return hasattr(module, "variance_epsilon")


def is_plain_convolution(module) -> bool:
    return type(module) is nn.Conv2d and module.groups == 1


def is_gelu(module) -> bool:
    return type(module).__name__ in ("GELU", "GELUActivation")


def is_silu(module) -> bool:
    return type(module).__name__ in ("SiLU", "SiLUActivation")


def _plus(out, bias):
    return out if bias is None else out + bias


@forward_of(is_linear)
def linear_einsum(module, x):
    x, weight, bias = operands(module, x)
    return _plus(torch.einsum("...i,oi->...o", x, weight), bias)


@forward_of(is_linear)
def linear_transposed(module, x):
    x, weight, bias = operands(module, x)
    out = (weight @ x.flatten(0, -2).T).T
    return _plus(out.reshape(*x.shape[:-1], -1), bias)


@forward_of(is_linear)
def linear_matmul(module, x):
    x, weight, bias = operands(module, x)
    return _plus(x @ weight.T, bias)


@forward_of(is_linear)
def linear_row_chunks(module, x):
    x, weight, bias = operands(module, x)
    return torch.cat([F.linear(rows, weight, bias) for rows in x.chunk(3, -2)], -2)


@forward_of(is_linear)
def linear_feature_chunks(module, x):
    x, weight, bias = operands(module, x)
    return _plus(torch.cat([F.linear(x, part) for part in weight.chunk(2)], -1), bias)


@forward_of(is_linear)
def linear_split_reduction(module, x):
    x, weight, bias = operands(module, x)
    (left, right), (first, second) = x.chunk(2, -1), weight.chunk(2, -1)
    return F.linear(left, first, bias) + F.linear(right, second)


@forward_of(is_linear)
def linear_scale_moved(module, x):
    x, weight, bias = operands(module, x)
    return F.linear(x / 3, weight * 3, bias)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.flatten(0, -2).T @ x.flatten(0, -2)


@forward_of(is_linear)
def linear_own_backward(module, x):
    x, weight, bias = operands(module, x)
    return _plus(Product.apply(x, weight), bias)


@forward_of(is_plain_convolution)
def convolution_unfold(module, x):
    x, weight, bias = operands(module, x)
    patches = F.unfold(x, module.kernel_size, module.dilation, module.padding, module.stride)
    out = F.linear(patches.mT, weight.flatten(1), bias).mT.contiguous()
    return out.unflatten(2, (math.isqrt(out.shape[2]), -1))  # all images here are square


@forward_of(lambda module: type(module) is nn.Conv2d)
def convolution_batch_chunks(module, x):
    return torch.cat([nn.Conv2d.forward(module, images) for images in x.chunk(2)])


@forward_of(is_layer_norm)
def layer_norm_two_passes(module, x):
    values = wide(x)
    centred = values - values.mean(-1, keepdim=True)
    deviation = (centred.square().mean(-1, keepdim=True) + module.eps).sqrt()
    return (centred / deviation * module.weight + module.bias).to(x.dtype)


@forward_of(is_layer_norm)
def layer_norm_folded(module, x):
    values = wide(x)
    variance, mean = torch.var_mean(values, -1, correction=0, keepdim=True)
    scale = (variance + module.eps).rsqrt() * module.weight
    return torch.addcmul(module.bias - mean * scale, values, scale).to(x.dtype)


class RootMeanSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, eps):
        scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return scale * gradient - x * scale**3 * (gradient * x).mean(-1, keepdim=True), None


@forward_of(is_layer_norm)
def layer_norm_own_backward(module, x):
    values = wide(x)
    unit = RootMeanSquare.apply(values - values.mean(-1, keepdim=True), module.eps)
    return (unit * module.weight + module.bias).to(x.dtype)


@forward_of(is_rms_norm)
def rms_norm_own_backward(module, x):
    return module.weight * RootMeanSquare.apply(wide(x), module.variance_epsilon).to(x.dtype)


@forward_of(is_rms_norm)
def rms_norm_builtin(module, x):
    unit = F.rms_norm(wide(x), x.shape[-1:], eps=module.variance_epsilon)
    return module.weight * unit.to(x.dtype)


@forward_of(is_rms_norm)
def rms_norm_log_space(module, x):
    values = wide(x)
    power = (values * values).sum(-1, keepdim=True) / x.shape[-1] + module.variance_epsilon
    return module.weight * (values * (-0.5 * power.log()).exp()).to(x.dtype)


@forward_of(lambda module: type(module) is nn.BatchNorm2d)
def batch_norm_by_hand(module, x):
    values, count = wide(x), x.numel() // x.shape[1]
    variance, mean = torch.var_mean(values, (0, 2, 3), correction=0)
    with torch.no_grad():
        module.num_batches_tracked += 1
        unbiased = variance * count / (count - 1)
        for running, now in (module.running_mean, mean), (module.running_var, unbiased):
            running.copy_(wide(running).lerp(now, module.momentum))
    scale = module.weight * (variance + module.eps).rsqrt()
    out = (values - mean[:, None, None]) * scale[:, None, None] + module.bias[:, None, None]
    return out.to(x.dtype)


@forward_of(is_gelu)
def gelu_by_hand(module, x):
    values = wide(x)
    return (0.5 * values * (1 + torch.erf(values / math.sqrt(2)))).to(x.dtype)


@forward_of(is_gelu)
def gelu_log_space(module, x):
    values = wide(x)
    return (values * torch.special.log_ndtr(values).exp()).to(x.dtype)


class Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.gelu(x)

    @staticmethod
    def backward(ctx, gradient):
        x = wide(ctx.saved_tensors[0])
        density = torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return (gradient * (torch.special.ndtr(x) + x * density)).to(gradient.dtype)


@forward_of(is_gelu)
def gelu_own_backward(module, x):
    return Gelu.apply(x)


@forward_of(is_silu)
def silu_by_hand(module, x):
    return x * torch.sigmoid(x)


@forward_of(is_silu)
def silu_log_space(module, x):
    values = wide(x)
    return (values * F.logsigmoid(values).exp()).to(x.dtype)


@forward_of(lambda module: type(module) is nn.ReLU)
def relu_by_mask(module, x):
    return x * (x > 0)
