"""An unedited data-parallel training, for msrun. With an argument, rank 1 goes wrong."""

import contextlib
import sys

import mindspore as ms
import numpy as np
from mindspore import communication, nn, ops
from mindspore.mint import distributed

communication.init("mccl")
rank = communication.get_rank()
x = ms.Tensor(np.random.default_rng(rank).normal(size=(4, 3)), ms.float32)
with contextlib.suppress(SystemError):  # under NumPy 2, MindSpore 2.10 fails its first kernel
    ops.Reshape()(x, (-1,))
net = nn.SequentialCell(nn.Dense(3, 2), nn.Tanh())
gradients_of = ms.value_and_grad(lambda x: net(x).sum(), None, net.trainable_params())
optimizer = nn.SGD(net.trainable_params(), 0.1)
for step in range(2):
    poisoned = len(sys.argv) > 1 and (rank, step) == (1, 1)
    loss, gradients = gradients_of(x * float("nan") if poisoned else x)
    optimizer(tuple(ops.AllReduce()(each) for each in gradients))
    (shared,) = ops.Broadcast(0)((ops.AllGather()(loss.reshape(1)),))
    distributed.all_reduce(shared)
print(f"rank {rank} has ended")
