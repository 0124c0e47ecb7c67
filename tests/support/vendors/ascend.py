"""An Ascend A2 under torch_npu's defaults. File names are those under op_plugin/ or torch_npu/."""

import contextlib
from unittest import mock

import numpy as np
import torch
from torch.nn import functional as F

from support.ascend_schemas import SCHEMAS
from support.stand_in_device import CHECKS, KERNELS, garbage
from support.vendors import kernels
from support.vendors.kernels import aten

npu = torch.ops.npu
FRACTAL_NZ = 29
MASK_SIDE = 2048  # of the causal mask. Tests that need no real one make it smaller, for speed.

# config/op_plugin_functions.yaml. None of them has a kernel for the CPU.
_library = torch.library.Library("npu", "FRAGMENT")
for _schema in (
    *SCHEMAS.values(),
    "_npu_dropout(Tensor self, float p) -> (Tensor, Tensor)",
    "npu_dropout_backward(Tensor grad_output, Tensor mask, float p) -> Tensor",
    "_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor",
    "_npu_dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor",
    "_npu_format_cast(Tensor self, int acl_format) -> Tensor",
):
    _draws = _schema.startswith(("_npu_dropout(", "npu_fusion_attention("))
    _library.define(_schema, tags=[torch.Tag.nondeterministic_seeded] * _draws)

# docs/zh/api/native_api/pytorch_2-13-0/torch.md, for each operator that takes fingerprints.
_INTEGERS = "uint8 int8 int16 int32 int64"
_ALL_BUT_DOUBLE = f"bfloat16 float16 float32 {_INTEGERS} bool"
DTYPES = {
    name: dtypes.split()
    for names, dtypes in {
        "abs add amax cat clone ge stack sum": f"{_ALL_BUT_DOUBLE} float64",
        "eq le lt mul nan_to_num ne": _ALL_BUT_DOUBLE,
        "amin cumsum": f"float16 float32 {_INTEGERS} bool",
        "bitwise_and bitwise_not bitwise_or bitwise_xor": f"{_INTEGERS} bool",
        "clamp": f"bfloat16 float16 float32 {_INTEGERS}",
        "gather": "float16 float32 int16 int32 int64 bool",
        "neg": "bfloat16 float16 float32 int8 int32 int64",
        "sub": f"bfloat16 float16 float32 float64 {_INTEGERS}",
        "trunc": "float16 float32",
    }.items()
    for name in names.split()
}


def _refuse(operator, args):
    name, first = operator._opname, args[0][0] if isinstance(args[0], list) else args[0]
    if name in DTYPES and str(first.dtype).removeprefix("torch.") not in DTYPES[name]:
        raise RuntimeError(f"call aclnn {name} failed: {first.dtype} is not supported")
    if operator is aten.__rshift__.Tensor:  # ops/opapi/__Rshift__KernelNpuOpApi.cpp
        if torch.broadcast_shapes(first.shape, args[1].shape) != first.shape:
            raise RuntimeError("call aclnnRightShift failed: the result has the shape of self")


def _to_copy(x, dtype=None, **options):
    """csrc/aten/common/ToKernelNpu.cpp: a cast to float64 gives float32."""
    if dtype == torch.float64 != x.dtype and not options.get("device"):
        dtype = torch.float32
    return aten._to_copy(x, dtype=dtype, **options)


def _format_cast(self, acl_format):
    """Its memory is padded to blocks of 16 by 16, which its shape and strides do not show."""
    rows, columns = (-(-size // 16) * 16 for size in self.shape)
    memory = garbage(rows * columns, dtype=self.dtype).clone()
    return memory[: self.numel()].view(self.shape).copy_(self)


class _Switch:
    """npu/npu_config.py: any other name reads as None."""

    def __init__(self, allow_hf32):
        self.allow_hf32 = allow_hf32

    def __getattr__(self, name):
        return None


def _dropout(self, p):
    """ops/opapi/NativeDropoutKernelNpuOpApi.cpp: a bit for each element, padded to 128."""
    mask = garbage(-(-self.numel() // 128) * 16, dtype=torch.uint8)
    bits = np.unpackbits(mask.numpy(), bitorder="little")
    bits[: self.numel()] = torch.rand(self.numel()).gt(p).numpy()
    mask = torch.from_numpy(np.packbits(bits, bitorder="little"))
    return _dropout_backward(self, mask, p), mask


def _dropout_backward(grad_output, mask, p):
    """test/test_custom_ops/test_npu_flash_attention.py has the order of the bits."""
    bits = np.unpackbits(
        mask.view(torch.uint8).numpy(), count=grad_output.numel(), bitorder="little"
    )
    return grad_output * torch.from_numpy(bits).view(grad_output.shape) / (1 - p)


def _batch_norm(**given):
    """ops/aclops/BatchNormKernelNpu.cpp: it saves the variance."""
    y, mean, invstd = aten.native_batch_norm(**given)
    return y, mean, invstd**-2 - given["eps"]


def _batch_norm_backward(save_invstd, **given):
    return aten.native_batch_norm_backward(
        **given, save_invstd=(save_invstd + given["eps"]).rsqrt()
    )


def _max_pool(self, kernel_size, **rest):
    """ops/opapi/MaxPool2dWithIndicesKernelNpuOpApi.cpp: a padded int8 mask, not indices."""
    y = aten.max_pool2d_with_indices(self, kernel_size, **rest)[0]
    width = (-(-y[0, 0].numel() // 16) + 1) * 32
    return y, garbage(*y.shape[:2], kernel_size[0] * kernel_size[-1], width, dtype=torch.int8)


def _max_pool_backward(grad_output, self, indices, **rest):
    indices = aten.max_pool2d_with_indices(self, **rest)[1]
    return aten.max_pool2d_with_indices_backward(grad_output, self, **rest, indices=indices)


def _matmul(self, other):
    """Two vendors do not add in one order."""
    return self.flip(-1) @ other.flip(-2)


def _matmul_backward(grad, self, other, mask):
    """ops/opapi/MatmulBackwardKernelNpuOpApi.cpp"""
    rows, gradient = (x.flatten(0, -2) if other.dim() == 2 else x for x in (self, grad))
    factors = zip(mask, ((grad, other.mT), (rows.mT, gradient)), strict=True)
    return [_matmul(*pair) if is_wanted else None for is_wanted, pair in factors]


def _heads(layout, *tensors):
    return [x.transpose(1, 2) if layout == "BSND" else x for x in tensors]


def _hidden(q, k, atten_mask, sparse_mode):
    return kernels.future(q, k) if sparse_mode in (2, 3) else atten_mask


def _attention(query, key, value, input_layout, atten_mask, sparse_mode, scale, keep_prob, **_):
    """ops/opapi/FlashAttentionKernelNpuOpApi.cpp: only dropout writes the seed and the offset."""
    q, k, v = _heads(input_layout, query, key, value)
    hidden = _hidden(q, k, atten_mask, sparse_mode)
    out, scores = kernels.attention(q, k, v, scale, hidden, 1 - keep_prob)
    peak = scores.amax(-1, keepdim=True)
    statistics = (x.repeat(1, 1, 1, 8) for x in (peak, (scores - peak).exp().sum(-1, keepdim=True)))
    out = _heads(input_layout, out)[0].contiguous()
    return out, *statistics, q.new_empty(0), *garbage(2, 1, dtype=torch.int64)


def _attention_with_integers(**given):
    *tensors, seed, offset = _attention(**given)
    return *tensors, int(seed), int(offset), 0


def _attention_grad(query, key, value, dy, attention_in, input_layout, scale_value, **given):
    tensors = _heads(input_layout, dy, query, key, value, attention_in)
    hidden = _hidden(*tensors[1:3], given["atten_mask"], given["sparse_mode"])
    found = _heads(input_layout, *kernels.attention_backward(*tensors, scale_value, hidden))
    return *(x.contiguous() for x in found), query.new_empty(0), torch.empty(0)


def _turned(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _rotary_backward(grad, self, r1, r2, **_):
    """ops/opapi/RotaryMulBackwardKernelNpuOpApi.cpp: constant tables get no gradient written."""
    dx = (grad.float() * r1 - _turned(grad.float() * r2)).to(self)
    return dx, garbage(*r1.shape, dtype=dx.dtype), garbage(*r2.shape, dtype=dx.dtype)


def _swiglu(self, dim):
    gate, up = self.float().chunk(2, dim)
    return (F.silu(gate) * up).to(self)


def _swiglu_backward(grad_output, self, dim):
    gate, up = self.float().chunk(2, dim)
    halves = aten.silu_backward(grad_output * up, gate), grad_output * F.silu(gate)
    return torch.cat(halves, dim).to(self)


_KERNELS = {
    **kernels.convolutions(bits=11),  # HF32 is their default: npu/npu_config.py
    aten.native_batch_norm.default: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.max_pool2d_with_indices.default: _max_pool,
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
    aten.matmul.default: _matmul,
    aten.matmul_backward.default: _matmul_backward,
    aten.native_dropout.default: lambda input, p, train: _dropout(input, p),
    aten.native_dropout_backward.default: lambda grad_output, mask, scale: _dropout_backward(
        grad_output, mask, 1 - 1 / scale
    ),
    npu._npu_dropout.default: _dropout,
    npu.npu_dropout_backward.default: _dropout_backward,
    npu._npu_dtype_cast.default: lambda self, dtype: self.to(dtype, copy=True),
    npu._npu_dtype_cast_backward.default: lambda grad, dtype: grad.to(dtype, copy=True),
    npu._npu_format_cast.default: _format_cast,
    npu.npu_fusion_attention.default: _attention_with_integers,
    npu.npu_fusion_attention_v3.default: _attention,
    npu.npu_fusion_attention_grad.default: _attention_grad,
    npu.npu_fusion_attention_grad_v3.default: _attention_grad,
    npu.npu_rms_norm.default: lambda self, gamma, epsilon: kernels.rms_norm(self, gamma, epsilon),
    # Its weight's gradient is fp32: ops/opapi/RmsNormBackwardKernelOpApi.cpp
    npu.npu_rms_norm_backward.default: lambda dy, self, gamma, rstd: kernels.rms_norm_backward(
        dy, self, gamma, rstd
    ),
    npu.npu_rotary_mul.default: lambda self, r1, r2, **_: (
        self.float() * r1 + _turned(self.float()) * r2
    ).to(self),
    npu.npu_rotary_mul_backward.default: _rotary_backward,
    npu.npu_swiglu.default: _swiglu,
    npu.npu_swiglu_backward.default: _swiglu_backward,
}


def _derivative(operator, backward, library=_library, key="Autograd"):
    """As config/derivatives.yaml. `backward` is given the gradient, the named inputs, the results
    and which inputs need a gradient, and returns those of the first inputs."""

    class Node(torch.autograd.Function):
        __module__ = "torch.generated"  # torch_npu's nodes are C++, where no recorder looks

        @staticmethod
        def forward(ctx, *args):
            with torch._C._AutoDispatchBelowAutograd():
                results = operator(*args)
            listed = results if isinstance(results, tuple) else (results,)
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*(x for x in (*args, *listed) if isinstance(x, torch.Tensor)))
            ctx.rest = [... if isinstance(x, torch.Tensor) else x for x in (*args, *listed)]
            return results

        @staticmethod
        def backward(ctx, grad, *_):
            saved, count = iter(ctx.saved_tensors), len(ctx.needs_input_grad)
            values = [next(saved) if x is ... else x for x in ctx.rest]
            given = {each.name: each.default_value for each in operator._schema.arguments}
            given |= dict(zip(given, values[:count], strict=False))
            found = backward(grad, given, values[count:], ctx.needs_input_grad)
            found = [found] if isinstance(found, torch.Tensor) else list(found)
            return tuple(found + [None] * (count - len(found)))

    library.impl(operator, lambda *args: Node.apply(*args), key)


def _attention_derivative(kernel):
    def backward(dy, given, results, needed):
        settings = "atten_mask keep_prob pre_tockens next_tockens sparse_mode".split()
        saved = "attention_in softmax_max softmax_sum softmax_in seed offset numels".split()
        return kernel(
            *(given[name] for name in ("query", "key", "value")),
            *(dy, given["head_num"], given["input_layout"]),
            scale_value=given["scale"],
            **{name: given[name] for name in settings},
            **dict(zip(saved, results, strict=False)),
        )[:3]

    return backward


for _operator, _backward in {
    npu._npu_dropout: lambda g, x, y, _: npu.npu_dropout_backward(g, y[1], x["p"]),
    npu._npu_dtype_cast: lambda g, x, *_: npu._npu_dtype_cast_backward(g, x["self"].dtype),
    npu._npu_format_cast: lambda g, *_: g,
    npu.npu_fusion_attention: _attention_derivative(npu.npu_fusion_attention_grad),
    npu.npu_fusion_attention_v3: _attention_derivative(npu.npu_fusion_attention_grad_v3),
    npu.npu_rms_norm: lambda g, x, y, _: npu.npu_rms_norm_backward(g, x["self"], x["gamma"], y[1]),
    npu.npu_rotary_mul: lambda g, x, *_: npu.npu_rotary_mul_backward(
        g, x["self"], x["r1"], x["r2"]
    ),
    npu.npu_swiglu: lambda g, x, *_: npu.npu_swiglu_backward(g, x["self"], x["dim"]),
}.items():
    _derivative(_operator.default, _backward)


def causal_mask(like):
    return torch.ones(MASK_SIDE, MASK_SIDE, dtype=torch.bool, device=like.device).triu(1)


def _sdpa(q, k, v, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """ops/opapi/ScaledDotProductAttentionKernelNpuOpApi.cpp"""
    hidden = causal_mask(q) if is_causal else None if mask is None else mask.logical_not()
    return npu.npu_fusion_attention_v3(
        *(q, k, v, q.shape[1], "BNSD"),
        atten_mask=hidden,
        scale=scale or q.shape[-1] ** -0.5,
        keep_prob=1 - dropout_p,
        next_tockens=0 if is_causal else 2**31 - 1,
        sparse_mode=2 * is_causal,
    )[0]


@contextlib.contextmanager
def ascend():
    key = "AutogradPrivateUse1"
    switches = {"conv": _Switch(True), "matmul": _Switch(False)}
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.dict(KERNELS, {aten._to_copy.default: _to_copy}),
        mock.patch.multiple(torch.npu, create=True, **switches),
    ):
        kernels.install(_KERNELS)
        library.impl("scaled_dot_product_attention", _sdpa, key)
        # ops/opapi/DropoutKernelNpuOpApi.cpp
        library.impl("dropout", lambda x, p, on: npu._npu_dropout(x, p)[0] if p and on else x, key)
        # It is not taken apart into mm and bmm: config/derivatives.yaml
        _derivative(
            aten.matmul.default,
            lambda g, x, _, needed: aten.matmul_backward(g, x["self"], x["other"], needed),
            library,
            key,
        )
        CHECKS.append(_refuse)
        try:
            yield
        finally:
            CHECKS.remove(_refuse)
