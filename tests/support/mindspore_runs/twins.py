"""One small transformer, written in PyTorch and in MindSpore, with faults of porting."""

import contextlib

import numpy as np

import trainprobe

WORDS, WIDTH, HEADS, LENGTH = 32, 16, 2, 6
MASK = np.triu(np.full((LENGTH, LENGTH), -1e9, np.float32), 1)


def batch(step):
    tokens = np.random.default_rng(step).integers(0, WORDS, (4, LENGTH + 1))
    return tokens[:, :-1].copy(), tokens[:, 1:].reshape(-1).copy()


def in_pytorch():
    import torch
    from torch import nn

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

        def forward(self, x):
            parts = self.query(x), self.key(x), self.value(x)
            q, k, v = (part.view(len(x), LENGTH, HEADS, -1).transpose(1, 2) for part in parts)
            weights = (q @ k.mT * (WIDTH // HEADS) ** -0.5 + torch.from_numpy(MASK)).softmax(-1)
            return self.out((weights @ v).transpose(1, 2).reshape(x.shape))

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
            self.norm2 = nn.LayerNorm(WIDTH)
            layers = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
            self.mlp = nn.Sequential(*layers)

        def forward(self, x):
            x = x + self.attention(self.norm1(x))
            return x + self.mlp(self.norm2(x))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(WORDS, WIDTH)
            self.conv = nn.Conv2d(1, 1, 3, padding=1, bias=False)
            self.batch_norm = nn.BatchNorm2d(1)
            self.blocks = nn.ModuleList([Block(), Block()])
            self.head = nn.Linear(WIDTH, WORDS)

        def forward(self, tokens):
            x = self.embedding(tokens)
            x = x + self.batch_norm(self.conv(x.unsqueeze(1))).squeeze(1)
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    torch.manual_seed(0)
    return Model()


def in_mindspore(fault=""):
    import mindspore as ms
    from mindspore import nn, ops

    ms._c_expression.disable_multi_thread()  # its threads spin, and starve tests beside them
    with contextlib.suppress(SystemError):  # under NumPy 2, MindSpore 2.10 fails its first reshape
        ops.Reshape()(ms.Tensor(MASK), (-1,))

    class Attention(nn.Cell):
        def __init__(self, is_last):
            super().__init__()
            self.query, self.key, self.value, self.out = (nn.Dense(WIDTH, WIDTH) for _ in range(4))
            self.leaks = is_last and fault == "backward"

        def construct(self, x):
            parts = self.query(x), self.key(x), self.value(x)
            q, k, v = (part.reshape(len(x), LENGTH, HEADS, -1).swapaxes(1, 2) for part in parts)
            scores = ops.matmul(q, k.swapaxes(-1, -2)) * (WIDTH // HEADS) ** -0.5
            weights = ops.softmax(scores + ms.Tensor(MASK), -1)
            if self.leaks:
                weights.register_hook(lambda gradient: gradient * 0.5)
            return self.out(ops.matmul(weights, v).swapaxes(1, 2).reshape(x.shape))

    class Block(nn.Cell):
        def __init__(self, is_last):
            super().__init__()
            own = fault * is_last
            self.norm1 = nn.LayerNorm((WIDTH,), epsilon=1e-5)
            self.attention = Attention(is_last)
            self.norm2 = nn.LayerNorm((WIDTH,), **{} if own == "eps" else {"epsilon": 1e-5})
            activation = nn.GELU() if own == "gelu" else nn.GELU(approximate=False)
            layers = nn.Dense(WIDTH, 2 * WIDTH), activation, nn.Dense(2 * WIDTH, WIDTH)
            self.mlp = nn.SequentialCell(*layers)

        def construct(self, x):
            x = x + self.attention(self.norm1(x))
            return x + self.mlp(self.norm2(x))

    class Model(nn.Cell):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(WORDS, WIDTH)
            padding = (2, 0, 1, 1) if fault == "padding" else 1
            self.conv = nn.Conv2d(1, 1, 3, pad_mode="pad", padding=padding)
            self.batch_norm = nn.BatchNorm2d(1, momentum=0.1 if fault == "momentum" else 0.9)
            self.blocks = nn.CellList([Block(False), Block(True)])
            self.head = nn.Dense(WIDTH, WORDS)

        def construct(self, tokens):
            x = self.embedding(tokens)
            x = x + self.batch_norm(self.conv(x.unsqueeze(1))).squeeze(1)
            for block in self.blocks:
                x = block(x)
            logits = self.head(x)
            if fault == "last backward":
                logits.register_hook(lambda gradient: gradient * 1.01)
            return logits

    model = Model().set_train()
    trainprobe.copy_weights(in_pytorch(), model)
    if fault == "transposed":
        weight = model.blocks[1].attention.out.weight
        weight.set_data(ms.Tensor(weight.asnumpy().T.copy()))
    return model


def train_in_pytorch(model, folder, steps=1, update="", **options):
    import torch

    optimizer = update and getattr(torch.optim, update)(model.parameters(), 0.01)
    with trainprobe.record(model, folder, **options):
        for step in range(steps):
            tokens, labels = map(torch.from_numpy, batch(step))
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(tokens).view(-1, WORDS), labels).backward()
            if optimizer:
                optimizer.step()
    return folder


def train_in_mindspore(model, folder, steps=1, update="", **options):
    import mindspore as ms

    def loss(tokens, labels):
        return ms.ops.cross_entropy(model(tokens).reshape(-1, WORDS), labels.astype(ms.int32))

    optimizer = update and getattr(ms.nn, update)(model.trainable_params(), 0.01)
    gradients = ms.value_and_grad(loss, None, model.trainable_params())
    with trainprobe.record(model, folder, **options):
        for step in range(steps):
            found = gradients(*map(ms.Tensor, batch(step)))[1]
            if optimizer:
                optimizer(found)
    return folder
