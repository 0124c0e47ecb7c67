"""A training in MindSpore. Its second block has MindSpore's own default for epsilon."""

import contextlib

import mindspore as ms
import numpy as np
from mindspore import nn

with contextlib.suppress(SystemError):  # under NumPy 2, MindSpore 2.10 fails its first reshape
    ms.ops.Reshape()(ms.Tensor(np.ones((1, 1), "float32")), (-1,))


class Block(nn.Cell):
    def __init__(self, **settings):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm((8,), **settings), nn.Dense(8, 8)

    def construct(self, x):
        return x + self.mlp(self.norm(x))


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.blocks = nn.SequentialCell(Block(epsilon=1e-5), Block())

    def construct(self, x):
        return self.blocks(x)


arrays = np.random.default_rng(0).normal(size=(3, 2, 4, 8)).astype("float32")
net, data = Net().set_train(), [(ms.Tensor(x), ms.Tensor(y)) for x, y in arrays]
optimizer = nn.SGD(net.trainable_params(), 0.01)
value_and_grad = ms.value_and_grad(nn.WithLossCell(net, nn.MSELoss()), None, optimizer.parameters)

if __name__ == "__main__":
    for batch in data:
        optimizer(value_and_grad(*batch)[1])
