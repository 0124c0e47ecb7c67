"""Custom operators that stand for a vendor's kernels. Both runs call them; a fault breaks them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from mutations.job import Job, is_layer, is_linear, operands, wide

# By the result that it spoils. A recording sees nothing of what happens inside an operator.
defects: dict[str, Callable[[Tensor], Tensor]] = {}


def _result(name: str, value: Tensor) -> Tensor:
    return defects[name](value.contiguous()) if name in defects else value.contiguous()


@torch.library.custom_op("mutations::kernel", mutates_args=())
def kernel(x: Tensor) -> Tensor:
    return _result("output", x.clone())


@torch.library.custom_op("mutations::project", mutates_args=())
def project(x: Tensor, weight: Tensor) -> Tensor:
    return _result("output", F.linear(x, weight))


@torch.library.custom_op("mutations::project_backward", mutates_args=())
def project_backward(gradient: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    of_weight = gradient.flatten(0, -2).T @ x.flatten(0, -2)
    return _result("input gradient", gradient @ weight), _result("weight gradient", of_weight)


@torch.library.custom_op("mutations::standardize", mutates_args=())
def standardize(x: Tensor, eps: float) -> Tensor:
    return _result("output", F.layer_norm(x, x.shape[-1:], eps=eps))


@torch.library.custom_op("mutations::standardize_backward", mutates_args=())
def standardize_backward(gradient: Tensor, x: Tensor, eps: float) -> Tensor:
    variance, mean = torch.var_mean(wide(x), -1, correction=0, keepdim=True)
    scale, gradient = (variance + eps).rsqrt(), wide(gradient)
    unit = (x - mean) * scale
    along = gradient.mean(-1, keepdim=True) + unit * (gradient * unit).mean(-1, keepdim=True)
    return _result("input gradient", ((gradient - along) * scale).to(x.dtype))


def _keep_input_and_eps(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.eps = inputs[1]


kernel.register_autograd(lambda _, gradient: gradient)
project.register_autograd(
    lambda ctx, gradient: project_backward(gradient, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
standardize.register_autograd(
    lambda ctx, gradient: (standardize_backward(gradient, *ctx.saved_tensors, ctx.eps), None),
    setup_context=_keep_input_and_eps,
)


def install(job: Job) -> None:
    """Comes before any rewrite, so that every run of a seed picks the same module."""

    def linear(x):
        x, weight, bias = operands(module, x)
        return project(x, weight) if bias is None else project(x, weight) + bias

    def norm(x):
        return (standardize(x, module.eps) * module.weight + module.bias).to(x.dtype)

    test, forward = {
        "copy": (is_layer, lambda x: kernel(type(module).forward(module, x))),
        "linear": (is_linear, linear),
        "norm": (lambda m: type(m) is torch.nn.LayerNorm, norm),
    }[job.config.kernel]
    job.kernel_module, module = job.pick(test)
    job.claim(job.kernel_module)
    module.forward = forward
