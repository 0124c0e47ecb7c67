"""Imitations of vendors' attention kernels, with their schemas, layouts and uninitialised results.

Like the real ones they compute in fp32, and round the probabilities before the second product.
"""

import os
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import trainprobe

HEADS, WIDTH, LENGTH = 2, 32, 24
_library = torch.library.Library("vendor", "FRAGMENT")
_faults = {}  # by "dq", "dk" or "dv": what spoils it
# From (batch, head, position, feature), and back.
LAYOUTS = {
    "BNSD": (lambda x: x, lambda x: x),
    "BSND": (lambda x: x.transpose(1, 2), lambda x: x.transpose(1, 2)),
    "BSH": (
        lambda x: x.transpose(1, 2).flatten(2),
        lambda x: x.unflatten(2, (HEADS, -1)).transpose(1, 2),
    ),
    "SBH": (
        lambda x: x.permute(2, 0, 1, 3).flatten(2),
        lambda x: x.unflatten(2, (HEADS, -1)).permute(1, 2, 0, 3),
    ),
}


def garbage(*shape):
    return torch.frombuffer(
        bytearray(os.urandom(torch.Size(shape).numel())), dtype=torch.uint8
    ).view(shape)


def _future():
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


def _scores(q, k, scale):
    return (q.float() @ k.float().mT * scale).masked_fill(_future(), -torch.inf)


def _forward(layout, scale, *operands):
    pack, unpack = LAYOUTS[layout]
    q, k, v = map(unpack, operands)
    scores = _scores(q, k, scale)
    return pack(scores.softmax(-1).to(v) @ v).contiguous(), scores.logsumexp(-1)


def _backward(layout, scale, *operands):
    pack, unpack = LAYOUTS[layout]
    dy, q, k, v, out = map(unpack, operands)
    p = _scores(q, k, scale).softmax(-1)
    total = (dy.float() * out.float()).sum(-1, keepdim=True)
    ds = (p * (dy.float() @ v.float().mT - total) * scale).to(q)
    found = {"dq": ds @ k, "dk": ds.mT @ q, "dv": p.to(q).mT @ dy}
    return [pack(_faults.get(name, torch.clone)(x)).contiguous() for name, x in found.items()]


def _define(schema):
    def register(function):
        _library.impl(_library.define(schema), function, "CPU")

    return register


@_define(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
    "Tensor atten_mask, float scale, float keep_prob=1.) -> (Tensor, Tensor, int)"
)
def _(q, k, v, heads, layout, mask, scale, keep_prob=1.0):
    out, total = _forward(layout, scale, q, k, v)
    return out, total[..., None].repeat(1, 1, 1, 8), int(garbage(1))


@_define(
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, "
    "str input_layout, Tensor atten_mask, Tensor softmax_sum, Tensor attention_in, "
    "float scale_value, int seed, float keep_prob=1.) -> (Tensor, Tensor, Tensor)"
)
def _(q, k, v, dy, heads, layout, mask, total, out, scale, seed, keep_prob=1.0):
    return tuple(_backward(layout, scale, dy, q, k, v, out))


@_define(
    "_flash_attn_forward(Tensor q, Tensor k, Tensor v, float softmax_scale, bool causal) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
def _(q, k, v, scale, causal):
    out, total = _forward("BSND", scale, q, k, v)
    return out, F.pad(total, (0, 8), value=torch.inf), q.new_empty(0), garbage(2).long()


@_define(
    "_flash_attn_backward(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, "
    "Tensor softmax_lse, Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv, float softmax_scale, "
    "bool causal, Tensor rng_state) -> Tensor"
)
def _(dy, q, k, v, out, total, dq, dk, dv, scale, causal, state):
    for target, found in zip((dq, dk, dv), _backward("BSND", scale, dy, q, k, v, out), strict=True):
        target.copy_(found)
    return garbage(128).float()


class _Ascend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, layout, scale):
        ctx.settings, ctx.scale = (HEADS, layout, _future()), scale
        out, total, ctx.seed = torch.ops.vendor.npu_fusion_attention(q, k, v, *ctx.settings, scale)
        ctx.save_for_backward(q, k, v, total, out)
        return out

    @staticmethod
    def backward(ctx, dy):
        q, k, v, *results = ctx.saved_tensors
        rest = *ctx.settings, *results, ctx.scale, ctx.seed
        return *torch.ops.vendor.npu_fusion_attention_grad(q, k, v, dy, *rest), None, None


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, layout, scale):
        out, total, _, ctx.state = torch.ops.vendor._flash_attn_forward(q, k, v, scale, True)
        ctx.save_for_backward(q, k, v, out, total)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx, dy):
        saved = ctx.saved_tensors
        found = [torch.empty_like(x) for x in saved[:3]]
        torch.ops.vendor._flash_attn_backward(dy, *saved, *found, ctx.scale, True, ctx.state)
        return *found, None, None


def _fused(function, layout, q, k, v, scale=WIDTH**-0.5):
    pack, unpack = LAYOUTS[layout]
    return unpack(function.apply(pack(q), pack(k), pack(v), layout, scale))


def _plain(q, k, v):
    scores = (q @ k.mT * WIDTH**-0.5).masked_fill(_future(), -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(v) @ v


ATTENTION = {
    "plain": _plain,
    "sdpa": partial(F.scaled_dot_product_attention, is_causal=True),
    "flash-attn": partial(_fused, _Flash, "BSND"),
    **{layout: partial(_fused, _Ascend, layout) for layout in LAYOUTS},
}


class Attention(nn.Module):
    def __init__(self, attend, gain):
        super().__init__()
        self.attend, size = attend, HEADS * WIDTH
        self.q, self.k, self.v, self.o = (nn.Linear(size, size, bias=False) for _ in range(4))
        for layer in self.q, self.k:
            layer.weight.data *= gain

    def forward(self, x):
        pack, unpack = LAYOUTS["BSH"]
        normed = F.layer_norm(x, x.shape[-1:])
        return x + self.o(pack(self.attend(*(unpack(f(normed)) for f in (self.q, self.k, self.v)))))


def record(folder, attend, dtype, gain=2.0, layers=2, shared=0.0, **faults):
    """The scores' deviation is `gain`² / 3. `shared` is the size of what all tokens have alike."""
    _faults.clear()
    _faults.update(faults)
    torch.manual_seed(0)
    model = nn.Sequential(*(Attention(attend, gain) for _ in range(layers))).to(dtype)
    x, target = torch.randn(2, 2, LENGTH, HEADS * WIDTH)
    x = (x + shared * torch.randn(HEADS * WIDTH)).to(dtype)
    with trainprobe.record(model, folder):
        F.mse_loss(model(x).float(), target).backward()
    return folder
