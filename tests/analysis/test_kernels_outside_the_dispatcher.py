"""Kernels that write through raw pointers are blamed on the line that launches them."""

import ctypes
import textwrap

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainprobe
from support import toy
from support.custom_kernels import KERNELS, Build, compute, differentiate, record, scaled
from trainprobe.capture.launch_lines import launch_lines
from trainprobe.capture.torch_base.private import unobserved

FP32, BF16 = torch.float32, torch.bfloat16


def write(target, source):
    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)


def forward_kernel(y, x, w):
    with unobserved():
        write(y, compute("rms_norm", x, w))


def backward_kernel(dx, dw, dy, x, w):
    with unobserved():
        for target, source in zip((dx, dw), differentiate("rms_norm", dy, x, w), strict=True):
            write(target, source)


class IntoEmpty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        y = torch.empty_like(x)
        ctx.save_for_backward(x, w)
        forward_kernel(y, x, w)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        dx, dw = torch.empty_like(x), torch.zeros_like(w)
        backward_kernel(dx, dw, dy, x, w)
        return dx.view(x.shape), dw


class InPlace(torch.autograd.Function):
    """As Liger's kernels."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        y = x.clone()
        forward_kernel(y, x, w)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        dw = torch.empty_like(w)
        backward_kernel(dy, dw, dy, x, w)
        return dy, dw


INTO_EMPTY = IntoEmpty.apply  # bound before any recording, as at a package's import


@pytest.mark.heavy(but={"reference": ["itself in fp32"], "phase": ["backward"]})
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("reference", ["itself in fp32", "itself in bf16", "plain code"])
def test_a_wrong_kernel_is_blamed_on_its_launch(tmp_path, reference, phase):
    kernel = KERNELS["rms_norm"] if reference == "plain code" else INTO_EMPTY
    theirs = record(tmp_path / "reference", kernel, FP32 if "fp32" in reference else BF16)
    ours = record(tmp_path / "suspect", INTO_EMPTY, BF16, Build(**{phase: scaled(1.1)}))
    verdict = trainprobe.compare(theirs, ours)
    toy.assert_blames(verdict, "1", phase)
    assert verdict.culprit.source.startswith(f"{phase}_kernel(")


@pytest.mark.heavy(but={"phase": ["forward"]})
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_nan_is_blamed_on_its_launch(tmp_path, phase):
    verdict = trainprobe.find_nonfinite(
        record(tmp_path, INTO_EMPTY, BF16, Build(**{phase: scaled(torch.nan)}))
    )
    toy.assert_blames(verdict, "1", phase)
    assert verdict.culprit.source.startswith(f"{phase}_kernel(")
    assert verdict.culprit.op.startswith("unseen.IntoEmpty")


@pytest.mark.heavy
def test_a_nan_that_a_kernel_only_hands_on_is_blamed_on_its_origin(tmp_path):
    run = record(tmp_path, lambda x, w: INTO_EMPTY(x.log(), w), FP32)
    assert trainprobe.find_nonfinite(run).culprit.op == "aten.log"


@pytest.mark.heavy
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_kernel_that_writes_in_place(tmp_path, phase):
    theirs = record(tmp_path / "reference", InPlace.apply, FP32)
    ours = record(tmp_path / "suspect", InPlace.apply, BF16, Build(**{phase: scaled(1.1)}))
    toy.assert_blames(trainprobe.compare(theirs, ours), "1", phase)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("ours", [INTO_EMPTY, InPlace.apply], ids=["into empty", "in place"])
@pytest.mark.parametrize("theirs", [KERNELS["rms_norm"], INTO_EMPTY], ids=["plain", "kernel"])
def test_healthy_kernels_pass(tmp_path, theirs, ours, dtype):
    runs = record(tmp_path / "reference", theirs, FP32), record(tmp_path / "suspect", ours, dtype)
    assert trainprobe.compare(*runs).passed
    assert trainprobe.find_nonfinite(runs[1]).passed


@pytest.mark.heavy
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_kernel_under_activation_checkpointing(tmp_path, reentrant):
    def kernel(x, w):
        return checkpoint(INTO_EMPTY, x, w, use_reentrant=reentrant)

    theirs = record(tmp_path / "reference", INTO_EMPTY, FP32)
    assert trainprobe.compare(theirs, record(tmp_path / "healthy", kernel, BF16)).passed
    wrong = record(tmp_path / "wrong", kernel, BF16, Build(backward=scaled(1.1)))
    toy.assert_blames(trainprobe.compare(theirs, wrong), "1", "backward")


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("y = torch.empty_like(x)\nn = len(y) + y.size(0)\nkernel[grid](\n  x, y)", 4),
        ("a, self.b = x.new_empty(3), x.new_empty(3)\nf(x)\nrun(out=self.b.data_ptr())", 4),
        ("y = extension.norm(x)\nf(y)", 2),
        ("return kernel(torch.empty_like(x), x)", 2),
        ("y = torch.empty(3)\nctx.save_for_backward(y)\nreturn y", None),
    ],
)
def test_the_line_of_a_launch(tmp_path, body, line):
    (tmp_path / "kernel.py").write_text("def forward(x):\n" + textwrap.indent(body, "    "))
    assert next(iter(launch_lines(str(tmp_path / "kernel.py"), 2)), None) == line


class Launching(nn.Module):
    """It launches a kernel without an autograd Function, between two modules."""

    def __init__(self, factor):
        super().__init__()
        self.first, self.last, self._kernel = nn.Linear(16, 16), nn.Linear(16, 4), scaled(factor)

    def forward(self, x):
        x = self.first(x)
        y = torch.empty(x.shape)
        y.numpy()[:] = self._kernel(x.numpy())
        return self.last(y)


def infer(folder, model):
    with trainprobe.record(model, folder), torch.no_grad():
        model(torch.linspace(-1, 1, 128).view(8, 16))
    return folder


@pytest.mark.heavy
def test_a_kernel_that_a_module_launches(tmp_path):
    runs = []
    for factor in 1.0, 1.1, torch.nan:
        torch.manual_seed(0)
        runs.append(infer(tmp_path / str(factor), nn.Sequential(Launching(factor))))
    for verdict in trainprobe.compare(*runs[:2]), trainprobe.find_nonfinite(runs[2]):
        toy.assert_blames(verdict, "0", "forward")
        assert verdict.culprit.source.startswith("y.numpy()[:] =")


class Filling(nn.Module):
    def forward(self, buffer, x):
        buffer[:8] = x
        return buffer[:8] * 2


class Buffers(nn.Module):
    """Uninitialised memory that no kernel writes. `garbage` stands for what it held."""

    def __init__(self, garbage):
        super().__init__()
        self.filling, self._garbage = Filling(), lambda x: x.numpy().fill(garbage) or x

    def forward(self, x):
        cache = self._garbage(torch.empty(32, 16))
        x = self.filling(cache, x)
        ignored = self._garbage(torch.empty(8, 8))
        return torch.addmm(ignored, x, x.T, beta=0)


@pytest.mark.heavy
def test_uninitialised_memory_is_no_kernels_result(tmp_path):
    runs = [infer(tmp_path / str(each), Buffers(each)) for each in (1.0, torch.nan)]
    assert trainprobe.compare(*runs).passed
    assert trainprobe.find_nonfinite(runs[1]).passed


def test_autograd_is_left_as_it_was(tmp_path):
    classes = *torch.autograd.Function.__mro__[:2], torch.autograd.function.BackwardCFunction
    before = [vars(each).get("apply") for each in classes]
    infer(tmp_path, nn.Identity())
    assert [vars(each).get("apply") for each in classes] == before
