"""A small language model with a cache, a mask and optional experts, and switches for its faults."""

import torch
from torch import nn
from torch.nn import functional as F

import trainprobe

PAD, VOCABULARY, WIDTH = 0, 60, 32


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.fault = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), ""

    def forward(self, x, allowed, cache):
        q, k, v = (2 * self.qkv(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            if self in cache:
                k, v = (torch.cat(pair, 2) for pair in zip(cache[self], (k, v), strict=True))
            cache[self] = k, v
        if self.fault == "no mask":
            allowed = torch.ones_like(allowed).tril(k.shape[2] - q.shape[2])
        if self.fault == "stale cache" and q.shape[2] == 1:
            v = v.roll(1, 2)
        if self.fault == "window":
            allowed = allowed.triu(k.shape[2] - q.shape[2] - 5)
        return self.out(F.scaled_dot_product_attention(q, k, v, allowed).transpose(1, 2).flatten(2))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 6)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))

    def forward(self, x):
        rows = x.flatten(0, 1)
        chosen, result = self.gate(rows).topk(2).indices, torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            tokens = (number == chosen.T).nonzero()[:, 1]
            result = result.index_add(0, tokens, expert(rows[tokens]).to(result.dtype))
        return result.view_as(x)


class Block(nn.Module):
    def __init__(self, has_experts):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(WIDTH), Attention()
        dense = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))
        self.mlp = Experts() if has_experts else dense

    def forward(self, x, allowed, cache):
        x = x + self.attn(self.norm(x), allowed, cache)
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, fault="", has_experts=False):
        torch.manual_seed(0)
        super().__init__()
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(2048, WIDTH)
        self.blocks = nn.ModuleList(Block(has_experts) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.blocks[1].attn.fault = fault

    def forward(self, ids, attention_mask=None, position_ids=None, cache=None):
        mask = torch.ones_like(ids) if attention_mask is None else attention_mask
        new = ids.shape[1]
        positions = (mask.cumsum(1) - 1).clamp(min=0) if position_ids is None else position_ids
        document = (positions == 0).cumsum(1)
        allowed = (document[:, :, None] == document[:, None]).tril() & (mask[:, None] > 0)
        allowed = (allowed | torch.eye(mask.shape[1], dtype=torch.bool))[:, None, -new:]
        x = self.embed(ids) + self.place(positions[:, -new:])
        for block in self.blocks:
            x = block(x, allowed, cache)
        return self.head(x)


def texts(lengths=(9, 14, 6, 12), seed=0, ids=VOCABULARY):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, ids, (each,), generator=generator) for each in lengths]


def padded(sequences, side="right"):
    ids = nn.utils.rnn.pad_sequence(sequences, True, PAD, side)
    return ids, (ids != PAD).long()


def whole(model, sequences):
    return model(*padded(sequences))


def left_padded(model, sequences):
    for start in range(0, len(sequences), 2):
        model(*padded(sequences[::-1][start : start + 2], "left"))


def packed(model, sequences):
    positions = torch.cat([torch.arange(len(each)) for each in sequences])
    model(torch.cat(sequences)[None], position_ids=positions[None])


def decoded(model, sequences, chunks=(), new=4):
    """The last token is never fed, as in generation."""
    (ids, mask), cache = padded([each[:-1] for each in sequences], "left"), {}
    starts = [0, *chunks, *range(ids.shape[1] - new, ids.shape[1])]
    for start, end in zip(starts, [*starts[1:], ids.shape[1]], strict=True):
        model(ids[:, start:end], mask[:, :end], cache=cache)


def recorded(folder, work, model=None, sequences=None, **options):
    model = model or Decoder()
    with trainprobe.record(model, folder, **{"per_token": True} | options), torch.no_grad():
        work(model, sequences or texts())
    return folder
