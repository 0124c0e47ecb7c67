"""Custom operators as users write them, with their references. Run, it records them three ways."""

import itertools
import random
import sys

import numpy as np
import torch
from torch import Tensor

import trainprobe

calls = itertools.count()


def operator(function):
    return torch.library.custom_op(f"user::{function.__name__}", function, mutates_args=())


@operator
def dropped(x: Tensor) -> Tensor:
    return x * (torch.rand_like(x) > 0.5)


@operator
def dropped_too(x: Tensor) -> Tensor:
    return x * (torch.rand_like(x) > 0.5)


@operator
def jittered(x: Tensor) -> Tensor:
    return x * random.random() * np.random.rand()


@operator
def racing(x: Tensor) -> Tensor:
    return x.sum(0) - x[next(calls) % len(x)]


@operator
def half_inside(x: Tensor) -> Tensor:
    return x.half().exp().to(x.dtype)


@operator
def half_checkable(x: Tensor) -> tuple[Tensor, Tensor]:
    return x * 3, x.bfloat16().cumsum(0).float()


@operator
def exact(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x.relu(), x.sign(), x * 0


@operator
def upcast(x: Tensor) -> Tensor:
    return x.float().softmax(-1).to(x.dtype)


@operator
def reshaped(x: Tensor) -> Tensor:
    return (x * 2).reshape(x.shape[::-1])


@operator
def variance(x: Tensor) -> Tensor:
    return x.var(0)


@operator
def in_numpy(x: Tensor) -> Tensor:
    return x * 2


@operator
def counted(x: Tensor) -> Tensor:
    return x * 2 + 1


trainprobe.register_reference("user.dropped_too")(lambda x: x)
trainprobe.register_reference("user.reshaped")(lambda x: x * 2)
trainprobe.register_reference("user.variance")(lambda x: x.var(0, correction=0))
trainprobe.register_reference("user.in_numpy")(lambda x: x.numpy() * 2)
if __name__ != "__main__":
    trainprobe.register_reference("user.counted")(lambda x: x * 2)
else:
    for way, options in ("online", {"check": True}), ("saved", {"tensors": True}), ("plain", {}):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        x = torch.randn(60, 14)
        narrow, whole = x.bfloat16(), x.long()
        with trainprobe.record([], f"{sys.argv[1]}/{way}", **options):
            dropped(x), dropped_too(x), jittered(x), racing(x), half_inside(x), half_checkable(x)
            exact(x), upcast(narrow), reshaped(x), variance(x), in_numpy(x), counted(whole)
        print(random.random(), np.random.rand(), torch.rand(()).item())
