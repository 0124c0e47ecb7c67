"""What the operators that optimizers use make of single elements."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    return np.clip(x, -np.inf if low is None else low, np.inf if high is None else high)


# By short name. The arguments are in the schema's order, which the foreach forms share.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: x + alpha * y,
    "sub": lambda x, y, alpha=1: x - alpha * y,
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "addcmul": lambda x, y, z, value=1: x + value * y * z,
    "addcdiv": lambda x, y, z, value=1: x + value * y / z,
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "div": lambda x, y: np.divide(x, y),
    "pow": lambda x, y: np.float_power(x, y),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": lambda x: np.divide(1.0, x),
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "clamp": _clamp,
    **dict.fromkeys(("maximum", "clamp_min"), np.maximum),
    **dict.fromkeys(("minimum", "clamp_max"), np.minimum),
    **dict.fromkeys(("sign", "sgn"), np.sign),
    **{"mul": np.multiply, "neg": np.negative, "atan2": np.arctan2, "eq": np.equal},
    **{"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal},
    **{
        name: getattr(np, name)
        for name in ("sqrt", "square", "abs", "exp", "expm1", "log", "log1p", "tanh", "where")
    },
}

Arguments = Mapping[str, Any]


def _gradient(given: Arguments) -> Any:
    scale = 1.0 if given.get("grad_scale") is None else given["grad_scale"]
    return given["grads"] / scale * (-1 if given["maximize"] else 1)


def _adam(given: Arguments, is_decoupled: bool) -> dict[str, Any]:
    weight, lr, decay, step = (given[k] for k in ("self", "lr", "weight_decay", "state_steps"))
    first, second = given["beta1"], given["beta2"]
    gradient = _gradient(given) + (0 if is_decoupled else decay * weight)
    mean = first * given["exp_avgs"] + (1 - first) * gradient
    power = peak = second * given["exp_avg_sqs"] + (1 - second) * gradient**2
    if given["amsgrad"]:
        peak = np.maximum(power, given["max_exp_avg_sqs"])
    move = mean / (1 - first**step) / (np.sqrt(peak / (1 - second**step)) + given["eps"])
    weight = weight - lr * (move + is_decoupled * decay * weight)
    return {"self": weight, "exp_avgs": mean, "exp_avg_sqs": power, "max_exp_avg_sqs": peak}


def _sgd(given: Arguments) -> dict[str, Any]:
    momentum = given["momentum"]
    gradient = velocity = _gradient(given) + given["weight_decay"] * given["self"]
    if momentum and not given["is_first_step"]:
        velocity = momentum * given["momentum_buffer_list"] + (1 - given["dampening"]) * gradient
    move = gradient + momentum * velocity if given["nesterov"] else velocity
    return {"self": given["self"] - given["lr"] * move, "momentum_buffer_list": velocity}


# Whole updates in one kernel: from the arguments to the results, both by name.
FUSED: dict[str, Callable[[Arguments], dict[str, Any]]] = {
    "_fused_adam": lambda given: _adam(given, is_decoupled=False),
    "_fused_adamw": lambda given: _adam(given, is_decoupled=True),
    "_fused_sgd": _sgd,
}
