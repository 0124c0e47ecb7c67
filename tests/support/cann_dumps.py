"""Real computations of PyTorch on the CPU, written as CANN would dump them on a device."""

import itertools

import ml_dtypes
import torch
from readers.cann import tensor, write_kernel
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _array(x):
    x = x.detach().contiguous()
    if x.dtype == torch.bfloat16:
        return x.view(torch.uint16).numpy().view(ml_dtypes.bfloat16).copy()
    return x.numpy().copy()


class Device(TorchDispatchMode):
    """`kernels` changes results: it takes an operator's name, its count so far, and the result."""

    def __init__(self, kernels=None, tiled=False, sides=("input", "output"), first_call=0):
        super().__init__()
        self.folder, self._kernels, self._tiled, self._sides = None, kernels, tiled, sides
        self._calls, self._clock, self._counts = itertools.count(first_call), itertools.count(), {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if function.is_view or "empty" in name or name == "_unsafe_view":
            return function(*args, **(kwargs or {}))
        inputs = self._tensors(args)
        result = function(*args, **(kwargs or {}))
        self._counts[name] = self._counts.get(name, -1) + 1
        if self._kernels:
            self._kernels(name, self._counts[name], tree_leaves(result)[:1])
        short = name.title().replace("_", "")
        kernel = f"aclnn{short}_{next(self._calls)}_L0.{short}"
        for side, tensors in ("input", inputs), ("output", self._tensors(result)):
            if tensors and side in self._sides:
                write_kernel(self.folder, kernel, next(self._clock), **{f"{side}s": tensors})
        return result

    def _tensors(self, values):
        arrays = [_array(x) for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
        layouts = {2: "FRACTAL_NZ", 3: "FRACTAL_NZ", 4: "NC1HWC0"} if self._tiled else {}
        return [tensor(x, layouts.get(x.ndim, "ND"), padding=7) for x in arrays]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(24), nn.Linear(24, 72)
        self.mlp = nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        x = x + (q @ k.mT / 5).masked_fill(future, -torch.inf).softmax(-1) @ v
        return x + self.mlp(x)


def _model(name):
    if name == "attention":
        return nn.Sequential(Attention(), Attention(), nn.Flatten(), nn.Linear(216, 5)), (4, 9, 24)
    layers = nn.Conv2d(3, 20, 3), nn.BatchNorm2d(20), nn.ReLU(), nn.Conv2d(20, 6, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(96, 5)), (4, 3, 8, 8)


def dump(
    folder, model="convolutions", dtype=torch.float32, steps=1, trains=False, seed=0, **device
):
    """As msprobe's level L2 lays it out."""
    torch.manual_seed(seed)
    (net, shape), mode = _model(model), Device(**device)
    optimizer = torch.optim.Adam(net.to(dtype).parameters(), eps=1e-4)
    for step in range(steps):
        mode.folder = folder / f"step{step}" / f"2024010112000{step}" / "0"
        x, labels = torch.randn(shape).to(dtype), torch.randint(5, shape[:1])
        with mode, torch.set_grad_enabled(trains):
            result = net(x)
            if trains:
                nn.functional.cross_entropy(result, labels).backward()
                optimizer.step()
                optimizer.zero_grad()
    return folder


def other_rounding(name, count, results):
    """Sums end in another last bit, as under another order of their terms."""
    if name in ("addmm", "mm", "bmm", "convolution", "convolution_backward", "sum"):
        for x in filter(torch.is_tensor, results):
            draw = torch.Generator().manual_seed(count)
            signs = torch.randint(-1, 2, x.shape, generator=draw)
            x.copy_(x.double() * (1 + signs.double() * torch.finfo(x.dtype).eps))


def scaled(operator, call, factor):
    def change(name, count, results):
        if (name, count) == (operator, call):
            results[0].mul_(factor)

    return change
