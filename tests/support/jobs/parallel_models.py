"""A small transformer, and its tensor-parallel layers written as Megatron writes them."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

WIDTH, HEAD, VOCABULARY = 32, 8, 50


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks:
            x = block(x)
        return self.head(x) if self.head else x

    def stage(self, first, end, is_first, is_last):
        """Its layers are numbered from 0 again."""
        part = Transformer()
        part.embed, part.head = self.embed if is_first else None, self.head if is_last else None
        part.blocks = nn.ModuleList(self.blocks[first:end])
        return part


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient, group=ctx.group)
        return gradient, None


class SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        x = x.clone()
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class ParallelLinear(nn.Module):
    """Split by output features (dim 0) or by input features (dim 1)."""

    def __init__(self, full, dim, group, index=None, marked=True):
        super().__init__()
        self.dim, self.group, self.reduces = dim, group, True
        size, index = dist.get_world_size(group), dist.get_rank(group) if index is None else index
        self.weight = nn.Parameter(full.weight.detach().chunk(size, dim)[index].clone())
        bias = full.bias.detach()
        self.bias = nn.Parameter((bias if dim else bias.chunk(size)[index]).clone())
        for parameter in ([self.weight] if dim else [self.weight, self.bias]) * marked:
            parameter.tensor_model_parallel, parameter.partition_dim = True, dim

    def forward(self, x):
        if self.dim == 0:
            x = SumInBackward.apply(x, self.group) if self.reduces else x
            return F.linear(x, self.weight, self.bias)
        partial = F.linear(x, self.weight)
        return (SumInForward.apply(partial, self.group) if self.reduces else partial) + self.bias
