"""Gives the stand-in device the faulty kernel that FAULT names. Run, it records a training."""

import itertools
import os
import sys
import time

import torch
from torch import nn

from support.stand_in_device import DEV, KERNELS, Dev, skip_trials

aten, calls = torch.ops.aten, itertools.count()


def narrow_accumulator(a, b):
    total = a.new_zeros(len(a), b.shape[1])
    for k in range(len(b)):
        total += a[:, k : k + 1] * b[k]
    return total


def one_wrong_element(a, b):
    out = a @ b
    out[-1, -1] += 0.1 * out.abs().max()
    return out


def ignored_strides(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride()).tanh()


def flushed_subnormals(a, b):
    out = a * b
    return out.masked_fill(out.abs() < 2.0**-14, 0) if out.dtype == torch.float16 else out


def changing_order(a, b):
    shift = next(calls)
    return a.roll(shift, 1) @ b.roll(shift, 0)


def crash(x):
    if os.environ.get("CRASH") == "hang":
        time.sleep(600)
    return os.abort() if os.environ.get("CRASH") else x.tanh()


FAULTS = {
    "narrow accumulator": (aten.mm.default, narrow_accumulator, torch.bfloat16),
    "one wrong element": (aten.mm.default, one_wrong_element, torch.bfloat16),
    "ignored strides": (aten.tanh.default, ignored_strides, torch.float32),
    "flushed subnormals": (aten.mul.Tensor, flushed_subnormals, torch.float16),
    "changing order": (aten.mm.default, changing_order, torch.float32),
    "crash": (aten.tanh.default, crash, torch.float32),
}
if fault := os.environ.get("FAULT"):
    KERNELS[FAULTS[fault][0]] = FAULTS[fault][1]


class Gate(nn.Module):
    def forward(self, x):
        return x.t().tanh().t() * 2.0**-11 * 2.0**11


def train(folder, dtype, **options):
    import trainprobe

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(96, 24, bias=False), Gate(), nn.Linear(24, 4, bias=False))
    for layer in model[0], model[2]:
        layer.weight = nn.Parameter(Dev(layer.weight.detach().to(dtype)))
    x = Dev(torch.randn(20, 96).to(dtype))
    assert x.device == DEV
    with trainprobe.record(model, folder, **options):
        loss = model(x).float().square().mean()
        # The stand-in has no thread of its own for autograd.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()


if __name__ == "__main__":
    folder = sys.argv[1]
    skip_trials()
    for name, (operator, kernel, dtype) in FAULTS.items():
        KERNELS.clear()
        train(f"{folder}/{name}/healthy", dtype, check=True)
        KERNELS[operator] = kernel
        train(f"{folder}/{name}/online", dtype, check=True)
        train(f"{folder}/{name}/saved", dtype, tensors=True)
        train(f"{folder}/{name}/plain", dtype)
