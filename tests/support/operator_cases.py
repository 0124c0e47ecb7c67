"""A real call of each operator that has an error rule, to be made again on other inputs."""

import math
import re
from typing import NamedTuple

import torch
from msgspec.structs import replace

from trainprobe.capture.torch.operator_traits import OperatorTraits
from trainprobe.numerics.operands import Computation, Operand
from trainprobe.schema.dtypes import roundoff

aten = torch.ops.aten
ROWS, WIDTH = 24, 32
IMAGE, POOLED = (4, 6, 8, 8), (4, 6, 4, 4)
VOLUME = (2, 3, 4, 4, 4)
MEAN = 1  # as a loss's reduction
EVERY = [True] * 3
_ALWAYS_FP32 = ("state_steps", "logsumexp", "found_inf", "inv_scale")


def x(*shape):
    return torch.randn(shape or (ROWS, WIDTH))


def positive(*shape):
    return 0.5 + torch.rand(shape or (ROWS, WIDTH))


def index(limit, *shape):
    return torch.randint(limit, shape)


def mask():
    return x() > 0


def at_the_kink():
    return x().index_put((torch.arange(4), torch.arange(4)), 1e-7 * x(4))


def cancelling():
    first = x()
    return first, 0.001 * x() - first


def _convolution(dimensions):
    return x(4, 6, *[6] * dimensions), x(5, 6, *[3] * dimensions), x(5)


def _geometry():
    """Stride, padding, dilation, transposed, output padding and groups."""
    return [1, 1], [0, 0], [1, 1], False, [0, 0], 1


def _batch():
    """Input, weight, bias, running mean and running variance."""
    return x(*IMAGE), positive(6), x(6), x(6), positive(6)


def _layer_norm_backward():
    value, weight, bias = x(), positive(WIDTH), x(WIDTH)
    _, mean, rstd = aten.native_layer_norm(value, [WIDTH], weight, bias, 1e-5)
    return x(), value, [WIDTH], mean, rstd, weight, bias, EVERY


def _batch_norm_backward():
    value, weight, bias, *running = _batch()
    _, *saved = aten.native_batch_norm(value, weight, bias, *running, True, 0.1, 1e-5)
    return x(*IMAGE), value, weight, *running, *saved, True, 1e-5, EVERY


def _group_norm_backward():
    value, weight, bias = _batch()[:3]
    _, *saved = aten.native_group_norm(value, weight, bias, 4, 6, 64, 2, 1e-5)
    return x(*IMAGE), value, *saved, weight, 4, 6, 64, 2, EVERY


def _max_pool_backward():
    _, chosen = aten.max_pool2d_with_indices(image := x(*IMAGE), [2, 2])
    return x(*POOLED), image, [2, 2], [2, 2], [0, 0], [1, 1], False, chosen


def _heads():
    return [x(2, 2, 16, 8) for _ in "qkv"]


def _attention_backward():
    results = aten._scaled_dot_product_flash_attention_for_cpu(*(heads := _heads()))
    return x(2, 2, 16, 8), *heads, *results, 0.0, False


def _nll(*shape):
    """Log-probabilities, targets, weight, reduction and ignored index."""
    return x(*shape).log_softmax(1), index(shape[1], shape[0], *shape[2:]), None, MEAN, -100


def _nll_backward(*shape):
    count = torch.tensor(math.prod(shape) / shape[1])
    return positive(1)[0], *_nll(*shape), count


def _update(*state, **settings):
    return [x()], [x()], *state, {"weight_decay": 0.0, "maximize": False, "lr": 1e-3, **settings}


def _adam():
    state = [x()], [positive()], [], [torch.tensor(3.0)]
    return _update(*state, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False)


# By rule: operators, and what makes their arguments. A dictionary at the end holds keywords.
# A word after a colon tells further cases of one operator apart.
CASES = {
    "moves": {
        "neg abs relu relu6 leaky_relu hardtanh tril triu nan_to_num sort": lambda: (x(),),
        "cat stack": lambda: ([x(), x()],),
        "max min": lambda: (x(), 1),
        "amax amin flip roll": lambda: (x(), [1]),
        "topk": lambda: (x(), 8),
        "constant_pad_nd": lambda: (x(), [1, 1]),
        "masked_select": lambda: (x(), mask()),
        "pixel_shuffle": lambda: (x(2, 4, 8, 8), 2),
        "slice_backward": lambda: (x(), [2 * ROWS, WIDTH], 0, 0, ROWS, 1),
        "select_backward": lambda: (x(), [2, ROWS, WIDTH], 0, 1),
        "diagonal_backward": lambda: (x(WIDTH), [WIDTH, WIDTH], 0, 0, 1),
        "slice_scatter": lambda: (x(), x(4, WIDTH), 0, 0, 4),
        "select_scatter": lambda: (x(), x(WIDTH), 0, 1),
    },
    "adds": {
        "add": cancelling,
        "sub rsub": lambda: (x(), x(WIDTH), {"alpha": 30}),
        "maximum minimum": lambda: (x(), x()),
        "lerp": lambda: (x(), x(), 0.1),
        "lerp:tensor": lambda: (30 * x(), 30 * x(), 0.5 * positive()),
        "add:scalar": lambda: (x(), 100.0),
        "where": lambda: (mask(), x(), x()),
        "masked_fill": lambda: (x(), mask(), 0.0),
        "masked_scatter": lambda: (x(), mask(), x()),
        "clamp clamp_min clamp_max": lambda: (x(), 0.5),
        "repeat": lambda: (x(), [8, 8]),
        "fill": lambda: (x(), positive(1)[0]),
        "scatter": lambda: (x(), 1, x().argsort(1)[:, :8], x(ROWS, 8)),
        "index_copy": lambda: (x(), 0, torch.arange(8), x(8, WIDTH)),
        "reflection_pad2d replication_pad2d": lambda: (x(*IMAGE), [1, 1, 1, 1]),
        "upsample_nearest2d": lambda: (x(*POOLED), [8, 8]),
        "upsample_bilinear2d": lambda: (x(*POOLED), [8, 8], False),
    },
    "selects": {
        "embedding": lambda: (x(), index(ROWS, 4, 16)),
        "take": lambda: (x(), index(ROWS * WIDTH, 64)),
        "index": lambda: (x(), [index(ROWS, 16)]),
        "index_select": lambda: (x(), 0, index(ROWS, 16)),
        "gather": lambda: (x(), 1, index(WIDTH, ROWS, 4)),
        "max_pool2d max_pool2d_with_indices adaptive_max_pool2d": lambda: (x(*IMAGE), [2, 2]),
        "max_pool3d_with_indices": lambda: (x(*VOLUME), [2, 2, 2]),
        "im2col": lambda: (x(*POOLED), [2, 2], [1, 1], [0, 0], [1, 1]),
    },
    "multiplies": {
        "mul": lambda: (x(), 30 * x(WIDTH)),
        "_amp_foreach_non_finite_check_and_unscale": lambda: ([x()], torch.zeros(1), positive(1)),
        "mul:scalar": lambda: (x(), 30.0),
        "mul:mask": lambda: (x(), mask()),
    },
    "divides": {
        "div true_divide": lambda: (x(), 0.01 * positive()),
        "div:scalar": lambda: (x(), 0.01),
        "div:floor": lambda: (3 * x(), positive(), {"rounding_mode": "floor"}),
    },
    "adds_product": {"addcmul addcdiv": lambda: (x(), x(), positive(), {"value": -3.0})},
    "raises": {
        "sqrt rsqrt reciprocal square": lambda: (positive(),),
        "pow": lambda: (x(), 3),
        "pow:tensor": lambda: (positive(), x()),
        "pow:base": lambda: (10000.0, positive()),
    },
    "exponential": {"exp expm1 exp2": lambda: (x(),)},
    "logarithm": {"log log1p log2 log10": lambda: (positive(),)},
    "smooth": {
        "gelu silu mish tanh sigmoid elu celu selu softplus hardswish hardsigmoid erf erfc atan "
        "log_sigmoid_forward": lambda: (x(),),
        "sin cos": lambda: (10 * x(),),
    },
    "smooth_backward": {
        "gelu_backward silu_backward mish_backward": lambda: (x(), x()),
        "tanh_backward sigmoid_backward": lambda: (x(), x().sigmoid()),
        "elu_backward": lambda: (x(), 1.0, 1.0, 1.0, False, x()),
        "softplus_backward": lambda: (x(), x(), 1.0, 20.0),
    },
    "step_backward": {
        "threshold_backward": lambda: (x(), at_the_kink(), 0.0),
        "hardtanh_backward": lambda: (x(), x(), -1.0, 1.0),
        "leaky_relu_backward": lambda: (x(), x(), 0.1, False),
        "hardswish_backward hardsigmoid_backward": lambda: (x(), 3 * x()),
    },
    "thresholds": {
        "threshold": lambda: (x(), 0.0, 0.0),
        "threshold:jump": lambda: (x(), 0.5, -20.0),
    },
    "steps": {
        "sign sgn round floor ceil trunc frac": lambda: (3 * x(),),
        "remainder fmod floor_divide heaviside": lambda: (3 * x(), positive()),
        "histc": lambda: (x(), 16, -2, 2),
    },
    "dropout": {
        "dropout native_dropout": lambda: (x(), 0.5, True),
        "native_dropout_backward": lambda: (x(), mask(), 2.0),
    },
    "matrix_product": {
        "mm matmul": lambda: (x(), x(WIDTH, 16)),
        "bmm": lambda: (x(2, 8, WIDTH), x(2, WIDTH, 8)),
        "addmm": lambda: (x(16), x(), x(WIDTH, 16)),
        "addmm:scaled": lambda: (30 * x(16), x(), x(WIDTH, 16), {"beta": 30, "alpha": 3}),
        "baddbmm": lambda: (x(2, 8, 8), x(2, 8, WIDTH), x(2, WIDTH, 8)),
        "mv": lambda: (x(), x(WIDTH)),
        "addmv": lambda: (x(ROWS), x(), x(WIDTH)),
        "dot": lambda: (x(WIDTH), x(WIDTH)),
        "linear": lambda: (x(), x(16, WIDTH), x(16)),
    },
    "convolution": {
        "conv1d": lambda: _convolution(1),
        "conv2d": lambda: _convolution(2),
        "conv3d": lambda: _convolution(3),
        "convolution": lambda: (*_convolution(2), *_geometry()),
        "_convolution": lambda: (*_convolution(2), *_geometry(), False, False, False, False),
        "convolution_backward": lambda: (
            (x(4, 5, 4, 4), *_convolution(2)[:2], [5], *_geometry(), EVERY)
        ),
    },
    "sums": {"sum nansum": lambda: (x(), [1]), "trace": lambda: (x(),)},
    "averages": {
        "mean": lambda: (x(), [1]),
        "avg_pool2d _adaptive_avg_pool2d": lambda: (x(*IMAGE), [2, 2]),
        "avg_pool3d _adaptive_avg_pool3d": lambda: (x(*VOLUME), [2, 2, 2]),
    },
    "scatters": {
        "index_add": lambda: (x(8, WIDTH), 0, index(8, ROWS), x()),
        "index_add:scaled": lambda: (x(8, WIDTH), 0, index(8, ROWS), x(), {"alpha": 30}),
        "index_put _index_put_impl": lambda: (x(8, WIDTH), [index(8, ROWS)], x(), True),
        "scatter_add": lambda: (x(8, WIDTH), 0, index(8, ROWS, WIDTH), x()),
        "embedding_dense_backward": lambda: (x(), index(8, ROWS), 8, -1, False),
        "max_pool2d_with_indices_backward": _max_pool_backward,
        "avg_pool2d_backward": lambda: (
            (x(*POOLED), x(*IMAGE), [2, 2], [2, 2], [0, 0], False, True, None)
        ),
        "_adaptive_avg_pool2d_backward": lambda: (x(*POOLED), x(*IMAGE)),
        "upsample_nearest2d_backward": lambda: (x(*IMAGE), [8, 8], POOLED),
        "upsample_bilinear2d_backward": lambda: (x(*IMAGE), [8, 8], POOLED, False),
    },
    "running_sum": {"cumsum": lambda: (x(), 1)},
    "norm": {
        "norm linalg_vector_norm": lambda: (x(), 2, [1]),
        "var:offset std:offset": lambda: (30 + x(), [1]),
        "linalg_vector_norm:1": lambda: (x(), 1, [1]),
        "var std var_mean std_mean": lambda: (x(), [1]),
    },
    "softmax": {
        "_softmax:flat": lambda: (0.01 * x(), 1, False),
        "softmax _safe_softmax": lambda: (3 * x(), 1),
        "_softmax": lambda: (3 * x(), 1, False),
    },
    "log_softmax": {
        "log_softmax": lambda: (3 * x(), 1),
        "_log_softmax": lambda: (3 * x(), 1, False),
        "logsumexp": lambda: (3 * x(), [1]),
    },
    "softmax_backward": {
        "_softmax_backward_data": lambda: (x(), x().softmax(1), 1, torch.float32),
        "_log_softmax_backward_data": lambda: (x(), x().log_softmax(1), 1, torch.float32),
    },
    "normalisation": {
        "native_layer_norm layer_norm": lambda: (x(), [WIDTH], positive(WIDTH), x(WIDTH), 1e-5),
        "native_layer_norm:offset": lambda: (30 + x(), [WIDTH], None, None, 1e-5),
        "_fused_rms_norm rms_norm": lambda: (x(), [WIDTH], positive(WIDTH), 1e-5),
        "native_batch_norm _native_batch_norm_legit": lambda: (*_batch(), True, 0.1, 1e-5),
        "batch_norm": lambda: (*_batch(), True, 0.1, 1e-5, False),
        "_native_batch_norm_legit_no_training _batch_norm_with_update": lambda: (
            (*_batch(), 0.1, 1e-5)
        ),
        "batch_norm:small": lambda: (0.01 * x(*IMAGE), *_batch()[1:], True, 0.1, 1e-5, False),
        "native_batch_norm:eval": lambda: (30 * x(*IMAGE), *_batch()[1:], False, 0.1, 1e-5),
        "native_group_norm": lambda: (*_batch()[:3], 4, 6, 64, 2, 1e-5),
        "group_norm": lambda: (x(*IMAGE), 2, positive(6), x(6)),
    },
    "normalisation_backward": {
        "native_layer_norm_backward": _layer_norm_backward,
        "native_batch_norm_backward": _batch_norm_backward,
        "native_group_norm_backward": _group_norm_backward,
    },
    "attention": {
        "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu": _heads,
        "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    },
    "picks_loss": {
        "nll_loss_forward": lambda: _nll(ROWS, WIDTH),
        "nll_loss2d_forward": lambda: _nll(*POOLED),
        "nll_loss_backward": lambda: _nll_backward(ROWS, WIDTH),
        "nll_loss2d_backward": lambda: _nll_backward(*POOLED),
    },
    "distance_loss": {
        "mse_loss smooth_l1_loss huber_loss": lambda: (x(), x(), MEAN),
        "mse_loss:close": lambda: (first := x(), first + 0.01 * x(), MEAN),
        "mse_loss_backward": lambda: (positive(1)[0], x(), x(), MEAN),
        "smooth_l1_loss_backward huber_loss_backward": lambda: (
            (positive(1)[0], x(), x(), MEAN, 1.0)
        ),
    },
    "fused_update": {
        "_fused_adam _fused_adamw": _adam,
        "_fused_sgd": lambda: _update(
            [x()], momentum=0.9, dampening=0.0, nesterov=False, is_first_step=False
        ),
        "_fused_adagrad": lambda: _update(
            [positive()], [torch.tensor(3.0)], lr_decay=0.0, eps=1e-10
        ),
    },
}
# These have no kernel for a CPU, or take only fp8. Other operators exercise their rules.
WITHOUT_CASE = {
    *("cudnn_batch_norm", "cudnn_batch_norm_backward", "_fused_rms_norm_backward"),
    *("_grouped_mm", "_scaled_mm", "matmul_backward", "npu_rms_norm", "npu_rms_norm_backward"),
}


class Outcome(NamedTuple):
    """One result of an operator that ran twice."""

    computation: Computation
    distance: float  # L2, between the two


class Case:
    """One seeded call."""

    def __init__(self, name, make):
        torch.manual_seed(0)
        made = make()
        *self._args, self._kwargs = made if isinstance(made[-1], dict) else (*made, {})
        self.name, self._operator = name, name.partition(":")[0]
        name = self._operator + "_" * ("maximize" in self._kwargs)  # optimizers update in place
        overload = torch._C._jit_resolve_packet(f"aten::{name}", *self._args, **self._kwargs)
        self._traits = OperatorTraits(getattr(getattr(aten, name), overload))
        self._signature = self._traits.signature(self._args, self._kwargs, False)
        self._given = self._traits.named(self._args, {})
        self._first = self._results(self._args)
        self.floats = [
            name
            for name, value in self._given.items()
            if name not in _ALWAYS_FP32 and any(t.is_floating_point() for t in _tensors([value]))
        ]

    def perturbed(self, perturb, names, dtype=torch.float32):
        """Makes the call again, after `perturb` of the named arguments. Yields each result."""
        torch.manual_seed(1)
        args = [dtype if value is torch.float32 else value for value in self._args]
        for position, name in enumerate(self._given):
            if name in names:
                args[position] = _mapped(lambda t: perturb(t).to(dtype), args[position])
        signature, second = self._signature, self._results(args)
        pairs = zip(signature.inputs, _tensors(self._args), _tensors(args), strict=True)
        inputs = [
            _operand(*pair)
            for slot, pair in enumerate(pairs)
            if pair[1].is_floating_point() and slot not in signature.unread
        ]
        measured = [_operand(name, first, second[name]) for name, first in self._first.items()]
        results = [replace(each, error=0.0) for each in measured]  # the rule is to predict it
        roundoffs = roundoff(str(dtype).removeprefix("torch.")), roundoff("float32")
        for result, truth in zip(results, measured, strict=True):
            if result.name.startswith("running") and self._given[result.name].equal(
                self._first[result.name]
            ):
                continue  # not updated
            call = self._operator, signature.arguments, inputs, result, results, *roundoffs
            yield Outcome(Computation(*call), truth.error)

    def _results(self, args):
        args, signature = _mapped(torch.clone, args), self._signature
        torch.manual_seed(0)  # the same dropout mask
        returned = self._traits.results(self._traits.operator(*args, **self._kwargs))
        found = {name: tensor for name, tensor, is_opaque in returned if not is_opaque}
        found |= {signature.inputs[slot]: _tensors(args)[slot] for slot in signature.written}
        found.pop("found_inf_out", None)  # a flag, which has no rounding
        return {name: t for name, t in found.items() if t.is_floating_point() and t.numel()}


def _mapped(function, value):
    if isinstance(value, list):
        return [_mapped(function, item) for item in value]
    return function(value) if torch.is_tensor(value) and value.is_floating_point() else value


def _tensors(values):
    flat = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in flat if torch.is_tensor(item)]


def _operand(name, first, second):
    """As a comparison makes it: the second tensor's norm, and the range of both."""
    both = torch.stack([first.double(), second.double()]).numpy()
    norm, error = (math.sqrt((each**2).sum()) for each in (both[1], both[1] - both[0]))
    name, low, high = re.sub(r"\[\d+\]", "", name), float(both.min()), float(both.max())
    return Operand(name, tuple(first.shape), first.numel(), norm, low, high, error)
