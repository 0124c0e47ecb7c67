"""A small inference engine with a paged cache and continuous batching. It shares no code and no
names with transformers, and fuses what serving engines fuse."""

import torch
from torch import nn
from torch.nn import functional as F

PAGE = 4


class AddNorm(nn.Module):
    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.gain, self.eps = nn.Parameter(source.weight.detach().clone()), source.variance_epsilon

    def forward(self, x, residual=None):
        x = x if residual is None else x + residual
        wide = x.float()
        return (wide * (wide.square().mean(-1, True) + self.eps).rsqrt()).to(x) * self.gain, x


def fused(*sources: nn.Linear) -> nn.Linear:
    has_bias = sources[0].bias is not None
    layer = nn.Linear(sources[0].in_features, sum(each.out_features for each in sources), has_bias)
    layer.weight.data = torch.cat([each.weight.detach() for each in sources])
    if has_bias:
        layer.bias.data = torch.cat([each.bias.detach() for each in sources])
    return layer


def _present(module: nn.Module, *names: str) -> list[nn.Linear]:
    return [getattr(module, name) for name in names if hasattr(module, name)]


class PagedAttention(nn.Module):
    def __init__(self, source: nn.Module, config, frequencies: torch.Tensor) -> None:
        super().__init__()
        self.qkv = fused(*_present(source, "q_proj", "k_proj", "v_proj", "qkv_proj"))
        self.norms = nn.ModuleList(map(AddNorm, _present(source, "q_norm", "k_norm")))
        self.out = fused(source.o_proj)
        self.size, self.scaling, self.frequencies = source.head_dim, source.scaling, frequencies
        self.heads = config.num_attention_heads, *[config.num_key_value_heads] * 2
        self.shift, self.pages = 0, {}

    def forward(self, x, positions, tables):
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.size)).split(self.heads, 1)
        if self.norms:
            q, k = self.norms[0](q)[0], self.norms[1](k)[0]
        is_decoded = torch.tensor([tables.count(each) == 1 for each in tables])
        angles = (positions + self.shift * is_decoded)[:, None, None] * self.frequencies.repeat(2)
        q, k = (
            (
                t * angles.cos()
                + torch.cat([-t.chunk(2, -1)[1], t.chunk(2, -1)[0]], -1) * angles.sin()
            ).to(x)
            for t in (q, k)
        )
        results = []
        for index, (position, table) in enumerate(zip(positions.tolist(), tables, strict=True)):
            page = self.pages.setdefault(
                table[position // PAGE], x.new_zeros(PAGE, 2, *k.shape[1:])
            )
            page[position % PAGE] = torch.stack([k[index], v[index]])
            cached = torch.cat([self.pages[each] for each in table[: position // PAGE + 1]])
            keys, values = cached[: position + 1].permute(1, 2, 0, 3)
            results.append(
                F.scaled_dot_product_attention(
                    q[index, :, None], keys, values, scale=self.scaling, enable_gqa=True
                ).flatten()
            )
        return self.out(torch.stack(results))


class Gated(nn.Module):
    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.wide = fused(*_present(source, "gate_proj", "up_proj", "gate_up_proj"))
        self.narrow, self.activation = fused(source.down_proj), F.silu

    def forward(self, x):
        gate, up = self.wide(x).chunk(2, -1)
        return self.narrow(self.activation(gate) * up)


class Stage(nn.Module):
    def __init__(self, source: nn.Module, config, frequencies: torch.Tensor) -> None:
        super().__init__()
        self.pre, self.post = (
            AddNorm(source.input_layernorm),
            AddNorm(source.post_attention_layernorm),
        )
        self.mixer, self.ffn = (
            PagedAttention(source.self_attn, config, frequencies),
            Gated(source.mlp),
        )

    def forward(self, x, residual, positions, tables):
        x, residual = self.pre(x, residual)
        x, residual = self.post(self.mixer(x, positions, tables), residual)
        return self.ffn(x), residual


class Engine(nn.Module):
    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        body, frequencies = source.model, source.model.rotary_emb.inv_freq.clone()
        self.table = nn.Embedding.from_pretrained(body.embed_tokens.weight.detach().clone())
        self.stages = nn.ModuleList(Stage(each, source.config, frequencies) for each in body.layers)
        self.last, self.scores = AddNorm(body.norm), fused(source.lm_head)

    def forward(self, ids, positions, tables, ends):
        x, residual = self.table(ids), None
        for stage in self.stages:
            x, residual = stage(x, residual, positions, tables)
        return self.scores(self.last(x, residual)[0][ends])

    @torch.inference_mode()
    def serve(self, prompts: list[torch.Tensor], new: int, budget: int) -> list[torch.Tensor]:
        """Each call takes at most `budget` tokens: of decoding requests first, then of prompts."""
        texts, done = [each.tolist() for each in prompts], [0] * len(prompts)
        tables = [
            [number + len(prompts) * page for page in range(32)] for number in range(len(prompts))
        ]
        while waiting := [i for i, each in enumerate(prompts) if len(texts[i]) < len(each) + new]:
            slots = [(i, at) for i in waiting for at in range(done[i], len(texts[i]))][:budget]
            ends = [index for index, (i, at) in enumerate(slots) if at == len(texts[i]) - 1]
            ids, positions = [texts[i][at] for i, at in slots], [at for _, at in slots]
            scores = self(
                torch.tensor(ids), torch.tensor(positions), [tables[i] for i, _ in slots], ends
            )
            for i, at in slots:
                done[i] = at + 1
            for index, row in zip(ends, scores, strict=True):
                texts[slots[index][0]].append(
                    int(torch.multinomial(row[3:].float().softmax(-1), 1)) + 3
                )
        return list(map(torch.tensor, texts))
