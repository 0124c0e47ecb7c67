"""Reads a model's arguments: which holds the tokens, and what says where they stand."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

from trainprobe.capture.token_batches import companion, padding_from
from trainprobe.capture.torch.context import flattened
from trainprobe.capture.torch_base import private

ID_DTYPES = (torch.int64, torch.int32)
_TENSOR, _STRIDED = torch.Tensor, torch.strided


def is_readable(value: Any) -> TypeGuard[torch.Tensor]:
    if type(value) is not _TENSOR or value.layout is not _STRIDED:
        return False
    return not (value.is_meta or value.is_nested or private.is_functorch_wrapper(value))


def on_host(tensor: torch.Tensor) -> NDArray[Any]:
    """Callers are `unobserved`, here and below."""
    return tensor.detach().cpu().numpy()


def named_tensors(module: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Under the names of `forward`'s parameters."""
    names = _parameter_names(getattr(module.forward, "__func__", None))
    leaves = flattened(**dict(zip(names, args, strict=False)))
    for name, value in ("args", args[len(names) :]), *kwargs.items():
        leaves.add(name, value)
    found = zip(leaves.names, leaves.tensors, strict=True)
    return {name.lower(): each for name, each in found if is_readable(each)}


@functools.lru_cache(maxsize=64)
def _parameter_names(method: Any) -> list[str]:
    """A scripted module has none."""
    parameters = inspect.signature(method).parameters.values() if inspect.isfunction(method) else ()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]


def are_embedded(module: Any, name: str, given: torch.Tensor) -> bool:
    """[batch, tokens, features], as opposed to the channels of a convolution."""
    first = next(module.parameters(), None)
    return given.ndim == 3 and ("embed" in name or first is None or first.ndim < 3)


def is_one_sample(module: Any, given: torch.Tensor) -> bool:
    """[features] without a batch, as opposed to one number for each sample."""
    first = next(module.parameters(), None)
    return given.ndim == 1 and first is not None and first.shape[-1:] == given.shape


def is_view_of_all(ids: Any, given: torch.Tensor | None) -> bool:
    if ids is given or given is None or not is_readable(ids):
        return ids is given
    return ids.shape == given.shape and ids.data_ptr() == given.data_ptr()


def layout_of(
    name: str,
    tensors: Mapping[str, torch.Tensor],
    ids: NDArray[Any] | None,
    rows: int,
    columns: int,
) -> tuple[NDArray[np.bool_] | None, bytes]:
    """The padding and the positions. A mask also covers the tokens that a cache holds."""
    given = (positions_of(tensors[each], rows, columns) for each in companion("pos", name, tensors))
    positions = next(filter(None, given), b"")
    for each in companion("mask", name, tensors):
        mask = tensors[each]
        if mask.ndim == 2 and mask.shape[0] == rows and mask.shape[1] >= columns:
            is_additive = mask.is_floating_point() and bool((mask < 0).any())
            flags = on_host(mask != 0)
            padding = flags if is_additive else padding_from(each, flags, ids)
            if padding is not None:
                counted = ((~padding).cumsum(1) - 1)[:, -columns:].astype("<i4").tobytes()
                is_cached = mask.shape[1] > columns
                return padding[:, -columns:], positions or (counted if is_cached else b"")
    return None, positions


def positions_of(given: torch.Tensor, rows: int, columns: int) -> bytes:
    if given.dtype not in ID_DTYPES or given.shape not in (
        (columns,),
        (1, columns),
        (rows, columns),
    ):
        return b""
    return np.broadcast_to(on_host(given), (rows, columns)).astype("<i4").tobytes()
