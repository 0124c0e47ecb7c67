"""Faults inside the custom operators that both runs call."""

import torch
from torch import Tensor

from mutations import kernels
from mutations.faults.planting import Blame, fault, owners
from mutations.job import Job, wide

# Each of these adds about `error` to the relative L2 error.


def _scaled(x: Tensor, error: float) -> Tensor:
    return x * (1 - error)


def _biased(x: Tensor, error: float) -> Tensor:
    return x + error * x.square().mean().sqrt()


def _noisy(x: Tensor, error: float) -> Tensor:
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    return x * (1 + error * noise.to(x.device))


def _leaking(x: Tensor, error: float) -> Tensor:
    return x + error * x.roll(1, -1)


def _without_tail(x: Tensor, error: float) -> Tensor:
    x.view(-1)[-max(round(x.numel() * error**2), 1) :] = 0
    return x


def _without_channels(x: Tensor, error: float) -> Tensor:
    x[..., -max(round(x.shape[-1] * error**2), 1) :] = 0
    return x


def _coarse(x: Tensor, error: float) -> Tensor:
    spacing = (12**0.5 * error * x.square().mean().sqrt()).clamp(min=1e-30)
    return (x / spacing).round() * spacing


_FURTHER_KINDS = {_scaled: ["constant factor"], _coarse: ["lower precision"]}
_DEFECTS = [_scaled, _biased, _noisy, _leaking, _without_tail, _without_channels, _coarse]


def _spoil(job: Job, result: str, defect=None, error: float = 0.0) -> Blame:
    defect, error = defect or job.chance.choice(_DEFECTS), error or job.chance.uniform(0.05, 0.3)
    job.start = lambda: kernels.defects.update(
        {result: lambda x: defect(wide(x), error).to(x.dtype)}
    )
    modules = [job.kernel_module]
    if result == "weight gradient":
        modules = owners(job, job.model.get_submodule(job.kernel_module).weight)
    return Blame(modules, ["operator", *_FURTHER_KINDS.get(defect, [])])


@fault(kernel=["copy"])
def wrong_kernel(job):
    return _spoil(job, "output", _without_tail, 0.25)


@fault(may_cancel=True, kernel=["linear"])
def product_kernel_forward(job):
    return _spoil(job, "output")


@fault(may_cancel=True, kernel=["linear"])
def product_kernel_backward(job):
    return _spoil(job, job.chance.choice(["input gradient", "weight gradient"]))


@fault(may_cancel=True, kernel=["norm"])
def norm_kernel_forward(job):
    return _spoil(job, "output")


@fault(may_cancel=True, kernel=["norm"])
def norm_kernel_backward(job):
    return _spoil(job, "input gradient")
