"""An NVIDIA GPU under PyTorch's defaults, with flash-attn and Transformer Engine."""

import contextlib
from unittest import mock

import torch

from support.stand_in_device import KERNELS, garbage
from support.vendors import kernels
from support.vendors.kernels import aten
from trainprobe.capture.torch import values
from trainprobe.capture.torch_base.private import unobserved

flash_attn = torch.ops.flash_attn

# flash_attn/flash_attn_interface.py
_library = torch.library.Library("flash_attn", "FRAGMENT")
_SETTINGS = (
    "float dropout_p, float softmax_scale, bool causal, SymInt window_size_left, "
    "SymInt window_size_right, float softcap, Tensor? alibi_slopes"
)
_library.define(
    f"_flash_attn_forward(Tensor q, Tensor k, Tensor v, {_SETTINGS}, bool return_softmax) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define(
    "_flash_attn_backward(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, "
    f"Tensor softmax_lse, Tensor(a6!)? dq, Tensor(a7!)? dk, Tensor(a8!)? dv, {_SETTINGS}, "
    "bool deterministic, Tensor? rng_state=None) -> Tensor"
)


def _swapped(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def _sdpa_forward(query, key, value, dropout_p, is_causal, scale, **_):
    """Its result lies in memory as (batch, position, head, feature)."""
    hidden = kernels.future(query, key) if is_causal else None
    out, scores = kernels.attention(query, key, value, scale, hidden, dropout_p)
    out = out.transpose(1, 2).contiguous().transpose(1, 2)
    state, sizes = (garbage(2, dtype=torch.int64), garbage(dtype=torch.int64)), scores.shape[2:]
    return out, scores.logsumexp(-1), None, None, *sizes, *state, query.new_empty(0)


def _sdpa_backward(grad_out, query, key, value, out, is_causal, scale, **_):
    hidden = kernels.future(query, key) if is_causal else None
    return kernels.attention_backward(grad_out, query, key, value, out, scale, hidden)


def _flash_forward(q, k, v, dropout_p, softmax_scale, causal, **_):
    """csrc/flash_attn/flash_api.cpp: only dropout writes the generator's state."""
    out, total, *_ = _sdpa_forward(*_swapped(q, k, v), dropout_p, causal, softmax_scale)
    return out.transpose(1, 2), total, q.new_empty(0), garbage(2, dtype=torch.int64)


def _flash_backward(dout, q, k, v, out, dq, dk, dv, softmax_scale, causal, **_):
    """It returns scratch space, whose rows are padded to 128."""
    found = _sdpa_backward(*_swapped(dout, q, k, v, out), causal, softmax_scale)
    found = kernels.spoilt("_flash_attn_backward", found)
    for target, gradient in zip((dq, dk, dv), found, strict=True):
        target.copy_(gradient.transpose(1, 2))
    return garbage(len(q), q.shape[2], 128)


class FlashAttnFunc(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, dropout_p, softmax_scale, causal):
        ctx.settings = dropout_p, softmax_scale, causal, -1, -1, 0.0, None
        out, total, _, state = flash_attn._flash_attn_forward(q, k, v, *ctx.settings, False)
        ctx.save_for_backward(q, k, v, out, total, state)
        return out

    @staticmethod
    def backward(ctx, dout):
        *saved, state = ctx.saved_tensors
        found = [torch.empty_like(x) for x in saved[:3]]
        flash_attn._flash_attn_backward(dout, *saved, *found, *ctx.settings, False, state)
        return *found, None, None, None


def _launch(name, targets, kernel, *arguments):
    """Transformer Engine's kernels write through raw pointers."""
    with unobserved():
        results = kernel(*(getattr(x, "host", x) for x in arguments))
        for target, result in zip(targets, kernels.spoilt(name, results), strict=False):
            target.host.copy_(result)


class EngineRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        y, rstd = torch.empty_like(x), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
        _launch("EngineRMSNorm", (y, rstd), kernels.rms_norm, x, weight, eps)
        ctx.save_for_backward(x, weight, rstd)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, rstd = ctx.saved_tensors
        found = torch.empty_like(x), torch.empty_like(weight)
        _launch("EngineRMSNorm_backward", found, kernels.rms_norm_backward, dy, x, weight, rstd)
        return *found, None


class FusedAttnFunc(torch.autograd.Function):
    """Transformer Engine's attention/dot_product_attention/backends.py"""

    @staticmethod
    def forward(ctx, q, k, v, dropout_p, attn_scale, causal):
        out, ctx.settings = torch.empty_like(q), (causal, attn_scale)
        _launch("FusedAttnFunc", [out], _flash_forward, q, k, v, dropout_p, attn_scale, causal)
        ctx.save_for_backward(q, k, v, out)
        return out

    @staticmethod
    def backward(ctx, d_out):
        def kernel(*tensors):
            return _swapped(*_sdpa_backward(*_swapped(*tensors), *ctx.settings))

        found = [torch.empty_like(x) for x in ctx.saved_tensors[:3]]
        _launch("FusedAttnFunc_backward", found, kernel, d_out, *ctx.saved_tensors)
        return *found, None, None, None


def _batch_norm(exponential_average_factor, epsilon, **given):
    found = aten.native_batch_norm(**given, momentum=exponential_average_factor, eps=epsilon)
    return *found, garbage(64, dtype=torch.uint8)


def _batch_norm_backward(grad_output, save_var, epsilon, **given):
    del given["reserveSpace"]
    given |= {"save_invstd": save_var, "train": True, "eps": epsilon, "output_mask": [True] * 3}
    return aten.native_batch_norm_backward(grad_output, **given)


_KERNELS = {
    **kernels.convolutions(bits=10),  # TF32 is cuDNN's default
    aten.cudnn_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm_backward.default: _batch_norm_backward,
    aten._scaled_dot_product_flash_attention.default: _sdpa_forward,
    aten._scaled_dot_product_flash_attention_backward.default: _sdpa_backward,
    flash_attn._flash_attn_forward.default: _flash_forward,
    flash_attn._flash_attn_backward.default: _flash_backward,
}


def _sdpa(q, k, v, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    assert mask is None
    scale = scale or q.shape[-1] ** -0.5
    return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]


@contextlib.contextmanager
def cuda():
    """No other device can be named "cuda", so the recorder is told that name."""
    spec, key = values.Spec, "AutogradPrivateUse1"

    def renamed(dtype, shape, strides, device, *rest):
        return spec(dtype, shape, strides, device.replace("npu", "cuda"), *rest)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.dict(KERNELS),
        mock.patch.object(values, "Spec", renamed),
    ):
        kernels.install(_KERNELS)
        library.impl("scaled_dot_product_attention", _sdpa, key)
        library.impl("batch_norm", lambda *args: aten.cudnn_batch_norm(*args[:8])[0], key)
        yield
