"""Calls of the CPU kernels that have references, as users write them."""

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops


def samples(dtype):
    """Functions of `x`, of shape [2, 4, 5, 6], by name."""
    chance = np.random.default_rng(1)

    def tensor(*shape):
        return ms.Tensor(chance.normal(size=shape), dtype)

    def layer(cell):
        for weight in cell.trainable_params():
            weight.set_data(tensor(*weight.shape).astype(weight.dtype))
        return cell.to_float(dtype).set_train()

    y, w, v = tensor(2, 4, 5, 6), tensor(6, 6), tensor(6)
    index = ms.Tensor(chance.integers(0, 4, (2, 3, 5, 6)))
    labels = ms.Tensor(chance.integers(0, 6, 40), ms.int32)
    f = mint.nn.functional
    plain = "abs ceil cos cosh erf erfc exp expm1 floor neg sigmoid sign sin sinh square tanh trunc"
    positive = "log log1p reciprocal rsqrt sqrt"
    activations = "elu gelu hardsigmoid hardswish log_softmax relu relu6 silu softmax"
    binary = "add sub mul div maximum minimum"
    return {
        **{name: getattr(ops, name) for name in f"{plain} {activations}".split()},
        **{n: lambda x, n=n: getattr(ops, n)(x * x + 0.5) for n in positive.split()},
        **{n: lambda x, n=n: getattr(mint, n)(x, y) for n in binary.split()},
        "scalars": lambda x: (2 - x / 3 + 1) ** 2 * 0.1,
        "broadcast": lambda x: ops.add(x, x.sum(1, keepdims=True)) * ops.sub(x, v),
        "softplus": ops.Softplus(),
        "where": lambda x: mint.where((x > y) | (x <= -1) & ~(x < y), x, y),
        "masked_fill": lambda x: x.masked_fill(x >= y, 2.0),
        "clamp": lambda x: ops.clamp(x, -0.3, 0.7),
        "addcmul": lambda x: ops.addcmul(x, x, y, 0.3),
        "cast": lambda x: x.astype(ms.float16).float() * x.astype(ms.int32),
        "cat": lambda x: mint.cat([x, y], 1).swapaxes(1, 2) * 2,
        "stack": lambda x: x * ops.stack([y, y], 0).sum(0),
        "tile": lambda x: ops.tile(x, (1, 2, 1, 2)),
        "flip": lambda x: ops.flip(x, (1, 3)),
        "triu": lambda x: ops.triu(x, 1),
        "pad": ops.Pad(((0, 0), (0, 1), (2, 1), (1, 0))),
        "gather": lambda x: ops.gather(x, index[0, 0], 1),
        "gather_elements": lambda x: ops.gather_elements(x, 1, index),
        "matmul": lambda x: ops.matmul(x, w) + mint.matmul(x, x.swapaxes(2, 3)).sum(-1, True),
        "bmm": lambda x: ops.BatchMatMul(transpose_b=True)(x, y),
        "linear": lambda x: f.linear(x, w, v),
        "dense": layer(nn.Dense(6, 3)),
        "sum": lambda x: mint.sum(x, (1, 3)) + ops.ReduceSum()(x),
        "mean": lambda x: mint.mean(x, 1, True) + ops.mean(x, (0, 2), True),
        "extremes": lambda x: ops.amax(x, 1) - ops.amin(x, 1) + mint.max(x),
        "cumsum": lambda x: ops.cumsum(x, 2),
        "layer_norm": layer(nn.LayerNorm((6,))),
        "group_norm": layer(nn.GroupNorm(2, 4, dtype=dtype)),
        "batch_norm": layer(nn.BatchNorm2d(4)).to_float(ms.float32),
        "batch_norm_eval": layer(nn.BatchNorm2d(4)).to_float(ms.float32).set_train(False),
        "conv_same": layer(nn.Conv2d(4, 6, (2, 3), stride=2, group=2, has_bias=True)),
        "conv_pad": layer(nn.Conv2d(4, 2, 2, pad_mode="pad", padding=(1, 0, 2, 1), dilation=2)),
        "max_pool": lambda x: nn.MaxPool2d(3, 2, "same")(ops.relu(x)),
        "avg_pool": nn.AvgPool2d((2, 3), 2, "same"),
        "dropout": nn.Dropout(p=0.25).set_train(),
        "cross_entropy": lambda x: ops.cross_entropy(x.reshape(40, 6), labels),
        "sparse_loss": lambda x: nn.SoftmaxCrossEntropyWithLogits(True, "mean")(
            x.reshape(40, 6), labels
        ),
        "dense_loss": lambda x: nn.SoftmaxCrossEntropyWithLogits(True)(x.reshape(40, 6), labels),
        "tanh_gelu": nn.GELU(),
        "bias_add": lambda x: ops.bias_add(y, x.sum((0, 2, 3))),
        "addn": lambda x: ops.addn([x, y, x]),
        "addcdiv": lambda x: ops.addcdiv(x, x, y * y + 1, 0.3),
        "addmm": lambda x: ops.addmm(v, x.reshape(40, 6), w, beta=0.5, alpha=2),
        "mint_bmm": lambda x: mint.bmm(x.reshape(8, 5, 6), y.reshape(8, 6, 5)),
        "concat": lambda x: ops.cat((x, y), 1),
        "lerp": lambda x: ops.lerp(x, y, 0.3),
        "more": lambda x: ops.tan(x / 4) + 2**x + ops.RealDiv()(x, y * y + 1),
        "tests": lambda x: x * (ops.isfinite(x) | ops.isnan(x) | ops.isinf(x) | (x > 0).any()),
        "all": lambda x: x * ops.logical_or((x > 0).all(1, True), x == y),
        "prod": lambda x: ops.prod(x, 1) + mint.min(x),
        "fills": lambda x: (
            x + ops.zeros_like(x) + ops.full((6,), 2.0, dtype=dtype) + mint.ones(6, dtype=dtype)
        ),
        "tril": lambda x: ops.tril(x, -1),
        "assign": lambda x: (
            x + ops.assign_sub(ms.Parameter(v * 1), v / 3) + ops.assign(ms.Parameter(v * 1), -v)
        ),
    }, tensor(2, 4, 5, 6)
