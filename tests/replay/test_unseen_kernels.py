"""`check` cannot vouch for what a kernel outside the dispatcher has computed."""

import ctypes

import pytest
import torch
from torch import nn

import trainprobe
from support.checks import command


def write(target, array):
    ctypes.memmove(target.data_ptr(), array.ctypes.data, array.nbytes)
    return target


KERNELS = {
    "into empty": lambda x: write(torch.empty_like(x), x.numpy() * 2),
    "into zeros": lambda x: write(torch.zeros_like(x), x.numpy() * 2),
    "in place": lambda x: write(x + 0, x.numpy() * 2),
    "as an array": lambda x: torch.from_numpy(x.numpy() * 2),
    "as a copy of an array": lambda x: torch.tensor(x.numpy() * 2),
}
HEALTHY = {
    "copied into empty": lambda x: torch.empty_like(x).copy_(x * 2),
    "with out": lambda x: torch.mul(x, 2, out=torch.empty_like(x)),
    "ignored operand": lambda x: torch.addmm(torch.empty_like(x), x, 2 * torch.eye(8), beta=0),
    "with a constant": lambda x: x * torch.tensor([2.0] * 8),
}


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("name", [*KERNELS, *HEALTHY])
def test_result_of_a_kernel(tmp_path, capsys, name, in_backward):
    kernel = (KERNELS | HEALTHY)[name]

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2 if in_backward else kernel(x.detach()))
        backward = staticmethod(
            lambda _, gradient: kernel(gradient) if in_backward else gradient * 2
        )

    class Layer(nn.Linear):
        def forward(self, x):
            return Double.apply(super().forward(x)).tanh()

    model = Layer(8, 8)
    with trainprobe.record(model, tmp_path, check=True):
        model(torch.randn(4, 8)).sum().backward()
    code, found = command(capsys, "check", tmp_path)
    assert code == (3 if name in KERNELS else 0), found["gaps"]
    assert ("bypass the dispatcher" in str(found["gaps"])) == (name in KERNELS)
