"""Fused kernels as custom operators, in a small network, with faults that can be switched on."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

import trainprobe

WIDTH, LENGTH = 64, 32


def _heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def _attention(x, w):
    q, k, v = _heads(x * w), _heads(x.roll(1, -1)), _heads(x.roll(2, -1))
    return ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)


def _layer_norm(x, w):
    x = x - x.mean(-1, keepdim=True)
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w


def _rotary(x, w):
    angles = torch.arange(LENGTH)[:, None] * 0.8 ** torch.arange(WIDTH // 2).repeat(2)
    turned = torch.cat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], -1)
    return (x * angles.cos().to(x) + turned * angles.sin().to(x)) * w


def _scan(x, w):
    state, states = torch.zeros_like(x[:, 0]), []
    for each in x.unbind(1):
        states.append(state := state * (2 * w).sigmoid() + each)
    return torch.stack(states, 1)


def _cross_entropy(x, w):
    return -(x * w).log_softmax(-1) * torch.eye(LENGTH, WIDTH).to(x)


KERNELS = {
    "rms_norm": lambda x, w: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
    "layer_norm": _layer_norm,
    "batch_norm": lambda x, w: _layer_norm(x.flatten(0, 1).T, w[:, None]).T.reshape(x.shape),
    "mixing": _attention,
    "softmax": lambda x, w: (x * w).softmax(-1),
    "cross_entropy": _cross_entropy,
    "pool": lambda x, w: F.avg_pool2d(x * w, 3, 1, 1),
    "scan": _scan,
    "running_sum": lambda x, w: (x * w).cumsum(1),
    "rotary": _rotary,
    "swiglu": lambda x, w: F.silu(x * w) * x.roll(1, -1),
    "gelu": lambda x, w: F.gelu(x + w),
    "relu": lambda x, w: F.relu(x * w),
    "max_pool": lambda x, w: F.max_pool2d(x * w, 3, 1, 1),
    "slow_scan": lambda x, w: _scan(x, 2 * w),
    "difference": lambda x, w: x * w - (x * w).roll(1, 1),
}


def scaled(factor):
    return lambda x: x * factor


def noisy(size):
    def spoil(x):
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        return x + (size * x.float().square().mean().sqrt() * noise).to(x)

    return spoil


def last_rows(factor):
    """As a kernel that treats its last block wrongly."""
    return lambda x: torch.cat([x[:, : -LENGTH // 4], x[:, -LENGTH // 4 :] * factor], 1)


@dataclass
class Build:
    """How the kernels were built. It is no argument, so a recording does not show it."""

    fp32_inside: bool = True
    forward: object = None  # spoils the result
    backward: object = None  # spoils the input's gradient
    fp32_in_backward: bool = True


_build = [Build()]


def compute(name, x, w):
    dtype = torch.float32 if _build[0].fp32_inside else x.dtype
    y = KERNELS[name](x.to(dtype), w.to(dtype))
    return (_build[0].forward or torch.clone)(y).to(x.dtype).contiguous()


def differentiate(name, dy, x, w):
    dtype = torch.float32 if _build[0].fp32_inside and _build[0].fp32_in_backward else x.dtype
    dy, *operands = (each.detach().to(dtype) for each in (dy, x, w))
    with ThreadPoolExecutor(1) as pool:  # autograd is switched off inside an operator
        dx, dw = pool.submit(lambda: torch.func.vjp(KERNELS[name], *operands)[1](dy)).result()
    return (_build[0].backward or torch.clone)(dx).to(x.dtype).contiguous(), dw.to(w.dtype)


@cache
def custom_operator(name):
    @torch.library.custom_op(f"fused::my_{name}", mutates_args=())
    def forward(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return compute(name, x, w)

    @torch.library.custom_op(f"fused::my_{name}_bwd", mutates_args=())
    def backward(
        dy: torch.Tensor, x: torch.Tensor, w: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return differentiate(name, dy, x, w)

    forward.register_autograd(
        lambda ctx, dy: backward(dy, *ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return forward


class Fused(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.weight, self.kernel = nn.Parameter(1 + 0.1 * torch.randn(WIDTH)), kernel

    def forward(self, x):
        return self.kernel(x, self.weight)


def record(folder, kernel, dtype, build=None, gain=1.0, offset=0.0, last=False, relu=False, seed=0):
    """The kernel is module 1. Its input has about the deviation `gain` and the mean `offset`."""
    _build[0] = build or Build()
    torch.manual_seed(seed)
    head = (
        []
        if last
        else [nn.Linear(WIDTH, WIDTH), nn.ReLU() if relu else nn.Tanh(), nn.Linear(WIDTH, 8)]
    )
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Fused(kernel), *head)
    with torch.no_grad():
        model[0].weight.mul_(1.7 * gain)
        model[0].bias.mul_(gain).add_(offset)
        if last:
            model[1].weight.fill_(1)  # then a norm's gradient cancels almost completely
    x = torch.randn(4, LENGTH, WIDTH).to(dtype)
    with trainprobe.record(model.to(dtype), folder):
        model(x).float().square().mean().backward()
    return folder
