"""Models of plain `torch.nn` layers that are called like those of `transformers`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH = 32


class Output(NamedTuple):
    loss: Tensor
    logits: Tensor


def _output(logits: Tensor, labels: Tensor) -> Output:
    return Output(F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()), logits)


class Tagger(nn.Module):
    def __init__(self, vocabulary: int, dropout: float):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True, bidirectional=True)
        self.norm = nn.LayerNorm(2 * WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.fc1 = nn.Linear(2 * WIDTH, WIDTH)
        self.activation = nn.GELU()
        self.fc2 = nn.Linear(WIDTH, vocabulary)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Output:
        # oneDNN's LSTM raises under autocast on processors that lack the 16-bit type.
        with torch.autocast("cpu", enabled=False):
            states, _ = self.lstm(self.embedding(input_ids) * attention_mask[..., None])
        return _output(self.fc2(self.activation(self.fc1(self.dropout(self.norm(states))))), labels)


class Translator(nn.Module):
    def __init__(self, vocabulary: int, dropout: float):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(32, WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.transformer = nn.Transformer(WIDTH, 4, 1, 1, 2 * WIDTH, 0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Output:
        length = input_ids.shape[1]
        source, target = (
            self.dropout(self.embedding(tokens) + self.positions.weight[:length])
            for tokens in (input_ids, input_ids.roll(1, -1))
        )
        future = attention_mask.new_ones(length, length).triu(1).bool()
        padding = attention_mask == 0
        states = self.transformer(source, target, tgt_mask=future, src_key_padding_mask=padding)
        return _output(self.head(states), labels)
