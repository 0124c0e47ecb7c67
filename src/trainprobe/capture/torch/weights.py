"""Reads and overwrites a module's weights, for `copy_weights`."""

from collections.abc import Iterator
from typing import Any

import torch

from trainprobe.capture.backend import Weight


def named_weights(model: Any) -> Iterator[tuple[str, Weight]]:
    def weight(name: str, tensor: Any) -> Weight:
        owner, values = model.get_submodule(name.rpartition(".")[0]), tensor.detach()
        is_transposed = type(owner).__name__ == "Conv1D" and tensor.dim() == 2  # GPT-2's
        needs_cast = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy lacks bf16
        return Weight(
            tuple(tensor.shape),
            isinstance(tensor, torch.nn.Parameter),
            is_transposed,
            lambda: (values.float() if needs_cast else values).to("cpu", copy=True).numpy(),
            lambda array: values.copy_(torch.from_numpy(array)),
        )

    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        yield name, weight(name, tensor)
