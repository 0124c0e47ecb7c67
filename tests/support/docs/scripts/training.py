"""The training that the pages' examples speak of. With --nan, a row is masked entirely."""

import sys

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.out, self.reach = nn.Linear(8, 8), nn.Linear(8, 8), 1

    def forward(self, x):
        scores, hidden = self.query(x) @ x.mT, torch.ones(6, 6, dtype=torch.bool).triu(self.reach)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        return self.out(weights @ x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(8), Attention()

    def forward(self, x):
        return x + self.attn(self.norm(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(*(Block() for _ in range(4))), nn.Linear(8, 2)
        self.blocks[0].attn.reach -= "--nan" in sys.argv

    def forward(self, x):
        return self.head(self.blocks(x))


torch.manual_seed(0)
model, loader = Model(), list(torch.randn(4, 4, 6, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def loss_of(batch):
    with torch.autocast("cpu", torch.bfloat16, enabled="--bf16" in sys.argv):
        return model(batch).float().square().mean()


def train(batch=loader[0]):
    optimizer.zero_grad()
    loss_of(batch).backward()
    optimizer.step()


if __name__ == "__main__":
    for batch in loader * 2:
        train(batch)
