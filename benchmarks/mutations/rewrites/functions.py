"""Other code for softmax, attention and the loss, wherever a model calls them."""

import torch
from torch.nn import functional as F

from mutations.job import Job, NoPlace, wide

REWRITES = {}
ATTENTION = "scaled_dot_product_attention"
_attention, _cross_entropy = F.scaled_dot_product_attention, F.cross_entropy


def instead_of(name: str):
    def register(function):
        def apply(job: Job) -> None:
            if name not in job.survey.callers or name in job.functions:
                raise NoPlace
            job.functions[name] = function

        REWRITES[function.__name__] = apply
        return function

    return register


@instead_of("softmax")
def softmax_by_hand(x, dim, dtype=None, **_):
    values = wide(x)
    powers = (values - values.detach().amax(dim, keepdim=True)).exp()
    return (powers / powers.sum(dim, keepdim=True)).to(dtype or x.dtype)


@instead_of("softmax")
def softmax_log_space(x, dim, dtype=None, **_):
    values = wide(x)
    return (values - values.logsumexp(dim, keepdim=True)).exp().to(dtype or x.dtype)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        out, ctx.dim = x.softmax(dim), dim
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, gradient):
        (out,) = ctx.saved_tensors
        return out * (gradient - (gradient * out).sum(ctx.dim, keepdim=True)), None


@instead_of("softmax")
def softmax_own_backward(x, dim, dtype=None, **_):
    return Softmax.apply(wide(x), dim).to(dtype or x.dtype)


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


@instead_of(ATTENTION)
def attention_scale_moved(query, key, value, *args, scale=None, **kwargs):
    return _attention(query * _scale(query, scale), key, value, *args, scale=1.0, **kwargs)


@instead_of(ATTENTION)
def attention_batch_chunks(query, key, value, attn_mask=None, *args, **kwargs):
    def rows(part):
        shared = attn_mask is None or attn_mask.ndim < 4 or len(attn_mask) == 1
        mask = attn_mask if shared else attn_mask[part]
        return _attention(query[part], key[part], value[part], mask, *args, **kwargs)

    return torch.cat([rows(slice(None, 2)), rows(slice(2, None))])


@instead_of(ATTENTION)
def attention_key_blocks(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    """As ring attention does: each block of keys alone, merged by their log-sum-exps."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = wide(query @ key.mT) * _scale(query, scale)
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        boolean = attn_mask.dtype == torch.bool
        # Finite, because a whole block may be masked.
        scores = scores.where(attn_mask, -1e9) if boolean else scores + wide(attn_mask).clamp(-1e9)
    blocks = scores.chunk(2, -1)
    shares = torch.stack([block.logsumexp(-1, keepdim=True) for block in blocks]).softmax(0)
    first, second = (
        block.softmax(-1).to(value.dtype) @ values
        for block, values in zip(blocks, value.chunk(2, -2), strict=True)
    )
    return (shares[0] * first + shares[1] * second).to(first.dtype)


@instead_of("cross_entropy")
def loss_log_space(logits, labels, ignore_index=-100, **_):
    logits, counted = wide(logits), labels != ignore_index
    chosen = logits.gather(-1, labels.clamp(0)[:, None]).squeeze(-1)
    return ((logits.logsumexp(-1) - chosen) * counted).sum() / counted.sum()


@instead_of("cross_entropy")
def loss_of_counted_rows(logits, labels, ignore_index=-100, **_):
    counted = labels != ignore_index
    return -wide(logits[counted]).softmax(-1).gather(-1, labels[counted, None]).log().mean()


@instead_of("cross_entropy")
def loss_in_chunks(logits, labels, ignore_index=-100, **_):
    total = sum(
        _cross_entropy(wide(rows), wanted, ignore_index=ignore_index, reduction="sum")
        for rows, wanted in zip(logits.chunk(3), labels.chunk(3), strict=True)
    )
    return total / (labels != ignore_index).sum()


class CrossEntropy(torch.autograd.Function):
    """As fused losses do, it computes the gradient in the forward pass."""

    @staticmethod
    def forward(ctx, logits, labels, counted):
        logs, shares = logits.log_softmax(-1), counted.to(logits.dtype)[:, None] / counted.sum()
        wanted = torch.zeros_like(logs).scatter_(-1, labels[:, None], 1)
        ctx.save_for_backward((logs.exp() - wanted) * shares)
        return -(logs * wanted * shares).sum()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * gradient, None, None


@instead_of("cross_entropy")
def loss_own_backward(logits, labels, ignore_index=-100, **_):
    return CrossEntropy.apply(wide(logits), labels.clamp(0), labels != ignore_index)
