"""The parts of PyTorch's private interface that only msprobe's interface needs."""

from collections.abc import Callable
from typing import Any

import torch


def operators_in(namespace: str) -> list[str]:
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return sorted({rest.partition(".")[0] for space, _, rest in names if space == namespace})


def after_backward(action: Callable[[], None]) -> None:
    """Call `action` when the backward pass that is running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def whole_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one only reshapes. Writes to the view go into that one's history."""
    base = tensor._base
    if base is None or base.numel() != tensor.numel() or base.dtype != tensor.dtype:
        return None
    is_dense = base.layout is torch.strided and not base.is_nested
    return base if is_dense and base.is_contiguous() and tensor.is_contiguous() else None


def recurrent_functions() -> Any:
    """Where nn.LSTM looks its operator up."""
    return torch._VF


def loader_iterator() -> Any:
    """The class whose `__next__` gives every DataLoader's batches."""
    return torch.utils.data.dataloader._BaseDataLoaderIter
