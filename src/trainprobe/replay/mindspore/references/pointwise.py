"""Kernels that work element by element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trainprobe.replay.invocation import Array, CannotRunError

_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)
_erf, _erfc = (np.vectorize(function, otypes=[np.float64]) for function in (math.erf, math.erfc))


def sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0.0, -x))


def _gelu(x: Array, approximate: Any = 1) -> Any:
    """`approximate` is the number of "none" or "tanh"."""
    if approximate in (0, "none"):
        return x * _erfc(-x / math.sqrt(2)) / 2
    return x * sigmoid(2 * _SLOPE * (x + _CUBIC * x**3))


def _gelu_slope(x: Array, approximate: Any = 1) -> Any:
    if approximate in (0, "none"):
        return _erfc(-x / math.sqrt(2)) / 2 + x * np.exp(-x * x / 2) * _SLOPE / 2
    inner = 2 * _SLOPE * (x + _CUBIC * x**3)
    return sigmoid(inner) * (1 + x * sigmoid(-inner) * 2 * _SLOPE * (1 + 3 * _CUBIC * x * x))


def _add(a: Array, b: Any, alpha: Any = 1) -> Any:
    return a + (b if alpha == 1 else alpha * b)  # booleans stay what they are


def _sub(a: Array, b: Any, alpha: Any = 1) -> Any:
    return a - alpha * b


def _clamp(x: Array, low: Any, high: Any) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _power(a: Any, b: Any) -> Any:
    return np.power(a, b) if np.result_type(a, b).kind == "f" else np.float_power(a, b)


def _dropout_backward(dy: Array, mask: Array, *, keep_prob: float) -> Any:
    if mask.shape != dy.shape:
        raise CannotRunError("its reference does not cover a mask of packed bits")
    return dy * mask / keep_prob


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    def write(target: Array, *others: Any) -> Array:
        target[...] = function(target, *others)
        return target

    return write


_SAME_NAME = {
    name: getattr(np, name.lower())
    for name in "Abs Ceil Cos Cosh Exp Exp2 Expm1 Floor Log Log10 Log1p Log2 Maximum Minimum Sign "
    "Sin Sinh Sqrt Square Tan Tanh Trunc Greater Less Equal IsFinite IsInf IsNan LogAddExp".split()
}
REFERENCES: dict[str, Callable[..., Any]] = {
    **_SAME_NAME,
    "Add AddExt AddScalar": _add,
    "Sub SubExt SubScalar": _sub,
    "Mul Muls": np.multiply,
    "Div Divs RealDiv": np.true_divide,
    "Pow PowTensorScalar PowScalarTensor": _power,
    "Neg": np.negative,
    "Reciprocal": lambda x: 1 / x,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Erf": _erf,
    "Erfc": _erfc,
    "Atan AtanExt": np.arctan,
    "Addcmul AddcmulExt": lambda x, a, b, value: x + value * a * b,
    "Addcdiv AddcdivExt": lambda x, a, b, value: x + value * a / b,
    "Lerp LerpScalar": lambda start, end, weight: start + weight * (end - start),
    "ClampScalar ClampTensor": _clamp,
    "EqScalar": np.equal,
    "NotEqual": np.not_equal,
    "LessScalar": np.less,
    "LessEqual": np.less_equal,
    "GreaterEqual GreaterEqualScalar": np.greater_equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "LogicalNot": np.logical_not,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "ReLU": lambda x: np.maximum(x, 0),
    "ReluGrad": lambda dy, x: np.where(x > 0, dy, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "LeakyReLUExt": lambda x, slope: np.where(x > 0, x, slope * x),
    "Elu EluExt": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "Softplus": lambda x: np.logaddexp(0.0, x),
    "HSigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "HSwish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "HSigmoidGrad": lambda dy, x: np.where(np.abs(x) < 3, dy / 6, 0),
    "HSwishGrad": lambda dy, x: dy * np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0),
    "Sigmoid": sigmoid,
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
    "DropoutGrad": _dropout_backward,
    "SiLU": lambda x: x * sigmoid(x),
    "SiLUGrad": lambda dy, x: dy * sigmoid(x) * (1 + x * sigmoid(-x)),
    "GeLU GeluExt": _gelu,
    "GeLUGrad": lambda dy, x, y: dy * _gelu_slope(x),
    "GeluGradExt": lambda dy, x, approximate: dy * _gelu_slope(x, approximate),
    "InplaceAddExt InplaceAddsExt AssignAdd": _in_place(_add),
    "InplaceSubExt InplaceSubScalar AssignSub": _in_place(_sub),
    "InplaceMul InplaceMuls": _in_place(np.multiply),
    "InplaceDiv InplaceDivs": _in_place(np.true_divide),
    "InplaceReLU": _in_place(lambda x: np.maximum(x, 0)),
    "InplaceZero": _in_place(lambda x: 0),
    "Assign InplaceCopy InplaceFillScalar InplaceFillTensor": _in_place(lambda x, new, *_: new),
}
