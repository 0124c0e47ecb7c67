"""Streams and copies, on any type of device."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


@cache
def _module(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def current_stream(device: torch.device) -> Any:
    """None on a device without streams."""
    module = _module(device)
    if device.type == "cpu" or not hasattr(module, "current_stream"):
        return None
    return module.current_stream(device)


def on_stream(device: torch.device, stream: Any) -> AbstractContextManager[Any]:
    if stream is None:
        return nullcontext()
    context: AbstractContextManager[Any] = getattr(torch, device.type).stream(stream)
    return context


def is_capturing(device: torch.device) -> bool:
    """Whether work launched now would go into a graph, where a wait or a copy ends the capture."""
    return bool(getattr(_module(device), "is_current_stream_capturing", bool)())


def to_host(table: torch.Tensor) -> NDArray[np.int64]:
    return on_host(table).numpy()


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A plain CPU tensor with the same values."""
    if not tensor.is_cpu:
        tensor = tensor.cpu()
    if type(tensor) is torch.Tensor:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def wait_for_copies(tensors: Iterable[torch.Tensor]) -> None:
    """Until what was just launched on their devices has reached the host."""
    for device in {tensor.device for tensor in tensors}:
        if (stream := current_stream(device)) is not None and not is_capturing(device):
            stream.synchronize()
