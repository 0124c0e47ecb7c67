"""What both vendors' kernels compute, on host tensors, and how a fault is planted in one."""

import torch

from support.stand_in_device import KERNELS

aten = torch.ops.aten
FAULTS = {}  # by a kernel's name and the index of a result: the factor that it is wrong by


def spoilt(name, results):
    if isinstance(results, torch.Tensor):
        return spoilt(name, [results])[0]
    factors = (None if x is None else FAULTS.get((name, i)) for i, x in enumerate(results))
    return tuple(x * by if by else x for x, by in zip(results, factors, strict=True))


def install(kernels):
    """Each takes its arguments under the schema's names, defaults included."""

    def named(operator, kernel):
        def run(*args, **kwargs):
            declared = operator._schema.arguments
            given = {each.name: each.default_value for each in declared}
            given |= dict(zip(given, args, strict=False)) | kwargs
            return spoilt(operator._opname, kernel(**given))

        return run

    KERNELS.update({operator: named(operator, kernel) for operator, kernel in kernels.items()})


def shortened(x, bits):
    """fp32 with only this many bits of fraction."""
    if x.dtype != torch.float32:
        return x
    step = 1 << (23 - bits)
    return ((x.contiguous().view(torch.int32) + step // 2) & -step).view(torch.float32)


def convolutions(bits):
    def forward(input, weight, **rest):
        return aten.convolution(shortened(input, bits), shortened(weight, bits), **rest)

    def backward(grad_output, input, weight, **rest):
        factors = (shortened(x, bits) for x in (grad_output, input, weight))
        return aten.convolution_backward(*factors, **rest)

    return {aten.convolution.default: forward, aten.convolution_backward.default: backward}


def _scores(q, k, scale, hidden):
    scores = q.float() @ k.float().repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    return scores if hidden is None else scores.masked_fill(hidden, -torch.inf)


def future(q, k):
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)


def attention(q, k, v, scale, hidden, dropout=0.0):
    """In (batch, head, position, feature). Also returns the scores. Backward ignores dropout."""
    scores = _scores(q, k, scale, hidden)
    p = scores.softmax(-1)
    p = p * torch.rand_like(p).gt(dropout) / (1 - dropout) if dropout else p
    return p.to(v) @ v.repeat_interleave(q.shape[1] // k.shape[1], 1), scores


def attention_backward(dy, q, k, v, out, scale, hidden):
    p, shared = _scores(q, k, scale, hidden).softmax(-1), q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(shared, 1), v.repeat_interleave(shared, 1)
    total = (dy.float() * out.float()).sum(-1, keepdim=True)
    ds = (p * (dy.float() @ v.float().mT - total) * scale).to(q)
    dk, dv = (x.unflatten(1, (-1, shared)).sum(2) for x in (ds.mT @ q, p.to(q).mT @ dy))
    return ds @ k, dk, dv


def rms_norm(x, weight, eps):
    rstd = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * rstd * weight).to(x), rstd


def rms_norm_backward(dy, x, weight, rstd):
    normed, scaled = x * rstd, dy.float() * weight
    dx = rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    return dx.to(x), (dy * normed).flatten(0, -2).sum(0)
