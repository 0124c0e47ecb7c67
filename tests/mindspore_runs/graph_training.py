"""A small training in MindSpore's graph mode. Its argument is a fault."""

import sys
import zlib

import mindspore as ms
import numpy as np
from mindspore import nn, ops


class Block(nn.Cell):
    def __init__(self, fault):
        super().__init__()
        self.norm = nn.LayerNorm((8,), epsilon=1e-5)
        self.fc = nn.Dense(8, 8)
        self.act = nn.GELU(approximate=fault != "gelu")
        self.floor = -0.5 if fault == "nan" else 1.0

    def construct(self, x):
        h = self.act(self.fc(self.norm(x)))
        return x + ops.log(h + self.floor)


class Net(nn.Cell):
    def __init__(self, fault):
        super().__init__()
        self.embedding = nn.Embedding(10, 8)
        self.blocks = nn.CellList([Block(""), Block(fault)])
        self.batch_norm = nn.BatchNorm1d(8, momentum=0.5 if fault == "momentum" else 0.9)
        self.head = nn.Dense(8, 10)

    def construct(self, tokens):
        h = self.embedding(tokens)
        for block in self.blocks:
            h = block(h)
        return self.head(self.batch_norm(h.reshape(-1, 8)))


def train(fault, steps=2):
    net, random = Net(fault).set_train(), np.random.default_rng(0)
    for parameter in net.trainable_params():
        values = random.normal(size=parameter.shape).astype("float32") / 2
        parameter.set_data(ms.Tensor(np.nextafter(values, 9) if fault == "last bit" else values))
    optimizer = nn.Adam(net.trainable_params(), 1e-2)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), optimizer)
    for _ in range(steps):
        tokens = random.integers(0, 10, (2, 4, 6)).astype("int32")
        print(step(ms.Tensor(tokens[0]), ms.Tensor(tokens[1].ravel())).asnumpy().tobytes().hex())
    print(zlib.crc32(b"".join(each.asnumpy().tobytes() for each in net.get_parameters())))


if __name__ == "__main__":
    ms.set_context(mode=ms.GRAPH_MODE)
    train(sys.argv[1])
