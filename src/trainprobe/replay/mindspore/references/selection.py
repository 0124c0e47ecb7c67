"""Kernels that copy, fill or choose elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainprobe.replay.invocation import Array, CannotRunError


def _gather(x: Array, indices: Array, axis: Any, batch_dims: int = 0) -> Any:
    if batch_dims:
        raise CannotRunError("its reference does not cover batch_dims")
    return np.take(x, indices, int(axis))


def _places(index: Array, dim: int) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


def _gather_backward(x: Array, dim: int, index: Array, dy: Array) -> Array:
    gradient = np.zeros(x.shape, dy.dtype)
    np.add.at(gradient, _places(index, dim), dy)
    return gradient


def _one_hot(indices: Array, depth: Any, on: Any, off: Any, axis: int) -> Any:
    count = int(indices.max()) + 1 if depth < 0 else int(depth)
    return np.moveaxis(np.where(indices[..., None] == np.arange(count), on, off), -1, axis)


def _pad(x: Array, *, paddings: Any) -> Any:
    return np.pad(x, paddings)


REFERENCES: dict[str, Callable[..., Any]] = {
    # Results are given the kernel's own dtype afterwards, where that is an integer or a boolean.
    "Cast Clone Contiguous Copy Identity ToDtype": lambda x, *_: x,
    "Zeros": lambda shape, *_: np.zeros(shape),
    "Ones": lambda shape, *_: np.ones(shape),
    "ZerosLike ZerosLikeExt": lambda x, *_: np.zeros(x.shape),
    "OnesLike OnesLikeExt": lambda x, *_: np.ones(x.shape),
    "FillScalar FillTensor FillV2": lambda shape, value, *_: np.full(shape, value),
    "FullLike": lambda x, value, *_: np.full(x.shape, value),
    "Concat": np.concatenate,
    "Stack": lambda tensors, *, axis: np.stack(tensors, axis),
    "StackExt": np.stack,
    "Tile": np.tile,
    "ReverseV2": np.flip,
    "Tril": lambda x, *, diagonal: np.tril(x, diagonal),
    "TrilExt": np.tril,
    "Triu": np.triu,
    "Pad": _pad,
    "Select SelectV2": np.where,
    "MaskedFill MaskedFillScalar": lambda x, mask, value: np.where(mask, value, x),
    "Gather": _gather,
    "IndexSelect": lambda x, dim, index: np.take(x, index, dim),
    "GatherD": lambda x, dim, index: x[_places(index, dim)],
    "GatherDGradV2": _gather_backward,
    "OneHot OneHotExt": _one_hot,
}
