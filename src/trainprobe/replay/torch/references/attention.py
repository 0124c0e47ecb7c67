"""Scaled dot-product attention and its gradients, on (batch, head, position, feature) tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trainprobe.replay.torch.references.limits import Unsupported

# Scores held at one time: 32 MiB in float64, whatever the sequence length.
BLOCK_ELEMENTS = 1 << 22


class Band(NamedTuple):
    """Query i may see key j when lowest <= j - i <= highest."""

    lowest: int
    highest: int

    def hides(self, rows: range, keys: int) -> Tensor:
        query = torch.arange(rows.start, rows.stop, device="cpu")[:, None]
        key = torch.arange(keys, device="cpu")
        # Clamped, since "no limit" may be spelled as the largest integer.
        lowest, highest = (max(-rows.stop, min(limit, keys)) for limit in self)
        return (key < query + lowest) | (key > query + highest)


def causal(queries: int, keys: int, *, bottom_right: bool) -> Band:
    return Band(-queries, keys - queries if bottom_right else 0)


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None


class _Block(NamedTuple):
    batches: slice
    head: int
    key_head: int
    rows: slice

    def of_queries(self, tensor: Tensor) -> Tensor:
        return tensor[self.batches, self.head, self.rows]

    def of_keys(self, tensor: Tensor) -> Tensor:
        return tensor[self.batches, self.key_head]

    def of_scores(self, tensor: Tensor) -> Tensor:
        """A view of a tensor that broadcasts to the scores, with its broadcast axes kept."""
        tensor = tensor[(None,) * (4 - tensor.dim())]
        batches, heads, rows, _ = tensor.shape
        return tensor[
            self.batches if batches > 1 else slice(None),
            self.head if heads > 1 else 0,
            self.rows if rows > 1 else slice(None),
        ]


@dataclass(frozen=True)
class Attention:
    """softmax(scale * query @ key^T + bias) @ value, over the keys that each query may see.

    Consecutive query heads share a key head when there are fewer key heads.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    bias: Tensor | None = None
    hidden: Tensor | None = None  # True where a query may not see a key
    band: Band | None = None
    sink: Tensor | None = None  # one more logit for each head, whose value is zero
    # The softmax of no keys is undefined, and only some kernels promise zeros for it.
    empty_rows_are_zero: bool = False

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and each row's log-sum-exp."""
        out = self.query.new_zeros(*self.query.shape[:3], self.value.shape[3])
        logsumexp = self.query.new_zeros(self.query.shape[:3])
        for block in self._blocks():
            logits = self._logits(block)
            block.of_queries(out).copy_(self._weights(logits) @ block.of_keys(self.value))
            block.of_queries(logsumexp).copy_(logits.logsumexp(-1))
        return out, logsumexp

    def backward(self, grad: Tensor, out: Tensor | None, *, of_bias: bool = False) -> Gradients:
        """The weights are recomputed, since each kernel saves its row statistics its own way."""
        if out is None:
            out, _ = self.forward()
        d_query, d_key, d_value = map(torch.zeros_like, (self.query, self.key, self.value))
        d_bias = torch.zeros_like(self.bias) if of_bias and self.bias is not None else None
        for block in self._blocks():
            weights = self._weights(self._logits(block))
            d_out = block.of_queries(grad)
            # A row's sum of weight * d_weight equals d_out . out, which is how kernels get it.
            centre = (d_out * block.of_queries(out)).sum(-1, keepdim=True)
            d_logits = weights * (d_out @ block.of_keys(self.value).mT - centre)
            block.of_queries(d_query).copy_(d_logits @ block.of_keys(self.key) * self.scale)
            block.of_keys(d_key).add_(d_logits.mT @ block.of_queries(self.query) * self.scale)
            block.of_keys(d_value).add_(weights.mT @ d_out)
            if d_bias is not None:
                part = block.of_scores(d_bias)
                part.add_(d_logits.sum_to_size(part.shape))
        return Gradients(d_query, d_key, d_value, d_bias)

    def _blocks(self) -> Iterator[_Block]:
        batches, heads, queries, _ = self.query.shape
        _, key_heads, keys, _ = self.key.shape
        if self.query.numel() == 0:
            return
        if self.key.numel() == 0:
            raise Unsupported("there are queries but no keys")
        if heads % key_heads or self.key.shape[:3] != self.value.shape[:3]:
            raise Unsupported("the heads of the query, key and value do not form equal groups")
        row_step = min(queries, max(1, BLOCK_ELEMENTS // keys))
        batch_step = max(1, BLOCK_ELEMENTS // (row_step * keys))
        for batch in range(0, batches, batch_step):
            for head in range(heads):
                for row in range(0, queries, row_step):
                    yield _Block(
                        slice(batch, batch + batch_step),
                        head,
                        head // (heads // key_heads),
                        slice(row, min(row + row_step, queries)),
                    )

    def _logits(self, block: _Block) -> Tensor:
        logits = block.of_queries(self.query) @ block.of_keys(self.key).mT * self.scale
        if self.bias is not None:
            logits += block.of_scores(self.bias)
        if self.hidden is not None:
            logits.masked_fill_(block.of_scores(self.hidden), -math.inf)
        if self.band is not None:
            rows = range(block.rows.start, block.rows.stop)
            logits.masked_fill_(self.band.hides(rows, logits.shape[-1]), -math.inf)
        if not self.empty_rows_are_zero and _empty_rows(logits).any():
            raise Unsupported("a query has every key masked, and its result is not defined")
        if self.sink is not None:
            sink = self.sink[block.head].to(logits.dtype).expand(*logits.shape[:2], 1)
            logits = torch.cat([logits, sink], -1)
        return logits

    def _weights(self, logits: Tensor) -> Tensor:
        weights = logits.softmax(-1).masked_fill_(_empty_rows(logits), 0)
        return weights[..., : self.key.shape[2]]


def _empty_rows(logits: Tensor) -> Tensor:
    return logits.amax(-1, keepdim=True) == -math.inf
