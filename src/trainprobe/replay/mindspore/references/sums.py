"""Matrix products and reductions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainprobe.replay.invocation import Array


def axes(given: Any) -> tuple[int, ...] | None:
    """No axes stand for all."""
    return None if given is None else tuple(map(int, np.ravel(given))) or None


def _product(a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    return (a.swapaxes(-1, -2) if transpose_a else a) @ (b.swapaxes(-1, -2) if transpose_b else b)


def _added_product(x: Array, a: Array, b: Array, beta: Any, alpha: Any) -> Any:
    return alpha * (a @ b) + (beta * x if beta else 0)


def _dense(x: Array, weight: Array, bias: Array | None = None) -> Any:
    return x @ weight.T + (0 if bias is None else bias)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Array, axis: Any = None, keep: bool = False, dtype: Any = None) -> Any:
        return function(x, axes(axis) if x.ndim else None, keepdims=keep)

    return reduce


def _reduce_sum(x: Array, axis: Any, keep: bool, skips_without_axes: bool) -> Any:
    return x if skips_without_axes and axes(axis) is None else _reduction(np.sum)(x, axis, keep)


def _norm(x: Array, order: float, axis: Any, keep: bool, *_: Any) -> Any:
    if np.isinf(order):
        return _reduction(np.max if order > 0 else np.min)(np.abs(x), axis, keep)
    terms = np.abs(x) ** order if order else x != 0
    return _reduction(np.sum)(terms, axis, keep) ** (1 / order if order else 1)


def running_sum(x: Array, axis: Any, exclusive: bool, reverse: bool) -> Any:
    x = np.moveaxis(x, int(axis), 0)[:: -1 if reverse else 1]
    sums = np.cumsum(np.concatenate([np.zeros_like(x[:1]), x[:-1]]) if exclusive else x, 0)
    return np.moveaxis(sums[:: -1 if reverse else 1], 0, int(axis))


REFERENCES: dict[str, Callable[..., Any]] = {
    "MatMul MatMulExt BatchMatMul BatchMatMulExt Mm Mv Dot": _product,
    "Addmm Baddbmm": _added_product,
    "Dense": _dense,
    "AddN": sum,
    "SumExt": _reduction(np.sum),
    "ReduceSum": _reduce_sum,
    "MeanExt ReduceMean": _reduction(np.mean),
    "ProdExt ReduceProd": _reduction(np.prod),
    "Max ReduceMax": _reduction(np.max),
    "Min ReduceMin": _reduction(np.min),
    "ReduceAll": _reduction(np.all),
    "Any AnyExt ReduceAny": _reduction(np.any),
    "LpNormV2": _norm,
    "CumSum": running_sum,
    "CumsumExt": lambda x, dim, dtype: np.cumsum(x, dim),
}
