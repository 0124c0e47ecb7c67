"""Finds the data behind unusual tensors, and copies tensors to the host."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainprobe.capture.torch_base import private
from trainprobe.schema.dtypes import numpy_dtype

_MAX_WRAPPERS = 8


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def unwrap(tensor: torch.Tensor) -> tuple[torch.Tensor, str]:
    """The tensor that holds the data, and a word for what is unusual about it."""
    form = ""
    tensor = tensor.data if torch.nn.parameter.is_lazy(tensor) else tensor
    tensor = private.without_transforms(tensor)
    for _ in range(_MAX_WRAPPERS):
        if private.is_fake(tensor):
            return tensor, "fake"
        if tensor.is_nested:
            tensor, form = tensor.values(), "nested"
        elif private.is_wrapper(tensor) and (inner := _inner_tensor(tensor)) is not None:
            tensor, form = inner, form or type(tensor).__name__
        else:
            break
    if tensor.is_meta:
        return tensor, "meta"
    if private.is_functorch_wrapper(tensor):
        return tensor, "transformed"
    if tensor.layout != torch.strided:
        return tensor, str(tensor.layout).removeprefix("torch.").lstrip("_")
    return tensor, form


def has_data(form: str) -> bool:
    return form not in ("meta", "fake", "transformed")


def _inner_tensor(wrapper: torch.Tensor) -> torch.Tensor | None:
    """Calling operators on a wrapper could communicate or log, so look inside instead."""
    flatten = getattr(wrapper, "__tensor_flatten__", None)
    names = flatten()[0] if flatten else [*vars(wrapper), *getattr(wrapper, "__slots__", ())]
    inside = [getattr(wrapper, name, None) for name in names]
    tensors = [item for item in inside if isinstance(item, torch.Tensor)]
    if not flatten:
        tensors = [t for t in tensors if (t.shape, t.device) == (wrapper.shape, wrapper.device)]
    return max(tensors, key=torch.Tensor.numel, default=None)


def from_host(array: NDArray[Any]) -> torch.Tensor:
    """A tensor of its own, in the array's dtype."""
    raw = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    dtype = getattr(torch, array.dtype.name)
    return (
        raw.view(dtype).reshape(array.shape)
        if array.size
        else torch.empty(array.shape, dtype=dtype)
    )


def copy_to_host(tensor: torch.Tensor) -> NDArray[Any]:
    """A contiguous copy that later writes to `tensor` do not reach."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if numpy_dtype(dtype_name(tensor.dtype)) is None:
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    copy.copy_(tensor if tensor.is_cpu else tensor.cpu())
    raw: NDArray[np.uint8] = copy.reshape(-1).view(torch.uint8).numpy()
    return raw.view(np.dtype(numpy_dtype(dtype_name(tensor.dtype)))).reshape(tensor.shape)
